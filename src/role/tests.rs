use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::machine::{Candidacy, Offer, Phase, Role};
use super::{AllRoles, Change, Command, Refusal};
use crate::session;
use crate::store;
use crate::store::Sandbox;

struct Log(Sandbox);

impl Default for Log {
    fn default() -> Self {
        Self(Sandbox::with(&[session::register, super::register]))
    }
}

impl Log {
    fn apply<C: store::Command>(&mut self, command: C) -> C::Reply {
        self.0.apply(command)
    }

    fn join(&mut self, node: &str, priority: i32) -> u64 {
        let session = self.apply(session::Command::Open { node: node.into() });
        self.stand(session, node, true, priority);
        session
    }

    fn stand(&mut self, session: u64, node: &str, is_fit: bool, priority: i32) {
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
        self.0.answer(AllRoles(None)).0["primary"].role.clone()
    }

    fn holder(&self) -> Option<(String, Phase)> {
        self.role().holder.map(|holder| (holder.node, holder.phase))
    }
}

#[test]
fn priority_chooses_a_successor_and_never_unseats_a_leader() {
    let mut log = Log::default();
    let first = log.join("a", 0);
    log.join("b", 1);
    log.join("c", 9);
    assert_eq!(log.holder(), Some(("a".into(), Phase::Promoting)));
    log.expire(first);
    assert_eq!(log.holder(), Some(("c".into(), Phase::Promoting)));

    log.change(Change::Resign).unwrap();
    log.release();
    assert_eq!(log.holder().unwrap().0, "b");
}

#[test]
fn a_transfer_waits_for_the_release_and_needs_a_candidate() {
    let mut log = Log::default();
    log.join("a", 0);
    log.join("b", 9);
    log.join("c", 0);
    assert_eq!(log.change(Change::Transfer { to: "z".into() }), Err(Refusal::NoCandidate("z".into())));
    log.change(Change::Transfer { to: "c".into() }).unwrap();
    assert_eq!(log.holder(), Some(("a".into(), Phase::Demoting)));
    log.release();
    assert_eq!(log.holder().unwrap().0, "c");
}

#[test]
fn a_node_whose_config_lacks_a_role_never_leads_it() {
    let mut log = Log::default();
    log.join("a", 0);
    let session = log.apply(session::Command::Open { node: "b".into() });
    let candidacy = Candidacy { node: "b".into(), is_fit: true, configured: BTreeMap::new() };
    log.apply(Command::Stand { session, candidacy }).unwrap();
    log.expire(1);
    assert_eq!(log.holder(), None);
}

#[test]
fn a_node_without_a_roles_commands_gives_way_to_one_with_them() {
    let mut log = Log::default();
    log.join("a", 9);
    let session = log.apply(session::Command::Open { node: "b".into() });
    let configured = [("primary".into(), Offer { has_commands: true, ..Offer::default() })].into();
    log.apply(Command::Stand {
        session,
        candidacy: Candidacy { node: "b".into(), is_fit: true, configured },
    })
    .unwrap();
    assert_eq!(log.holder(), Some(("a".into(), Phase::Demoting)));
    log.release();
    assert_eq!(log.holder().unwrap().0, "b");
}

#[test]
fn candidates_that_fail_go_behind_all_others() {
    let mut log = Log::default();
    ["a", "b", "c"].into_iter().for_each(|name| _ = log.join(name, 0));
    for expected in ["a", "b", "c", "a"] {
        assert_eq!(log.holder().unwrap().0, expected);
        log.change(Change::Fail { fence: log.role().fence }).unwrap();
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_grant_ends_only_by_release_or_expiry_and_fences_rise(steps in prop::collection::vec((0..9u8, 0..3usize), 1..80)) {
        let (mut log, names) = (Log::default(), ["a", "b", "c"]);
        let mut sessions = names.map(|name| log.join(name, 0));
        for (action, who) in steps {
            let (before, name) = (log.role(), names[who]);
            match action {
                0 => sessions[who] = log.join(name, 0),
                1 => log.expire(sessions[who]),
                2 | 3 => log.stand(sessions[who], name, action == 2, 0),
                4 => drop(log.change(Change::Transfer { to: name.into() })),
                5 => drop(log.change(Change::Resign)),
                6 => drop(log.change(Change::Release { fence: before.fence - who as u64 })),
                7 => drop(log.change(Change::Promoted { fence: before.fence })),
                _ => drop(log.apply(Command::Put { role: "primary".into(), is_stopped: Some(who == 0), priorities: None })),
            }
            let (after, session) = (log.role(), |role: &Role| role.holder.as_ref().map(|holder| holder.session));
            let has_ended = session(&before).is_none_or(|held| (action, who) == (6, 0) || (action == 1 && held == sessions[who]));
            if has_ended {
                prop_assert!(after.holder.is_none() || after.fence > before.fence);
            } else {
                prop_assert_eq!((session(&after), after.fence), (session(&before), before.fence));
            }
        }
    }
}
