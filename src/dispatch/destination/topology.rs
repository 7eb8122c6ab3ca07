//! A consistent snapshot of the cluster: the members, their ring, and a destination for each member.

use std::sync::Arc;

use super::Destination;
use crate::config::Name;
use crate::gossip::{AppHealth, Contact, Member, State, View};
use crate::ring::{Moves, Position, Ring};
use crate::runtime::HashMap;

#[derive(Default)]
pub struct Topology {
    /// All members, sorted by name.
    pub members: Vec<Arc<Member>>,
    pub ring: Arc<Ring>,
    pub damped: Vec<Name>,
    /// When each key last moved. The times are epochs.
    pub moves: Moves,
    /// The value of [`View::refutations`].
    refutations: u64,
    /// The destinations of the ring's members, in the same order as `ring.members()`.
    owners: Vec<Arc<Destination>>,
    /// A destination for every live member that has an app. Members outside the ring are included, so that leaving
    /// the ring cuts off no request.
    destinations: HashMap<Name, (Contact, Arc<Destination>)>,
}

impl Topology {
    /// Builds the next topology from a new view. Existing destinations are reused, and `reach` creates any others.
    /// The keys that move get `epoch`.
    pub fn succeeded_by(
        &self,
        View { members, damped, refutations, .. }: View,
        epoch: u64,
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
        // Members that are stopping or damped own keys only when no other member can.
        let demotion = |member: &Member| (member.profile.is_stopping, damped.contains(&member.name));
        let least = ready.clone().map(|member| demotion(member)).min();
        let in_ring = ready.filter(|member| Some(demotion(member)) == least);
        let weights: Vec<_> = in_ring.map(|member| (member.name.clone(), member.profile.weight)).collect();
        let ring = Ring::shared(weights);
        let owners = ring.members().iter().map(|(name, _)| destinations[name].1.clone()).collect();
        let mut moves = self.moves.clone();
        // While this node was suspected, the other members may have taken it out of their rings.
        moves.update(ring.members(), |_| refutations != self.refutations, epoch);
        Self { members, ring, damped, moves, refutations, owners, destinations }
    }

    /// Returns the destinations whose members are faulty, restarted or forgotten in `next`. A member that left
    /// cleanly is not included, because it has finished its replies.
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

    /// Returns this ring's destinations that are stuck or have an unhealthy app in `next`. Returns none if the ring
    /// of `next` is empty, because no other member could serve their requests.
    pub fn unhealthy_in<'a>(&'a self, next: &'a Self) -> impl Iterator<Item = &'a Arc<Destination>> {
        let is_unhealthy = |name: &Name| {
            next.member(name.as_str())
                .is_some_and(|member| member.profile.app == AppHealth::Unhealthy || member.profile.is_stuck)
        };
        self.owners.iter().filter(move |owner| !next.owners.is_empty() && is_unhealthy(&owner.name))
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

    /// Returns a member's destination, if the member is in the ring.
    pub fn owner_named(&self, name: &Name) -> Option<&Arc<Destination>> {
        self.owners.get(self.ring.members().binary_search_by(|(member, _)| member.cmp(name)).ok()?)
    }

    /// Returns the key's owner, and then the members that would inherit the key, in order.
    pub fn preference(&self, position: Position) -> impl Iterator<Item = &Arc<Destination>> {
        self.ring.preference(position).map(|index| &self.owners[index])
    }
}
