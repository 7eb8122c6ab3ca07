//! Gets a command or query to the store's leader, from any node, within a bounded time.

pub mod backlog;
pub mod connection;
mod notices;
pub mod writes;

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures_util::FutureExt;
use rand::seq::SliceRandom;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::StoreError;
use super::cluster::problems;
use super::peers::Peers;
use super::raft::current::CurrentReplica;
use super::raft::server::Server;
use super::raft::wire::{ClientRequest, ClientResponse, Lane, Read, Shape};
use connection::Connection;

/// How long a request waits for the store to have a leader. It is long enough to span an election.
pub const LEADER_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a write goes on waiting while a leader answers. A write that is given up has an unknown outcome.
pub const COMMIT_TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(25);
/// The store counts as working for this long after a leader's answer. Renewals bring one four times a second.
const ANSWER_COUNTS_FOR: Duration = Duration::from_millis(1500);
/// For each kind of query, so that a flood of one kind delays no other and its answers take bounded memory.
const MAX_READS: usize = 64;
const MAX_LONG_POLLS: usize = 4096;
/// How long a read waits for one of those places.
const READ_QUEUE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Client {
    peers: Arc<Peers>,
    /// This node's own server, which is called without a link.
    server: Arc<Server>,
    current: Arc<CurrentReplica>,
    /// The member that last answered as the leader, until it fails to.
    leader: watch::Sender<Option<String>>,
    memory: Mutex<ClientState>,
}

#[derive(Default)]
struct ClientState {
    shape: Option<Shape>,
    last_answer: Option<Instant>,
    /// By member and lane.
    lines: HashMap<(String, Lane), Connection>,
    /// By the query's name, and by whether the read is a long poll.
    read_places: HashMap<(&'static str, bool), Arc<Semaphore>>,
}

impl Client {
    pub fn new(peers: Arc<Peers>, server: Arc<Server>, current: Arc<CurrentReplica>) -> Self {
        Self { peers, server, current, leader: watch::Sender::default(), memory: Mutex::default() }
    }

    /// Says why the store may not answer, and what to do about it.
    pub fn unavailable_reason(&self) -> String {
        problems::unavailable_reason(&self.peers, self.shape(), &self.current)
    }

    pub fn shape(&self) -> Option<Shape> {
        self.memory().shape.clone()
    }

    pub fn leader(&self) -> Option<String> {
        self.leader.borrow().clone()
    }

    pub fn is_store_working(&self) -> bool {
        self.memory().last_answer.is_some_and(|at| at.elapsed() < ANSWER_COUNTS_FOR)
    }

    fn memory(&self) -> MutexGuard<'_, ClientState> {
        self.memory.lock().expect("no holder panics")
    }

    fn note_leader(&self, name: &str) {
        self.memory().last_answer = Some(Instant::now());
        if self.leader.borrow().as_deref() != Some(name) {
            self.leader.send_replace(Some(name.into()));
        }
    }

    pub(super) async fn read(
        &self,
        name: &'static str,
        read: Read,
        per_try: Duration,
        since: Instant,
    ) -> Result<ClientResponse, StoreError> {
        let is_long_poll = !read.wait.is_zero();
        let new_places = || Semaphore::new(if is_long_poll { MAX_LONG_POLLS } else { MAX_READS }).into();
        let places = self.memory().read_places.entry((name, is_long_poll)).or_insert_with(new_places).clone();
        let _place =
            timeout_at(since + READ_QUEUE_TIMEOUT, places.acquire()).await.map_err(|_| self.refusal())?;
        self.ask_leader(&ClientRequest::Read(read), per_try, since).await
    }

    /// The error for work that has waited too long on this node, and was never sent.
    pub(super) fn refusal(&self) -> StoreError {
        if self.is_store_working() {
            StoreError::Busy
        } else {
            StoreError::Unavailable(self.unavailable_reason())
        }
    }

    /// `per_try` is how long one node may take, since a frozen leader never says that it is not one. `since` is when
    /// the caller began to wait.
    pub(super) async fn ask_leader(
        &self,
        ask: &ClientRequest,
        per_try: Duration,
        since: Instant,
    ) -> Result<ClientResponse, StoreError> {
        let first_try = Instant::now();
        let deadline = || match ask {
            ClientRequest::Write(_) if self.is_store_working() => first_try + COMMIT_TIMEOUT,
            _ => since + LEADER_TIMEOUT,
        };
        let mut is_first_try = true;
        while self.peers.store_id() != 0 && Instant::now() < deadline() {
            let mut to_ask = self.leader().map_or_else(|| self.likely_leaders(), |known| vec![known]);
            let mut asked = Vec::new();
            while let Some(name) = to_ask.pop().filter(|_| Instant::now() < deadline()) {
                if asked.contains(&name) {
                    continue;
                }
                let was_first_try = std::mem::take(&mut is_first_try);
                let mut leader = self.leader.subscribe();
                let response = tokio::select! {
                    biased;
                    response = self.try_member(&name, ask, per_try, &deadline) => response,
                    _ = leader.wait_for(|leader| leader.as_ref().is_some_and(|leader| *leader != name)) => break,
                };
                match response {
                    // An earlier try may have reached a log, so a refusal would no longer prove that nothing is stored.
                    Some(ClientResponse::Refused(StoreError::Busy)) if !was_first_try => break,
                    Some(ClientResponse::Refused(error)) => return Err(error),
                    Some(ClientResponse::NotLeader { hint }) => to_ask.extend(hint),
                    Some(ClientResponse::Pending) => break,
                    Some(response) => return Ok(self.learn_from(&name, response)),
                    None => {}
                }
                self.leader.send_if_modified(|leader| leader.take_if(|leader| *leader == name).is_some());
                asked.push(name);
                if to_ask.is_empty() && asked.len() == 1 {
                    to_ask = self.likely_leaders();
                }
            }
            sleep(PAUSE).await;
        }
        Err(StoreError::Unavailable(if self.is_store_working() {
            "its leader did not finish this in time; the voters' disks or the network may be slow".into()
        } else {
            self.unavailable_reason()
        }))
    }

    /// Asks one member. While a write is pending there, it asks for the outcome and does not send the write again.
    async fn try_member(
        &self,
        name: &str,
        ask: &ClientRequest,
        per_try: Duration,
        deadline: &impl Fn() -> Instant,
    ) -> Option<ClientResponse> {
        let exchange = async |ask: &ClientRequest| {
            let limit = per_try.min(deadline().saturating_duration_since(Instant::now())) + ask.wait();
            let response = timeout(limit, self.ask(name, ask)).await;
            response.inspect_err(|_| drop(self.memory().lines.remove(&(name.into(), ask.lane())))).ok()?.ok()
        };
        let mut response = exchange(ask).await?;
        while let (ClientResponse::Pending, ClientRequest::Write(write)) = (&response, ask)
            && Instant::now() < deadline()
        {
            response = exchange(&ClientRequest::Outcome { sender: write.sender, lane: write.lane }).await?;
        }
        Some(response)
    }

    fn learn_from(&self, leader: &str, mut response: ClientResponse) -> ClientResponse {
        if let ClientResponse::Done { shape: shape @ Some(_), .. } = &mut response {
            self.memory().shape = shape.take();
        }
        // A leader that has been deposed may not know it.
        if !matches!(response, ClientResponse::Unconfirmed(_)) {
            self.note_leader(leader);
        }
        response
    }

    /// The voters that gossip knows of, the likeliest last.
    fn likely_leaders(&self) -> Vec<String> {
        let mut voters: Vec<_> = self
            .peers
            .view()
            .members
            .iter()
            .filter(|member| member.profile.store.is_voter && member.state.is_live())
            .cloned()
            .collect();
        voters.shuffle(&mut rand::rng());
        voters.sort_by_key(|member| {
            let is_sound = !member.profile.store.is_disk_slow && !member.profile.is_stuck;
            (std::cmp::Reverse(member.state), is_sound, member.name == self.peers.me)
        });
        voters.iter().map(|member| member.name.to_string()).collect()
    }

    pub(super) async fn ask(&self, name: &str, ask: &ClientRequest) -> io::Result<ClientResponse> {
        if name == self.peers.me.as_str() {
            return Ok(self.server.respond(ask.clone()).boxed().await);
        }
        let response = {
            let lines = &mut self.memory().lines;
            lines.retain(|_, line| !line.is_broken());
            let line = lines.entry((name.into(), ask.lane()));
            line.or_insert_with(|| Connection::open(self.peers.clone(), name.into())).ask(ask.clone())
        };
        response.await.map_err(io::Error::other)
    }
}
