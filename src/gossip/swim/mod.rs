//! SWIM with the Lifeguard extensions, as a state machine with no socket or clock.
//!
//! The names follow two papers: "SWIM: Scalable Weakly-consistent Infection-style Process Group Membership
//! Protocol" and "Lifeguard: Local Health Awareness for More Accurate Failure Detection".
//!
//! Equal random seeds and equal inputs give equal effects, so any run can be replayed. The invariants are:
//!
//! - While a member is live, only that member raises its incarnation. Records are totally ordered, so all nodes
//!   converge.
//! - A node never marks a live member faulty just because another node did. The node first suspects the member for
//!   at least the minimum suspicion timeout, during which the member can refute the suspicion.
//! - When two live processes have the same name, the process that has run longer without a stall keeps the name.

mod damping;
mod dissemination;
mod identity;
mod merge;
mod probe;
mod suspicion;
mod sync;
mod table;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

use self::damping::Flaps;
use self::dissemination::UpdateQueue;
use self::identity::Identity;
use self::probe::Prober;
use self::suspicion::Suspicion;
use self::sync::Syncs;
use self::table::Table;
use super::{Body, Contact, Member, Packet, Profile};
use crate::config::{self, Gossip, Name};
use crate::runtime::Instant;

#[derive(Debug)]
pub enum Input {
    /// The time from [`Swim::next_wake`] has come. Early and repeated wakes are harmless.
    Wake,
    /// A packet arrived over UDP.
    Datagram(Packet),
    /// The reply to an [`Effect::Call`] arrived.
    Answer(Packet),
    /// The call with this body failed. Every call ends in either `Answer` or `Unanswered`.
    Unanswered(Body),
    /// The seeds were resolved to these addresses. The input repeats after each lookup.
    Seeds(Vec<SocketAddr>),
    /// A link to this member broke, so the member should be probed at once.
    ProbeNow(Name),
    /// This node's own profile changed.
    SetProfile(Profile),
    /// An operator lets this member back into the ring.
    Undamp(Name),
    /// An operator retires this dead member.
    Forget(Name),
    /// This node leaves the cluster gracefully.
    Leave,
}

#[derive(Debug)]
pub enum Effect {
    /// Send this packet over UDP.
    Send(Contact, Packet),
    /// Send this packet over TCP, and feed the outcome back as an input. `name` is the member expected at the
    /// address, or `None` for a seed.
    Call { address: SocketAddr, name: Option<Name>, packet: Packet },
    /// This member's record or damping has changed.
    Changed(Name),
    /// Several probes in a row were acknowledged only over TCP.
    UdpBlocked,
    /// The node at this address belongs to another store, so its packet was ignored.
    OtherStore(SocketAddr),
    /// An older process has this node's name, so this node must stop.
    NameTaken { holder: SocketAddr },
}

/// One node's protocol state. Each submodule adds the methods for its part of the protocol.
pub struct Swim {
    tuning: Gossip,
    rng: Xoshiro256PlusPlus,
    /// The time of the latest step.
    now: Instant,
    /// This node's own record, which is not in `table`.
    me: Arc<Member>,
    /// How often this process has refuted that it was suspect or faulty.
    pub refutations: u64,
    identity: Identity,
    table: Table,
    prober: Prober,
    /// The suspicion timers. There is exactly one for each suspect member in `table`.
    suspicions: BTreeMap<Name, Suspicion>,
    updates: UpdateQueue,
    syncs: Syncs,
    flaps: Flaps,
    /// The effects that the driver has not taken yet.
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
            updates: UpdateQueue::new(now),
            syncs: Syncs::new(now, &tuning, &mut rng),
            flaps: Flaps::new(damping),
            refutations: 0,
            effects: Vec::new(),
            tuning,
            rng,
            now,
        }
    }

    /// Handles one input. The caller then collects the results with [`Swim::take_effects`].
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
            Input::ProbeNow(name) => self.probe_now(&name),
            Input::SetProfile(profile) => self.set_profile(profile),
            Input::Undamp(name) => self.decide_damping(&name, false),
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
        self.merge_packet(&call);
        match call.body {
            Body::Ping { probe } => self.packet_with_updates(&call.from.name, Body::Ack { probe }),
            Body::Sync => self.whole_table(Some(&call.from.name), Body::SyncReply),
            Body::Drain { is_drained } => {
                self.set_profile(Profile { is_drained, ..self.me.profile.clone() });
                self.packet(Body::Gossip, Vec::from_iter(self.update_about(&self.me.name)))
            }
            Body::Challenge { uptime } => {
                let challenger_stays = self.on_challenge(&call.from, uptime);
                self.packet(Body::ChallengeReply { challenger_stays }, Vec::new())
            }
            _ => self.packet(Body::Gossip, Vec::new()),
        }
    }

    /// Builds the packet that asks a member to drain or undrain itself.
    pub fn drain_request(&self, is_drained: bool) -> Packet {
        self.packet(Body::Drain { is_drained }, Vec::new())
    }

    /// Removes and returns the effects of the steps so far.
    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// When the driver must next send [`Input::Wake`].
    pub fn next_wake(&self) -> Instant {
        let suspicions = self.suspicions.values().map(Suspicion::deadline);
        let periodic = self.prober.next_wake().min(self.syncs.next_wake());
        suspicions.chain(self.updates.next_wake()).fold(periodic, Ord::min)
    }

    pub fn me(&self) -> &Arc<Member> {
        &self.me
    }

    /// The listed members, live or dead, including this node.
    pub fn members(&self) -> impl Iterator<Item = &Arc<Member>> {
        self.table.listed().chain([&self.me])
    }

    pub fn member(&self, name: &Name) -> Option<&Arc<Member>> {
        if *name == self.me.name { Some(&self.me) } else { self.table.get_listed(name) }
    }

    /// Advances the clock, and compensates for any stall of this node.
    ///
    /// A stall is the time by which a step comes later than its wake was due. The node read no packets during that
    /// time, so it must not count the silence against other members.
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
            self.prober.on_stall();
            self.suspicions.values_mut().for_each(|suspicion| suspicion.extend(stall));
        }
    }

    fn run_timers(&mut self) {
        self.run_probes();
        self.expire_suspicions();
        self.run_syncs();
        self.run_gossip_round();
    }

    fn on_datagram(&mut self, packet: Packet) {
        self.merge_packet(&packet);
        match packet.body {
            Body::Ping { probe } => self.send(packet.from, Body::Ack { probe }),
            Body::Ack { probe } => self.on_ack(probe),
            Body::PingReq { probe, target } => self.on_ping_req(packet.from, probe, target),
            Body::FlapPoll { subject } => self.on_flap_poll(packet.from, subject),
            Body::FlapVote { subject } => self.on_flap_vote(&packet.from.name, &subject.name),
            Body::Nack { probe } => self.prober.on_nack(probe),
            _ => {}
        }
    }

    fn on_answer(&mut self, packet: Packet) {
        self.merge_packet(&packet);
        match packet.body {
            Body::Ack { probe } => self.on_tcp_ack(probe, &packet.from),
            Body::ChallengeReply { challenger_stays: true } => self.win_challenge(),
            Body::ChallengeReply { challenger_stays: false } => {
                self.effects.push(Effect::NameTaken { holder: packet.from.address });
            }
            _ => {}
        }
    }

    /// Sends `body` over UDP, with piggybacked updates.
    fn send(&mut self, to: Contact, body: Body) {
        let packet = self.packet_with_updates(&to.name, body);
        self.effects.push(Effect::Send(to, packet));
    }

    fn call(&mut self, to: Contact, packet: Packet) {
        self.effects.push(Effect::Call { address: to.address, name: Some(to.name), packet });
    }

    /// Returns `base × max(1, log10(live members))`, because updates take longer to cross a larger cluster.
    fn scaled(&self, base: Duration) -> Duration {
        base.mul_f64((self.live_count() as f64).log10().max(1.0))
    }

    /// The number of live members, including this node.
    fn live_count(&self) -> usize {
        self.table.live_names().len() + 1
    }
}
