//! Failure detection: a direct ping, then pings through others and over TCP, then suspicion.
//!
//! Lifeguard's local health is here too. Signs that this node is the slow one stretch its probes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rand::seq::SliceRandom;
use rand::{Rng, RngExt};

use super::{Effect, Swim};
use crate::config::Name;
use crate::gossip::{Body, Contact, State};

/// The share of a probe's time that the direct ping gets, and that a helper waits before its nack.
const DIRECT_SHARE: f64 = 0.4;
/// At its worst, a node probes eight times as slowly.
const MAX_TROUBLE: u32 = 7;
/// Each of probes and relays.
const MAX_IN_FLIGHT: usize = 256;
const TCP_ACKS_BEFORE_WARNING: u32 = 4;

pub struct Prober {
    next_probe: Instant,
    /// The members still to be probed in this round, in random order.
    round: Vec<Name>,
    last_id: u64,
    probes: BTreeMap<u64, Probe>,
    relays: BTreeMap<u64, Relay>,
    /// Members that were doubted in this interval, so that a burst of broken links costs one probe.
    doubted: Vec<Name>,
    trouble: u32,
    tcp_acks_in_a_row: u32,
}

struct Probe {
    target: Contact,
    /// `None` once the others have been asked.
    ask_others_at: Option<Instant>,
    deadline: Instant,
    awaited_nacks: usize,
}

/// A ping sent on another member's behalf.
struct Relay {
    requester: Contact,
    their_probe: u64,
    deadline: Instant,
}

impl Prober {
    pub fn new(now: Instant) -> Self {
        Self {
            next_probe: now,
            round: Vec::new(),
            last_id: 0,
            probes: BTreeMap::new(),
            relays: BTreeMap::new(),
            doubted: Vec::new(),
            trouble: 0,
            tcp_acks_in_a_row: 0,
        }
    }

    pub fn next_wake(&self) -> Instant {
        let probes = self.probes.values().map(|probe| probe.ask_others_at.unwrap_or(probe.deadline));
        probes.chain(self.relays.values().map(|relay| relay.deadline)).fold(self.next_probe, Ord::min)
    }

    pub fn add_to_round(&mut self, name: Name, rng: &mut impl Rng) {
        self.round.push(name);
        let last = self.round.len() - 1;
        self.round.swap(rng.random_range(0..=last), last);
    }

    pub fn note_trouble(&mut self) {
        self.trouble = (self.trouble + 1).min(MAX_TROUBLE);
    }

    /// The acks for these probes may be waiting, unread, in the socket.
    pub fn excuse_stall(&mut self) {
        self.probes.clear();
        self.note_trouble();
    }

    pub fn on_nack(&mut self, id: u64) {
        if let Some(probe) = self.probes.get_mut(&id) {
            probe.awaited_nacks = probe.awaited_nacks.saturating_sub(1);
        }
    }

    fn succeed(&mut self, id: u64) -> bool {
        let was_open = self.probes.remove(&id).is_some();
        self.trouble = self.trouble.saturating_sub(was_open.into());
        was_open
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

impl Swim {
    /// The probe interval, stretched while this node itself seems slow.
    pub fn patience(&self) -> Duration {
        self.tuning.probe_interval * (1 + self.prober.trouble)
    }

    pub(super) fn run_probes(&mut self) {
        let now = self.now;
        let unanswered: Vec<_> =
            self.prober.relays.extract_if(.., |_, relay| relay.deadline <= now).collect();
        for (_, relay) in unanswered {
            self.send(relay.requester, Body::Nack { probe: relay.their_probe });
        }
        let failed: Vec<_> = self.prober.probes.extract_if(.., |_, probe| probe.deadline <= now).collect();
        for (_, probe) in failed {
            if probe.awaited_nacks > 0 {
                self.prober.note_trouble();
            }
            self.accuse(&probe.target);
        }
        let is_overdue = |probe: &Probe| probe.ask_others_at.is_some_and(|at| at <= now);
        while let Some((&id, _)) = self.prober.probes.iter().find(|(_, probe)| is_overdue(probe)) {
            self.ask_others(id);
        }
        if self.prober.next_probe <= now {
            self.prober.next_probe = now + self.patience();
            self.prober.doubted.clear();
            if let Some(name) = self.next_in_round() {
                self.probe(&name);
            }
        }
    }

    /// Probes a member out of turn.
    pub(super) fn doubt(&mut self, name: &Name) {
        if !self.prober.doubted.contains(name) {
            self.prober.doubted.push(name.clone());
            self.probe(name);
        }
    }

    pub(super) fn probe_for(&mut self, requester: Contact, their_probe: u64, target: Contact) {
        if self.prober.relays.len() < MAX_IN_FLIGHT {
            let id = self.prober.next_id();
            let deadline = self.now + self.tuning.probe_interval.mul_f64(DIRECT_SHARE);
            self.prober.relays.insert(id, Relay { requester, their_probe, deadline });
            self.send(target, Body::Ping { probe: id });
        }
    }

    pub(super) fn on_ack(&mut self, id: u64) {
        if let Some(relay) = self.prober.relays.remove(&id) {
            self.send(relay.requester, Body::Ack { probe: relay.their_probe });
        } else {
            self.prober.succeed(id);
            self.prober.tcp_acks_in_a_row = 0;
        }
    }

    /// A link is opened by name, so the answer may come from the target's successor.
    pub(super) fn on_tcp_ack(&mut self, id: u64, from: &Contact) {
        if self.prober.probes.get(&id).is_some_and(|probe| probe.target == *from) && self.prober.succeed(id) {
            self.prober.tcp_acks_in_a_row += 1;
            if self.prober.tcp_acks_in_a_row.is_multiple_of(TCP_ACKS_BEFORE_WARNING) {
                self.effects.push(Effect::UdpBlocked);
            }
        }
    }

    fn next_in_round(&mut self) -> Option<Name> {
        if self.prober.round.is_empty() {
            self.prober.round = self.table.live_names().to_vec();
            self.prober.round.shuffle(&mut self.rng);
        }
        std::iter::from_fn(|| self.prober.round.pop()).find(|name| self.table.get_live(name).is_some())
    }

    fn probe(&mut self, name: &Name) {
        let Some(target) = self.table.get_live(name).map(|member| member.contact()) else { return };
        let is_under_way = self.prober.probes.values().any(|probe| probe.target == target);
        if is_under_way || self.prober.probes.len() >= MAX_IN_FLIGHT || self.me.state == State::Left {
            return;
        }
        let (id, patience) = (self.prober.next_id(), self.patience());
        let ask_others_at = Some(self.now + patience.mul_f64(DIRECT_SHARE));
        let probe =
            Probe { target: target.clone(), ask_others_at, deadline: self.now + patience, awaited_nacks: 0 };
        self.prober.probes.insert(id, probe);
        self.send(target, Body::Ping { probe: id });
    }

    fn ask_others(&mut self, id: u64) {
        let Some(probe) = self.prober.probes.get_mut(&id) else { return };
        let (target, wanted) = (probe.target.clone(), self.tuning.indirect_probes as usize);
        let mut helpers = self.table.pick(wanted + 1, &mut self.rng);
        helpers.retain(|helper| helper.name != target.name && !self.suspicions.contains_key(&helper.name));
        helpers.truncate(wanted);
        probe.ask_others_at = None;
        probe.awaited_nacks = helpers.len();
        for helper in helpers {
            self.send(helper, Body::PingFor { probe: id, target: target.clone() });
        }
        let ping = self.compose(&target.name, Body::Ping { probe: id });
        self.call(target, ping);
    }
}
