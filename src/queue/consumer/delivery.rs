//! One batch's round trip: take it in the store, post it to the app, and record what came of that.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use tokio::time::{Instant, timeout_at};

use super::answer::read_failures;
use super::scheduler::{Batch, BatchOutcome, EventOutcome};
use crate::config::Name;
use crate::dispatch::{OwnCalls, describe_reply};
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
use crate::resilience::Ending;
use crate::role::Roles;
use crate::roster::Roster;
use crate::session::Lease;
use crate::store::{Store, decode};
use crate::telemetry::TRACEPARENT;
use crate::units::Moment;

const MAX_REPLY_SIZE: usize = 2 << 20;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// The parts of the node that consumers use.
pub struct ConsumerContext {
    pub me: Name,
    /// Tells this start of the node from its other starts.
    pub instance: u64,
    pub store: Store,
    pub lease: Lease,
    pub roster: Arc<Roster>,
    pub roles: Arc<Roles>,
    pub calls: Arc<OwnCalls>,
}

pub struct Delivery {
    pub context: Arc<ConsumerContext>,
    pub queue: Name,
    pub settings: Arc<Settings>,
    pub restored_at: Moment,
    pub ticket: BatchId,
}

/// An event, with its place in the batch.
struct BatchEvent {
    place: usize,
    seq: u64,
    event: Event,
}

/// The app did not answer for each event.
struct BatchFailure(BatchOutcome, String);

impl Delivery {
    pub async fn run(self, batch: Batch) -> (Batch, BatchOutcome, Vec<EventOutcome>) {
        let (store, lease) = (&self.context.store, &self.context.lease);
        let (_acting, mut fates) = (lease.act(), vec![EventOutcome::Untried; batch.items.len()]);
        let mut finish = AckBatch { flight: self.ticket.key(), ..AckBatch::default() };
        let take = ClaimBatch {
            queue: self.queue.clone(),
            node: self.context.me.clone(),
            instance: self.context.instance,
            ticket: self.ticket,
            wanted: batch.items.iter().map(|item| (item.seq, item.key.clone())).collect(),
        };
        let parcels = match store.write(&take).await {
            Ok(None) => return (batch, BatchOutcome::Deferred, fates),
            Ok(Some(misses)) => self.fetch(misses, &mut fates).await,
            // It may have been taken all the same.
            Err(_) => Vec::new(),
        };
        let mut landing = BatchOutcome::Deferred;
        if !parcels.is_empty() {
            let lapsed = BatchFailure(BatchOutcome::Interrupted, "the node's lease ran out".into());
            match lease.within(self.ticket.grant.session, self.post(&parcels)).await.unwrap_or(Err(lapsed)) {
                Ok(failed) => {
                    landing = BatchOutcome::Answered;
                    sort_out(&self.settings, &parcels, &failed, &mut fates, &mut finish);
                }
                Err(BatchFailure(how, error)) => {
                    landing = how;
                    if matches!(how, BatchOutcome::Failed { .. }) {
                        parcels.iter().for_each(|parcel| fates[parcel.place] = EventOutcome::Failed);
                        finish.charged.extend(batch.is_on_trial.then(|| (parcels[0].seq, error.clone())));
                    }
                    finish.error = Some(error).filter(|_| how != BatchOutcome::Deferred);
                }
            }
        }
        finish.was_sent = !matches!(landing, BatchOutcome::NotSent | BatchOutcome::Deferred);
        let buried = store.write_until_stored(&finish).await.unwrap_or_default();
        for parcel in parcels.iter().filter(|parcel| buried.contains(&parcel.seq)) {
            fates[parcel.place] = EventOutcome::Gone;
        }
        (batch, landing, fates)
    }

    async fn fetch(&self, misses: Vec<(usize, Miss)>, fates: &mut [EventOutcome]) -> Vec<BatchEvent> {
        let mut is_taken = vec![true; fates.len()];
        for (place, miss) in misses {
            is_taken[place] = false;
            fates[place] = if miss == Miss::Gone { EventOutcome::Gone } else { EventOutcome::Untried };
        }
        let rows = self.context.store.read(&Fetch(self.ticket)).await.ok().flatten().unwrap_or_default();
        let mut parcels = Vec::with_capacity(rows.len());
        for (place, (seq, row)) in (0..fates.len()).filter(|place| is_taken[*place]).zip(rows) {
            match row.map(|row| decode::<Event>(&row)) {
                Some(Ok(mut event)) => {
                    if event.time < self.restored_at {
                        event.past.get_or_insert_default();
                    }
                    parcels.push(BatchEvent { place, seq, event });
                }
                Some(Err(_)) => break,
                None => fates[place] = EventOutcome::Gone,
            }
        }
        parcels
    }

    /// Returns the errors that the app gave, by event id.
    async fn post(&self, parcels: &[BatchEvent]) -> Result<HashMap<String, String>, BatchFailure> {
        let (settings, first) = (&self.settings, &parcels[0].event);
        let path = |text| parse_path("path", text).map_err(Failure::from);
        let body = write_batch(&self.queue, parcels).expect("memory takes any write");
        let mut request = self.context.calls.post(path(&settings.path)?, "queue", body);
        let ready_path = settings.ready_path.as_deref().map(path).transpose()?;
        let options = SendOptions { ready_path, ..SendOptions::within(settings.timeout.duration()) };
        if let Some(trace) = first.trace.as_ref().and_then(|trace| trace.try_into().ok()) {
            request.headers.insert(TRACEPARENT, trace);
        }
        let actor = settings.actor.clone().map(|name| Actor { name, key: first.key.as_bytes().into() });
        let deadline = Instant::now() + settings.timeout.duration();
        let not_leader = || Failure::not_sent(Code::NoLeader, "this node no longer leads");
        let permit = settings
            .leader_of()
            .map(|role| self.context.roles.admit(role).ok_or_else(not_leader))
            .transpose()?;
        request.headers.extend(permit.as_ref().map(|permit| (RINGWAY_FENCE, permit.fence().into())));
        let exchange = async {
            let mut reply = self.context.calls.send_here(&mut request, actor.as_ref(), &options).await?;
            let body = timeout_at(deadline, reply.body_mut().read_up_to(MAX_REPLY_SIZE)).await;
            let body = body.unwrap_or(Read::CutOff);
            if let Read::Whole(body) | Read::Beginning(body) = &body {
                self.context.calls.note_answer(&settings.path, reply.status(), body);
            }
            read_answer(&reply, body, parcels)
        };
        let Some(permit) = permit else { return exchange.await };
        tokio::select! {
            biased;
            () = permit.ended(false) => Err(BatchFailure(BatchOutcome::Interrupted, "the node lost the role".into())),
            answer = exchange => answer,
        }
    }
}

impl From<Failure> for BatchFailure {
    fn from(failure: Failure) -> Self {
        let landing = match (failure.outcome, failure.code) {
            (Outcome::Unknown, _) => BatchOutcome::FAILED,
            (_, Code::NoLeader | Code::NoOwner | Code::MailboxFull | Code::Overloaded) => {
                BatchOutcome::Deferred
            }
            _ => BatchOutcome::NotSent,
        };
        Self(landing, failure.detail)
    }
}

/// By hand, so that `data` is copied and not parsed again.
fn write_batch(queue: &Name, parcels: &[BatchEvent]) -> io::Result<Bytes> {
    let mut json =
        Vec::with_capacity(parcels.iter().map(|parcel| parcel.event.data.bytes().len() + 192).sum());
    write!(json, r#"{{"queue":"{queue}","events":["#)?;
    for (index, BatchEvent { seq, event, .. }) in parcels.iter().enumerate() {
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

fn read_answer(
    reply: &Response<Reply>,
    body: Read,
    parcels: &[BatchEvent],
) -> Result<HashMap<String, String>, BatchFailure> {
    let retry_after =
        Ending::answered(reply.status().as_u16(), reply.headers()).retry_after().min(MAX_RETRY_AFTER);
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
    let ids =
        LazyCell::new(|| HashSet::<_>::from_iter(parcels.iter().map(|parcel| parcel.event.id.as_str())));
    read_failures(&body, &|id| ids.contains(id)).map_err(unreadable)
}

/// Acknowledges all but the events that the app named, and the later ones of their lines.
fn sort_out(
    settings: &Settings,
    parcels: &[BatchEvent],
    failed: &HashMap<String, String>,
    fates: &mut [EventOutcome],
    finish: &mut AckBatch,
) {
    let mut stopped = HashSet::new();
    for BatchEvent { place, seq, event } in parcels {
        if stopped.contains(settings.line_of(&event.key)) {
            continue;
        }
        if let Some(error) = failed.get(&event.id) {
            stopped.insert(settings.line_of(&event.key));
            fates[*place] = EventOutcome::Failed;
            finish.charged.push((*seq, error.clone()));
            finish.error = Some(error.clone());
        } else {
            fates[*place] = EventOutcome::Acknowledged;
            finish.acknowledged.push(*seq);
        }
    }
}
