//! SWIM with Lifeguard, as a state machine with no socket or clock.
//!
//! Equal seeds and equal inputs give equal effects, so any run can be replayed. The invariants:
//!
//! - Only a member raises its own incarnation, and records are totally ordered, so all nodes converge.
//! - No node declares a member faulty on another's word. It first holds the member suspect for at
//!   least the shortest suspicion time, during which the member can refute it.
//! - Of two live processes with one name, the one that has run longer without a stall keeps it.

mod damping;
mod identity;
mod merge;
mod probe;
mod rumors;
mod suspicion;
mod sync;
mod table;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

use self::damping::Flaps;
use self::identity::Identity;
use self::probe::Prober;
use self::rumors::Rumors;
use self::suspicion::Suspicion;
use self::sync::Syncs;
use self::table::Table;
use super::{Body, Contact, Member, Packet, Profile};
use crate::config;
use crate::config::{Gossip, Name};

#[derive(Debug)]
pub enum Input {
    /// Early and repeated wakes are harmless.
    Wake,
    Datagram(Packet),
    /// The answer to an [`Effect::Call`].
    Answer(Packet),
    /// The body of a call that failed. Every call ends in this or an answer.
    Unanswered(Body),
    /// The seeds' addresses, each time they are resolved.
    Seeds(Vec<SocketAddr>),
    /// A link to this member broke.
    Doubt(Name),
    /// This node's own profile changed.
    Describe(Profile),
    /// An operator lets this member back into the ring.
    Undamp(Name),
    /// An operator retires this dead member.
    Forget(Name),
    Leave,
}

#[derive(Debug)]
pub enum Effect {
    /// Send this over UDP.
    Send(Contact, Packet),
    /// Send this over TCP, to the member `name` if there is one, and bring back the answer.
    Call { address: SocketAddr, name: Option<Name>, packet: Packet },
    /// [`Swim::members`] has changed, in what it says of this member.
    Changed(Name),
    /// Probes keep getting through over TCP alone.
    UdpBlocked,
    /// The node at this address has another store, so it is ignored.
    OtherStore(SocketAddr),
    /// An elder process has this node's name, and this one must stop.
    NameTaken { holder: SocketAddr },
}

pub struct Swim {
    tuning: Gossip,
    rng: Xoshiro256PlusPlus,
    now: Instant,
    me: Arc<Member>,
    identity: Identity,
    table: Table,
    prober: Prober,
    suspicions: BTreeMap<Name, Suspicion>,
    rumors: Rumors,
    syncs: Syncs,
    flaps: Flaps,
    effects: Vec<Effect>,
}

impl Swim {
    pub fn new(me: Member, tuning: Gossip, damping: config::Damping, seed: u64, now: Instant) -> Self {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        Self {
            me: me.into(),
            identity: Identity::new(now),
            table: Table::default(),
            prober: Prober::new(now),
            suspicions: BTreeMap::new(),
            rumors: Rumors::new(now),
            syncs: Syncs::new(now, &tuning, &mut rng),
            flaps: Flaps::new(damping),
            effects: Vec::new(),
            tuning,
            rng,
            now,
        }
    }

    pub fn step(&mut self, now: Instant, input: Input) {
        self.advance(now);
        match input {
            Input::Wake => self.run_timers(),
            Input::Datagram(packet) | Input::Answer(packet) if self.is_of_other_store(&packet) => {
                self.effects.push(Effect::OtherStore(packet.from.address));
                if matches!(packet.body, Body::Gossip) {
                    self.win_challenge();
                }
            }
            Input::Datagram(packet) => self.on_datagram(packet),
            Input::Answer(packet) => self.on_answer(packet),
            Input::Unanswered(Body::Challenge { .. }) => self.win_challenge(),
            Input::Unanswered(_) => {}
            Input::Seeds(addresses) => self.contact_seeds(addresses),
            Input::Doubt(name) => self.doubt(&name),
            Input::Describe(profile) => self.describe(profile),
            Input::Undamp(name) => self.decide(&name, false),
            Input::Forget(name) => self.forget(&name),
            Input::Leave => self.leave(),
        }
    }

    /// Answers another node's [`Effect::Call`].
    pub fn answer(&mut self, now: Instant, call: Packet) -> Packet {
        self.advance(now);
        if self.is_of_other_store(&call) {
            self.effects.push(Effect::OtherStore(call.from.address));
            return self.packet(Body::Gossip, Vec::new());
        }
        self.hear(&call);
        match call.body {
            Body::Ping { probe } => self.compose(&call.from.name, Body::Ack { probe }),
            Body::Sync => self.whole_table(Some(&call.from.name), Body::SyncReply),
            Body::Drain { is_drained } => {
                self.describe(Profile { is_drained, ..self.me.profile.clone() });
                self.packet(Body::Gossip, Vec::from_iter(self.rumor_about(&self.me.name)))
            }
            Body::Challenge { uptime } => {
                let challenger_stays = self.judge_challenge(&call.from, uptime);
                self.packet(Body::Ruling { challenger_stays }, Vec::new())
            }
            _ => self.packet(Body::Gossip, Vec::new()),
        }
    }

    /// The call that drains or undrains a member.
    pub fn drain_order(&self, is_drained: bool) -> Packet {
        self.packet(Body::Drain { is_drained }, Vec::new())
    }

    /// What the steps so far ask of the driver.
    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// When the driver owes us an [`Input::Wake`].
    pub fn next_wake(&self) -> Instant {
        let suspicions = self.suspicions.values().map(Suspicion::deadline);
        suspicions
            .chain(self.rumors.next_wake())
            .fold(self.prober.next_wake().min(self.syncs.next_wake()), Ord::min)
    }

    pub fn me(&self) -> &Arc<Member> {
        &self.me
    }

    /// Every member that is not yet forgotten, this node included.
    pub fn members(&self) -> impl Iterator<Item = &Arc<Member>> {
        self.table.listed().chain([&self.me])
    }

    pub fn member(&self, name: &Name) -> Option<&Arc<Member>> {
        if *name == self.me.name { Some(&self.me) } else { self.table.get_listed(name) }
    }

    /// Moves the clock. A node that did not run when it was due cannot blame others for the silence.
    fn advance(&mut self, now: Instant) {
        let stall = now.saturating_duration_since(self.next_wake().max(self.now));
        self.now = now;
        if stall >= self.tuning.forget_after {
            self.distrust_table();
        }
        if stall > self.tuning.suspicion {
            self.identity.awake_since = now;
        }
        if stall > self.tuning.probe_interval / 5 {
            self.prober.excuse_stall();
            self.suspicions.values_mut().for_each(|suspicion| suspicion.extend(stall));
        }
    }

    fn run_timers(&mut self) {
        self.run_probes();
        self.expire_suspicions();
        self.run_syncs();
        self.spread_rumors();
    }

    fn on_datagram(&mut self, packet: Packet) {
        self.hear(&packet);
        match packet.body {
            Body::Ping { probe } => self.send(packet.from, Body::Ack { probe }),
            Body::Ack { probe } => self.on_ack(probe),
            Body::PingFor { probe, target } => self.probe_for(packet.from, probe, target),
            Body::DoesItFlap { subject } => self.answer_inquiry(packet.from, subject),
            Body::ItFlaps { subject } => self.count_vote(&packet.from.name, &subject.name),
            Body::Nack { probe } => self.prober.on_nack(probe),
            _ => {}
        }
    }

    fn on_answer(&mut self, packet: Packet) {
        self.hear(&packet);
        match packet.body {
            Body::Ack { probe } => self.on_tcp_ack(probe, &packet.from),
            Body::Ruling { challenger_stays: true } => self.win_challenge(),
            Body::Ruling { challenger_stays: false } => {
                self.effects.push(Effect::NameTaken { holder: packet.from.address });
            }
            _ => {}
        }
    }

    fn send(&mut self, to: Contact, body: Body) {
        let packet = self.compose(&to.name, body);
        self.effects.push(Effect::Send(to, packet));
    }

    fn call(&mut self, to: Contact, packet: Packet) {
        self.effects.push(Effect::Call { address: to.address, name: Some(to.name), packet });
    }

    /// `base`, stretched for the time that news takes to cross a cluster of this size.
    fn scaled(&self, base: Duration) -> Duration {
        base.mul_f64((self.size() as f64).log10().max(1.0))
    }

    /// Live members, this node included.
    fn size(&self) -> usize {
        self.table.live_names().len() + 1
    }
}
