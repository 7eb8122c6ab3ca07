//! One Raft group, for what must never be lost or doubled. It replicates any [`Machine`].
//!
//! - A write is acknowledged only once a majority has synced it, and applies once however often it is resent.
//! - A read is linearizable.
//! - Without a majority, both fail within a bounded time.
//!
//! Three or five nodes hold replicas, and every node is a client. All of it runs on one thread that
//! users' requests never share.

mod client;
mod directory;
mod disk;
mod founding;
mod leader;
mod log;
mod machine;
mod network;
mod records;
mod replica;
mod serve;
mod state;
#[cfg(test)]
mod tests;
mod voters;
mod wire;

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
pub use directory::DataDirectory;
pub use machine::{Machine, Machines, Reign, Rows, RowsMut, Stamp, Table};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::timeout;
use wire::Ask;
pub use wire::{Retirement, Shape};

use crate::config::{self, Config, Name};
use crate::gossip::{Membership, View};
use crate::peer::{Links, Purpose, Stream};
use crate::problem::{Code, Problem};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A read writes nothing, so a leader that takes longer is passed over.
const READ_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, thiserror::Error)]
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
    pub thread: Handle,
}

/// What the client, the replica and the links between them share.
pub struct Context {
    me: Name,
    expect: u32,
    has_seeds: bool,
    settings: config::Store,
    machines: Machines,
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
            machines,
            view: membership.view(),
            membership,
            links,
            directory: directory.map(Mutex::new),
            replica: ArcSwapOption::empty(),
            replica_trouble: ArcSwapOption::empty(),
            founders_seen: Mutex::new((Vec::new(), Instant::now())),
            client: client::Client::new(),
        });
        if context.directory.is_some() {
            thread.spawn(context.clone().keep_replica());
        }
        Self { context, thread }
    }

    pub async fn write<M: Machine>(&self, command: M::Command) -> Result<M::Reply, StoreError> {
        let (context, command) = (self.context.clone(), json(&command));
        Ok(self.run(async move { context.write(M::NAME, command).await }).await?.0)
    }

    pub async fn read<M: Machine>(&self, query: M::Query) -> Result<M::Answer, StoreError> {
        Ok(self.read_after::<M>(query, None).await?.0)
    }

    /// Also gives the machine's version. With one as `after`, it first waits a moment for a later one.
    pub async fn read_after<M: Machine>(
        &self,
        query: M::Query,
        after: Option<u64>,
    ) -> Result<(M::Answer, u64), StoreError> {
        let (context, ask) =
            (self.context.clone(), Ask::Read { machine: M::NAME.into(), query: json(&query), after });
        let per_try = READ_TIMEOUT + after.map_or(Duration::ZERO, |_| leader::LONG_POLL);
        self.run(async move { context.ask_leader(&ask, per_try).await }).await
    }

    /// Returns whether the member was a voter.
    pub async fn retire(&self, name: &str, step: Retirement) -> Result<bool, StoreError> {
        let (context, ask) = (self.context.clone(), Ask::Retire { name: name.into(), step });
        Ok(self.run(async move { context.ask_leader(&ask, Duration::from_secs(2)).await }).await?.0)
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

    /// Why the store may not answer, and what to do.
    pub fn trouble(&self) -> String {
        self.context.trouble()
    }

    /// Serves a link that another node opened for the store. Call it on [`Self::thread`].
    pub async fn serve(&self, link: Stream) {
        let _ = self.context.clone().serve(link).await;
    }

    /// The work goes on if the caller goes away, so that a command is never left half sent.
    async fn run<T: DeserializeOwned>(
        &self,
        work: impl Future<Output = Result<(Value, u64), StoreError>> + Send + 'static,
    ) -> Result<(T, u64), StoreError> {
        let unavailable = |error: &dyn std::fmt::Display| StoreError::Unavailable(error.to_string());
        let (value, version) = self.thread.spawn(work).await.map_err(|error| unavailable(&error))??;
        Ok((serde_json::from_value(value).map_err(|error| unavailable(&error))?, version))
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

fn json(value: &impl serde::Serialize) -> Value {
    serde_json::to_value(value).expect("commands and queries are plain data")
}
