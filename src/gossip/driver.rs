//! Runs the [`Swim`] state machine against real sockets and the real clock.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::{mpsc, oneshot, watch};
use tracing::{debug, warn};

use super::swim::{Effect, Input, Swim};
use super::{Contact, Member, Membership, NameTaken, Packet, Profile, View, calls, seeds};
use crate::config::{Config, HostPort, Name};
use crate::peer::{Keys, LinkError, Links, Rejection, Sealer};
use crate::runtime::net::UdpSocket;
use crate::runtime::{self, HashSet, Instant, JoinSet, select, sleep_until};
use crate::telemetry::{Counters, Metrics, Seconds, Throttle};

/// How long a node keeps gossiping after it announces that it is leaving, in case the first packets are lost.
const LEAVE_LINGER: Duration = Duration::from_millis(250);
/// How long this node reports another store after its last contact with a node of that store. Seeds are retried
/// much more often than this, so the report has no gaps while such a seed is running.
const OTHER_STORE_REPORT_TIME: Duration = Duration::from_secs(60);
const MAX_DATAGRAM_SIZE: usize = 2048;

/// A message from the rest of the node to the driver.
pub enum Request {
    /// A packet that another node sent over TCP, and the channel for the reply.
    Call(Packet, oneshot::Sender<Packet>),
    /// An operator drains or undrains a member, which may be this node.
    Drain { member: Contact, is_drained: bool, reply_to: oneshot::Sender<Result<(), LinkError>> },
    /// An input that goes straight to the state machine.
    Input(Input),
    /// The node is stopping. The driver announces that, and exits after [`LEAVE_LINGER`].
    Leave,
}

/// An edit to this node's own profile.
pub type ProfileChange = Box<dyn FnOnce(&mut Profile) + Send>;

/// The owner of the state machine. The driver feeds it inputs, performs its effects and publishes the [`View`].
pub struct Driver {
    swim: Swim,
    /// Seals outgoing datagrams, and opens incoming datagrams.
    sealer: Sealer,
    links: Arc<Links>,
    seeds: Vec<HostPort>,
    /// The seeds' latest addresses, or `None` until the first lookup ends.
    resolved: Option<seeds::Seeds>,
    /// The seed addresses that have answered a call.
    answered: Arc<Mutex<HashSet<SocketAddr>>>,
    /// When the driver exits. The time is set once this node has announced that it is leaving.
    stop_at: Option<Instant>,
    /// When this node last heard from a node that belongs to another store.
    met_other_store_at: Option<Instant>,
    /// The outgoing TCP calls that are in flight. Each yields its outcome as an input.
    calls: JoinSet<Input>,
    view: watch::Sender<View>,
    changes: mpsc::UnboundedReceiver<ProfileChange>,
    requests: mpsc::Receiver<Request>,
    /// The members to probe at once, because a link to them broke.
    probe_requests: mpsc::Receiver<Name>,
    packets: Counters,
    sent_bytes: Counter,
    /// The current probe interval, which includes the local health multiplier.
    probe_interval: Seconds,
    udp_warning: Throttle,
    store_warning: Throttle,
    seed_warning: Arc<Throttle>,
}

impl Driver {
    pub fn new(
        me: Member,
        config: &Config,
        keys: Keys,
        links: Arc<Links>,
        metrics: &Metrics,
    ) -> (Self, Membership) {
        let (view, view_reader) = watch::channel(View::default());
        let (change_sender, changes) = mpsc::unbounded_channel();
        let (request_sender, requests) = mpsc::channel(64);
        let (probe_request_sender, probe_requests) = mpsc::channel(64);
        let mut driver = Self {
            sealer: Sealer::new(keys, me.instance),
            swim: Swim::new(me, config.gossip, config.damping, runtime::random(), Instant::now()),
            links,
            seeds: config.join.clone(),
            resolved: None,
            answered: Arc::default(),
            calls: JoinSet::new(),
            view,
            changes,
            stop_at: None,
            met_other_store_at: None,
            requests,
            probe_requests,
            packets: metrics.register(
                "gossip_packets",
                "UDP packets, by what became of them",
                Counters::default(),
            ),
            sent_bytes: metrics.register(
                "gossip_sent_bytes",
                "Payload bytes in the UDP packets that gossip sent",
                Counter::default(),
            ),
            probe_interval: metrics.register(
                "gossip_probe_interval_seconds",
                "The current probe interval, which rises above its setting while this node seems slow",
                Gauge::default(),
            ),
            udp_warning: Throttle::default(),
            store_warning: Throttle::default(),
            seed_warning: Arc::default(),
        };
        driver.publish(true);
        (
            driver,
            Membership {
                view: view_reader,
                changes: change_sender,
                requests: request_sender,
                probe_requests: probe_request_sender,
            },
        )
    }

    /// Gossips until this node has left.
    pub async fn run(mut self, socket: UdpSocket) -> Result<(), NameTaken> {
        let (seed_sender, mut seed_addresses) = mpsc::channel(1);
        runtime::spawn(seeds::keep_resolving(self.seeds.clone(), self.view.subscribe(), seed_sender));
        let mut buffer = [0; MAX_DATAGRAM_SIZE];
        while self.stop_at.is_none_or(|stop_at| Instant::now() < stop_at) {
            let wake_at = self.stop_at.into_iter().fold(self.swim.next_wake(), Ord::min);
            let input = select! {
                () = sleep_until(wake_at) => Some(Input::Wake),
                Ok(size) = socket.recv(&mut buffer) => self.open_datagram(&mut buffer[..size]),
                Some(Ok(input)) = self.calls.join_next() => Some(input),
                Some(name) = self.probe_requests.recv() => Some(Input::ProbeNow(name)),
                Some(change) = self.changes.recv() => {
                    let mut profile = self.swim.me().profile.clone();
                    change(&mut profile);
                    Some(Input::SetProfile(profile))
                }
                Some(seeds) = seed_addresses.recv() => {
                    Some(Input::Seeds(self.resolved.insert(seeds).addresses()))
                }
                Some(request) = self.requests.recv() => self.on_request(request),
            };
            if let Some(input) = input {
                self.swim.step(Instant::now(), input);
            }
            self.report_other_store();
            self.perform_effects(&socket).await?;
        }
        Ok(())
    }

    /// Keeps `meets_other_store` current in this node's profile, so that `status` shows a second store on every
    /// node.
    fn report_other_store(&mut self) {
        let meets_other_store =
            self.met_other_store_at.is_some_and(|at| at.elapsed() < OTHER_STORE_REPORT_TIME);
        if meets_other_store != self.swim.me().profile.store.meets_other_store {
            let mut profile = self.swim.me().profile.clone();
            profile.store.meets_other_store = meets_other_store;
            self.swim.step(Instant::now(), Input::SetProfile(profile));
        }
    }

    /// Handles a request, and returns any input that results. A reply is dropped if the requester has stopped
    /// waiting.
    fn on_request(&mut self, request: Request) -> Option<Input> {
        match request {
            Request::Call(call, reply_to) => drop(reply_to.send(self.swim.answer(Instant::now(), call))),
            Request::Drain { member, is_drained, reply_to } if member == self.swim.me().contact() => {
                drop(reply_to.send(Ok(())));
                return Some(Input::SetProfile(Profile { is_drained, ..self.swim.me().profile.clone() }));
            }
            Request::Drain { member, is_drained, reply_to } => {
                let links = self.links.clone();
                let request = self.swim.drain_request(is_drained);
                self.calls.spawn(async move {
                    let answer = calls::call(&links, member.address, Some(&member.name), &request).await;
                    let input = answer
                        .as_ref()
                        .map_or(Input::Unanswered(request.body), |answer| Input::Answer(answer.clone()));
                    drop(reply_to.send(answer.map(drop)));
                    input
                });
            }
            Request::Input(input) => return Some(input),
            Request::Leave => {
                self.stop_at = Some(Instant::now() + LEAVE_LINGER);
                return Some(Input::Leave);
            }
        }
        None
    }

    /// Unseals and decodes a datagram. An invalid datagram is counted and dropped.
    fn open_datagram(&mut self, datagram: &mut [u8]) -> Option<Input> {
        let packet =
            self.sealer.open(datagram).and_then(|bytes| Packet::decode(bytes).ok_or(Rejection::Malformed));
        self.count(packet.as_ref().map_or_else(|rejection| rejection.into(), |_| "received"));
        packet.ok().map(Input::Datagram)
    }

    async fn perform_effects(&mut self, socket: &UdpSocket) -> Result<(), NameTaken> {
        let mut has_changed = false;
        for effect in self.swim.take_effects() {
            match effect {
                Effect::Send(to, packet) => {
                    let datagram = self.sealer.seal(to.instance, packet.encode());
                    let sent = socket.send_to(&datagram, to.address).await;
                    self.sent_bytes.inc_by(datagram.len() as u64);
                    self.count(if sent.is_ok() { "sent" } else { "unsendable" });
                }
                Effect::Call { address, name, packet } => self.start_call(address, name, packet),
                Effect::Changed(_) => has_changed = true,
                Effect::UdpBlocked if self.udp_warning.allows() => warn!(
                    "members answer probes over TCP but not over UDP, which slows gossip; \
                     allow UDP in both directions on the peer port"
                ),
                Effect::UdpBlocked => {}
                Effect::OtherStore(address) => {
                    self.met_other_store_at = Some(Instant::now());
                    if self.store_warning.allows() {
                        warn!(%address, "ignoring a node that has another store; stop the nodes of the wrong store, and move their data directories away");
                    }
                }
                Effect::NameTaken { holder } => {
                    return Err(NameTaken { name: self.swim.me().name.clone(), holder });
                }
            }
        }
        self.publish(has_changed);
        Ok(())
    }

    /// Starts a TCP call in the background. A call with no `name` goes to a seed.
    fn start_call(&mut self, address: SocketAddr, name: Option<Name>, packet: Packet) {
        let links = self.links.clone();
        let seed_warning = self.seed_warning.clone();
        let answered = self.answered.clone();
        self.calls.spawn(async move {
            let answer = calls::call(&links, address, name.as_ref(), &packet).await;
            if name.is_none() && answer.is_ok() {
                answered.lock().expect("no holder panics").insert(address);
            }
            answer.map(Input::Answer).unwrap_or_else(|error| {
                match name {
                    None if seed_warning.allows() => {
                        warn!(seed = %address, %error, "cannot join a seed; will keep trying")
                    }
                    _ => debug!(%address, %error, "a gossip call failed"),
                }
                Input::Unanswered(packet.body)
            })
        });
    }

    /// Publishes a new view if the members have changed, or if one of the view's flags has become true.
    fn publish(&mut self, has_changed: bool) {
        self.probe_interval.set(self.swim.probe_interval().as_secs_f64());
        let was_settled = self.view.borrow().is_settled;
        let is_settled =
            was_settled || self.swim.has_joined() || (self.resolved.is_some() && self.calls.is_empty());
        let had_seeds_answered = self.view.borrow().have_seeds_answered;
        let have_seeds_answered = had_seeds_answered || self.have_seeds_answered();
        if has_changed || (is_settled, have_seeds_answered) != (was_settled, had_seeds_answered) {
            let mut members: Vec<_> = self.swim.members().cloned().collect();
            members.sort_by(|a, b| a.name.cmp(&b.name));
            super::mark_hung_apps(&mut members);
            self.view.send_replace(View {
                members,
                damped: self.swim.damped(),
                refutations: self.swim.refutations,
                is_settled,
                have_seeds_answered,
            });
        }
    }

    /// Whether every seed has answered. Only a node that may found the store needs to know, so the result is false
    /// on other nodes. The result is also false while a call is in flight, because its reply might reveal an
    /// existing store.
    fn have_seeds_answered(&self) -> bool {
        let me = &self.swim.me().profile;
        let answered = self.answered.lock().expect("no holder panics");
        let is_member = |address| {
            self.swim.members().any(|member| member.state.is_live() && member.profile.peer == address)
        };
        let has_answered = |address| answered.contains(&address) || is_member(address);
        me.store.id == 0
            && me.store.expect > 0
            && self.calls.is_empty()
            && self.resolved.as_ref().is_some_and(|seeds| seeds.have_all_answered(me.peer, has_answered))
    }

    fn count(&self, fate: &'static str) {
        self.packets.get_or_create(&[("fate", fate)]).inc();
    }
}
