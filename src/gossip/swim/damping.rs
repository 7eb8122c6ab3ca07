//! Flap damping: a member that keeps failing and recovering is kept out of the ring until it is stable.
//!
//! Each node scores the flaps for which it has good evidence. A node whose score for a member reaches the limit
//! polls a few other members. The member is damped only if a majority of the polled members have reached the limit
//! too.

use std::collections::BTreeMap;

use super::{Effect, Swim};
use crate::config::{self, Name};
use crate::gossip::{AppHealth, Body, Contact, Damping, Member, State};
use crate::runtime::Instant;

/// The most members that one poll asks.
const POLL_SIZE: usize = 5;
/// A damped member is released when its score falls below `limit / MARGIN`. Scores are capped at `limit × MARGIN`.
const MARGIN: f64 = 3.0;

/// The flap scores and damping decisions that this node knows.
pub struct Flaps {
    settings: config::Damping,
    records: BTreeMap<Name, Record>,
}

struct Record {
    /// The latest decision, with the score as it was at `scored_at`.
    damping: Damping,
    scored_at: Instant,
    /// When this node learned of the latest decision. `max_duration` counts from this time.
    decided_at: Instant,
    /// This node's latest poll on damping the member. A new decision ends the poll.
    poll: Option<Poll>,
}

/// A poll of other members on whether to damp a member.
struct Poll {
    /// The polled members that have not voted yet.
    awaited: Vec<Name>,
    /// How many more votes are needed to damp the member.
    votes_needed: usize,
}

impl Flaps {
    pub fn new(settings: config::Damping) -> Self {
        Self { settings, records: BTreeMap::new() }
    }

    /// A member's damping, with the score decayed to `now`.
    pub fn of(&self, name: &Name, now: Instant) -> Damping {
        self.records.get(name).map_or_else(Damping::default, |record| {
            let half_lives = (now - record.scored_at).div_duration_f64(self.settings.half_life);
            Damping { score: record.damping.score * 0.5f64.powf(half_lives), ..record.damping }
        })
    }

    fn set(&mut self, name: &Name, damping: Damping, now: Instant) -> &mut Record {
        let fresh = Record { damping, scored_at: now, decided_at: now, poll: None };
        let record = self.records.entry(name.clone()).or_insert(fresh);
        if damping.rank() != record.damping.rank() {
            record.decided_at = now;
            record.poll = None;
        }
        record.damping = Damping { score: damping.score.min(self.settings.limit * MARGIN), ..damping };
        record.scored_at = now;
        record
    }

    fn damped(&self) -> impl Iterator<Item = (&Name, &Record)> {
        self.records.iter().filter(|(_, record)| record.damping.is_damped)
    }
}

impl Swim {
    /// The members to keep out of the ring.
    ///
    /// Concurrent polls can damp more members than `max_share` allows. The list is then truncated in name order, so
    /// that every node keeps the same members out.
    pub fn damped(&self) -> Vec<Name> {
        let listed = self.flaps.damped().map(|(name, _)| name).filter(|name| self.member(name).is_some());
        listed.take(self.max_damped()).cloned().collect()
    }

    /// Adds 1 to a member's score if the change to `new` is a flap. Call this before `new` replaces the member's
    /// record.
    ///
    /// A flap is a return from faulty, a restart without leaving, an app that turns unhealthy, or the refutation of
    /// a credible suspicion. A draining member and a member with no app are never scored.
    pub(super) fn score_change(&mut self, new: &Member) {
        let Some(old) = self.table.get_listed(&new.name) else { return };
        // A single suspicion from another node is not credible, because that node may have the bad link.
        let is_credible =
            |suspected_by: &[Name]| suspected_by.len() > 1 || suspected_by.contains(&self.me.name);
        let is_flap = match old.state {
            _ if new.state != State::Alive || old.profile.is_draining() || new.profile.is_draining() => false,
            State::Left => false,
            State::Faulty => true,
            _ if old.instance != new.instance => true,
            _ if (old.profile.app, new.profile.app) == (AppHealth::Healthy, AppHealth::Unhealthy) => true,
            _ => self.suspicions.get(&new.name).is_some_and(|suspicion| is_credible(&suspicion.suspected_by)),
        };
        if is_flap && self.flaps.settings.enabled && new.profile.app != AppHealth::None {
            let damping = self.flaps.of(&new.name, self.now);
            self.flaps.set(&new.name, Damping { score: damping.score + 1.0, ..damping }, self.now);
        }
    }

    /// Merges another node's damping decision, and returns whether that decision was newer.
    ///
    /// While a member is damped, nodes adopt the highest score that they receive. A node that missed the latest
    /// flaps therefore does not release the member early.
    pub(super) fn merge_damping(&mut self, name: &Name, theirs: Damping) -> bool {
        let ours = self.flaps.of(name, self.now);
        let is_news = theirs.rank() > ours.rank();
        if is_news {
            self.effects.push(Effect::Changed(name.clone()));
        }
        if is_news || (theirs.is_damped && theirs.rank() == ours.rank()) {
            let score = if theirs.is_damped { theirs.score.max(ours.score) } else { 0.0 };
            self.flaps.set(name, Damping { score, ..theirs }, self.now);
        }
        is_news
    }

    /// Releases the damped members that are due, and starts a poll for each live member whose score has reached the
    /// limit.
    pub(super) fn review_flaps(&mut self) {
        let config::Damping { limit, max_duration, .. } = self.flaps.settings;
        self.flaps.records.retain(|name, _| *name == self.me.name || self.table.get_listed(name).is_some());
        let decisions: Vec<_> =
            self.flaps.records.iter().map(|(name, record)| (name.clone(), record.decided_at)).collect();
        for (name, decided_at) in decisions {
            let Damping { is_damped, score, .. } = self.flaps.of(&name, self.now);
            if is_damped && (score < limit / MARGIN || self.now >= decided_at + max_duration) {
                self.decide_damping(&name, false);
            } else if !is_damped
                && score >= limit
                && self.has_room_to_damp()
                && self.table.get_live(&name).is_some()
            {
                self.start_poll(&name);
            }
        }
    }

    /// Votes to damp `subject` if this node's own score for it has reached the limit.
    pub(super) fn on_flap_poll(&mut self, requester: Contact, subject: Contact) {
        if self.flaps.of(&subject.name, self.now).score >= self.flaps.settings.limit {
            self.send(requester, Body::FlapVote { subject });
        }
    }

    pub(super) fn on_flap_vote(&mut self, voter: &Name, subject: &Name) {
        let Some(poll) = self.flaps.records.get_mut(subject).and_then(|record| record.poll.as_mut()) else {
            return;
        };
        if poll.awaited.extract_if(.., |awaited| awaited == voter).count() > 0 {
            poll.votes_needed = poll.votes_needed.saturating_sub(1);
            if poll.votes_needed == 0 && self.has_room_to_damp() {
                self.decide_damping(subject, true);
            }
        }
    }

    /// Damps or releases a member for the whole cluster. A release clears the member's score on every node.
    pub(super) fn decide_damping(&mut self, name: &Name, is_damped: bool) {
        let known = self.flaps.of(name, self.now);
        self.merge_damping(name, Damping { epoch: known.epoch + 1, is_damped, score: known.score });
        self.disseminate(name);
    }

    /// A checksum of the damped live members. It is part of each packet's checksum, so that a missed decision
    /// starts a sync.
    pub(super) fn damping_checksum(&self) -> u64 {
        let live = self
            .flaps
            .damped()
            .filter(|(name, _)| self.member(name).is_some_and(|member| member.state.is_live()));
        live.fold(0, |sum, (name, record)| {
            sum ^ farmhash::fingerprint64(name.as_str().as_bytes()).wrapping_add(record.damping.epoch)
        })
    }

    fn start_poll(&mut self, name: &Name) {
        let Some(subject) = self.table.get_live(name).map(|member| member.contact()) else { return };
        let mut polled = self.table.pick(POLL_SIZE + 1, &mut self.rng);
        polled.retain(|member| member.name != *name);
        polled.truncate(POLL_SIZE);
        // Faulty members with a flap record count as votes against. Otherwise the minority side of an intermittent
        // partition could damp members of the majority side.
        let is_cut_off =
            |name: &&Name| self.table.get(name).is_some_and(|member| member.state == State::Faulty);
        let electorate = (polled.len() + self.flaps.records.keys().filter(is_cut_off).count()).min(POLL_SIZE);
        let poll = Poll {
            awaited: polled.iter().map(|member| member.name.clone()).collect(),
            votes_needed: electorate / 2 + 1,
        };
        self.flaps.set(name, self.flaps.of(name, self.now), self.now).poll = Some(poll);
        for member in polled {
            self.send(member, Body::FlapPoll { subject: subject.clone() });
        }
    }

    fn has_room_to_damp(&self) -> bool {
        self.flaps.damped().count() < self.max_damped()
    }

    /// How many members may be damped at once: `max_share` of the members with an app, and never all of them.
    fn max_damped(&self) -> usize {
        let counts = |member: &&std::sync::Arc<Member>| {
            let could_own = member.state.is_live() && member.profile.app != AppHealth::None;
            could_own || self.flaps.of(&member.name, self.now).is_damped
        };
        let population = self.members().filter(counts).count();
        ((population as f64 * self.flaps.settings.max_share) as usize).min(population.saturating_sub(1))
    }
}
