//! Carries a turn from its start to its end: sends the request to the app, commits or discards the save that the turn
//! holds, and keeps the key until the next turn can safely begin.
//!
//! A turn ends when the app's reply ends, even if the caller has gone.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::Response;
use http::header::TRAILER;
use http_body::Body;

use super::transaction::{CommitError, Companion, HeldSave, MailboxBatch, SaveOutcome, Transactions};
use crate::dispatch::destination::{Admission, Destination, subject};
use crate::idempotency::TurnClaim;
use crate::mailbox::{Actor, MailboxSlot, Turn};
use crate::problem::{Code, Outcome};
use crate::proxy::{Failure, Outbound, Read, Reply, SendOptions, grpc};
use crate::resilience::Account;
use crate::roster::Roster;
use crate::runtime::{self, Instant, sleep, timeout_at};

/// How long an app gets to notice that a turn's connection has broken, or that its gRPC deadline has passed.
const CUT_OFF_GRACE: Duration = Duration::from_secs(1);
/// An app's timer for a gRPC deadline may fire this much earlier than ours.
const DEADLINE_TOLERANCE: Duration = Duration::from_millis(5);
/// How long after its headers a gRPC reply may take to end, before it counts as a stream.
const GRPC_STATUS_WAIT: Duration = Duration::from_millis(250);
/// A reply up to this size is read into memory at once, so that a slow caller cannot prolong the turn.
const SMALL_REPLY: usize = 64 * 1024;

/// What all the turns on a node share.
pub struct TurnContext {
    pub roster: Arc<Roster>,
    pub transactions: Arc<dyn Transactions>,
    /// The account for the replies that are stored with a save.
    pub reply_memory: Account,
}

/// A turn that has started. Dropping it ends the turn, and lets the actor's next request run.
pub(super) struct RunningTurn {
    pub context: Arc<TurnContext>,
    pub slot: MailboxSlot,
    pub actor: Actor,
    pub turn: Turn,
    /// When the turn reaches `actors.turn_limit`.
    pub limit: Instant,
    pub grpc_deadline: Option<Instant>,
}

/// The app's reply to a turn.
struct Answer {
    reply: Response<Reply>,
    /// Whether the whole reply has been read, so that the app has finished the turn.
    is_whole: bool,
}

/// Whether a turn's held save was discarded. The answer is a future, because a commit that timed out is settled only
/// later. `None` means that the turn held no save, or is known to have committed it.
type Discard = Option<BoxFuture<'static, bool>>;

impl RunningTurn {
    /// Sends the request to the app. The turn outlasts this call if the reply streams, the app may still be working,
    /// or the key needs a new fence.
    pub async fn run(
        self,
        app: Arc<Destination>,
        mut request: Outbound,
        batch: Option<MailboxBatch>,
        options: SendOptions,
    ) -> Result<Response<Reply>, Failure> {
        let claim = TurnClaim::take(&mut request.headers);
        let admission = if batch.is_some() { Admission::Delivery } else { Admission::Waiting };
        self.context.transactions.open(&self.actor, self.turn);
        let mut result = self.within_limit(self.exchange(&app, &request, admission, &options)).await;
        let mut has_finished = result.as_ref().is_ok_and(|answer| answer.is_whole);
        let mut discard = None;
        if let Some(save) = self.context.transactions.close(&self.actor) {
            if let Ok(answer) = result {
                let prepared = self.within_limit(self.prepare(answer, claim, batch)).await;
                has_finished = prepared.as_ref().is_ok_and(|(answer, _)| answer.is_whole);
                (result, discard) = conclude(save, prepared).await;
            } else {
                discard = discarded();
            }
        }
        let grace = match result {
            Ok(Answer { reply, is_whole: false }) => return Ok(self.stream(reply, discard)),
            Err(ref failure) if !has_finished => self.grace_after(failure, &request),
            _ => None,
        };
        if grace.is_some() || discard.is_some() {
            runtime::spawn(self.end(grace, discard));
        }
        result.map(|answer| answer.reply)
    }

    async fn exchange(
        &self,
        app: &Destination,
        request: &Outbound,
        admission: Admission,
        options: &SendOptions,
    ) -> Result<Answer, Failure> {
        let subject = || subject::of(request, Some(self.actor.position()));
        let reply = app.send(request, admission, subject, options).await?;
        let is_small = reply.body().size_hint().exact().is_some_and(|size| size <= SMALL_REPLY as u64);
        if !is_small || request.is_grpc || reply.headers().contains_key(TRAILER) {
            return Ok(Answer { reply, is_whole: false });
        }
        read_whole(reply, SMALL_REPLY).await.map(|(answer, _)| answer)
    }

    /// Decides what to commit with the held save, or returns no companion if the save must be discarded.
    async fn prepare(
        &self,
        mut answer: Answer,
        claim: Option<TurnClaim>,
        batch: Option<MailboxBatch>,
    ) -> Result<(Answer, Option<Companion>), Failure> {
        let status = answer.reply.status();
        let is_success = status.is_success() || (status.is_redirection() && batch.is_none());
        if !is_success || is_grpc_error(&mut answer.reply).await? {
            return Ok((answer, None));
        }
        if let Some(MailboxBatch { key, seqs, max_reply_size, is_accepted }) = batch {
            let (answer, body) = read_whole(answer.reply, max_reply_size).await?;
            let companion = is_accepted(&answer.reply, &body).then_some(Companion::Batch { key, seqs });
            return Ok((answer, companion));
        }
        let Some(claim) = claim else { return Ok((answer, Some(Companion::Nothing))) };
        let (outcome, reply) = claim.read_outcome(answer.reply, &self.context.reply_memory).await?;
        let is_whole = reply.body().is_in_memory();
        Ok((Answer { reply, is_whole }, Some(Companion::Reply(outcome))))
    }

    async fn within_limit<T>(&self, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let stuck = |_| Failure::unknown(Code::Timeout, "the turn reached `actors.turn_limit`");
        timeout_at(self.limit, work).await.map_err(stuck)?
    }

    /// Passes the reply on as it arrives, and ends the turn after it.
    fn stream(self, reply: Response<Reply>, discard: Discard) -> Response<Reply> {
        reply.map(|body| {
            let (piped, feed) = body.pipe(Bytes::new());
            runtime::spawn(async move {
                let has_finished =
                    timeout_at(self.limit, feed).await.unwrap_or(false) && !self.is_past_grpc_deadline();
                self.end((!has_finished).then_some(CUT_OFF_GRACE), discard).await;
            });
            piped
        })
    }

    /// Returns how long the app gets to stop its work after this failure, or `None` if it never began. The app may still
    /// be at work even if it was the app's server that closed the connection.
    fn grace_after(&self, failure: &Failure, request: &Outbound) -> Option<Duration> {
        let is_app_told =
            failure.code != Code::Timeout || request.body.failure().is_some() || self.is_past_grpc_deadline();
        (failure.outcome == Outcome::Unknown).then_some(if is_app_told {
            CUT_OFF_GRACE
        } else {
            Duration::MAX
        })
    }

    /// At a call's deadline the app's gRPC library ends the reply, although the handler may still run. So the end of
    /// such a reply does not show that the turn is over.
    fn is_past_grpc_deadline(&self) -> bool {
        self.grpc_deadline.is_some_and(|deadline| Instant::now() + DEADLINE_TOLERANCE >= deadline)
    }

    /// Ends the turn. If the app may still be working, the key is first kept for `grace` or until the turn's limit.
    ///
    /// After such a turn or a discarded save, the app's memory of the key may be wrong. The key then stays blocked until
    /// the next turn is sure to have a higher fence.
    async fn end(self, grace: Option<Duration>, discard: Discard) {
        if let Some(grace) = grace {
            sleep(grace.min(self.limit.saturating_duration_since(Instant::now()))).await;
            tracing::warn!(
                actor = %self.actor.name,
                key = ?String::from_utf8_lossy(&self.actor.key),
                fence = self.turn.fence,
                "gave up on a turn that reached `actors.turn_limit` or its gRPC deadline, or whose connection broke"
            );
        }
        let is_discarded = match discard {
            Some(discard) => discard.await,
            None => false,
        };
        if grace.is_some() || is_discarded {
            self.slot.in_use.iter().for_each(|key| key.end_epoch(is_discarded));
            self.context.roster.raise(&self.actor.name, self.actor.position(), self.turn.fence).await;
        }
    }
}

/// Commits the save if it has a companion, and otherwise discards it. Returns what the caller gets.
async fn conclude(
    save: Box<dyn HeldSave>,
    prepared: Result<(Answer, Option<Companion>), Failure>,
) -> (Result<Answer, Failure>, Discard) {
    let marked = |mut answer: Answer, outcome: SaveOutcome| {
        answer.reply.extensions_mut().insert(outcome);
        Ok(answer)
    };
    let (answer, companion) = match prepared {
        Ok((answer, Some(companion))) => (answer, companion),
        Ok((answer, None)) => return (marked(answer, SaveOutcome::Discarded), discarded()),
        Err(failure) => return (Err(failure), discarded()),
    };
    match save.commit(companion).await {
        Ok(()) => (marked(answer, SaveOutcome::Committed), None),
        Err(CommitError::Refused(cause)) => {
            let detail = format!("the app answered, but its turn's save was discarded: {cause}");
            (Err(Failure::unknown(Code::NotCommitted, detail)), discarded())
        }
        Err(CommitError::InDoubt(cause, was_committed)) => {
            let detail =
                format!("the app answered, but its turn's save may not have been committed: {cause}");
            let discard = was_committed.map(|was_committed| !was_committed).boxed();
            (Err(Failure::unknown(Code::StoreUnavailable, detail)), Some(discard))
        }
    }
}

/// Whether the reply is a gRPC error. A call's status usually comes last, so the end of a short reply is awaited.
async fn is_grpc_error(reply: &mut Response<Reply>) -> Result<bool, Failure> {
    if !grpc::is_call(reply.headers()) {
        return Ok(false);
    }
    let trailers =
        reply.body_mut().peek_trailers(SMALL_REPLY, GRPC_STATUS_WAIT).await.map_err(|_| cut_off())?;
    Ok(grpc::has_failed(trailers.as_ref().unwrap_or(reply.headers())))
}

fn cut_off() -> Failure {
    Failure::unknown(Code::ConnectionLost, "the app's reply was cut off")
}

fn discarded() -> Discard {
    Some(std::future::ready(true).boxed())
}

async fn read_whole(mut reply: Response<Reply>, limit: usize) -> Result<(Answer, Bytes), Failure> {
    match reply.body_mut().read_up_to(limit).await {
        Read::Whole(body) => Ok((Answer { reply: reply.map(|_| body.clone().into()), is_whole: true }, body)),
        Read::Beginning(_) => {
            Err(Failure::unknown(Code::BadReply, format!("the app's reply has more than {limit} bytes")))
        }
        Read::CutOff => Err(cut_off()),
    }
}
