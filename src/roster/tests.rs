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
                    let running = node.running.iter().copied().filter(|turn| turn.1 < adopted).collect();
                    let member = Member { node: name, weight: 1, is_fit: which > 0, adopted, running };
                    store.apply(Command::Report { session: node.session, member });
                }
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
                    let (session, fence) = std::mem::replace(&mut latest[which], (node.session, node.assignment.fence()));
                    if session != node.session {
                        prop_assert!(fence < node.assignment.fence() && !owner_unchanged_since(&store.rows, key, fence).unwrap());
                    }
                    node.running.push((key.0, node.assignment.fence()));
                }
                _ => {}
            }
            for (key, fence) in nodes.iter().flat_map(|node| &node.running) {
                prop_assert!(owner_unchanged_since(&store.rows, Position(*key), *fence).unwrap(), "a running turn can save");
            }
        }
    }
}
