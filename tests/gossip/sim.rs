//! A simulated network and clock that run the real gossip state machine. A random seed determines the whole run.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use ringway::config::{Damping, Gossip, Name};
use ringway::gossip::swim::{Effect, Input, Swim};
use ringway::gossip::{AppHealth, Contact, Member, Packet, Profile, SEAL_OVERHEAD, State};
use ringway::runtime::Instant;

const IP_AND_UDP_HEADERS: usize = 28;
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
const TCP_RETRANSMIT: Duration = Duration::from_millis(200);
/// The one-way trips before a TCP call's packet arrives: the connection, preamble, TLS, greeting and the packet
/// itself.
const TRIPS_BEFORE_CALL: u32 = 7;

/// A node's index in [`Sim::nodes`]. Node 3 is named `n3`, unless a test renames it.
pub type Id = usize;

pub struct Sim {
    pub tuning: Gossip,
    pub damping: Damping,
    /// The probability that the network loses a datagram or a TCP segment.
    pub loss: f64,
    /// The range of one-way network delays.
    pub delay: std::ops::Range<Duration>,
    pub nodes: Vec<Node>,
    /// Every declaration that a member is faulty, as the declaring node and the member's name.
    pub declared_faulty: Vec<(Id, Name)>,
    pub bytes_sent: usize,
    seed: u64,
    rng: Xoshiro256PlusPlus,
    /// The start of simulated time.
    origin: Instant,
    now: Instant,
    /// The pending events, ordered by time and then by the order of scheduling.
    queue: BTreeMap<(Instant, u64), (Id, Event)>,
    /// The number of events scheduled so far.
    scheduled: u64,
    listeners: HashMap<SocketAddr, Id>,
    addresses_used: u32,
    /// The `(from, to)` pairs between which the network drops everything.
    cut: HashSet<(Id, Id)>,
}

pub struct Node {
    pub name: Name,
    pub address: SocketAddr,
    pub seeds: Vec<SocketAddr>,
    /// The node's state machine, or `None` while the node is not running.
    pub swim: Option<Swim>,
    /// The extra delay before the node handles anything that it receives.
    pub lag: Duration,
    pub blocks_udp: bool,
    pub udp_warnings: usize,
    /// The node stopped because another process has its name.
    pub was_refused: bool,
    paused_until: Option<Instant>,
    /// The time of the node's earliest scheduled wake.
    wake_at: Option<Instant>,
}

/// Something that is due to happen to a node. An event with an `instance` is dropped if that process has ended.
enum Event {
    Wake,
    /// The node resolves its seeds.
    Resolve {
        instance: u64,
    },
    Input {
        instance: u64,
        input: Input,
    },
    /// A TCP call arrives from `caller`.
    Call {
        caller: Id,
        name: Option<Name>,
        packet: Packet,
        deadline: Instant,
    },
}

impl Sim {
    pub fn new(seed: u64) -> Self {
        let now = Instant::now();
        Self {
            tuning: Gossip::default(),
            damping: Damping::default(),
            loss: 0.0,
            delay: Duration::from_micros(200)..Duration::from_millis(2),
            nodes: Vec::new(),
            declared_faulty: Vec::new(),
            bytes_sent: 0,
            seed,
            rng: Xoshiro256PlusPlus::seed_from_u64(seed),
            origin: now,
            now,
            queue: BTreeMap::new(),
            scheduled: 0,
            listeners: HashMap::new(),
            addresses_used: 0,
            cut: HashSet::new(),
        }
    }

    /// Starts `count` nodes within one second, with node 0 as their seed. Returns the time until all nodes agree.
    pub fn grow(&mut self, count: usize) -> Duration {
        let started = self.now;
        for _ in 0..count {
            let id = self.add(&[0]);
            self.start(id);
            self.run_for(Duration::from_secs(1) / count as u32);
        }
        self.converge();
        self.now - started
    }

    /// Adds a node without starting it.
    pub fn add(&mut self, seeds: &[Id]) -> Id {
        let id = self.nodes.len();
        let address = self.new_address();
        self.nodes.push(Node {
            name: format!("n{id}").parse().expect("a valid name"),
            address,
            seeds: Vec::new(),
            swim: None,
            lag: Duration::ZERO,
            blocks_udp: false,
            udp_warnings: 0,
            was_refused: false,
            paused_until: None,
            wake_at: None,
        });
        self.nodes[id].seeds = seeds.iter().map(|seed| self.nodes[*seed].address).collect();
        id
    }

    pub fn new_address(&mut self) -> SocketAddr {
        self.addresses_used += 1;
        (Ipv4Addr::from_bits(0x0a00_0000 + self.addresses_used), 7946).into()
    }

    pub fn start(&mut self, id: Id) {
        let node = &mut self.nodes[id];
        let instance = self.rng.random();
        let peer = node.address;
        let profile = Profile::new(peer, peer, peer, 1, AppHealth::Healthy);
        let me = Member::new(node.name.clone(), instance, profile);
        node.swim = Some(Swim::new(me, self.tuning, self.damping, self.rng.random(), self.now));
        node.wake_at = None;
        node.paused_until = None;
        self.listeners.insert(peer, id);
        self.schedule(Duration::ZERO, id, Event::Resolve { instance });
    }

    pub fn crash(&mut self, id: Id) {
        self.nodes[id].swim = None;
        self.listeners.retain(|_, listener| *listener != id);
    }

    /// Freezes a node's process for `span`.
    pub fn pause(&mut self, id: Id, span: Duration) {
        self.nodes[id].paused_until = Some(self.now + span);
    }

    /// Drops everything that `from` sends to `to`. The opposite direction still works.
    pub fn cut_one_way(&mut self, from: &[Id], to: &[Id]) {
        self.cut.extend(from.iter().flat_map(|from| to.iter().map(|to| (*from, *to))));
    }

    pub fn partition(&mut self, one: &[Id], other: &[Id]) {
        self.cut_one_way(one, other);
        self.cut_one_way(other, one);
    }

    pub fn heal(&mut self) {
        self.cut.clear();
    }

    pub fn feed(&mut self, id: Id, input: Input) {
        if let Some(swim) = &mut self.nodes[id].swim {
            swim.step(self.now, input);
            self.perform_effects(id);
        }
    }

    pub fn swim(&self, id: Id) -> &Swim {
        self.nodes[id].swim.as_ref().expect("a running node")
    }

    /// The state of `subject` in the table of `observer`, or `None` if `subject` is not listed there.
    pub fn state(&self, observer: Id, subject: Id) -> Option<State> {
        self.swim(observer).member(&self.nodes[subject].name).map(|member| member.state)
    }

    pub fn running(&self) -> impl Iterator<Item = Id> {
        (0..self.nodes.len()).filter(|id| self.nodes[*id].swim.is_some())
    }

    /// Whether every running node has the current record of every other running node, and lists no other member as
    /// live.
    pub fn has_converged(&self) -> bool {
        let count = self.running().count();
        let counts_agree =
            |id| self.swim(id).members().filter(|member| member.state.is_live()).count() == count;
        let knows_all = |id| {
            self.running()
                .map(|other| self.swim(other).me())
                .all(|me| self.swim(id).member(&me.name) == Some(me))
        };
        self.running().all(counts_agree) && self.running().all(knows_all)
    }

    pub fn converge(&mut self) -> Duration {
        self.run_until("all nodes agree", Self::has_converged)
    }

    /// Runs until `condition` holds, and returns the simulated time that passed. Panics after two simulated
    /// minutes.
    pub fn run_until(&mut self, what: &str, condition: impl Fn(&Self) -> bool) -> Duration {
        let started = self.now;
        while !condition(self) {
            assert!(
                self.now - started < Duration::from_secs(120),
                "waited two simulated minutes for: {what}"
            );
            self.run_for(Duration::from_millis(50));
        }
        self.now - started
    }

    pub fn run_for(&mut self, span: Duration) {
        let end = self.now + span;
        while let Some(next) = self.queue.first_entry().filter(|next| next.key().0 <= end) {
            let ((at, _), (id, event)) = next.remove_entry();
            self.now = at;
            self.handle(id, event);
        }
        self.now = end;
    }

    pub fn random(&mut self, below: usize) -> usize {
        self.rng.random_range(0..below)
    }

    fn handle(&mut self, id: Id, event: Event) {
        let node = &mut self.nodes[id];
        let instance_now = node.swim.as_ref().map(|swim| swim.me().instance);
        let resumes_at = node.paused_until.filter(|until| *until > self.now);
        match event {
            Event::Call { caller, name, packet, deadline } => {
                let is_heard =
                    resumes_at.is_none() && self.now < deadline && name.is_none_or(|name| name == node.name);
                let instance = packet.from.instance;
                let body = packet.body.clone();
                let Some(swim) = node.swim.as_mut().filter(|_| is_heard) else {
                    let wait = deadline.saturating_duration_since(self.now);
                    return self.schedule(
                        wait,
                        caller,
                        Event::Input { instance, input: Input::Unanswered(body) },
                    );
                };
                let answer = swim.answer(self.now, packet);
                self.bytes_sent += answer.encode().len();
                self.perform_effects(id);
                let trip = self.tcp_trip() + self.nodes[caller].lag;
                self.schedule(trip, caller, Event::Input { instance, input: Input::Answer(answer) });
            }
            _ if resumes_at.is_some() => {
                // Events that waited during a pause arrive in random order, as they do from the driver's `select!`.
                let at =
                    resumes_at.unwrap_or(self.now) + Duration::from_micros(self.rng.random_range(0..100));
                self.schedule(at - self.now, id, event);
            }
            Event::Wake => {
                if node.wake_at.take_if(|at| *at <= self.now).is_some() {
                    self.feed(id, Input::Wake);
                }
            }
            Event::Input { instance, input } if Some(instance) == instance_now => self.feed(id, input),
            Event::Resolve { instance } if Some(instance) == instance_now => {
                let seeds = node.seeds.clone();
                let is_alone =
                    self.swim(id).members().filter(|member| member.state.is_live()).nth(1).is_none();
                self.feed(id, Input::Seeds(seeds));
                self.schedule(Duration::from_millis(if is_alone { 500 } else { 5000 }), id, event);
            }
            Event::Input { .. } | Event::Resolve { .. } => {}
        }
    }

    fn perform_effects(&mut self, id: Id) {
        for effect in self.nodes[id].swim.as_mut().map(Swim::take_effects).unwrap_or_default() {
            match effect {
                Effect::Send(to, packet) => self.send(id, &to, packet),
                Effect::Call { address, name, packet } => self.call(id, address, name, packet),
                Effect::Changed(name) => {
                    let member = self.nodes[id].swim.as_ref().and_then(|swim| swim.member(&name));
                    if member.is_some_and(|member| member.state == State::Faulty) {
                        self.declared_faulty.push((id, name));
                    }
                }
                Effect::OtherStore(_) => {}
                Effect::UdpBlocked => self.nodes[id].udp_warnings += 1,
                Effect::NameTaken { .. } => {
                    self.nodes[id].was_refused = true;
                    return self.crash(id);
                }
            }
        }
        let due = self.swim(id).next_wake().max(self.now);
        if self.nodes[id].wake_at.is_none_or(|at| due < at) {
            self.nodes[id].wake_at = Some(due);
            self.schedule(due - self.now, id, Event::Wake);
        }
    }

    fn send(&mut self, from: Id, to: &Contact, packet: Packet) {
        let size = packet.encode().len() + SEAL_OVERHEAD;
        assert!(size <= 1400, "a datagram of {size} bytes");
        self.bytes_sent += size + IP_AND_UDP_HEADERS;
        let Some(&id) = self.listeners.get(&to.address) else { return };
        let is_blocked =
            self.cut.contains(&(from, id)) || self.nodes[from].blocks_udp || self.nodes[id].blocks_udp;
        if !is_blocked && !self.rng.random_bool(self.loss) {
            let trip = self.rng.random_range(self.delay.clone()) + self.nodes[id].lag;
            self.schedule(trip, id, Event::Input { instance: to.instance, input: Input::Datagram(packet) });
        }
    }

    fn call(&mut self, caller: Id, address: SocketAddr, name: Option<Name>, packet: Packet) {
        let is_open = |id: &Id| !self.cut.contains(&(caller, *id)) && !self.cut.contains(&(*id, caller));
        let Some(id) = self.listeners.get(&address).copied().filter(is_open) else {
            let unanswered =
                Event::Input { instance: packet.from.instance, input: Input::Unanswered(packet.body) };
            return self.schedule(CALL_TIMEOUT, caller, unanswered);
        };
        self.bytes_sent += packet.encode().len();
        let trips: Duration = (0..TRIPS_BEFORE_CALL).map(|_| self.tcp_trip()).sum();
        let call = Event::Call { caller, name, packet, deadline: self.now + CALL_TIMEOUT };
        self.schedule(trips + self.nodes[id].lag + self.nodes[caller].lag, id, call);
    }

    /// The duration of one trip over TCP, where each lost segment costs a retransmission.
    fn tcp_trip(&mut self) -> Duration {
        let losses = std::iter::repeat_with(|| self.rng.random_bool(self.loss))
            .take(8)
            .take_while(|lost| *lost)
            .count();
        self.rng.random_range(self.delay.clone()) + TCP_RETRANSMIT * losses as u32
    }

    fn schedule(&mut self, after: Duration, id: Id, event: Event) {
        self.scheduled += 1;
        self.queue.insert((self.now + after, self.scheduled), (id, event));
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "failed at {:?} of simulated time; replay it with SEED={}",
                self.now - self.origin,
                self.seed
            );
        }
    }
}
