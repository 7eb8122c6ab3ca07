//! Runs the protocol core against real sockets and the clock.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use tokio::net::UdpSocket;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::sleep_until;
use tracing::{debug, warn};

use super::swim::{Effect, Input, Swim};
use super::{Contact, Member, Membership, NameTaken, Packet, Profile, View, calls, seeds};
use crate::config::{Config, HostPort, Name};
use crate::peer::{Keys, LinkError, Links, Rejection, Sealer};
use crate::telemetry::{Counters, Metrics, Seconds, Throttle};

/// How long a node goes on gossiping after its goodbye, in case the first packets are lost.
const FAREWELL: Duration = Duration::from_millis(250);
/// How long another store is reported after the last contact with it. Seeds are tried far more often.
const OTHER_STORE_COUNTS_FOR: Duration = Duration::from_secs(60);
const MAX_DATAGRAM_SIZE: usize = 2048;

pub enum Request {
    Call(Packet, oneshot::Sender<Packet>),
    Drain { member: Contact, is_drained: bool, reply_to: oneshot::Sender<Result<(), LinkError>> },
    Input(Input),
    Leave,
}

pub type Change = Box<dyn FnOnce(&mut Profile) + Send>;

pub struct Driver {
    swim: Swim,
    sealer: Sealer,
    links: Arc<Links>,
    seeds: Vec<HostPort>,
    /// `None` until they are first resolved.
    resolved: Option<seeds::Seeds>,
    /// Addresses that answered when they were called as seeds.
    answered: Arc<Mutex<HashSet<SocketAddr>>>,
    /// Set once this node has said goodbye.
    stop_at: Option<Instant>,
    met_other_store_at: Option<Instant>,
    calls: JoinSet<Input>,
    view: watch::Sender<View>,
    changes: mpsc::UnboundedReceiver<Change>,
    requests: mpsc::Receiver<Request>,
    doubts: mpsc::Receiver<Name>,
    packets: Counters,
    sent_bytes: Counter,
    patience: Seconds,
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
        let (doubt_sender, doubts) = mpsc::channel(64);
        let mut driver = Self {
            sealer: Sealer::new(keys, me.instance),
            swim: Swim::new(me, config.gossip, config.damping, rand::random(), Instant::now()),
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
            doubts,
            packets: metrics.register(
                "gossip_packets",
                "UDP packets by what became of them",
                Counters::default(),
            ),
            sent_bytes: metrics.register(
                "gossip_sent_bytes",
                "The payload of UDP packets",
                Counter::default(),
            ),
            patience: metrics.register(
                "gossip_probe_interval_seconds",
                "Rises above its setting while this node itself seems slow",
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
                doubts: doubt_sender,
            },
        )
    }

    /// Gossips until this node has left.
    pub async fn run(mut self, socket: UdpSocket) -> Result<(), NameTaken> {
        let (seed_sender, mut seed_addresses) = mpsc::channel(1);
        tokio::spawn(seeds::keep_resolving(self.seeds.clone(), self.view.subscribe(), seed_sender));
        let mut buffer = [0; MAX_DATAGRAM_SIZE];
        while self.stop_at.is_none_or(|stop_at| Instant::now() < stop_at) {
            let wake_at = self.stop_at.into_iter().fold(self.swim.next_wake(), Ord::min);
            let input = tokio::select! {
                () = sleep_until(wake_at.into()) => Some(Input::Wake),
                Ok(size) = socket.recv(&mut buffer) => self.open(&mut buffer[..size]),
                Some(Ok(input)) = self.calls.join_next() => Some(input),
                Some(name) = self.doubts.recv() => Some(Input::Doubt(name)),
                Some(change) = self.changes.recv() => {
                    let mut profile = self.swim.me().profile.clone();
                    change(&mut profile);
                    Some(Input::Describe(profile))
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
            self.carry_out_effects(&socket).await?;
        }
        Ok(())
    }

    /// Tells the other members, so that `status` shows a second store on every node.
    fn report_other_store(&mut self) {
        let meets_one = self.met_other_store_at.is_some_and(|at| at.elapsed() < OTHER_STORE_COUNTS_FOR);
        if meets_one != self.swim.me().profile.store.meets_other_store {
            let mut profile = self.swim.me().profile.clone();
            profile.store.meets_other_store = meets_one;
            self.swim.step(Instant::now(), Input::Describe(profile));
        }
    }

    /// A reply is dropped if whoever asked has given up.
    fn on_request(&mut self, request: Request) -> Option<Input> {
        match request {
            Request::Call(call, reply_to) => drop(reply_to.send(self.swim.answer(Instant::now(), call))),
            Request::Drain { member, is_drained, reply_to } if member == self.swim.me().contact() => {
                drop(reply_to.send(Ok(())));
                return Some(Input::Describe(Profile { is_drained, ..self.swim.me().profile.clone() }));
            }
            Request::Drain { member, is_drained, reply_to } => {
                let (links, order) = (self.links.clone(), self.swim.drain_order(is_drained));
                self.calls.spawn(async move {
                    let answer = calls::call(&links, member.address, Some(&member.name), &order).await;
                    let input = answer
                        .as_ref()
                        .map_or(Input::Unanswered(order.body), |answer| Input::Answer(answer.clone()));
                    drop(reply_to.send(answer.map(drop)));
                    input
                });
            }
            Request::Input(input) => return Some(input),
            Request::Leave => {
                self.stop_at = Some(Instant::now() + FAREWELL);
                return Some(Input::Leave);
            }
        }
        None
    }

    fn open(&mut self, datagram: &mut [u8]) -> Option<Input> {
        let packet =
            self.sealer.open(datagram).and_then(|bytes| Packet::decode(bytes).ok_or(Rejection::Malformed));
        self.count(packet.as_ref().map_or_else(|rejection| rejection.into(), |_| "received"));
        packet.ok().map(Input::Datagram)
    }

    async fn carry_out_effects(&mut self, socket: &UdpSocket) -> Result<(), NameTaken> {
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

    fn start_call(&mut self, address: SocketAddr, name: Option<Name>, packet: Packet) {
        let (links, seed_warning, answered) =
            (self.links.clone(), self.seed_warning.clone(), self.answered.clone());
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

    fn publish(&mut self, has_changed: bool) {
        self.patience.set(self.swim.patience().as_secs_f64());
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
                is_settled,
                have_seeds_answered,
            });
        }
    }

    /// Only the founding of the store asks, and only once no call is out whose answer might tell of one.
    fn have_seeds_answered(&self) -> bool {
        let (me, answered) = (&self.swim.me().profile, self.answered.lock().expect("no holder panics"));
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
