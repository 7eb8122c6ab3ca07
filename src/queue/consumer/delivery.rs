//! The delivery of one batch: claim the batch in the store, post it to the app, and record the outcome.

use std::cell::LazyCell;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Response;

use super::answer::read_failures;
use super::scheduler::{Batch, BatchOutcome, EventOutcome};
use crate::config::Name;
use crate::dispatch::{MailboxBatch, OwnCalls, SaveOutcome, describe_reply};
use crate::json::excerpt;
use crate::mailbox::Actor;
use crate::path::parse_path;
use crate::problem::{Code, Outcome};
use crate::proxy::headers::RINGWAY_FENCE;
use crate::proxy::{Failure, Read, Reply, SendOptions};
use crate::queue::machine::batches::{AckBatch, ClaimBatch, Miss};
use crate::queue::machine::records::{BatchId, Event};
use crate::queue::machine::settings::Settings;
use crate::queue::query::scan::Fetch;
use crate::resilience::AttemptOutcome;
use crate::role::Roles;
use crate::roster::Roster;
use crate::runtime::{HashMap, HashSet, Instant, select, timeout_at};
use crate::session::Lease;
use crate::store::{Store, decode};
use crate::telemetry::TRACEPARENT;
use crate::units::Timestamp;

const MAX_REPLY_SIZE: usize = 2 << 20;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// The parts of the node that consumers use.
pub struct ConsumerContext {
    pub me: Name,
    /// Distinguishes this start of the node from its other starts.
    pub instance: u64,
    pub store: Store,
    pub lease: Lease,
    pub roster: Arc<Roster>,
    pub roles: Arc<Roles>,
    pub calls: Arc<OwnCalls>,
}

/// Everything that the task which delivers one batch needs.
pub struct Delivery {
    pub context: Arc<ConsumerContext>,
    pub queue: Name,
    pub settings: Arc<Settings>,
    pub restored_at: Timestamp,
    pub batch_id: BatchId,
}

/// A claimed event, with its index in the scheduler's [`Batch`].
struct BatchEvent {
    index: usize,
    seq: u64,
    event: Event,
}

/// What the app said of a batch.
struct Answer {
    /// The errors of the events that the app named as failed, by event id.
    failed: HashMap<String, String>,
    /// Whether the batch has already been acknowledged, in one step with its turn's save.
    is_committed: bool,
}

/// The outcome and error message of a batch for which the app gave no usable answer.
struct BatchFailure(BatchOutcome, String);

impl Delivery {
    /// Delivers the batch. Returns the batch, its outcome, and the outcome of each of its items.
    pub async fn run(self, batch: Batch) -> (Batch, BatchOutcome, Vec<EventOutcome>) {
        let store = &self.context.store;
        let lease = &self.context.lease;
        let _acting = lease.act();
        let mut event_outcomes = vec![EventOutcome::Untried; batch.items.len()];
        let mut ack = AckBatch { flight: self.batch_id.key(), ..AckBatch::default() };
        let claim = ClaimBatch {
            queue: self.queue.clone(),
            node: self.context.me.clone(),
            instance: self.context.instance,
            ticket: self.batch_id,
            wanted: batch.items.iter().map(|item| (item.seq, item.key.clone())).collect(),
        };
        let events: Arc<[_]> = match store.write(&claim).await {
            Ok(None) => return (batch, BatchOutcome::Deferred, event_outcomes),
            Ok(Some(misses)) => self.fetch(misses, &mut event_outcomes).await.into(),
            // The claim may have been applied despite the error, so the batch must still be ended below.
            Err(_) => Arc::default(),
        };
        let mut outcome = BatchOutcome::Deferred;
        if !events.is_empty() {
            let lease_expired = BatchFailure(BatchOutcome::Interrupted, "the node's lease ran out".into());
            let session = self.batch_id.grant.session;
            match lease.within(session, self.post(&events)).await.unwrap_or(Err(lease_expired)) {
                Ok(Answer { failed, is_committed }) => {
                    outcome = BatchOutcome::Answered;
                    record_answer(&self.settings, &events, &failed, &mut event_outcomes, &mut ack);
                    if is_committed {
                        return (batch, outcome, event_outcomes);
                    }
                }
                Err(BatchFailure(failure_outcome, error)) => {
                    outcome = failure_outcome;
                    if matches!(failure_outcome, BatchOutcome::Failed { .. }) {
                        events.iter().for_each(|entry| event_outcomes[entry.index] = EventOutcome::Failed);
                        ack.charged.extend(batch.counts_as_attempt.then(|| (events[0].seq, error.clone())));
                    }
                    ack.error = Some(error).filter(|_| failure_outcome != BatchOutcome::Deferred);
                }
            }
        }
        ack.was_sent = !matches!(outcome, BatchOutcome::NotSent | BatchOutcome::Deferred);
        let dead_lettered = store.write_until_stored(&ack).await.unwrap_or_default();
        for entry in events.iter().filter(|entry| dead_lettered.contains(&entry.seq)) {
            event_outcomes[entry.index] = EventOutcome::Gone;
        }
        (batch, outcome, event_outcomes)
    }

    /// Reads the events that the store claimed, and records the outcomes of the events that are missing.
    async fn fetch(
        &self,
        misses: Vec<(usize, Miss)>,
        event_outcomes: &mut [EventOutcome],
    ) -> Vec<BatchEvent> {
        let mut is_claimed = vec![true; event_outcomes.len()];
        for (index, miss) in misses {
            is_claimed[index] = false;
            event_outcomes[index] =
                if miss == Miss::Gone { EventOutcome::Gone } else { EventOutcome::Untried };
        }
        let rows = self.context.store.read(&Fetch(self.batch_id)).await.ok().flatten().unwrap_or_default();
        let mut events = Vec::with_capacity(rows.len());
        for (index, (seq, row)) in (0..event_outcomes.len()).filter(|index| is_claimed[*index]).zip(rows) {
            match row.map(|row| decode::<Event>(&row)) {
                Some(Ok(mut event)) => {
                    if event.time < self.restored_at {
                        event.past.get_or_insert_default();
                    }
                    events.push(BatchEvent { index, seq, event });
                }
                Some(Err(_)) => break,
                None => event_outcomes[index] = EventOutcome::Gone,
            }
        }
        events
    }

    async fn post(&self, events: &Arc<[BatchEvent]>) -> Result<Answer, BatchFailure> {
        let settings = &self.settings;
        let first = &events[0].event;
        let path = |text| parse_path("path", text).map_err(Failure::from);
        let body = write_batch(&self.queue, events).expect("memory takes any write");
        let mut request = self.context.calls.post(path(&settings.path)?, "queue", body);
        let ready_path = settings.ready_path.as_deref().map(path).transpose()?;
        let options = SendOptions { ready_path, ..SendOptions::within(settings.timeout.duration()) };
        if let Some(trace) = first.trace.as_ref().and_then(|trace| trace.try_into().ok()) {
            request.headers.insert(TRACEPARENT, trace);
        }
        let actor = settings.actor.clone().map(|name| Actor { name, key: first.key.as_bytes().into() });
        let mailbox = actor.map(|actor| (actor, self.mailbox_batch(events.clone())));
        let deadline = Instant::now() + settings.timeout.duration();
        let not_leader = || Failure::not_sent(Code::NoLeader, "this node no longer leads");
        let permit = settings
            .leader_role()
            .map(|role| self.context.roles.admit(role).ok_or_else(not_leader))
            .transpose()?;
        request.headers.extend(permit.as_ref().map(|permit| (RINGWAY_FENCE, permit.fence().into())));
        let exchange = async {
            let mut reply = self.context.calls.send_to_local_app(&mut request, mailbox, &options).await?;
            let body = timeout_at(deadline, reply.body_mut().read_up_to(MAX_REPLY_SIZE)).await;
            let body = body.unwrap_or(Read::CutOff);
            if let Read::Whole(body) | Read::Beginning(body) = &body {
                self.context.calls.note_answer(&settings.path, reply.status(), body);
            }
            let failed = read_answer(&reply, body, events)?;
            let save = reply.extensions().get::<SaveOutcome>().copied();
            // The events before a failed event lost their effects with the save. Failing the whole batch splits it, so
            // they are delivered again without that event.
            if save == Some(SaveOutcome::Discarded) && !failed.contains_key(&first.id) {
                let error = "the app named a later event in `failed`, so the turn's save was discarded";
                return Err(BatchFailure(BatchOutcome::FAILED, error.into()));
            }
            Ok(Answer { failed, is_committed: save == Some(SaveOutcome::Committed) })
        };
        let Some(permit) = permit else { return exchange.await };
        select! {
            biased;
            () = permit.ended(false) => Err(BatchFailure(BatchOutcome::Interrupted, "the node lost the role".into())),
            answer = exchange => answer,
        }
    }

    fn mailbox_batch(&self, events: Arc<[BatchEvent]>) -> MailboxBatch {
        MailboxBatch {
            key: self.batch_id.key(),
            seqs: events.iter().map(|entry| entry.seq).collect(),
            max_reply_size: MAX_REPLY_SIZE,
            is_accepted: Box::new(move |reply, body| {
                read_answer(reply, Read::Whole(body.clone()), &events).is_ok_and(|failed| failed.is_empty())
            }),
        }
    }
}

impl From<Failure> for BatchFailure {
    fn from(failure: Failure) -> Self {
        let batch_outcome = match (failure.outcome, failure.code) {
            (Outcome::Unknown, _) => BatchOutcome::FAILED,
            (_, Code::NoLeader | Code::NoOwner | Code::MailboxFull | Code::Overloaded) => {
                BatchOutcome::Deferred
            }
            _ => BatchOutcome::NotSent,
        };
        Self(batch_outcome, failure.detail)
    }
}

/// Builds the request's JSON body. The JSON is written directly, so that each `data` is copied without being
/// parsed.
fn write_batch(queue: &Name, events: &[BatchEvent]) -> io::Result<Bytes> {
    let mut json = Vec::with_capacity(events.iter().map(|entry| entry.event.data.bytes().len() + 192).sum());
    write!(json, r#"{{"queue":"{queue}","events":["#)?;
    for (index, BatchEvent { seq, event, .. }) in events.iter().enumerate() {
        json.extend(if index == 0 { r#"{"id":"# } else { r#",{"id":"# }.as_bytes());
        serde_json::to_writer(&mut json, &event.id)?;
        json.extend(br#","key":"#);
        serde_json::to_writer(&mut json, &event.key)?;
        write!(json, r#","seq":{seq},"time":"{}","data":"#, event.time)?;
        json.extend(event.data.bytes());
        let attempt = event.past.as_ref().map_or(0, |past| past.attempts) + 1;
        write!(json, r#","attempt":{attempt},"possible_duplicate":{}"#, event.past.is_some())?;
        if let Some(trace) = &event.trace {
            write!(json, r#","traceparent":"{trace}""#)?;
        }
        json.push(b'}');
    }
    json.extend(b"]}");
    Ok(json.into())
}

/// Interprets the app's reply. Returns the errors of the events that the app named as failed, by event id.
fn read_answer(
    reply: &Response<Reply>,
    body: Read,
    events: &[BatchEvent],
) -> Result<HashMap<String, String>, BatchFailure> {
    let retry_after =
        AttemptOutcome::answered(reply.status().as_u16(), reply.headers()).retry_after().min(MAX_RETRY_AFTER);
    let fail = |error: String| {
        BatchFailure(BatchOutcome::Failed { retry_after, is_throttled: reply.status() == 429 }, error)
    };
    let body = match body {
        Read::Whole(body) if reply.status().is_success() => body,
        Read::Whole(body) | Read::Beginning(body) if !reply.status().is_success() => {
            return Err(fail(describe_reply(reply.status(), &body)));
        }
        _ => {
            return Err(fail(format!(
                "the app's reply was cut off, or has more than {MAX_REPLY_SIZE} bytes"
            )));
        }
    };
    let unreadable = |cause: String| fail(excerpt(&format!("the app's `failed` cannot be read: {cause}")));
    if reply.headers().get(http::header::CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
        return Err(unreadable("the reply is compressed".into()));
    }
    let ids = LazyCell::new(|| HashSet::<_>::from_iter(events.iter().map(|entry| entry.event.id.as_str())));
    read_failures(&body, &|id| ids.contains(id)).map_err(unreadable)
}

/// Acknowledges every event except the events in `failed` and the later events of their FIFOs.
fn record_answer(
    settings: &Settings,
    events: &[BatchEvent],
    failed: &HashMap<String, String>,
    event_outcomes: &mut [EventOutcome],
    ack: &mut AckBatch,
) {
    let mut stopped = HashSet::default();
    for BatchEvent { index, seq, event } in events {
        if stopped.contains(settings.fifo_of(&event.key)) {
            continue;
        }
        if let Some(error) = failed.get(&event.id) {
            stopped.insert(settings.fifo_of(&event.key));
            event_outcomes[*index] = EventOutcome::Failed;
            ack.charged.push((*seq, error.clone()));
            ack.error = Some(error.clone());
        } else {
            event_outcomes[*index] = EventOutcome::Acknowledged;
            ack.acknowledged.push(*seq);
        }
    }
}
