//! Tests of the storage budgets for idempotency keys, on a simulated store.

use bytes::Bytes;

use super::{count_usage, row};
use crate::idempotency::*;
use crate::session;
use crate::store::Sandbox;
use crate::units::Span;

const GENEROUS: Budget = Budget { max_bytes: 1 << 40, max_keys: 1 << 40 };

struct Keys {
    store: Sandbox,
    session: u64,
}

impl Keys {
    fn new() -> Self {
        let mut store = Sandbox::with(&[session::register, register]);
        Self { session: store.apply(session::Command::Open { node: "n1".into() }), store }
    }

    fn claim(&self, route: &str, key: u64, budget: Option<Budget>) -> Claim {
        Claim {
            row: row(&route.parse().unwrap(), &key.to_string(), Some(b"")),
            routing_key: String::new(),
            fingerprint: Bytes::new(),
            session: self.session,
            token: key,
            expiry: Span(1000 + key),
            dedupes: false,
            budget,
        }
    }

    /// Claims a key, and settles the claim with a reply of `size` bytes. Returns whether the claim was granted.
    fn run(&mut self, claim: Claim, size: usize) -> bool {
        let ending = Some(Ending::Replied { status: 200, headers: Vec::new(), body: vec![0; size].into() });
        let is_granted = matches!(self.store.apply(claim.clone()), ClaimResult::Granted { .. });
        self.store.apply(Settle { row: claim.row, token: claim.token, ending, redirect: None });
        is_granted
    }

    /// Returns each route's name, with its `keys`, `bytes` and `reply_bytes`.
    fn sizes(&self) -> Vec<(String, [u64; 3])> {
        let usage = self.store.answer(AllUsage).into_iter();
        usage.map(|usage| (usage.route, [usage.keys, usage.bytes, usage.reply_bytes])).collect()
    }
}

#[test]
fn on_a_small_disk_all_routes_together_leave_as_much_room_as_they_take() {
    const DISK: u64 = 1_000_000;
    let mut keys = Keys::new();
    let mut taken = 0;
    for route in ["a", "b", "c"] {
        let mut count = 0;
        loop {
            taken = keys.sizes().iter().map(|(_, [_, bytes, _])| bytes).sum::<u64>().max(taken);
            keys.store.context.disk_room = Some(DISK - taken);
            if !keys.run(keys.claim(route, count, Some(GENEROUS)), 10_000) {
                break;
            }
            count += 1;
        }
        assert!(count > 20, "an earlier flood has left room for the route {route}");
        let first = keys.store.answer(Recall(keys.claim(route, 0, None)));
        assert!(matches!(first, Some(EarlierUse::Ended(_))), "no key is forgotten early");
    }
    assert!((DISK / 3..DISK / 2).contains(&taken), "{taken}");
    assert!(keys.store.answer(AllUsage)[0].replies_not_kept > 0);
}

#[test]
fn a_small_route_keeps_its_replies_when_the_disk_fills_after_a_flood_on_another() {
    let mut keys = Keys::new();
    keys.store.context.disk_room = Some(4_000_000);
    for key in 0..200 {
        keys.run(keys.claim("flooded", key, Some(GENEROUS)), 10_000);
    }
    keys.store.context.disk_room = Some(500_000);

    assert!(!keys.run(keys.claim("flooded", 200, Some(GENEROUS)), 100));
    for key in 0..20 {
        assert!(keys.run(keys.claim("small", key, Some(GENEROUS)), 100));
        let repeat = keys.store.answer(Recall(keys.claim("small", key, None)));
        assert!(matches!(repeat, Some(EarlierUse::Ended(Ending::Replied { .. }))), "{repeat:?}");
    }
}

#[test]
fn a_granted_claim_says_how_large_a_reply_would_be_kept() {
    let mut keys = Keys::new();
    let budget = Some(Budget { max_bytes: 1000, ..GENEROUS });
    keys.run(keys.claim("a", 0, budget), 700);
    let claimed = keys.store.apply(keys.claim("a", 1, budget));
    assert!(matches!(claimed, ClaimResult::Granted { reply_room: 300 }), "{claimed:?}");
}

#[test]
fn usage_always_equals_a_fresh_count_of_the_records() {
    let mut keys = Keys::new();
    for key in 0..30 {
        let (route, budget) =
            if key % 2 == 0 { ("old", None) } else { ("new", Some(Budget { max_bytes: 500, max_keys: 9 })) };
        keys.run(keys.claim(route, key, budget), 100);
    }
    let running = keys.claim("old", 99, None);
    keys.store.apply(running.clone());
    assert_eq!(
        keys.sizes(),
        [("new".into(), [9, 9 * 640 + 500, 500]), ("old".into(), [16, 16 * 640 + 1500, 1500])]
    );

    let steps: [&dyn Fn(&mut Sandbox); 4] = [
        &|store| store.pass(1010),
        &|store| {
            assert_eq!(store.apply(ClearRoute { route: "old".parse().unwrap(), from: String::new() }).0, 9)
        },
        &|store| {
            store.apply(Settle {
                row: running.row.clone(),
                token: running.token,
                ending: None,
                redirect: None,
            });
        },
        &|store| store.pass(1000),
    ];
    for step in steps {
        let before = keys.sizes();
        step(&mut keys.store);
        let kept = keys.sizes();
        count_usage(&mut keys.store.rows).unwrap();
        assert!(kept != before && kept == keys.sizes(), "{before:?} {kept:?}");
    }
    assert!(keys.sizes().is_empty());
}
