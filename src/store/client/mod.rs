//! The store's client. It finds the leader and sends it a command or query, from any node, within a bounded time.

pub mod backlog;
pub mod connection;
mod notices;
mod watcher;
pub mod writes;

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures_util::FutureExt;
use rand::seq::SliceRandom;
use tokio::sync::{Semaphore, watch};

use super::StoreError;
use super::cluster::problems;
use super::peers::Peers;
use super::raft::current::CurrentReplica;
use super::raft::server::Server;
use super::raft::wire::{ClientRequest, ClientResponse, Lane, Read, Shape};
use connection::Connection;

use crate::runtime::{self, HashMap, Instant, select, sleep, timeout, timeout_at};

/// How long a request waits for the store to have a leader. It is long enough to span an election.
pub const LEADER_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a write keeps waiting while a leader is responding. A write that times out has an unknown outcome.
pub const COMMIT_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause between two rounds of looking for the leader.
const ROUND_PAUSE: Duration = Duration::from_millis(25);
/// The store counts as working for this long after a response from a leader. Session renewals bring a response four
/// times a second.
const WORKING_AFTER_RESPONSE: Duration = Duration::from_millis(1500);
/// The limit on concurrent reads for each kind of query. A flood of one kind then delays no other kind, and its
/// responses take bounded memory.
const MAX_READS: usize = 64;
/// The limit on concurrent long polls for each kind of query.
const MAX_LONG_POLLS: usize = 4096;
/// How long a read waits for a permit when its kind of query is at the limit.
const READ_QUEUE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Client {
    peers: Arc<Peers>,
    /// This node's own server, which is called without a link.
    server: Arc<Server>,
    current: Arc<CurrentReplica>,
    /// The member that last responded as the leader. It is cleared when a request to that member fails.
    leader: watch::Sender<Option<String>>,
    state: Mutex<ClientState>,
}

#[derive(Default)]
struct ClientState {
    /// The store's members, as a leader last reported them.
    shape: Option<Shape>,
    /// When a leader last responded.
    last_response: Option<Instant>,
    /// The open connections, by member name and lane.
    connections: HashMap<(String, Lane), Connection>,
    /// The semaphores that limit concurrent reads, by the query's name and by whether the read is a long poll.
    read_permits: HashMap<(&'static str, bool), Arc<Semaphore>>,
}

impl Client {
    pub fn new(peers: Arc<Peers>, server: Arc<Server>, current: Arc<CurrentReplica>) -> Self {
        Self { peers, server, current, leader: watch::Sender::default(), state: Mutex::default() }
    }

    /// Says why the store may not answer, and what to do about it.
    pub fn unavailable_reason(&self) -> String {
        problems::unavailable_reason(&self.peers, self.shape(), &self.current)
    }

    pub fn shape(&self) -> Option<Shape> {
        self.state().shape.clone()
    }

    pub fn leader(&self) -> Option<String> {
        self.leader.borrow().clone()
    }

    /// Whether a leader has responded to this node recently.
    pub fn is_store_working(&self) -> bool {
        self.state().last_response.is_some_and(|at| at.elapsed() < WORKING_AFTER_RESPONSE)
    }

    fn state(&self) -> MutexGuard<'_, ClientState> {
        self.state.lock().expect("no holder panics")
    }

    fn note_leader(&self, name: &str) {
        self.state().last_response = Some(Instant::now());
        if self.leader.borrow().as_deref() != Some(name) {
            self.leader.send_replace(Some(name.into()));
        }
    }

    /// Sends a read to the leader, once a permit for the query `name` is free.
    pub(super) async fn read(
        &self,
        name: &'static str,
        read: Read,
        attempt_timeout: Duration,
        since: Instant,
    ) -> Result<ClientResponse, StoreError> {
        let is_long_poll = !read.wait.is_zero();
        let new_permits = || Semaphore::new(if is_long_poll { MAX_LONG_POLLS } else { MAX_READS }).into();
        let permits =
            self.state().read_permits.entry((name, is_long_poll)).or_insert_with(new_permits).clone();
        let _permit =
            timeout_at(since + READ_QUEUE_TIMEOUT, permits.acquire()).await.map_err(|_| self.refusal())?;
        self.send_to_leader(&ClientRequest::Read(read), attempt_timeout, since).await
    }

    /// The error for work that has waited too long on this node, and was never sent.
    pub(super) fn refusal(&self) -> StoreError {
        if self.is_store_working() {
            StoreError::Busy
        } else {
            StoreError::Unavailable(self.unavailable_reason())
        }
    }

    /// Finds the leader and sends it `request`. Follows redirects and retries until a deadline.
    ///
    /// `attempt_timeout` limits the wait for each node, because a frozen leader never answers that it has been deposed.
    /// `since` is when the caller began to wait.
    pub(super) async fn send_to_leader(
        &self,
        request: &ClientRequest,
        attempt_timeout: Duration,
        since: Instant,
    ) -> Result<ClientResponse, StoreError> {
        let first_try = Instant::now();
        let deadline = || match request {
            ClientRequest::Write(_) if self.is_store_working() => first_try + COMMIT_TIMEOUT,
            _ => since + LEADER_TIMEOUT,
        };
        let mut is_first_try = true;
        while self.peers.store_id() != 0 && Instant::now() < deadline() {
            let mut candidates = self.leader().map_or_else(|| self.likely_leaders(), |known| vec![known]);
            let mut tried = Vec::new();
            while let Some(name) = candidates.pop().filter(|_| Instant::now() < deadline()) {
                if tried.contains(&name) {
                    continue;
                }
                let was_first_try = std::mem::take(&mut is_first_try);
                let mut leader = self.leader.subscribe();
                let response = select! {
                    biased;
                    response = self.try_member(&name, request, attempt_timeout, &deadline) => response,
                    _ = leader.wait_for(|leader| leader.as_ref().is_some_and(|leader| *leader != name)) => break,
                };
                match response {
                    // `Busy` promises that nothing was stored, but an earlier attempt may have reached a log. So retry.
                    Some(ClientResponse::Refused(StoreError::Busy)) if !was_first_try => break,
                    Some(ClientResponse::Refused(error)) => return Err(error),
                    Some(ClientResponse::NotLeader { hint }) => candidates.extend(hint),
                    Some(ClientResponse::Pending) => break,
                    Some(response) => return Ok(self.learn_from(&name, response)),
                    None => {}
                }
                self.leader.send_if_modified(|leader| leader.take_if(|leader| *leader == name).is_some());
                tried.push(name);
                if candidates.is_empty() && tried.len() == 1 {
                    candidates = self.likely_leaders();
                }
            }
            sleep(ROUND_PAUSE).await;
        }
        Err(StoreError::Unavailable(if self.is_store_working() {
            "its leader did not finish this in time; the voters' disks or the network may be slow".into()
        } else {
            self.unavailable_reason()
        }))
    }

    /// Sends `request` to one member. While a write is pending there, polls for its outcome instead of resending it.
    /// Returns `None` if the connection fails or times out.
    async fn try_member(
        &self,
        name: &str,
        request: &ClientRequest,
        attempt_timeout: Duration,
        deadline: &impl Fn() -> Instant,
    ) -> Option<ClientResponse> {
        let exchange = async |request: &ClientRequest| {
            let limit =
                attempt_timeout.min(deadline().saturating_duration_since(Instant::now())) + request.wait();
            let response = timeout(limit, self.send_to(name, request)).await;
            response
                .inspect_err(|_| drop(self.state().connections.remove(&(name.into(), request.lane()))))
                .ok()?
                .ok()
        };
        let mut response = exchange(request).await?;
        while let (ClientResponse::Pending, ClientRequest::Write(write)) = (&response, request)
            && Instant::now() < deadline()
        {
            response = exchange(&ClientRequest::Outcome { sender: write.sender, lane: write.lane }).await?;
        }
        Some(response)
    }

    /// Records the leader's name, and the store's shape if the response carries it.
    fn learn_from(&self, leader: &str, mut response: ClientResponse) -> ClientResponse {
        if let ClientResponse::Done { shape: shape @ Some(_), .. } = &mut response {
            self.state().shape = shape.take();
        }
        // An unconfirmed response may come from a leader that does not know that it has been deposed.
        if !matches!(response, ClientResponse::Unconfirmed(_)) {
            self.note_leader(leader);
        }
        response
    }

    /// The live voters that gossip knows of, from worst to best, because the caller pops from the end.
    fn likely_leaders(&self) -> Vec<String> {
        let mut voters: Vec<_> = self
            .peers
            .view()
            .members
            .iter()
            .filter(|member| member.profile.store.is_voter && member.state.is_live())
            .cloned()
            .collect();
        voters.shuffle(&mut runtime::rng());
        voters.sort_by_key(|member| {
            let is_healthy = !member.profile.store.is_disk_slow && !member.profile.is_stuck;
            (std::cmp::Reverse(member.state), is_healthy, member.name == self.peers.me)
        });
        voters.iter().map(|member| member.name.to_string()).collect()
    }

    /// Sends `request` to the member `name` once, with no timeout. A request to this node itself uses no connection.
    pub(super) async fn send_to(&self, name: &str, request: &ClientRequest) -> io::Result<ClientResponse> {
        if name == self.peers.me.as_str() {
            return Ok(self.server.respond(request.clone()).boxed().await);
        }
        let response = {
            let connections = &mut self.state().connections;
            connections.retain(|_, connection| !connection.is_broken());
            let slot = connections.entry((name.into(), request.lane()));
            slot.or_insert_with(|| Connection::open(self.peers.clone(), name.into())).send(request.clone())
        };
        response.await.map_err(io::Error::other)
    }
}
