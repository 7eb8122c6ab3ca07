//! Tests of the scheduler against a simulated backlog and app, on simulated time.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::cursors::Rescan;
use super::scheduler::{Batch, BatchOutcome, EventOutcome, Scheduler};
use crate::queue::machine::settings::Settings;
use crate::queue::query::search::{ScanRange, ScanResult};
use crate::ring::Position;
use crate::runtime::Instant;

type Backlog = BTreeMap<u64, Arc<str>>;

/// The most events of one key that a simulated scan returns. The number is below a FIFO's limit, so a FIFO lags
/// only if the window honours [`ScanResult::cut`].
const PER_KEY: usize = 100;

fn start_scheduler(settings: &str) -> (Scheduler, Arc<Settings>) {
    let settings: Arc<Settings> =
        Arc::new(serde_json::from_str::<crate::queue::QueueSettings>(settings).unwrap().into());
    let mut scheduler = Scheduler::new(settings.clone(), 1);
    scheduler.renew(settings.clone(), Rescan::Everything, Instant::now());
    (scheduler, settings)
}

/// Scans up to `step` sequence numbers below `end`, as the store would.
fn scan(
    backlog: &Backlog,
    range: &ScanRange,
    end: u64,
    step: u64,
    is_mine: impl Fn(&str) -> bool,
) -> ScanResult {
    let next = range.behind.as_ref().map_or(end, |(end, _)| *end).min(range.from + step);
    let is_wanted = |key: &str| range.behind.as_ref().map_or(is_mine(key), |(_, keys)| keys.contains(key));
    let mut found = ScanResult { next, ..ScanResult::default() };
    let mut counts = BTreeMap::new();
    for (seq, key) in backlog.range(range.from..next).filter(|(_, key)| is_wanted(key)) {
        match *counts.entry(key).and_modify(|count| *count += 1).or_insert(0) {
            count if count < PER_KEY || range.behind.is_some() => found.events.push((*seq, key.clone(), 100)),
            PER_KEY => found.cut.push((*seq, key.clone())),
            _ => {}
        }
    }
    found
}

fn rescan_only(key: &str) -> Rescan {
    let position = Position::of(key.as_bytes());
    Rescan::AllBut(Box::new(move |other| other != position))
}

fn acknowledge(scheduler: &mut Scheduler, batch: Batch, now: Instant) -> Vec<u64> {
    let seqs = Vec::from_iter(batch.items.iter().map(|item| item.seq));
    scheduler.complete(batch, BatchOutcome::Answered, &vec![EventOutcome::Acknowledged; seqs.len()], now);
    seqs
}

#[derive(Default)]
struct Run {
    delivered: Vec<u64>,
    requests: usize,
    charged: HashSet<u64>,
    elapsed: Duration,
}

/// Runs a scheduler until `until` has passed or no good event is left. The app fails every batch that contains an
/// event for which `is_bad` returns `true`.
fn run(keys: impl Iterator<Item = usize>, until: Duration, is_bad: impl Fn(u64, Duration) -> bool) -> Run {
    let mut backlog: Backlog = (1..).zip(keys.map(|key| key.to_string().into())).collect();
    let end = backlog.len() as u64 + 1;
    let start = Instant::now();
    let (mut scheduler, _) = start_scheduler(r#"{"path": "/"}"#);
    let mut run = Run::default();
    let mut in_flight = VecDeque::new();
    let mut latest = BTreeMap::new();
    let good = (1..end).filter(|seq| !is_bad(*seq, until)).count();
    while run.elapsed < until && run.delivered.len() < good {
        let now = start + run.elapsed;
        let mut is_idle = true;
        for range in
            [scheduler.window.scan_ahead().filter(|range| range.from < end), scheduler.window.scan_behind()]
                .into_iter()
                .flatten()
        {
            scheduler.absorb(&range, scan(&backlog, &range, end, 1000, |_| true), now);
            is_idle = false;
        }
        in_flight.extend(std::iter::from_fn(|| scheduler.next_batch(now)));
        let Some(batch) = in_flight.pop_front() else {
            if is_idle {
                run.elapsed = scheduler.next_wake().expect("events wait, so something must be due") - start;
            }
            continue;
        };
        run.requests += 1;
        let fails = batch.items.iter().any(|item| is_bad(item.seq, run.elapsed));
        run.charged.extend((fails && batch.counts_as_attempt).then(|| batch.items[0].seq));
        for item in batch.items.iter().filter(|_| !fails) {
            assert!(backlog.remove(&item.seq).is_some(), "{} came twice", item.seq);
            assert!(
                latest.insert(item.key.clone(), item.seq) < Some(item.seq),
                "{} came out of order",
                item.seq
            );
            run.delivered.push(item.seq);
        }
        let (outcome, event_outcome) = if fails {
            (BatchOutcome::FAILED, EventOutcome::Failed)
        } else {
            (BatchOutcome::Answered, EventOutcome::Acknowledged)
        };
        let event_outcomes = vec![event_outcome; batch.items.len()];
        scheduler.complete(batch, outcome, &event_outcomes, now);
    }
    run
}

const AT_ONCE: &str = r#"{"path": "/", "batch_wait": "0s"}"#;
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
    let (mut scheduler, _) = start_scheduler(AT_ONCE);
    let mut now = Instant::now();
    let publish = |scheduler: &mut Scheduler, seq: u64, now| {
        let found =
            ScanResult { events: vec![(seq, seq.to_string().into(), 100)], cut: Vec::new(), next: seq + 1 };
        scheduler.absorb(&scheduler.window.scan_ahead().unwrap(), found, now);
    };
    publish(&mut scheduler, 1, now);
    let first = scheduler.next_batch(now).unwrap();
    scheduler.complete(first, BatchOutcome::FAILED, &[EventOutcome::Failed], now);
    publish(&mut scheduler, 2, now);
    let slow = scheduler.next_batch(now).unwrap();
    let mut failure_counts = |scheduler: &mut Scheduler| {
        now += 60 * MINUTE;
        let retry = scheduler.next_batch(now).unwrap();
        let counts_as_attempt = retry.counts_as_attempt;
        scheduler.complete(retry, BatchOutcome::FAILED, &[EventOutcome::Failed], now);
        counts_as_attempt
    };
    assert!(!failure_counts(&mut scheduler));
    scheduler.complete(slow, BatchOutcome::Answered, &[EventOutcome::Acknowledged], Instant::now());
    assert!(failure_counts(&mut scheduler) && !failure_counts(&mut scheduler));
}

#[test]
fn an_outage_is_probed_gently_and_charges_nothing() {
    let run = run(0..10_000, 100 * MINUTE, |_, elapsed| elapsed < 60 * MINUTE);
    assert_eq!((run.delivered.len(), run.charged.len()), (10_000, 0));
    assert!(run.requests < 4 * 3600 && run.elapsed < 61 * MINUTE, "{} in {:?}", run.requests, run.elapsed);
}

#[test]
fn an_outage_is_still_probed_one_event_at_a_time_under_a_new_grant() {
    let (mut scheduler, settings) = start_scheduler(AT_ONCE);
    let mut now = Instant::now();
    let backlog = (1..=30).map(|seq| (seq, seq.to_string().into()));
    let range = scheduler.window.scan_ahead().unwrap();
    scheduler.absorb(&range, scan(&backlog.collect(), &range, 31, 31, |_| true), now);
    for _ in 0..200 {
        now += 60 * MINUTE;
        let batch = scheduler.next_batch(now).unwrap();
        let event_outcomes = vec![EventOutcome::Failed; batch.items.len()];
        scheduler.complete(batch, BatchOutcome::FAILED, &event_outcomes, now);
    }
    scheduler.renew(settings, Rescan::Nothing, now);
    assert_eq!(std::iter::from_fn(|| scheduler.next_batch(now)).count(), 1);
}

#[test]
fn a_new_key_does_not_wait_out_the_delays_of_keys_that_fail() {
    for (is_throttled, expected_wait) in [(false, Duration::from_millis(800)), (true, MINUTE)] {
        let (mut scheduler, _) = start_scheduler(AT_ONCE);
        let mut now = Instant::now();
        let backlog = (1..=31).map(|seq| (seq, seq.to_string().into())).collect();
        let publish_up_to = |scheduler: &mut Scheduler, end, now| {
            let range = scheduler.window.scan_ahead().unwrap();
            scheduler.absorb(&range, scan(&backlog, &range, end, end, |_| true), now);
        };
        publish_up_to(&mut scheduler, 31, now);
        for _ in 0..200 {
            now += 60 * MINUTE;
            let batch = scheduler.next_batch(now).unwrap();
            let event_outcomes = vec![EventOutcome::Failed; batch.items.len()];
            scheduler.complete(
                batch,
                BatchOutcome::Failed { retry_after: MINUTE, is_throttled },
                &event_outcomes,
                now,
            );
        }
        publish_up_to(&mut scheduler, 32, now);
        assert!(scheduler.next_batch(now + expected_wait / 3).is_none());
        assert_eq!(scheduler.next_batch(now + expected_wait).unwrap().items[0].seq, 31);
    }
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

/// Returns a scheduler that has scanned past a million events of other members, its settings, and the end of that
/// backlog.
fn past_a_held_backlog() -> (Scheduler, Arc<Settings>, u64) {
    let (mut scheduler, settings) = start_scheduler(AT_ONCE);
    let end = 1_000_000;
    scheduler.absorb(
        &scheduler.window.scan_ahead().unwrap(),
        ScanResult { next: end, ..ScanResult::default() },
        Instant::now(),
    );
    (scheduler, settings, end)
}

#[test]
fn a_key_that_keeps_its_place_does_not_wait_while_another_is_looked_for_again() {
    let (mut scheduler, settings, end) = past_a_held_backlog();
    let now = Instant::now();
    let backlog = Backlog::from([(7, "moved".into()), (end, "moved".into()), (end + 1, "kept".into())]);
    scheduler.renew(settings, rescan_only("moved"), now);
    let deliver = |scheduler: &mut Scheduler, range: ScanRange| {
        scheduler.absorb(&range, scan(&backlog, &range, end + 2, end + 2, |_| true), now);
        let batch = scheduler.next_batch(now).unwrap();
        acknowledge(scheduler, batch, now)
    };

    let ahead = scheduler.window.scan_ahead().unwrap();
    let again = scheduler.window.scan_again().unwrap();
    assert_eq!(ahead.from, end);
    assert_eq!(deliver(&mut scheduler, ahead), [end + 1]);
    assert_eq!(deliver(&mut scheduler, again), [7, end]);
    assert!(scheduler.window.scan_again().is_none());
}

#[test]
fn a_busy_key_does_not_wait_for_one_that_lags_behind_a_held_backlog() {
    let (mut scheduler, settings, end) = past_a_held_backlog();
    let now = Instant::now();
    let events = |from: u64, key: &'static str| (from..from + 300).map(move |seq| (seq, key.into()));
    let mut backlog: Backlog = events(1, "moved").chain(events(end, "busy")).collect();
    scheduler.renew(settings, rescan_only("moved"), now);
    let mut trailing = scheduler.window.scan_again().unwrap();
    scheduler.absorb(&trailing, scan(&backlog, &trailing, end, end, |_| true), now);
    trailing.from = end;
    scheduler.absorb(&trailing, scan(&backlog, &trailing, end + 300, end, |_| true), now);

    for _ in 0..4 {
        while let Some(batch) = scheduler.next_batch(now) {
            acknowledge(&mut scheduler, batch, now).iter().for_each(|seq| drop(backlog.remove(seq)));
        }
        let Some(range) = scheduler.window.scan_behind() else { break };
        scheduler.absorb(&range, scan(&backlog, &range, end + 300, 1000, |_| true), now);
    }
    assert_eq!(backlog, Backlog::new());
}

#[test]
fn a_lagging_fifo_catches_up_no_further_than_its_own_cursor() {
    let (mut scheduler, settings, end) = past_a_held_backlog();
    let now = Instant::now();
    let backlog: Backlog = (1..=300).map(|seq| (seq, "moved".into())).collect();
    let mut delivered = Vec::new();
    scheduler.renew(settings, rescan_only("moved"), now);
    for step in [250, end, end] {
        let range = scheduler.window.scan_behind().or(scheduler.window.scan_again()).unwrap();
        scheduler.absorb(&range, scan(&backlog, &range, end, step, |_| true), now);
        while let Some(batch) = scheduler.next_batch(now) {
            delivered.extend(acknowledge(&mut scheduler, batch, now));
        }
    }
    assert_eq!(delivered, Vec::from_iter(1..=300));
}

#[test]
fn a_key_that_a_scan_cuts_before_its_cursor_goes_on_from_its_cursor() {
    let (mut scheduler, settings) = start_scheduler(AT_ONCE);
    let now = Instant::now();
    let backlog: Backlog = (1..=160).map(|seq| (seq, "kept".into())).collect();
    let mut delivered = Vec::new();
    let absorb = |scheduler: &mut Scheduler, range: ScanRange, step| {
        scheduler.absorb(&range, scan(&backlog, &range, 161, step, |_| true), now)
    };
    for _ in 0..2 {
        let ahead = scheduler.window.scan_ahead().unwrap();
        absorb(&mut scheduler, ahead, 75);
    }
    scheduler.renew(settings, rescan_only("moved"), now);
    while let Some(range) = scheduler.window.scan_again().or(scheduler.window.scan_behind()) {
        absorb(&mut scheduler, range, 161);
        while let Some(batch) = scheduler.next_batch(now) {
            delivered.extend(acknowledge(&mut scheduler, batch, now));
        }
    }
    assert_eq!(delivered, Vec::from_iter(1..=160));
}

#[test]
fn keys_that_move_or_are_requeued_during_scans_and_deliveries_all_arrive_in_order() {
    for seed in 0..50 {
        let mut random = SmallRng::seed_from_u64(seed);
        let mut now = Instant::now();
        let (mut scheduler, settings) =
            start_scheduler(r#"{"path": "/", "batch_wait": "0s", "batch_size": 8}"#);
        let keys: [Arc<str>; 6] = std::array::from_fn(|key| key.to_string().into());
        let mut backlog = Backlog::new();
        let mut delivered = Backlog::new();
        let mut end = 1;
        let mut mine = HashSet::from(keys.clone());
        let mut in_flight = Vec::<Batch>::new();
        let mut scans: [Option<(ScanRange, ScanResult)>; 3] = Default::default();
        // These events were in flight during a rescan. Only they can be found again and then be acknowledged by
        // their original batch.
        let mut reset = HashSet::new();
        for step in 0.. {
            let is_calm = step >= 600;
            let key = keys[random.random_range(0..keys.len())].clone();
            if is_calm && in_flight.is_empty() && !backlog.values().any(|key| mine.contains(key)) {
                break;
            }
            assert!(step < 100_000, "seed {seed}: events are never delivered");
            now += MINUTE;
            match random.random_range(if is_calm { 6..40 } else { 0..40 }) {
                0..4 => {
                    for _ in 0..random.random_range(1..80) {
                        let is_hot = random.random_bool(0.7);
                        backlog.insert(end, if is_hot { keys[0].clone() } else { key.clone() });
                        end += 1;
                    }
                }
                4..6 if !random.random_ratio(1, 1 + seed as u32 % 5) => {}
                change @ 4..6 => {
                    if change == 4 {
                        backlog.extend(delivered.extract_if(.., |_, other| *other == key).take(2));
                    } else if !mine.remove(&key) {
                        mine.insert(key.clone());
                    }
                    scheduler.renew(settings.clone(), rescan_only(&key), now);
                    reset.extend(in_flight.iter().flat_map(|batch| &batch.items).map(|item| item.seq));
                    scans = Default::default();
                }
                6..24 => {
                    let which = random.random_range(0..3);
                    let window = &scheduler.window;
                    let range =
                        [window.scan_ahead(), window.scan_again(), window.scan_behind()][which].clone();
                    match scans[which].take() {
                        Some((range, found)) => scheduler.absorb(&range, found, now),
                        None => {
                            let step = random.random_range(1..400);
                            let find = |range: &ScanRange| {
                                scan(&backlog, range, end, step, |key| mine.contains(key))
                            };
                            scans[which] = range.map(|range| (range.clone(), find(&range)));
                        }
                    }
                }
                24..32 => {
                    let Some(batch) = scheduler.next_batch(now) else { continue };
                    let is_in_flight =
                        |key| in_flight.iter().flat_map(|batch| &batch.items).any(|it| it.key == key);
                    let mut left = backlog.clone();
                    let is_gone = |seq| reset.contains(&seq) && !backlog.contains_key(&seq);
                    for item in batch.items.iter().filter(|item| !is_gone(item.seq)) {
                        assert!(mine.contains(&item.key) && !is_in_flight(item.key.clone()), "seed {seed}");
                        let first = left.extract_if(.., |_, key| *key == item.key).next();
                        assert_eq!(first.map(|(seq, _)| seq), Some(item.seq), "seed {seed}: out of order");
                    }
                    in_flight.push(batch);
                }
                _ if in_flight.is_empty() => {}
                _ => {
                    let batch = in_flight.swap_remove(random.random_range(0..in_flight.len()));
                    if !is_calm && random.random_bool(0.3) {
                        let event_outcomes = vec![EventOutcome::Failed; batch.items.len()];
                        scheduler.complete(batch, BatchOutcome::FAILED, &event_outcomes, now);
                    } else {
                        let seqs = acknowledge(&mut scheduler, batch, now);
                        delivered.extend(seqs.iter().filter_map(|seq| backlog.remove_entry(seq)));
                    }
                }
            }
        }
    }
}
