//! A lane against a backlog and an app that the test plays, on simulated time.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::lane::{Fate, Landing, Lane};
use super::scan::{Found, Range};

#[derive(Default)]
struct Run {
    delivered: Vec<u64>,
    requests: usize,
    charged: HashSet<u64>,
    elapsed: Duration,
}

/// Runs until `until` has passed, or no good event is left. The app fails each batch that has an event that `is_bad`.
fn run(keys: impl Iterator<Item = usize>, until: Duration, is_bad: impl Fn(u64, Duration) -> bool) -> Run {
    let mut backlog: BTreeMap<u64, Arc<str>> = (1..).zip(keys.map(|key| key.to_string().into())).collect();
    let (end, start) = (backlog.len() as u64 + 1, Instant::now());
    let mut lane = Lane::new(Arc::new(serde_json::from_str(r#"{"path": "/"}"#).unwrap()), 1);
    let (mut run, mut flying, mut latest) = (Run::default(), VecDeque::new(), BTreeMap::new());
    let good = (1..end).filter(|seq| !is_bad(*seq, until)).count();
    while run.elapsed < until && run.delivered.len() < good {
        let (now, mut is_idle) = (start + run.elapsed, true);
        for range in [lane.window.scan_ahead().filter(|range| range.from < end), lane.window.scan_behind()]
            .into_iter()
            .flatten()
        {
            let Range { from, behind } = &range;
            let next = behind.as_ref().map_or(end, |(end, _)| *end).min(from + 1000);
            let wanted = backlog
                .range(*from..next)
                .filter(|(_, key)| behind.as_ref().is_none_or(|(_, keys)| keys.contains(*key)));
            lane.absorb(
                &range,
                Found { events: wanted.map(|(seq, key)| (*seq, key.clone(), 100)).collect(), next },
                now,
            );
            is_idle = false;
        }
        flying.extend(std::iter::from_fn(|| lane.launch(now)));
        let Some(batch) = flying.pop_front() else {
            if is_idle {
                run.elapsed = lane.next_wake().expect("events wait, so something must be due") - start;
            }
            continue;
        };
        run.requests += 1;
        let fails = batch.items.iter().any(|item| is_bad(item.seq, run.elapsed));
        run.charged.extend((fails && batch.is_on_trial).then(|| batch.items[0].seq));
        for item in batch.items.iter().filter(|_| !fails) {
            assert!(backlog.remove(&item.seq).is_some(), "{} came twice", item.seq);
            assert!(
                latest.insert(item.key.clone(), item.seq) < Some(item.seq),
                "{} came out of order",
                item.seq
            );
            run.delivered.push(item.seq);
        }
        let (landing, fate) =
            if fails { (Landing::FAILED, Fate::Failed) } else { (Landing::Answered, Fate::Acknowledged) };
        let fates = vec![fate; batch.items.len()];
        lane.land(batch, landing, &fates, now);
    }
    run
}

const MINUTE: Duration = Duration::from_secs(60);

#[test]
fn hot_and_cold_keys_all_arrive_in_order_and_in_full_batches() {
    let run =
        run((0..30_000).map(|number| if number % 2 == 0 { number % 6 } else { number }), MINUTE, |_, _| {
            false
        });
    assert_eq!(run.delivered.len(), 30_000);
    assert!(run.requests < 400, "{}", run.requests);
}

#[test]
fn a_bad_event_is_found_with_no_backoff_and_its_backlog_holds_up_no_other_key() {
    let keys = || std::iter::repeat_n(0, 20_000).chain(1..=1000);
    let run = run(keys(), Duration::from_millis(40), |seq, _| seq == 50);
    assert_eq!(run.delivered.len(), 49 + 1000);
}

#[test]
fn only_the_bad_event_is_charged_and_its_key_goes_on_once_it_succeeds() {
    let run =
        run((0..20_000).map(|number| number % 500), MINUTE, |seq, elapsed| seq == 7 && elapsed < MINUTE / 2);
    assert_eq!((run.delivered.len(), run.charged), (20_000, [7].into()));
}

#[test]
fn a_bad_event_is_charged_once_for_a_good_batch_that_outlasts_its_retries() {
    let settings = serde_json::from_str(r#"{"path": "/", "batch_wait": "0s"}"#).unwrap();
    let (mut lane, mut now) = (Lane::new(Arc::new(settings), 1), Instant::now());
    let publish = |lane: &mut Lane, seq: u64, now| {
        let found = Found { events: vec![(seq, seq.to_string().into(), 100)], next: seq + 1 };
        lane.absorb(&Range { from: seq, behind: None }, found, now);
    };
    publish(&mut lane, 1, now);
    let first = lane.launch(now).unwrap();
    lane.land(first, Landing::FAILED, &[Fate::Failed], now);
    publish(&mut lane, 2, now);
    let slow = lane.launch(now).unwrap();
    let mut fails_on_trial = |lane: &mut Lane| {
        now += 60 * MINUTE;
        let retry = lane.launch(now).unwrap();
        let is_on_trial = retry.is_on_trial;
        lane.land(retry, Landing::FAILED, &[Fate::Failed], now);
        is_on_trial
    };
    assert!(!fails_on_trial(&mut lane));
    lane.land(slow, Landing::Answered, &[Fate::Acknowledged], Instant::now());
    assert!(fails_on_trial(&mut lane) && !fails_on_trial(&mut lane));
}

#[test]
fn an_outage_is_probed_gently_and_charges_nothing() {
    let run = run(0..10_000, 100 * MINUTE, |_, elapsed| elapsed < 60 * MINUTE);
    assert_eq!((run.delivered.len(), run.charged.len()), (10_000, 0));
    assert!(run.requests < 4 * 3600 && run.elapsed < 61 * MINUTE, "{} in {:?}", run.requests, run.elapsed);
}

#[test]
fn good_events_behind_many_bad_ones_are_reached() {
    let run = run(0..1000, MINUTE, |seq, _| seq <= 300);
    assert_eq!(run.delivered.len(), 700);
    assert!(run.charged.iter().all(|seq| *seq <= 300));
}

#[test]
fn more_bad_keys_than_the_window_holds_do_not_stall_the_queue() {
    assert_eq!(run(0..6200, 60 * MINUTE, |seq, _| seq <= 5200).delivered.len(), 1000);
}

#[test]
fn scattered_bad_events_cost_the_good_ones_no_wait() {
    let run = run(0..5000, Duration::from_millis(10), |seq, _| seq % 5 == 0);
    assert_eq!(run.delivered.len(), 4000);
}
