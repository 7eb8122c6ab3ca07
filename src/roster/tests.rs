//! A property test of how keys are handed over, on a simulated store.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::session;
use crate::store::Sandbox;

const KEYS: [Position; 4] = [Position(1 << 28), Position(5 << 28), Position(9 << 28), Position(13 << 28)];

/// A simulated node, which reads the roster and reports to the store only when the test says so.
struct Node {
    session: u64,
    assignment: KeyAssignment,
    running: Vec<(u32, u64)>,
}

fn cart() -> Name {
    "cart".parse().unwrap()
}

fn is_held_since(store: &Sandbox, key: Position, fence: u64) -> bool {
    KeyFence::load(&store.rows, &cart(), key).unwrap().is_held_since(&store.rows, fence).unwrap()
}

/// Reports for a node that has adopted the current version.
fn report(store: &mut Sandbox, node: &str, session: u64, is_fit: bool) {
    let adopted = current_fence(&store.rows).unwrap();
    let member = Member {
        node: node.parse().unwrap(),
        weight: 1,
        is_fit,
        adopted,
        running: Vec::new(),
        releasing: Vec::new(),
        not_released: 0,
    };
    store.apply(Command::Report { session, member });
}

#[test]
fn a_key_that_stays_keeps_its_fence_through_more_versions_than_the_history_holds() {
    let mut store = Sandbox::with(&[session::register, register]);
    let [first, second] = ["n1", "n2"].map(|node| store.apply(session::Command::Open { node: node.into() }));
    let assignment = |store: &Sandbox| KeyAssignment::new(store.current::<CurrentRoster>());
    report(&mut store, "n1", first, true);
    report(&mut store, "n2", second, true);
    let before = assignment(&store);
    let key_of =
        |session| (0..).map(|n| Position(n << 20)).find(|key| before.owner(*key).unwrap().session == session);
    let [staying, moving] = [first, second].map(|session| key_of(session).unwrap());
    for round in 0..80 {
        report(&mut store, "n2", second, round % 2 == 1);
        report(&mut store, "n1", first, true);
    }
    store.apply(Command::RaiseKey { actor: cart(), position: moving.0, above: u64::MAX });
    let fence = before.fences_of(&cart(), staying).current;
    assert_eq!(assignment(&store).fences_of(&cart(), staying).current, fence);
    assert!(
        assignment(&store).fences_of(&cart(), moving).current > before.fences_of(&cart(), moving).current
    );

    // The key's old fence stays good until its owner has adopted a move.
    report(&mut store, "n1", first, false);
    assert!(is_held_since(&store, staying, fence));
    report(&mut store, "n1", first, false);
    assert!(!is_held_since(&store, staying, fence));
}

#[test]
fn a_raise_leaves_another_actors_key_of_the_same_name_alone() {
    let mut store = Sandbox::with(&[session::register, register]);
    let session = store.apply(session::Command::Open { node: "n1".into() });
    report(&mut store, "n1", session, true);
    let fences = |store: &Sandbox| {
        let assignment = KeyAssignment::new(store.current::<CurrentRoster>());
        [cart(), "inbox".parse().unwrap()].map(|actor| assignment.fences_of(&actor, KEYS[0]).current)
    };
    let before = fences(&store);
    store.apply(Command::RaiseKey { actor: cart(), position: KEYS[0].0, above: before[0] });
    assert!(fences(&store)[0] > before[0] && fences(&store)[1] == before[1]);
}

#[test]
fn keys_that_a_later_version_moves_do_not_undo_the_adoption_of_an_earlier_version() {
    let arcs = [crate::ring::Arcs::number_of(KEYS[0])].into_iter().collect();
    let releasing = vec![Releasing { owned_in: 20, arcs, keys: 1 }];
    let member = Member {
        node: cart(),
        weight: 1,
        is_fit: true,
        adopted: 30,
        running: Vec::new(),
        releasing,
        not_released: 0,
    };
    assert!(
        member.has_adopted(20, KEYS[0])
            && !member.has_adopted(30, KEYS[0])
            && member.has_adopted(30, KEYS[1])
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn turns_never_overlap_and_only_the_latest_holders_fence_is_good(
        steps in prop::collection::vec((0..3_usize, 0..12_u8, 0..4_usize), 0..200),
    ) {
        let mut store = Sandbox::with(&[session::register, register]);
        let open = |store: &mut Sandbox| {
            let session = store.apply(session::Command::Open { node: String::new() });
            Node { session, assignment: KeyAssignment::default(), running: Vec::new() }
        };
        let mut nodes = [(); 3].map(|()| open(&mut store));
        // `latest` holds the session and fence of each key's latest turn.
        let mut latest = [(0, 0); 4];
        for (index, action, which) in steps {
            let key = KEYS[which];
            let is_running_anywhere = nodes.iter().any(|node| node.running.iter().any(|turn| turn.0 == key.0));
            let node = &mut nodes[index];
            match action {
                0..=2 => node.assignment = KeyAssignment::new(store.current::<CurrentRoster>()),
                3..=5 => {
                    let adopted = node.assignment.fence();
                    let name = format!("n{index}").parse().unwrap();
                    let running = node.running.iter().copied().filter(|turn| node.assignment.has_moved(Position(turn.0), turn.1)).collect();
                    let member = Member { node: name, weight: 1, is_fit: which > 0, adopted, running, releasing: Vec::new(), not_released: 0 };
                    store.apply(Command::Report { session: node.session, member });
                }
                7 if which == 1 => store.apply(Command::RaiseKey { actor: cart(), position: key.0, above: latest[which].1 }),
                6 => node.running.retain(|turn| turn.0 != key.0),
                7 if which == 0 => {
                    store.apply(session::Command::Close { session: node.session });
                    store.pass(0);
                    *node = open(&mut store);
                }
                _ if node.assignment.owner(key).is_some_and(|seat| seat.session == node.session)
                    && node.assignment.is_free_for(node.session, key)
                    && node.running.iter().all(|turn| turn.0 != key.0) =>
                {
                    prop_assert!(!is_running_anywhere);
                    let (session, fence) = std::mem::replace(&mut latest[which], (node.session, node.assignment.fences_of(&cart(), key).current));
                    prop_assert!(fence <= node.assignment.fences_of(&cart(), key).current);
                    if session != node.session {
                        prop_assert!(fence < node.assignment.fences_of(&cart(), key).current && !is_held_since(&store, key, fence));
                    }
                    node.running.push((key.0, node.assignment.fences_of(&cart(), key).current));
                }
                _ => {}
            }
            for (key, fence) in nodes.iter().flat_map(|node| &node.running) {
                prop_assert!(is_held_since(&store, Position(*key), *fence), "a running turn can save");
            }
        }
    }
}
