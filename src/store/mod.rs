//! One Raft group, for what must never be lost or doubled. It replicates any [`Command`].
//!
//! - A write is acknowledged only once a majority has synced it, and applies once however often it is resent.
//! - A read is linearizable.
//! - Without a majority, both fail within a bounded time.
//!
//! Three or five nodes hold replicas, and every node is a client. All of it runs on one thread that
//! users' requests never share.

mod backup;
mod bulk;
mod chunks;
mod client;
mod directory;
mod disk;
mod file;
mod founding;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod journal;
mod layers;
mod leader;
mod line;
mod log;
mod machine;
mod network;
mod notices;
mod records;
mod replica;
mod restore;
mod rows;
#[cfg(test)]
mod sandbox;
mod serve;
mod state;
#[cfg(test)]
mod tests;
mod timers;
mod upgrade;
mod upkeep;
mod voters;
mod wire;

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
pub use backup::verify as verify_backup;
pub use directory::DataDirectory;
pub use machine::{Command, Halt, Machines, Query, Reign, Stamp, Verdict, refusable};
pub use notices::notify;
pub use restore::{Heir, restore};
pub use rows::{Hex, Rows, RowsMut, Table, decode, encode};
#[cfg(test)]
pub use sandbox::Sandbox;
use serde::de::DeserializeOwned;
pub use timers::{cancel_timer, set_timer};
use tokio_util::task::AbortOnDropHandle;

use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;
use wire::{Ask, Read, Told};
pub use wire::{Retirement, Shape};

use crate::config::{self, Config, Name};
use crate::gossip::{Membership, View};
use crate::peer::{Links, Purpose, Stream};
use crate::problem::{Code, Problem};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A read writes nothing, so a leader that takes longer is passed over.
const READ_TIMEOUT: Duration = Duration::from_secs(1);
const URGENT_READ_TIMEOUT: Duration = Duration::from_millis(500);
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
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Unavailable(_) => Code::StoreUnavailable,
            StoreError::DiskLow(_) => Code::DiskFull,
            StoreError::Refused(_) => Code::Conflict,
        }
        .because(error.to_string())
    }
}

#[derive(Clone)]
pub struct Store {
    context: Arc<Context>,
    writes: mpsc::UnboundedSender<client::Write>,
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
    directory: Option<Mutex<DataDirectory>>,
    replica: ArcSwapOption<replica::Replica>,
    /// What last stopped this node's replica, until it votes again.
    replica_trouble: ArcSwapOption<String>,
    founders_seen: Mutex<(founding::Founders, Instant)>,
    client: client::Client,
}

impl Store {
    pub fn start(
        me: &Name,
        config: &Config,
        directory: Option<DataDirectory>,
        mut machines: Machines,
        membership: Membership,
        links: Arc<Links>,
        thread: Handle,
    ) -> Self {
        notices::register(&mut machines);
        let context = Arc::new(Context {
            me: me.clone(),
            expect: config.expect.unwrap_or(0),
            has_seeds: !config.join.is_empty(),
            settings: config.store,
            machines: machines.into(),
            view: membership.view(),
            membership,
            links,
            directory: directory.map(Mutex::new),
            replica: ArcSwapOption::empty(),
            replica_trouble: ArcSwapOption::empty(),
            founders_seen: Mutex::new((Vec::new(), Instant::now())),
            client: client::Client::default(),
        });
        if context.directory.is_some() {
            thread.spawn(context.clone().keep_replica());
        }
        let (writes, queue) = mpsc::unbounded_channel();
        thread.spawn(context.clone().send_writes(queue));
        Self { context, writes, thread }
    }

    /// The command is on its way before this is awaited, and goes on if the future is dropped. Commands
    /// of one process apply in the order given.
    pub fn write<C: Command>(
        &self,
        command: &C,
    ) -> impl Future<Output = Result<C::Reply, StoreError>> + use<C> {
        let (command, (reply, replied)) = (records::Order::of(command), oneshot::channel());
        let _ = self.writes.send(client::Write { command, since: tokio::time::Instant::now(), reply });
        async { decode(&replied.await.map_err(unavailable)??).map_err(unavailable) }
    }

    /// Tries for as long as the store is unavailable. Applying the command twice must be harmless.
    pub async fn insist<C: Command>(&self, command: &C) -> Result<C::Reply, StoreError> {
        loop {
            match self.write(command).await {
                Err(StoreError::Unavailable(_)) => {}
                result => return result,
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    pub fn read<Q: Query>(&self, query: &Q) -> impl Future<Output = Result<Q::Answer, StoreError>> + use<Q> {
        self.read_news(query, Duration::ZERO)
    }

    /// First waits, for at most `wait` or [`LONG_POLL`], while the query [awaits](Query::awaits) something.
    pub fn read_news<Q: Query>(
        &self,
        query: &Q,
        wait: Duration,
    ) -> impl Future<Output = Result<Q::Answer, StoreError>> + use<Q> {
        let read = Read {
            name: Q::NAME.into(),
            query: encode(query),
            wait: wait.min(LONG_POLL),
            may_be_stale: Q::MAY_BE_STALE,
            is_urgent: Q::IS_URGENT,
        };
        self.ask(Ask::Read(read), if Q::IS_URGENT { URGENT_READ_TIMEOUT } else { READ_TIMEOUT })
    }

    /// Like [`Self::read_news`], but tries for as long as the store is unavailable.
    pub async fn await_news<Q: Query>(&self, query: &Q) -> Q::Answer {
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
            if let Ok(answer) = self.read_news(query, wait).await {
                return answer;
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// Returns whether the member was a voter.
    pub async fn retire(&self, name: &str, step: Retirement) -> Result<bool, StoreError> {
        self.ask(Ask::Retire { name: name.into(), step }, Duration::from_secs(2)).await
    }

    /// Passes on the store's leadership, if this node has it.
    pub async fn hand_over(&self) {
        if let Some(replica) = self.context.replica.load_full() {
            let _ = self.thread.spawn(async move { replica.hand_over().await }).await;
        }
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
        self.context.directory().and_then(|directory| directory.free_bytes()).ok()
    }

    /// Why the store may not answer, and what to do.
    pub fn trouble(&self) -> String {
        self.context.trouble()
    }

    /// Serves a link that another node opened for the store. Call it on [`Self::thread`].
    pub async fn serve(&self, link: Stream) {
        let _ = self.context.clone().serve(link).await;
    }

    fn ask<T: DeserializeOwned>(
        &self,
        ask: Ask,
        per_try: Duration,
    ) -> impl Future<Output = Result<T, StoreError>> + use<T> {
        let (context, now) = (self.context.clone(), tokio::time::Instant::now());
        let asking = AbortOnDropHandle::new(
            self.thread.spawn(async move { context.ask_leader(&ask, per_try, now).await }),
        );
        async {
            match asking.await.map_err(unavailable)?? {
                Told::Done { value, .. } => decode(&value).map_err(unavailable),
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

    fn directory(&self) -> io::Result<MutexGuard<'_, DataDirectory>> {
        Ok(self.directory.as_ref().ok_or(io::ErrorKind::NotFound)?.lock().expect("no holder panics"))
    }

    fn is_disk_low(&self) -> bool {
        self.directory()
            .and_then(|directory| directory.free_bytes())
            .is_ok_and(|free| free < self.settings.min_free as u64)
    }

    async fn connect(&self, name: &str) -> io::Result<Stream> {
        let member = self.view.borrow().members.iter().find(|member| member.name.as_str() == name).cloned();
        let member = member.ok_or_else(|| io::Error::other(format!("{name} has not been seen")))?;
        timeout(CONNECT_TIMEOUT, self.links.open(member.profile.peer, Some(&member.name), Purpose::Store))
            .await?
            .map_err(io::Error::other)
    }

    fn trouble(&self) -> String {
        if self.store_id() == 0 {
            let missing = self
                .founders()
                .err()
                .unwrap_or_else(|| "the founders have yet to agree; see `ringway status` on each".into());
            return format!("it has not been founded, because {missing}");
        }
        let view = self.view.borrow();
        let live =
            view.members.iter().filter(|member| member.state.is_live() && member.profile.store.is_voter);
        let live: Vec<_> = live.map(|member| member.name.as_str()).collect();
        let own =
            self.replica_trouble.load().as_ref().map(|trouble| format!(". {trouble}")).unwrap_or_default();
        let all = self.client.shape().map(|shape| format!(" of {:?}", shape.voters)).unwrap_or_default();
        format!(
            "no leader answers, and this node sees the voters {live:?}{all}; most of the voters must be running and reachable{own}"
        )
    }
}

fn unavailable(cause: impl std::fmt::Display) -> StoreError {
    StoreError::Unavailable(cause.to_string())
}
