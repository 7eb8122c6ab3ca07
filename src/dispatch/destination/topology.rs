//! One consistent picture of the cluster: the members, their ring, and the way to each of them.

use std::collections::HashMap;
use std::sync::Arc;

use super::Destination;
use crate::config::Name;
use crate::gossip::{AppHealth, Contact, Member, State, View};
use crate::ring::{Position, Ring};

#[derive(Default)]
pub struct Topology {
    /// Sorted by name.
    pub members: Vec<Arc<Member>>,
    pub ring: Arc<Ring>,
    pub damped: Vec<Name>,
    /// In the order of the ring's members.
    owners: Vec<Arc<Destination>>,
    /// Every live member that has an app, in the ring or not, so that leaving it cuts no request off.
    destinations: HashMap<Name, (Contact, Arc<Destination>)>,
}

impl Topology {
    /// The picture that follows this one. `reach` opens the way to a member that is new.
    pub fn succeeded_by(
        &self,
        View { members, damped, .. }: View,
        reach: impl Fn(&Member) -> Option<Arc<Destination>>,
    ) -> Self {
        let destination_of = |member: &Arc<Member>| {
            let known =
                self.destinations.get(&member.name).filter(|(contact, _)| *contact == member.contact());
            let destination = known.map(|(_, destination)| destination.clone()).or_else(|| reach(member))?;
            Some((member.name.clone(), (member.contact(), destination)))
        };
        let destinations: HashMap<_, _> =
            members.iter().filter(|member| member.state.is_live()).filter_map(destination_of).collect();

        let ready =
            members.iter().filter(|member| member.is_ready() && destinations.contains_key(&member.name));
        // Those that are stopping or damped own keys only when nobody else can.
        let reluctance = |member: &Member| (member.profile.is_stopping, damped.contains(&member.name));
        let least = ready.clone().map(|member| reluctance(member)).min();
        let in_ring = ready.filter(|member| Some(reluctance(member)) == least);
        let weights: Vec<_> = in_ring.map(|member| (member.name.clone(), member.profile.weight)).collect();
        let ring = Ring::shared(weights);
        let owners = ring.members().iter().map(|(name, _)| destinations[name].1.clone()).collect();
        Self { members, ring, damped, owners, destinations }
    }

    /// The destinations that died on the way to `next`. One that left has finished its replies.
    pub fn failed_in<'a>(&'a self, next: &'a Self) -> impl Iterator<Item = &'a Arc<Destination>> {
        let has_failed = |contact: &Contact| {
            let member = next.member(contact.name.as_str());
            member.is_none_or(|member| member.state == State::Faulty || member.instance != contact.instance)
        };
        self.destinations
            .values()
            .filter(move |(contact, _)| has_failed(contact))
            .map(|(_, destination)| destination)
    }

    /// The destinations that got stuck, or whose app turned unhealthy, on the way to `next`, if another can serve.
    pub fn sickened_in<'a>(&'a self, next: &'a Self) -> impl Iterator<Item = &'a Arc<Destination>> {
        let is_sick = |name: &Name| {
            next.member(name.as_str())
                .is_some_and(|member| member.profile.app == AppHealth::Unhealthy || member.profile.is_stuck)
        };
        self.owners.iter().filter(move |owner| !next.owners.is_empty() && is_sick(&owner.name))
    }

    pub fn destination(&self, name: &str) -> Option<&Arc<Destination>> {
        self.destinations.get(name).map(|(_, destination)| destination)
    }

    pub fn destinations(&self) -> impl Iterator<Item = &Arc<Destination>> {
        self.destinations.values().map(|(_, destination)| destination)
    }

    pub fn member(&self, name: &str) -> Option<&Arc<Member>> {
        self.members.get(self.members.binary_search_by(|member| member.name.as_str().cmp(name)).ok()?)
    }

    pub fn is_in_ring(&self, name: &Name) -> bool {
        self.owner_named(name).is_some()
    }

    pub fn owner_named(&self, name: &Name) -> Option<&Arc<Destination>> {
        self.owners.get(self.ring.members().binary_search_by(|(member, _)| member.cmp(name)).ok()?)
    }

    /// The key's owner, and then those that would inherit it.
    pub fn preference(&self, position: Position) -> impl Iterator<Item = &Arc<Destination>> {
        self.ring.preference(position).map(|index| &self.owners[index])
    }
}
