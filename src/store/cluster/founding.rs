//! The rules for founding the store. It is founded once, by fresh nodes that were started with `--expect`.
//!
//! The fresh node whose name sorts first asks the others whether they see the same list of founders. A node agrees
//! only to a list that it has seen unchanged for longer than a round of asking may take. So no node can agree to two
//! foundings that overlap in time.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::gossip::View;
use crate::runtime::{self, Instant};
use crate::store::peers::Peers;

/// How long a node must see the same list of founders before it agrees. It must exceed [`ROUND_TIMEOUT`].
const STEADY_FOR: Duration = Duration::from_secs(1);
/// The time within which all founders must agree for a round to count.
pub const ROUND_TIMEOUT: Duration = Duration::from_millis(500);

/// The founders' member names and replica ids, sorted by name.
pub type Founders = Vec<(String, u64)>;

/// Returns the wall clock in microseconds. The id is also the base of the store's fences, so they begin above the
/// fences of any earlier store.
pub fn new_store_id() -> u64 {
    runtime::since_epoch().as_micros().max(1) as u64
}

/// The members that would found a store now. The error says what is still missing.
pub fn founders(view: &View) -> Result<Founders, String> {
    let fresh = view
        .members
        .iter()
        .filter(|member| member.state.is_live())
        .map(|member| (&member.name, member.profile.store));
    let fresh: Vec<_> =
        fresh.filter(|(_, store)| store.expect > 0 && store.id == 0 && store.replica != 0).collect();
    let Some(expected) = fresh.iter().map(|(_, store)| store.expect as usize).max() else {
        return Err(
            "no node was started with --expect; give --expect 3 to three nodes, or --expect 1 to a lone one"
                .into(),
        );
    };
    if fresh.len() < expected {
        return Err(format!(
            "only {} of the {expected} nodes that --expect asks for have joined",
            fresh.len()
        ));
    }
    if !view.have_seeds_answered {
        return Err("not every seed of this node has answered, and one of them might know of a store".into());
    }
    Ok(fresh.into_iter().map(|(name, store)| (name.to_string(), store.replica)).collect())
}

/// Decides whether this node agrees to a founding.
pub struct Founding {
    peers: Arc<Peers>,
    observed: Mutex<ObservedFounders>,
}

impl Founding {
    pub fn new(peers: Arc<Peers>, has_seeds: bool) -> Self {
        Self { peers, observed: ObservedFounders::new(has_seeds, Instant::now()).into() }
    }

    pub fn agrees_to(&self, proposed: &Founders) -> bool {
        let current = founders(&self.peers.view()).unwrap_or_default();
        let mut observed = self.observed.lock().expect("no holder panics");
        observed.agrees_to(proposed, current, Instant::now()) && self.peers.store_id() == 0
    }
}

/// The list of founders that this node sees, and since when it has been the same.
struct ObservedFounders {
    founders: Founders,
    since: Instant,
    has_seeds: bool,
}

impl ObservedFounders {
    fn new(has_seeds: bool, now: Instant) -> Self {
        Self { founders: Vec::new(), since: now, has_seeds }
    }

    fn agrees_to(&mut self, proposed: &Founders, current: Founders, now: Instant) -> bool {
        if self.founders != current {
            self.founders = current;
            self.since = now;
        }
        // A lone node with no seeds has nobody to wait for.
        let is_steady = now - self.since >= STEADY_FOR || (self.founders.len() == 1 && !self.has_seeds);
        !self.founders.is_empty() && self.founders == *proposed && is_steady
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gossip::{AppHealth, Member, Profile, State};

    /// A view of fresh members, each with its value of `--expect`.
    fn view(expects: &[u32]) -> View {
        let address = ([127, 0, 0, 1], 1).into();
        let member = |(number, &expect): (u64, &u32)| {
            let mut profile = Profile::new(address, address, address, 1, AppHealth::Healthy);
            (profile.store.expect, profile.store.replica) = (expect, number);
            Arc::new(Member::new(format!("n{number}").parse().unwrap(), number, profile))
        };
        View {
            members: (1..).zip(expects).map(member).collect(),
            have_seeds_answered: true,
            ..View::default()
        }
    }

    fn list(count: u64) -> Founders {
        (1..=count).map(|number| (format!("n{number}"), number)).collect()
    }

    #[test]
    fn only_nodes_that_were_started_with_expect_are_founders() {
        assert_eq!(founders(&view(&[3, 3, 3, 0])), Ok(list(3)));
        assert!(founders(&view(&[0, 0, 0])).unwrap_err().contains("no node was started with --expect"));
    }

    #[test]
    fn the_largest_expectation_must_be_met() {
        assert!(founders(&view(&[1, 3])).unwrap_err().contains("only 2 of the 3"));
    }

    #[test]
    fn a_member_that_is_dead_has_no_replica_or_knows_a_store_does_not_count() {
        let changes: [fn(&mut Member); 3] = [
            |member| member.state = State::Faulty,
            |member| member.profile.store.replica = 0,
            |member| member.profile.store.id = 7,
        ];
        for change in changes {
            let mut view = view(&[3, 3, 3]);
            change(Arc::make_mut(&mut view.members[2]));
            assert!(founders(&view).unwrap_err().contains("only 2 of the 3"));
        }
    }

    #[test]
    fn a_silent_seed_prevents_founding() {
        let view = View { have_seeds_answered: false, ..view(&[3, 3, 3]) };
        assert!(founders(&view).unwrap_err().contains("seed"));
    }

    #[test]
    fn a_node_never_agrees_to_two_lists_within_one_round() {
        let start = Instant::now();
        let mut node = ObservedFounders::new(true, start);
        assert!(!node.agrees_to(&list(3), list(3), start));
        let agreed_at = start + STEADY_FOR;
        assert!(node.agrees_to(&list(3), list(3), agreed_at));
        assert!(!node.agrees_to(&list(4), list(3), agreed_at));

        assert!(!node.agrees_to(&list(4), list(4), agreed_at));
        assert!(!node.agrees_to(&list(4), list(4), agreed_at + ROUND_TIMEOUT));
        assert!(node.agrees_to(&list(4), list(4), agreed_at + STEADY_FOR));
    }

    #[test]
    fn only_a_lone_node_with_no_seeds_agrees_at_once() {
        let now = Instant::now();
        assert!(ObservedFounders::new(false, now).agrees_to(&list(1), list(1), now));
        assert!(!ObservedFounders::new(true, now).agrees_to(&list(1), list(1), now));
        assert!(!ObservedFounders::new(false, now).agrees_to(&list(0), list(0), now + STEADY_FOR));
    }
}
