//! The store: one Raft group that holds the data which must never be lost or doubled. It replicates any [`Command`].
//!
//! - A write is acknowledged only once a majority has synced it, and applies once however often it is resent.
//! - A read is linearizable.
//! - Without a majority, reads and writes fail within a bounded time.
//!
//! Three or five nodes hold replicas, and every node is a client. The store runs on a thread of its own, which serves
//! no user's request.

mod backup;
mod client;
mod cluster;
mod disk;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
#[cfg(test)]
pub mod inspect;
mod machine;
mod migrate;
mod peers;
mod raft;
mod registry;
mod start;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

pub use backup::restore::{RestoreTarget, restore};
pub use backup::verify as verify_backup;
pub use disk::directory::DataDirectory;
pub use machine::notices::notify;
pub(crate) use machine::register_commands;
pub use machine::rows::{Hex, Rows, RowsMut, Table, decode, encode};
#[cfg(test)]
pub use machine::sandbox::Sandbox;
pub use machine::timers::{cancel_timer, set_timer};
pub use machine::watch::Watched;
pub use machine::{ApplyContext, ApplyError, Command, CommandResult, Query, Registered, refusable};
pub use registry::{LeaderTerm, Machines};
use serde::de::DeserializeOwned;

use raft::wire::{ClientRequest, ClientResponse, Read};
pub use raft::wire::{Retirement, Shape};

use self::client::Client;
use self::disk::volume::Volume;
use self::peers::Peers;
use self::raft::current::CurrentReplica;
use self::raft::server::Server;
use crate::peer::Stream;
use crate::problem::{Code, Problem};
use crate::runtime::{self, AbortOnDropHandle, Handle, timeout};

/// How long one node may take to answer a read before the client tries another. A read is always safe to repeat.
const READ_TIMEOUT: Duration = Duration::from_secs(1);
const URGENT_READ_TIMEOUT: Duration = Duration::from_millis(500);
/// Ends a caller's wait if the store's thread is stuck. Every wait on that thread has a shorter limit of its own.
const THREAD_TIMEOUT: Duration = Duration::from_secs(20);
/// The longest that one read waits for its result to change.
pub const LONG_POLL: Duration = Duration::from_secs(10);
/// The pause between attempts, for requests that are retried until they succeed.
pub const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum StoreError {
    /// No leader answered in time. The outcome of a write is unknown, so the write may still take effect.
    #[error("the store is unavailable: {0}")]
    Unavailable(String),
    /// The named voter has too little free space. Nothing was changed.
    #[error("{0} is low on disk space, so the store takes no new data; free some there")]
    DiskLow(String),
    /// The leader rejected the request, for the given reason. Nothing was changed.
    #[error("{0}")]
    Refused(String),
    /// The store is overloaded, and the request never reached the log. Nothing was changed.
    #[error(
        "the store has more work of this kind than it can take just now; nothing was stored, so try again"
    )]
    Busy,
    /// The named command or query failed because of a bug. Nothing was changed.
    #[error("the store failed at {0}; nothing was stored, and this is a bug in Ringway")]
    Failed(String),
}

impl StoreError {
    /// Whether the same request may succeed in a moment.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::Busy)
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Unavailable(_) => Code::StoreUnavailable,
            StoreError::DiskLow(_) => Code::DiskFull,
            StoreError::Refused(_) => Code::Conflict,
            StoreError::Busy => Code::Busy,
            StoreError::Failed(_) => Code::InternalError,
        }
        .because(error.to_string())
    }
}

/// A handle on this node's part of the store, through which every feature reads and writes.
#[derive(Clone)]
pub struct Store {
    peers: Arc<Peers>,
    volume: Arc<Volume>,
    current: Arc<CurrentReplica>,
    server: Arc<Server>,
    client: Arc<Client>,
    writes: client::writes::Writes,
    /// The runtime of the store's thread.
    pub thread: Handle,
}

impl Store {
    /// Replicates a command, and returns its reply.
    ///
    /// The command is submitted before the future is awaited, and dropping the future does not cancel it. Once the
    /// future has completed, even with an error, the command cannot apply after a command that is written later.
    pub fn write<C: Command>(
        &self,
        command: &C,
    ) -> impl Future<Output = Result<C::Reply, StoreError>> + use<C> {
        let replied = self.writes.submit(command);
        async { decode(&unless_stuck(replied).await?.map_err(unavailable)??).map_err(unavailable) }
    }

    /// Retries the write for as long as the store is unavailable or busy. Applying the command twice must be harmless.
    pub async fn write_until_stored<C: Command>(&self, command: &C) -> Result<C::Reply, StoreError> {
        loop {
            match self.write(command).await {
                Err(error) if error.is_transient() => {}
                result => return result,
            }
            runtime::sleep(RETRY_PAUSE).await;
        }
    }

    pub fn read<Q: Query>(&self, query: &Q) -> impl Future<Output = Result<Q::Answer, StoreError>> + use<Q> {
        self.read_or_wait(query, Duration::ZERO)
    }

    /// Answers a query once it no longer [awaits](Query::awaits) a change, or after `wait`. The wait is capped at
    /// [`LONG_POLL`].
    pub fn read_or_wait<Q: Query>(
        &self,
        query: &Q,
        wait: Duration,
    ) -> impl Future<Output = Result<Q::Answer, StoreError>> + use<Q> {
        let read = Read {
            name: Q::NAME.into(),
            query: encode(query),
            wait: wait.min(LONG_POLL),
            is_urgent: Q::IS_URGENT,
        };
        let attempt_timeout = if Q::IS_URGENT { URGENT_READ_TIMEOUT } else { READ_TIMEOUT };
        let client = self.client.clone();
        let now = runtime::Instant::now();
        self.run_request(async move { client.read(Q::NAME, read, attempt_timeout, now).await })
    }

    /// Like [`Self::read_or_wait`], but tries for as long as the store is unavailable.
    pub async fn long_poll<Q: Query>(&self, query: &Q) -> Q::Answer {
        self.keep_reading(query, LONG_POLL).await
    }

    /// Like [`Self::read`], but retries for as long as the store is unavailable.
    pub async fn read_when_available<Q: Query>(&self, query: &Q) -> Q::Answer {
        self.keep_reading(query, Duration::ZERO).await
    }

    async fn keep_reading<Q: Query>(&self, query: &Q, wait: Duration) -> Q::Answer {
        if !self.is_founded() {
            self.until_founded().await;
        }
        loop {
            if let Ok(answer) = self.read_or_wait(query, wait).await {
                return answer;
            }
            runtime::sleep(RETRY_PAUSE).await;
        }
    }

    /// Whether the store exists or is about to be founded. It is false in a cluster that runs without a store.
    pub fn is_expected(&self) -> bool {
        self.is_founded() || self.peers.view().members.iter().any(|member| member.profile.store.expect > 0)
    }

    /// Returns the flag that says whether one of this node's threads is stuck. Such a node does not lead the store.
    pub fn stuck_flag(&self) -> Arc<AtomicBool> {
        self.peers.is_stuck.clone()
    }

    pub fn is_founded(&self) -> bool {
        self.peers.store_id() != 0
    }

    pub async fn until_founded(&self) {
        self.peers.until_store_id(|id| id != 0).await;
    }

    /// The store's leader, voters and learners, as the leader last reported them to this node.
    pub fn shape(&self) -> Option<Shape> {
        self.client.shape()
    }

    /// The free space on the disk that holds this node's data directory, if the node has one.
    pub fn free_bytes(&self) -> Option<u64> {
        self.volume.free_bytes()
    }

    /// Serves a link that another node opened for the store. Call it on [`Self::thread`].
    pub async fn serve(&self, link: Stream) {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof};
        match self.server.serve(link).await {
            Err(error)
                if !matches!(error.kind(), BrokenPipe | ConnectionReset | TimedOut | UnexpectedEof) =>
            {
                tracing::warn!(%error, "closed another node's link to the store");
            }
            _ => {}
        }
    }

    /// Sends a request to the leader, and decodes the value in its response.
    fn request<T: DeserializeOwned>(
        &self,
        request: ClientRequest,
        attempt_timeout: Duration,
    ) -> impl Future<Output = Result<T, StoreError>> + use<T> {
        let client = self.client.clone();
        let now = runtime::Instant::now();
        self.run_request(async move { client.send_to_leader(&request, attempt_timeout, now).await })
    }

    /// Runs `request` on the store's thread, and decodes the value in its response.
    fn run_request<T: DeserializeOwned, F>(
        &self,
        request: F,
    ) -> impl Future<Output = Result<T, StoreError>> + use<T, F>
    where
        F: Future<Output = Result<ClientResponse, StoreError>> + Send + 'static,
    {
        let request = AbortOnDropHandle::new(self.thread.spawn(request));
        async {
            match unless_stuck(request).await?.map_err(unavailable)?? {
                ClientResponse::Done { value, .. } | ClientResponse::Unconfirmed(value) => {
                    decode(&value).map_err(unavailable)
                }
                _ => Err(unavailable("the leader sent an unexpected kind of response")),
            }
        }
    }
}

/// Registers the store's own commands and queries.
pub fn register(machines: &mut Machines) {
    machine::notices::register(machines);
    machine::retired::register(machines);
}

async fn unless_stuck<T>(work_on_store_thread: impl Future<Output = T>) -> Result<T, StoreError> {
    timeout(THREAD_TIMEOUT, work_on_store_thread)
        .await
        .map_err(|_| unavailable("this node's store thread is stuck"))
}

fn unavailable(cause: impl std::fmt::Display) -> StoreError {
    StoreError::Unavailable(cause.to_string())
}
