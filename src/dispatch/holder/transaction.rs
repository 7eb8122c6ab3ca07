//! What a turn needs from the feature that keeps actors' state, so that the turn can be one transaction.

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::Response;

use crate::idempotency::TurnOutcome;
use crate::mailbox::{Actor, Turn};
use crate::proxy::Reply;
use crate::ring::Position;

pub trait Transactions: Send + Sync {
    /// Lets the app make saves that name this turn, which are held until the turn ends.
    fn open(&self, actor: &Actor, turn: Turn);

    /// Refuses further saves in the actor's running turn, and returns the save that the turn holds. Dropping that save
    /// discards it.
    fn close(&self, actor: &Actor) -> Option<Box<dyn HeldSave>>;

    /// Stops answering reads of this key from memory, because its state is about to be written outside a turn.
    fn stop_caching(&self, key: Position);
}

pub trait HeldSave: Send {
    /// Stores the save and its companion, both or neither.
    fn commit(self: Box<Self>, companion: Companion) -> BoxFuture<'static, Result<(), CommitError>>;
}

/// What is committed together with a turn's save.
pub enum Companion {
    Nothing,
    /// The reply to a request that has an `Idempotency-Key`.
    Reply(TurnOutcome),
    /// The acknowledgement of a batch from a durable mailbox.
    Batch {
        key: String,
        seqs: Vec<u64>,
    },
}

pub enum CommitError {
    /// Nothing was stored, for this reason.
    Refused(String),
    /// The store did not answer, for this reason. The future says whether the save was committed, as soon as that can no
    /// longer change.
    InDoubt(String, BoxFuture<'static, bool>),
}

/// A batch from a durable mailbox, which is acknowledged in one step with its turn's save.
pub struct MailboxBatch {
    /// The batch's key in the store.
    pub key: String,
    pub seqs: Vec<u64>,
    /// The size of the largest reply that can acknowledge the batch.
    pub max_reply_size: usize,
    /// Whether a successful reply with this body acknowledges every event.
    pub is_accepted: Box<AcceptsFn>,
}

type AcceptsFn = dyn Fn(&Response<Reply>, &Bytes) -> bool + Send + Sync;

/// What became of a turn's held save. A reply has this extension if its turn held one.
#[derive(Clone, Copy, PartialEq)]
pub enum SaveOutcome {
    Committed,
    Discarded,
}
