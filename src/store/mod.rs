//! One Raft group, for what must never be lost or doubled. It replicates any [`Command`].
//!
//! - A write is acknowledged only once a majority has synced it, and applies once however often it is resent.
//! - A read is linearizable.
//! - Without a majority, both fail within a bounded time.
//!
//! Three or five nodes hold replicas, and every node is a client. All of it runs on one thread that
//! users' requests never share.

mod backup;
mod client;
mod cluster;
mod disk;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod machine;
mod migrate;
mod raft;
mod registry;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
pub use backup::restore::{RestoreTarget, restore};
pub use backup::verify as verify_backup;
pub use disk::directory::DataDirectory;
pub use machine::notices::notify;
pub(crate) use machine::register_commands;
pub use machine::rows::{Hex, Rows, RowsMut, Table, decode, encode};
#[cfg(test)]
pub use machine::sandbox::Sandbox;
pub use machine::timers::{cancel_timer, set_timer};
pub use machine::{ApplyContext, ApplyError, Command, CommandResult, Query, Registered, refusable};
pub use registry::{LeaderTerm, Machines};
use serde::de::DeserializeOwned;
use tokio_util::task::AbortOnDropHandle;

use raft::wire::{ClientRequest, ClientResponse, Read};
pub use raft::wire::{Retirement, Shape};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::config;
use crate::config::{Config, Name};
use crate::gossip::{Membership, View};
use crate::peer::{Links, Purpose, Stream};
use crate::problem::{Code, Problem};
use crate::process::spawn_forever;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A read writes nothing, so a leader that takes longer is passed over.
const READ_TIMEOUT: Duration = Duration::from_secs(1);
const URGENT_READ_TIMEOUT: Duration = Duration::from_millis(500);
/// Every wait on the store's thread is bounded well within this. It ends a caller's wait should that thread be stuck.
const THREAD_TIMEOUT: Duration = Duration::from_secs(20);
/// The longest that one read waits for news.
pub const LONG_POLL: Duration = Duration::from_secs(10);
/// Between tries, for work that goes on until the store has it.
pub const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum StoreError {
    /// A write may still take effect.
    #[error("the store is unavailable: {0}")]
    Unavailable(String),
    /// Nothing was changed.
    #[error("{0} is low on disk space, so the store takes no new data; free some there")]
    DiskLow(String),
    /// Nothing was changed.
    #[error("{0}")]
    Refused(String),
    /// Nothing was changed, since the work never reached the log.
    #[error(
        "the store has more work of this kind than it can take just now; nothing was stored, so try again"
    )]
    Busy,
    /// Nothing was changed.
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

#[derive(Clone)]
pub struct Store {
    context: Arc<Context>,
    writes: client::writes::Writes,
    pub thread: Handle,
}

/// What the client, the replica and the links between them share.
pub struct Context {
    me: Name,
    expect: u32,
    has_seeds: bool,
    settings: config::Store,
    machines: Arc<Machines>,
    membership: Membership,
    view: watch::Receiver<View>,
    links: Arc<Links>,
    /// `None` with `--no-store`.
    directory: Option<Arc<DataDirectory>>,
    disk_health: disk::health::DiskHealth,
    /// As it was last measured.
    free_bytes: Mutex<Option<u64>>,
    replica: ArcSwapOption<raft::replica::Replica>,
    /// What last stopped this node's replica, until it votes again.
    replica_trouble: ArcSwapOption<String>,
    founders_seen: Mutex<(cluster::founding::Founders, Instant)>,
    client: client::Client,
}

impl Store {
    pub fn start(
        me: &Name,
        config: &Config,
        directory: Option<DataDirectory>,
        machines: Machines,
        membership: Membership,
        links: Arc<Links>,
        thread: Handle,
    ) -> Self {
        let context = Arc::new(Context {
            me: me.clone(),
            expect: config.expect.unwrap_or(0),
            has_seeds: !config.join.is_empty(),
            settings: config.store,
            machines: machines.into(),
            view: membership.view(),
            membership,
            links,
            directory: directory.map(Arc::new),
            disk_health: Default::default(),
            free_bytes: Mutex::default(),
            replica: ArcSwapOption::empty(),
            replica_trouble: ArcSwapOption::empty(),
            founders_seen: Mutex::new((Vec::new(), Instant::now())),
            client: client::Client::default(),
        });
        if context.directory.is_some() {
            spawn_forever(&thread, "watching the disk", context.clone().watch_disk());
            spawn_forever(&thread, "keeping the replica", context.clone().keep_replica());
            thread.spawn(context.clone().remember_store());
        }
        let store = Self { writes: client::writes::Writes::start(&context, &thread), context, thread };
        spawn_forever(&store.thread, "following this node's retirement", store.clone().follow_retirement());
        store
    }

    /// The command is on its way before this is awaited, and goes on if the future is dropped. Once this has
    /// returned, even with an error, the command cannot apply after one that is written later.
    pub fn write<C: Command>(
        &self,
        command: &C,
    ) -> impl Future<Output = Result<C::Reply, StoreError>> + use<C> {
        let replied = self.writes.submit(command);
        async { decode(&unless_stuck(replied).await?.map_err(unavailable)??).map_err(unavailable) }
    }

    /// Tries for as long as the store is unavailable or busy. Applying the command twice must be harmless.
    pub async fn write_until_stored<C: Command>(&self, command: &C) -> Result<C::Reply, StoreError> {
        loop {
            match self.write(command).await {
                Err(error) if error.is_transient() => {}
                result => return result,
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    pub fn read<Q: Query>(&self, query: &Q) -> impl Future<Output = Result<Q::Answer, StoreError>> + use<Q> {
        self.read_or_wait(query, Duration::ZERO)
    }

    /// First waits, for at most `wait` or [`LONG_POLL`], while the query [awaits](Query::awaits) something.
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
        let per_try = if Q::IS_URGENT { URGENT_READ_TIMEOUT } else { READ_TIMEOUT };
        let (context, now) = (self.context.clone(), tokio::time::Instant::now());
        self.answer_of(async move { context.read(Q::NAME, read, per_try, now).await })
    }

    /// Like [`Self::read_or_wait`], but tries for as long as the store is unavailable.
    pub async fn long_poll<Q: Query>(&self, query: &Q) -> Q::Answer {
        self.keep_reading(query, LONG_POLL).await
    }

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
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// False in a cluster that runs without a store.
    pub fn is_expected(&self) -> bool {
        self.is_founded()
            || self.context.view.borrow().members.iter().any(|member| member.profile.store.expect > 0)
    }

    pub fn is_founded(&self) -> bool {
        self.context.store_id() != 0
    }

    pub async fn until_founded(&self) {
        self.context.until_store_id(|id| id != 0).await;
    }

    pub fn shape(&self) -> Option<Shape> {
        self.context.client.shape()
    }

    /// Of this node's data directory, if it has one.
    pub fn free_bytes(&self) -> Option<u64> {
        self.context.free_bytes()
    }

    /// Serves a link that another node opened for the store. Call it on [`Self::thread`].
    pub async fn serve(&self, link: Stream) {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof};
        match self.context.clone().serve(link).await {
            Err(error)
                if !matches!(error.kind(), BrokenPipe | ConnectionReset | TimedOut | UnexpectedEof) =>
            {
                tracing::warn!(%error, "closed another node's link to the store");
            }
            _ => {}
        }
    }

    fn ask<T: DeserializeOwned>(
        &self,
        ask: ClientRequest,
        per_try: Duration,
    ) -> impl Future<Output = Result<T, StoreError>> + use<T> {
        let (context, now) = (self.context.clone(), tokio::time::Instant::now());
        self.answer_of(async move { context.ask_leader(&ask, per_try, now).await })
    }

    /// Runs `asking` on the store's thread, and decodes the answer.
    fn answer_of<T: DeserializeOwned, F>(
        &self,
        asking: F,
    ) -> impl Future<Output = Result<T, StoreError>> + use<T, F>
    where
        F: Future<Output = Result<ClientResponse, StoreError>> + Send + 'static,
    {
        let asking = AbortOnDropHandle::new(self.thread.spawn(asking));
        async {
            match unless_stuck(asking).await?.map_err(unavailable)?? {
                ClientResponse::Done { value, .. } | ClientResponse::Unconfirmed(value) => {
                    decode(&value).map_err(unavailable)
                }
                _ => Err(unavailable("the leader's answer makes no sense")),
            }
        }
    }
}

impl Context {
    /// 0 while this node knows of no store.
    fn store_id(&self) -> u64 {
        self.view.borrow().me(&self.me).profile.store.id
    }

    async fn until_store_id(&self, is_wanted: impl Fn(u64) -> bool) {
        let _ = self.view.clone().wait_for(|view| is_wanted(view.me(&self.me).profile.store.id)).await;
    }

    /// Works on the data directory from a thread that may block.
    async fn on_directory<T: Send + 'static>(
        &self,
        work: impl FnOnce(&DataDirectory) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let directory = self.directory.clone().ok_or(io::ErrorKind::NotFound)?;
        tokio::task::spawn_blocking(move || work(&directory)).await?
    }

    /// Changes the directory's label. That is quick on a sound disk, so a wait for it counts as a stall.
    async fn relabel(
        &self,
        change: impl FnOnce(&DataDirectory) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let operation = self.disk_health.begin_operation();
        self.on_directory(move |directory| {
            let _until_done = operation;
            change(directory)
        })
        .await
    }

    async fn connect(&self, name: &str) -> io::Result<Stream> {
        let member = self.view.borrow().members.iter().find(|member| member.name.as_str() == name).cloned();
        let member = member.ok_or_else(|| io::Error::other(format!("{name} has not been seen")))?;
        timeout(CONNECT_TIMEOUT, self.links.open(member.profile.peer, Some(&member.name), Purpose::Store))
            .await?
            .map_err(io::Error::other)
    }
}

/// The store's own commands and queries.
pub fn register(machines: &mut Machines) {
    machine::notices::register(machines);
    machine::retired::register(machines);
}

async fn unless_stuck<T>(work_on_store_thread: impl Future<Output = T>) -> Result<T, StoreError> {
    timeout(THREAD_TIMEOUT, work_on_store_thread)
        .await
        .map_err(|_| unavailable("this node's thread for it is stuck"))
}

fn unavailable(cause: impl std::fmt::Display) -> StoreError {
    StoreError::Unavailable(cause.to_string())
}
