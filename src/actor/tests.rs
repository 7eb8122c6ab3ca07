//! Tests of the rules for saving and deleting an actor's state, on a simulated store.

use std::collections::BTreeMap;

use super::*;
use crate::json::RawJson;
use crate::problem::{Code, Problem};
use crate::queue::IncomingEvent;
use crate::store::Sandbox;
use crate::{queue, roster, session};

/// A store whose roster has one node, which owns every key.
struct Rig {
    store: Sandbox,
    session: u64,
}

fn address() -> Address {
    Address { actor: "cart".parse().unwrap(), key: "a".into() }
}

impl Rig {
    fn new() -> Self {
        let store = Sandbox::with(&[session::register, roster::register, queue::register, register]);
        let mut rig = Self { store, session: 0 };
        rig.replace_owner();
        rig
    }

    /// Ends the owner's session, and gives every key to a new session.
    fn replace_owner(&mut self) {
        self.store.apply(session::Command::Close { session: self.session });
        self.store.pass(0);
        self.session = self.store.apply(session::Command::Open { node: "n1".into() });
        let node = "n1".parse().unwrap();
        let member = roster::Member {
            node,
            weight: 1,
            is_fit: true,
            adopted: 0,
            running: Vec::new(),
            releasing: Vec::new(),
            not_released: 0,
        };
        self.store.apply(roster::Command::Report { session: self.session, member });
    }

    fn fence(&self) -> u64 {
        roster::current_fence(&self.store.rows).unwrap()
    }

    fn save_command(value: u64, version: u64, fence: u64) -> Save {
        let state = State { state: RawJson::of(&value), version, fence, ..State::default() };
        Save { address: address(), state, send: BTreeMap::new(), trace: None, uncached: None }
    }

    fn save(&mut self, value: u64, version: u64, fence: u64) -> Result<u64, Problem> {
        self.store.apply(Self::save_command(value, version, fence)).map(Result::unwrap)
    }

    fn delete(&mut self) {
        self.store
            .apply(Erase { address: address(), version: None, fence: None, uncached: None })
            .unwrap()
            .unwrap();
    }
}

#[track_caller]
fn assert_stale(result: Result<u64, Problem>, cause: &str) {
    let problem = result.unwrap_err();
    assert!(problem.code == Code::Stale && problem.detail.contains(cause), "{problem:?}");
}

#[test]
fn a_save_needs_the_version_that_is_stored() {
    let mut rig = Rig::new();
    let fence = rig.fence();
    assert_eq!(rig.save(10, 0, fence).unwrap(), 1);
    assert_stale(rig.save(20, 0, fence), "the version 0");
    assert_eq!(rig.store.answer(address()).state.bytes(), &b"10"[..]);
    assert_eq!(rig.save(20, 1, fence).unwrap(), 2);
}

#[test]
fn a_former_owner_cannot_save_even_before_its_successor_has() {
    let mut rig = Rig::new();
    let old_fence = rig.fence();
    rig.replace_owner();
    assert_stale(rig.save(10, 0, old_fence), "the key has moved");
    assert!(rig.save(10, 0, rig.fence()).is_ok());
}

#[test]
fn a_fence_that_was_never_given_is_refused() {
    let mut rig = Rig::new();
    assert_stale(rig.save(10, 0, 1 << 50), "never been given");
    assert!(rig.save(10, 0, rig.fence()).is_ok());
}

#[test]
fn a_delete_keeps_the_fence_and_never_lets_a_version_repeat() {
    let mut rig = Rig::new();
    let old_fence = rig.fence();
    rig.store.apply(roster::Command::Raise { above: old_fence });
    let version = rig.save(10, 0, rig.fence()).unwrap();
    rig.delete();
    assert_stale(rig.save(20, 0, old_fence), "has been saved");
    assert!(rig.save(20, 0, rig.fence()).unwrap() > version);
}

#[test]
fn nothing_is_saved_if_an_event_cannot_be_sent() {
    let mut rig = Rig::new();
    let event = IncomingEvent { key: "k".into(), data: RawJson::of(&1), id: None, delay: None };
    let send = BTreeMap::from([("missing".parse().unwrap(), vec![event])]);
    let refusal = rig.store.apply(Save { send, ..Rig::save_command(10, 0, rig.fence()) }).unwrap_err();
    assert_eq!((refusal.code, rig.store.answer(address()).version), (Code::NotFound, 0));
}

impl Rig {
    fn commit(&mut self, turn: u64, read_version: Option<u64>) -> Result<u64, Problem> {
        let state = State {
            fence: self.fence(),
            turn: Some(turn),
            cached_by: Some(self.session),
            ..State::default()
        };
        self.store.apply(CommitTurn {
            address: address(),
            state,
            read_version,
            sends: Vec::new(),
            reply: None,
            batch: None,
        })
    }
}

#[test]
fn a_turn_cannot_commit_over_a_version_that_it_did_not_read() {
    let mut rig = Rig::new();
    assert_eq!(rig.save(10, 0, rig.fence()).unwrap(), 1);
    assert_stale(rig.commit(7, Some(0)), "the version 0");
    assert!(!rig.store.apply(WasCommitted { address: address(), turn: 7 }));
    assert_eq!((rig.commit(8, Some(1)).unwrap(), rig.commit(9, None).unwrap()), (2, 3));
    assert!(rig.store.apply(WasCommitted { address: address(), turn: 9 }));
}

#[test]
fn a_cached_state_is_written_only_once_its_node_has_stopped_caching_it_or_is_gone() {
    let mut rig = Rig::new();
    let erase = |uncached| Erase { address: address(), version: None, fence: None, uncached };
    let version = rig.commit(7, None).unwrap();
    let cached = rig.store.apply(erase(Some(version - 1))).unwrap().unwrap_err();
    assert_eq!((&*cached.node, cached.session, cached.version), ("n1", rig.session, version));
    assert!(rig.store.apply(Rig::save_command(10, version, rig.fence())).unwrap().is_err());
    assert!(rig.store.apply(erase(Some(version))).unwrap().is_ok());
    rig.commit(8, None).unwrap();
    rig.replace_owner();
    assert!(rig.store.apply(erase(None)).unwrap().is_ok());
}
