//! Tests of the replicated state of roles, on a simulated store.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::machine::{Candidacy, Offer, Phase, Role};
use super::{AllRoles, Change, Command, Refusal};
use crate::session;
use crate::store::{self, Sandbox};

struct Rig(Sandbox);

impl Default for Rig {
    fn default() -> Self {
        Self(Sandbox::with(&[session::register, super::register]))
    }
}

impl Rig {
    fn apply<C: store::Command>(&mut self, command: C) -> C::Reply {
        self.0.apply(command)
    }

    fn join(&mut self, node: &str, priority: i32) -> u64 {
        let session = self.apply(session::Command::Open { node: node.into() });
        self.report_candidacy(session, node, true, priority);
        session
    }

    fn report_candidacy(&mut self, session: u64, node: &str, is_fit: bool, priority: i32) {
        let candidacy = Candidacy {
            node: node.into(),
            is_fit,
            configured: [("primary".into(), Offer { priority, ..Offer::default() })].into(),
        };
        self.apply(Command::Stand { session, candidacy }).unwrap();
    }

    fn expire(&mut self, session: u64) {
        self.apply(session::Command::Close { session });
        self.0.pass(0);
    }

    fn change(&mut self, change: Change) -> Result<u64, Refusal> {
        self.apply(Command::Change { role: "primary".into(), change })
    }

    fn release(&mut self) {
        self.change(Change::Release { fence: self.role().fence }).unwrap();
    }

    fn role(&self) -> Role {
        self.0.current::<AllRoles>()["primary"].role.clone()
    }

    fn holder(&self) -> Option<(String, Phase)> {
        self.role().holder.map(|holder| (holder.node, holder.phase))
    }
}

#[test]
fn priority_chooses_a_successor_and_never_unseats_a_leader() {
    let mut rig = Rig::default();
    let first = rig.join("a", 0);
    rig.join("b", 1);
    rig.join("c", 9);
    assert_eq!(rig.holder(), Some(("a".into(), Phase::Promoting)));
    rig.expire(first);
    assert_eq!(rig.holder(), Some(("c".into(), Phase::Promoting)));

    rig.change(Change::Resign).unwrap();
    rig.release();
    assert_eq!(rig.holder().unwrap().0, "b");
}

#[test]
fn a_transfer_waits_for_the_release_and_needs_a_candidate() {
    let mut rig = Rig::default();
    rig.join("a", 0);
    rig.join("b", 9);
    rig.join("c", 0);
    assert_eq!(rig.change(Change::Transfer { to: "z".into() }), Err(Refusal::NoCandidate("z".into())));
    rig.change(Change::Transfer { to: "c".into() }).unwrap();
    assert_eq!(rig.holder(), Some(("a".into(), Phase::Demoting)));
    rig.release();
    assert_eq!(rig.holder().unwrap().0, "c");
}

#[test]
fn a_node_whose_config_lacks_a_role_never_leads_it() {
    let mut rig = Rig::default();
    rig.join("a", 0);
    let session = rig.apply(session::Command::Open { node: "b".into() });
    let candidacy = Candidacy { node: "b".into(), is_fit: true, configured: BTreeMap::new() };
    rig.apply(Command::Stand { session, candidacy }).unwrap();
    rig.expire(1);
    assert_eq!(rig.holder(), None);
}

#[test]
fn a_node_without_a_roles_commands_gives_way_to_one_with_them() {
    let mut rig = Rig::default();
    rig.join("a", 9);
    let session = rig.apply(session::Command::Open { node: "b".into() });
    let configured = [("primary".into(), Offer { has_commands: true, ..Offer::default() })].into();
    rig.apply(Command::Stand {
        session,
        candidacy: Candidacy { node: "b".into(), is_fit: true, configured },
    })
    .unwrap();
    assert_eq!(rig.holder(), Some(("a".into(), Phase::Demoting)));
    rig.release();
    assert_eq!(rig.holder().unwrap().0, "b");
}

#[test]
fn candidates_that_fail_go_behind_all_others() {
    let mut rig = Rig::default();
    ["a", "b", "c"].into_iter().for_each(|name| _ = rig.join(name, 0));
    for expected in ["a", "b", "c", "a"] {
        assert_eq!(rig.holder().unwrap().0, expected);
        rig.change(Change::Fail { fence: rig.role().fence }).unwrap();
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_grant_ends_only_by_release_or_expiry_and_fences_rise(steps in prop::collection::vec((0..9u8, 0..3usize), 1..80)) {
        let mut rig = Rig::default();
        let names = ["a", "b", "c"];
        let mut sessions = names.map(|name| rig.join(name, 0));
        for (action, who) in steps {
            let before = rig.role();
            let name = names[who];
            match action {
                0 => sessions[who] = rig.join(name, 0),
                1 => rig.expire(sessions[who]),
                2 | 3 => rig.report_candidacy(sessions[who], name, action == 2, 0),
                4 => drop(rig.change(Change::Transfer { to: name.into() })),
                5 => drop(rig.change(Change::Resign)),
                6 => drop(rig.change(Change::Release { fence: before.fence - who as u64 })),
                7 => drop(rig.change(Change::Promoted { fence: before.fence })),
                _ => drop(rig.apply(Command::Put { role: "primary".into(), is_stopped: Some(who == 0), priorities: None })),
            }
            let after = rig.role();
            let session = |role: &Role| role.holder.as_ref().map(|holder| holder.session);
            // A grant ends by a release with the current fence, or by the expiry of the holder's session.
            let has_ended = session(&before).is_none_or(|held| (action, who) == (6, 0) || (action == 1 && held == sessions[who]));
            if has_ended {
                prop_assert!(after.holder.is_none() || after.fence > before.fence);
            } else {
                prop_assert_eq!((session(&after), after.fence), (session(&before), before.fence));
            }
        }
    }
}
