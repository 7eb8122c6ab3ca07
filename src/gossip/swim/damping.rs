//! Flap damping: a member that keeps coming and going is kept out of the ring until it steadies.
//!
//! Each node scores the flaps that it has good evidence of. A score past the limit damps nobody by
//! itself: most of the members that are asked must have reached the same score on their own.

use std::collections::BTreeMap;
use std::time::Instant;

use super::{Effect, Swim};
use crate::config;
use crate::config::Name;
use crate::gossip::{AppHealth, Body, Contact, Damping, Member, State};

/// How many others are asked.
const PANEL: usize = 5;
/// A member returns when its score is the limit divided by this, and no score passes the limit times this.
const MARGIN: f64 = 3.0;

pub struct Flaps {
    settings: config::Damping,
    records: BTreeMap<Name, Record>,
}

struct Record {
    /// With the score as it was at `scored_at`.
    damping: Damping,
    scored_at: Instant,
    decided_at: Instant,
    inquiry: Option<Inquiry>,
}

struct Inquiry {
    awaited: Vec<Name>,
    votes_needed: usize,
}

impl Flaps {
    pub fn new(settings: config::Damping) -> Self {
        Self { settings, records: BTreeMap::new() }
    }

    /// With the score decayed until `now`.
    pub fn of(&self, name: &Name, now: Instant) -> Damping {
        self.records.get(name).map_or_else(Damping::default, |record| {
            let half_lives = (now - record.scored_at).div_duration_f64(self.settings.half_life);
            Damping { score: record.damping.score * 0.5f64.powf(half_lives), ..record.damping }
        })
    }

    fn set(&mut self, name: &Name, damping: Damping, now: Instant) -> &mut Record {
        let fresh = Record { damping, scored_at: now, decided_at: now, inquiry: None };
        let record = self.records.entry(name.clone()).or_insert(fresh);
        if damping.rank() != record.damping.rank() {
            (record.decided_at, record.inquiry) = (now, None);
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
    /// The members to keep out of the ring. Should several be damped at once, beyond the allowed share,
    /// every node leaves the same ones in.
    pub fn damped(&self) -> Vec<Name> {
        let listed = self.flaps.damped().map(|(name, _)| name).filter(|name| self.member(name).is_some());
        listed.take(self.most_damped()).cloned().collect()
    }

    /// Called before `new` replaces the member's record.
    pub(super) fn score_change(&mut self, new: &Member) {
        let Some(old) = self.table.get_listed(&new.name) else { return };
        // One accuser alone may be the one with the bad link.
        let is_well_founded = |accusers: &[Name]| accusers.len() > 1 || accusers.contains(&self.me.name);
        let is_flap = match old.state {
            _ if new.state != State::Alive || old.profile.is_draining() || new.profile.is_draining() => false,
            State::Left => false,
            State::Faulty => true,
            _ if old.instance != new.instance => true,
            _ if (old.profile.app, new.profile.app) == (AppHealth::Healthy, AppHealth::Unhealthy) => true,
            _ => self.suspicions.get(&new.name).is_some_and(|suspicion| is_well_founded(&suspicion.accusers)),
        };
        if is_flap && self.flaps.settings.enabled && new.profile.app != AppHealth::None {
            let damping = self.flaps.of(&new.name, self.now);
            self.flaps.set(&new.name, Damping { score: damping.score + 1.0, ..damping }, self.now);
        }
    }

    /// Returns whether it was news. While a member is damped, all share the highest score, so that a node
    /// that missed its latest flaps does not let it back early.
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

    pub(super) fn review_flaps(&mut self) {
        let config::Damping { limit, max_duration, .. } = self.flaps.settings;
        self.flaps.records.retain(|name, _| *name == self.me.name || self.table.get_listed(name).is_some());
        for (name, decided_at) in
            Vec::from_iter(self.flaps.records.iter().map(|(name, record)| (name.clone(), record.decided_at)))
        {
            let Damping { is_damped, score, .. } = self.flaps.of(&name, self.now);
            if is_damped && (score < limit / MARGIN || self.now >= decided_at + max_duration) {
                self.decide(&name, false);
            } else if !is_damped
                && score >= limit
                && self.has_room_to_damp()
                && self.table.get_live(&name).is_some()
            {
                self.inquire(&name);
            }
        }
    }

    pub(super) fn answer_inquiry(&mut self, asker: Contact, subject: Contact) {
        if self.flaps.of(&subject.name, self.now).score >= self.flaps.settings.limit {
            self.send(asker, Body::ItFlaps { subject });
        }
    }

    pub(super) fn count_vote(&mut self, voter: &Name, subject: &Name) {
        let Some(inquiry) = self.flaps.records.get_mut(subject).and_then(|record| record.inquiry.as_mut())
        else {
            return;
        };
        if inquiry.awaited.extract_if(.., |awaited| awaited == voter).count() > 0 {
            inquiry.votes_needed = inquiry.votes_needed.saturating_sub(1);
            if inquiry.votes_needed == 0 && self.has_room_to_damp() {
                self.decide(subject, true);
            }
        }
    }

    /// Damps or releases a member for the whole cluster. A release clears its score everywhere.
    pub(super) fn decide(&mut self, name: &Name, is_damped: bool) {
        let known = self.flaps.of(name, self.now);
        self.merge_damping(name, Damping { epoch: known.epoch + 1, is_damped, score: known.score });
        self.spread(name);
    }

    /// Added to the table's checksum, so that a missed decision prompts a sync.
    pub(super) fn damping_checksum(&self) -> u64 {
        let live = self
            .flaps
            .damped()
            .filter(|(name, _)| self.member(name).is_some_and(|member| member.state.is_live()));
        live.fold(0, |sum, (name, record)| {
            sum ^ farmhash::fingerprint64(name.as_str().as_bytes()).wrapping_add(record.damping.epoch)
        })
    }

    fn inquire(&mut self, name: &Name) {
        let Some(subject) = self.table.get_live(name).map(|member| member.contact()) else { return };
        let mut panel = self.table.pick(PANEL + 1, &mut self.rng);
        panel.retain(|member| member.name != *name);
        panel.truncate(PANEL);
        // Members across a partition that comes and goes count as votes against, so its small side damps nobody.
        let is_cut_off =
            |name: &&Name| self.table.get(name).is_some_and(|member| member.state == State::Faulty);
        let seats = (panel.len() + self.flaps.records.keys().filter(is_cut_off).count()).min(PANEL);
        let inquiry = Inquiry {
            awaited: panel.iter().map(|member| member.name.clone()).collect(),
            votes_needed: seats / 2 + 1,
        };
        self.flaps.set(name, self.flaps.of(name, self.now), self.now).inquiry = Some(inquiry);
        for member in panel {
            self.send(member, Body::DoesItFlap { subject: subject.clone() });
        }
    }

    fn has_room_to_damp(&self) -> bool {
        self.flaps.damped().count() < self.most_damped()
    }

    fn most_damped(&self) -> usize {
        let counts = |member: &&std::sync::Arc<Member>| {
            let could_own = member.state.is_live() && member.profile.app != AppHealth::None;
            could_own || self.flaps.of(&member.name, self.now).is_damped
        };
        let population = self.members().filter(counts).count();
        ((population as f64 * self.flaps.settings.max_share) as usize).min(population.saturating_sub(1))
    }
}
