//! Tests of when keys become due, and of the batches in which they are released.

use super::*;

const IDLE_TIME: Duration = Duration::from_secs(600);

fn room(key: impl ToString) -> Activation {
    let policy = ReleasePolicy {
        name: "room".parse().unwrap(),
        path: "/release".parse().unwrap(),
        idle_time: IDLE_TIME,
    };
    Activation { policy: policy.into(), key: key.to_string().into_bytes().into() }
}

fn enter(keys: &Arc<ActiveKeys>, key: impl ToString, fence: u64) -> Option<InUse> {
    keys.try_use(Some(&room(key)), Fences { oldest: fence, current: fence })?.1
}

fn keys_of(batch: &Batch) -> Vec<String> {
    batch.keys.iter().map(|due| String::from_utf8_lossy(&due.id.key).into()).collect()
}

#[test]
fn a_moved_key_is_released_after_its_last_request_and_before_its_next() {
    let keys = ActiveKeys::new(10);
    let running = enter(&keys, "a", 7).unwrap();
    keys.mark_moved(|_, epoch| epoch == 7);
    assert!(keys.next_batch().is_none() && enter(&keys, "a", 8).is_none());
    drop(running);
    let batch = keys.next_batch().unwrap();
    assert_eq!((batch.reason, batch.keys[0].epoch), (Reason::Moved, 7));
    assert_eq!(keys.moved_in_use(), [(Position::of(b"a").0, 7)]);
    assert!(enter(&keys, "a", 8).is_none() && keys.next_batch().is_none());
    keys.finish(&batch);
    assert!(keys.moved_in_use().is_empty() && enter(&keys, "a", 8).is_some());
}

#[test]
fn only_idle_keys_hold_up_their_arcs_and_each_under_the_version_that_it_was_owned_in() {
    let keys = ActiveKeys::new(10);
    let _running = enter(&keys, "busy", 7);
    ["first", "second"].iter().for_each(|key| drop(enter(&keys, key, 7)));
    keys.follow_roster(10, |_, _| false);
    keys.follow_roster(20, |key, _| key != Position::of(b"second"));
    let [first, second] = keys.follow_roster(30, |_, _| true).try_into().unwrap();
    assert_eq!([first.owned_in, first.keys, second.owned_in, second.keys], [10, 1, 20, 1]);
    assert!(first.arcs.contains(Position::of(b"first")) && !first.arcs.contains(Position::of(b"busy")));
}

#[test]
fn an_active_key_keeps_its_fence_when_only_the_floor_for_all_keys_rises() {
    let keys = ActiveKeys::new(10);
    drop(enter(&keys, "active", 7));
    let fence_of = |key| keys.try_use(Some(&room(key)), Fences { oldest: 7, current: 9 }).unwrap().0;
    assert_eq!([fence_of("active"), fence_of("new")], [7, 9]);
}

#[test]
fn a_request_cancels_an_idle_release_that_has_not_begun_and_an_open_request_prevents_one() {
    let keys = ActiveKeys::new(10);
    let _open = enter(&keys, "open", 7);
    ["idle", "back"].iter().for_each(|key| drop(enter(&keys, key, 7)));
    keys.mark_idle(Instant::now());
    assert!(keys.next_batch().is_none());
    keys.mark_idle(Instant::now() + IDLE_TIME);
    assert!(enter(&keys, "back", 7).is_some());
    assert_eq!(keys_of(&keys.next_batch().unwrap()), ["idle"]);
    assert!(enter(&keys, "idle", 7).is_none() && keys.follow_roster(0, |_, _| false).is_empty());
}

#[test]
fn past_the_limit_the_keys_that_have_been_idle_for_the_longest_are_released() {
    let keys = ActiveKeys::new(20);
    (0..21).for_each(|key| drop(enter(&keys, key, 7)));
    keys.mark_idle(Instant::now());
    let released = keys_of(&keys.next_batch().unwrap());
    assert!(["0", "1", "2"].iter().all(|key| released.contains(&key.to_string())) && released.len() < 10);
}

#[test]
fn keys_that_requests_wait_for_go_first_and_every_key_is_released_once() {
    let keys = ActiveKeys::new(5000);
    (0..3000).for_each(|key| drop(enter(&keys, key, 7)));
    let last = (0..3000).map(|key| key.to_string()).max_by_key(|key| Position::of(key.as_bytes()).0).unwrap();
    keys.want([Arcs::number_of(Position::of(last.as_bytes()))].into_iter());
    assert!(keys.next_batch().is_none());
    keys.mark_moved(|_, _| true);
    let batches = Vec::from_iter(std::iter::from_fn(|| keys.next_batch()));
    assert!(keys_of(&batches[0]).contains(&last));
    let released = Vec::from_iter(batches.iter().flat_map(keys_of));
    assert_eq!(
        (released.len(), BTreeSet::from_iter(&released).len(), batches[0].keys.len()),
        (3000, 3000, BATCH_SIZE)
    );
}
