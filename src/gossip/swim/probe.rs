//! SWIM's failure detector. A probe starts with a direct ping. If no ack comes, the node sends ping-reqs to other
//! members and also pings over TCP. If there is still no ack at the deadline, the node suspects the target.
//!
//! This module also implements Lifeguard's local health aware probe: a node that seems slow itself probes more
//! slowly.

use std::collections::BTreeMap;
use std::time::Duration;

use rand::seq::SliceRandom;
use rand::{Rng, RngExt};

use super::{Effect, Swim};
use crate::config::Name;
use crate::gossip::{Body, Contact, State};
use crate::runtime::Instant;

/// The fraction of the probe interval for which a ping waits for its ack. After that time a prober sends its
/// ping-reqs, and a relay sends its nack.
const PING_TIMEOUT_FRACTION: f64 = 0.4;
/// The saturation limit of the local health multiplier. At this value a node probes eight times as slowly.
const MAX_HEALTH_MULTIPLIER: u32 = 7;
/// The limit on probes in flight. The same limit applies separately to relays.
const MAX_IN_FLIGHT: usize = 256;
const TCP_ACKS_BEFORE_WARNING: u32 = 4;

pub struct Prober {
    next_probe: Instant,
    /// The members that are still to be probed in this round-robin pass, in random order.
    round: Vec<Name>,
    /// The latest id given to a probe or relay. Ids start at 1.
    last_id: u64,
    probes: BTreeMap<u64, Probe>,
    relays: BTreeMap<u64, Relay>,
    /// The members that were probed out of turn in this interval. A burst of broken links to one member causes only
    /// one probe.
    probed_out_of_turn: Vec<Name>,
    /// Lifeguard's local health multiplier, where 0 means healthy. It rises by 1 when a probe fails with a nack
    /// missing, when this node stalls, and when this node refutes a suspicion. It falls by 1 when a probe succeeds.
    health_multiplier: u32,
    /// How many probes have succeeded over TCP since the last ack over UDP.
    tcp_acks_in_a_row: u32,
}

/// One of this node's own probes, which is waiting for an ack.
struct Probe {
    target: Contact,
    /// When to start the indirect probe, or `None` once it has started.
    indirect_at: Option<Instant>,
    deadline: Instant,
    /// The number of ping-reqs that have not been answered with a nack.
    awaited_nacks: usize,
}

/// A ping that this node sent to serve another member's ping-req.
struct Relay {
    requester: Contact,
    /// The requester's id for the probe, which the ack or nack must carry.
    requester_probe: u64,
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
            probed_out_of_turn: Vec::new(),
            health_multiplier: 0,
            tcp_acks_in_a_row: 0,
        }
    }

    pub fn next_wake(&self) -> Instant {
        let probes = self.probes.values().map(|probe| probe.indirect_at.unwrap_or(probe.deadline));
        probes.chain(self.relays.values().map(|relay| relay.deadline)).fold(self.next_probe, Ord::min)
    }

    /// Inserts a new member at a random position in the current pass, as SWIM prescribes.
    pub fn add_to_round(&mut self, name: Name, rng: &mut impl Rng) {
        self.round.push(name);
        let last = self.round.len() - 1;
        self.round.swap(rng.random_range(0..=last), last);
    }

    pub fn raise_health_multiplier(&mut self) {
        self.health_multiplier = (self.health_multiplier + 1).min(MAX_HEALTH_MULTIPLIER);
    }

    /// Cancels the probes in flight after this node stalled, because their acks may be waiting unread in the
    /// socket.
    pub fn on_stall(&mut self) {
        self.probes.clear();
        self.raise_health_multiplier();
    }

    pub fn on_nack(&mut self, id: u64) {
        if let Some(probe) = self.probes.get_mut(&id) {
            probe.awaited_nacks = probe.awaited_nacks.saturating_sub(1);
        }
    }

    /// Ends a probe as successful. Returns whether the probe was still in flight.
    fn succeed(&mut self, id: u64) -> bool {
        let was_open = self.probes.remove(&id).is_some();
        self.health_multiplier = self.health_multiplier.saturating_sub(was_open.into());
        was_open
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

impl Swim {
    /// The current probe interval: the configured interval times one more than the local health multiplier.
    pub fn probe_interval(&self) -> Duration {
        self.tuning.probe_interval * (1 + self.prober.health_multiplier)
    }

    /// Handles the relays and probes that have timed out, and starts the next periodic probe if it is due.
    pub(super) fn run_probes(&mut self) {
        let now = self.now;
        let unanswered: Vec<_> =
            self.prober.relays.extract_if(.., |_, relay| relay.deadline <= now).collect();
        for (_, relay) in unanswered {
            self.send(relay.requester, Body::Nack { probe: relay.requester_probe });
        }
        let failed: Vec<_> = self.prober.probes.extract_if(.., |_, probe| probe.deadline <= now).collect();
        for (_, probe) in failed {
            if probe.awaited_nacks > 0 {
                self.prober.raise_health_multiplier();
            }
            self.suspect(&probe.target);
        }
        let is_overdue = |probe: &Probe| probe.indirect_at.is_some_and(|at| at <= now);
        while let Some((&id, _)) = self.prober.probes.iter().find(|(_, probe)| is_overdue(probe)) {
            self.probe_indirectly(id);
        }
        if self.prober.next_probe <= now {
            self.prober.next_probe = now + self.probe_interval();
            self.prober.probed_out_of_turn.clear();
            if let Some(name) = self.next_in_round() {
                self.probe(&name);
            }
        }
    }

    /// Probes a member out of turn, at most once in each interval.
    pub(super) fn probe_now(&mut self, name: &Name) {
        if !self.prober.probed_out_of_turn.contains(name) {
            self.prober.probed_out_of_turn.push(name.clone());
            self.probe(name);
        }
    }

    pub(super) fn on_ping_req(&mut self, requester: Contact, requester_probe: u64, target: Contact) {
        if self.prober.relays.len() < MAX_IN_FLIGHT {
            let id = self.prober.next_id();
            let deadline = self.now + self.tuning.probe_interval.mul_f64(PING_TIMEOUT_FRACTION);
            self.prober.relays.insert(id, Relay { requester, requester_probe, deadline });
            self.send(target, Body::Ping { probe: id });
        }
    }

    pub(super) fn on_ack(&mut self, id: u64) {
        if let Some(relay) = self.prober.relays.remove(&id) {
            self.send(relay.requester, Body::Ack { probe: relay.requester_probe });
        } else {
            self.prober.succeed(id);
            self.prober.tcp_acks_in_a_row = 0;
        }
    }

    /// Handles an ack that came over TCP. A link is opened by name, so the ack may come from a newer process with
    /// the target's name. Such an ack does not count.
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
        let id = self.prober.next_id();
        let interval = self.probe_interval();
        let indirect_at = Some(self.now + interval.mul_f64(PING_TIMEOUT_FRACTION));
        let probe =
            Probe { target: target.clone(), indirect_at, deadline: self.now + interval, awaited_nacks: 0 };
        self.prober.probes.insert(id, probe);
        self.send(target, Body::Ping { probe: id });
    }

    /// Sends ping-reqs to a few members that are not suspect, and pings the target over TCP.
    fn probe_indirectly(&mut self, id: u64) {
        let Some(probe) = self.prober.probes.get_mut(&id) else { return };
        let target = probe.target.clone();
        let helper_count = self.tuning.indirect_probes as usize;
        let mut helpers = self.table.pick(helper_count + 1, &mut self.rng);
        helpers.retain(|helper| helper.name != target.name && !self.suspicions.contains_key(&helper.name));
        helpers.truncate(helper_count);
        probe.indirect_at = None;
        probe.awaited_nacks = helpers.len();
        for helper in helpers {
            self.send(helper, Body::PingReq { probe: id, target: target.clone() });
        }
        let ping = self.packet_with_updates(&target.name, Body::Ping { probe: id });
        self.call(target, ping);
    }
}
