//! Plans the store's membership changes, as a pure function of what the leader sees.
//!
//! The store has a fixed number of *seats*, and each voter holds one. A spare gets a seat in two steps: it joins as the
//! only learner, and it is promoted to a voter once it keeps up with the log.

use std::collections::BTreeSet;

use crate::runtime::{HashMap, Instant};

/// The status of a voter or of the learner, as the leader sees it.
#[derive(Clone, Debug, Default)]
pub struct ReplicaStatus {
    pub id: u64,
    /// The name of the member that holds the replica.
    pub name: String,
    /// The replica responds, and keeps up with the log.
    pub is_working: bool,
    /// The replica has not responded for a few seconds.
    pub is_silent: bool,
    /// The replica has not worked for `store.replace_after`, or its member now holds another replica.
    pub is_lost: bool,
    /// The replica's member is stopping.
    pub is_leaving: bool,
}

/// The leader's view of which replicas hold the voters' seats, and which replicas could take one.
#[derive(Debug, Default)]
pub struct Seats {
    pub leader: u64,
    /// The number of voters that the store should have.
    pub wanted: usize,
    pub voters: Vec<ReplicaStatus>,
    pub learner: Option<ReplicaStatus>,
    /// The ids and names of the replicas that could become voters. They include the learner while it is eligible.
    pub spares: Vec<(u64, String)>,
    /// The learner would be a spare but for a stall of its disk, which has not lasted long. Installing a large snapshot
    /// causes such a stall.
    pub is_learner_stalling: bool,
    /// When each spare was last dropped as the learner, by its id.
    pub dropped: HashMap<u64, Instant>,
    /// A stopping voter has waited long enough that spares should now be promoted to let it go.
    pub is_handover_due: bool,
}

/// One membership change.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    AddLearner(u64, String),
    RemoveLearner(u64),
    SetVoters(BTreeSet<u64>),
}

impl Seats {
    /// The next membership change, or `None` if there is nothing to do yet.
    pub fn next_step(&self) -> Option<Step> {
        let vacating = self.vacating();
        if self.voters.len() > self.wanted {
            let surplus = vacating.or_else(|| self.voters.iter().find(|voter| voter.id != self.leader))?.id;
            return self
                .works_without(|voter| voter.id == surplus)
                .then(|| Step::SetVoters(self.voters_except(Some(surplus))));
        }
        let needs_voter = self.voters.len() < self.wanted || vacating.is_some();
        let Some(learner) = &self.learner else {
            // Spares that were dropped as the learner are tried last. Otherwise a wiped node is preferred, so that it
            // takes back its own seat.
            let spares = self.spares.iter();
            let spare =
                spares.min_by_key(|(id, name)| (self.dropped.get(id), self.voter_named(name).is_none()));
            return spare.filter(|_| needs_voter).map(|(id, name)| Step::AddLearner(*id, name.clone()));
        };
        let has_untried =
            self.spares.iter().any(|(id, _)| *id != learner.id && !self.dropped.contains_key(id));
        let has_failed = learner.is_lost || (learner.is_silent && has_untried);
        let is_spare = self.spares.iter().any(|(id, _)| *id == learner.id);
        if !needs_voter || has_failed || !(is_spare || self.is_learner_stalling) {
            return Some(Step::RemoveLearner(learner.id));
        }
        let mut voters =
            self.voters_except(self.voter_named(&learner.name).or(vacating).map(|voter| voter.id));
        voters.insert(learner.id);
        (learner.is_working && is_spare).then_some(Step::SetVoters(voters))
    }

    /// Whether the voters that are stopping must wait. They must if the remaining voters are not a majority, and
    /// promoting spares could make one.
    pub fn must_hand_over(&self) -> bool {
        let staying = self.voters.iter().filter(|voter| voter.is_working && !voter.is_leaving).count();
        let majority = self.voters.len() / 2 + 1;
        staying < majority && staying + self.spares.len() + usize::from(self.is_learner_stalling) >= majority
    }

    /// Whether the remaining voters have a working majority, once the voters that match `is_removed` are removed.
    pub fn works_without(&self, is_removed: impl Fn(&ReplicaStatus) -> bool) -> bool {
        let rest = || self.voters.iter().filter(|voter| !is_removed(voter));
        rest().filter(|voter| voter.is_working).count() > rest().count() / 2
    }

    /// Whether the store keeps a working majority while this replica is offline but still a voter.
    pub fn can_spare(&self, id: u64) -> bool {
        self.voters.iter().filter(|voter| voter.is_working && voter.id != id).count() > self.voters.len() / 2
    }

    /// The voter whose seat should go to a spare. A lost voter comes first. During a handover, a voter that is not
    /// working comes next, then a stopping follower, and then a stopping leader.
    fn vacating(&self) -> Option<&ReplicaStatus> {
        let for_handover = || {
            let replaceable = self.voters.iter().filter(|voter| !voter.is_working || voter.is_leaving);
            replaceable.min_by_key(|voter| (voter.is_working, voter.id == self.leader))
        };
        let is_handing_over = self.is_handover_due && self.must_hand_over();
        self.voters.iter().find(|voter| voter.is_lost).or_else(|| for_handover().filter(|_| is_handing_over))
    }

    /// The voter that belongs to the member `name`. A wiped node has the same name as before, but a new replica id.
    fn voter_named(&self, name: &str) -> Option<&ReplicaStatus> {
        self.voters.iter().find(|voter| voter.name == name)
    }

    fn voters_except(&self, removed: Option<u64>) -> BTreeSet<u64> {
        self.voters.iter().map(|voter| voter.id).filter(|id| Some(*id) != removed).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a voter, numbered from 1: `w` works, `d` is down, `l` is lost and `s` works but is stopping.
    /// Spares are numbered from 11.
    fn seats(voters: &str, spares: u64) -> Seats {
        let status = |(id, state)| ReplicaStatus {
            id,
            name: format!("n{id}"),
            is_working: matches!(state, 'w' | 's'),
            is_silent: matches!(state, 'd' | 'l'),
            is_lost: state == 'l',
            is_leaving: state == 's',
        };
        Seats {
            leader: 1,
            wanted: if voters.len() > 3 { 5 } else { 3 },
            voters: (1..).zip(voters.chars()).map(status).collect(),
            spares: (11..11 + spares).map(|id| (id, format!("n{id}"))).collect(),
            is_handover_due: voters.contains('s'),
            ..Seats::default()
        }
    }

    /// Takes every step, with learners that catch up at once, and returns the voters.
    fn settle(mut seats: Seats) -> Vec<u64> {
        while let Some(step) = seats.next_step() {
            match step {
                Step::AddLearner(id, name) => {
                    seats.learner =
                        Some(ReplicaStatus { id, name, is_working: true, ..ReplicaStatus::default() })
                }
                Step::RemoveLearner(_) => seats.learner = None,
                Step::SetVoters(ids) => {
                    seats.voters.extend(seats.learner.take());
                    seats.voters.retain(|voter| ids.contains(&voter.id));
                    seats.spares.retain(|(id, _)| !ids.contains(id));
                }
            }
        }
        assert!(!seats.must_hand_over());
        seats.voters.iter().map(|voter| voter.id).collect()
    }

    #[test]
    fn a_learner_that_stalls_on_its_snapshot_is_neither_dropped_nor_promoted() {
        let learner = Some(ReplicaStatus { id: 20, is_working: true, ..ReplicaStatus::default() });
        let stalling = Seats { learner, is_learner_stalling: true, ..seats("wwl", 1) };
        assert_eq!(stalling.next_step(), None);
        assert_eq!(
            Seats { is_learner_stalling: false, ..stalling }.next_step(),
            Some(Step::RemoveLearner(20))
        );
    }

    #[test]
    fn a_spare_fills_a_seat_that_is_empty_or_lost_and_no_other() {
        assert_eq!(settle(seats("ww", 2)), [1, 2, 11]);
        assert_eq!(settle(seats("wlw", 2)), [1, 3, 11]);
        assert_eq!(settle(seats("wdw", 2)), [1, 2, 3]);
    }

    #[test]
    fn a_voter_that_stops_gives_up_a_seat_only_to_save_the_majority() {
        assert_eq!(settle(seats("wws", 2)), [1, 2, 3]);
        assert_eq!(settle(seats("wds", 2)), [1, 3, 11]);
        assert_eq!(settle(seats("ssw", 2)), [1, 3, 11]);
        assert_eq!(settle(seats("sss", 2)), [1, 11, 12]);
        assert_eq!(settle(seats("sss", 1)), [1, 2, 3], "one spare cannot save it");
        assert_eq!(settle(seats("wwdss", 2)), [1, 2, 4, 5, 11]);
    }

    #[test]
    fn a_silent_learner_makes_way_for_a_spare_that_has_not_been_tried() {
        let mut seats = seats("ww", 2);
        let silent = |id| Some(ReplicaStatus { id, is_silent: true, ..ReplicaStatus::default() });
        seats.learner = silent(11);
        assert_eq!(seats.next_step(), Some(Step::RemoveLearner(11)));
        (seats.learner, seats.dropped) = (None, [(11, Instant::now())].into());
        assert_eq!(seats.next_step(), Some(Step::AddLearner(12, "n12".into())));
        seats.learner = silent(12);
        assert_eq!(seats.next_step(), None, "the last one gets all of `replace_after`");
    }

    #[test]
    fn a_wiped_node_takes_its_own_seat_and_a_learner_votes_only_once_it_keeps_up() {
        let mut wiped = seats("wlw", 1);
        wiped.spares.push((22, "n2".into()));
        assert_eq!(wiped.next_step(), Some(Step::AddLearner(22, "n2".into())));
        wiped.learner = Some(ReplicaStatus { id: 22, name: "n2".into(), ..ReplicaStatus::default() });
        assert_eq!(wiped.next_step(), None);
        wiped.spares.pop();
        assert_eq!(wiped.next_step(), Some(Step::RemoveLearner(22)));
    }
}
