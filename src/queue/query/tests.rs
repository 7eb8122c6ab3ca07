//! Tests of scans over a backlog that several members share, by comparison with a plain search of the backlog.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;

use bytes::Bytes;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::search::{ScanRange, ScanResult};
use crate::queue::machine::batches::AckBatch;
use crate::queue::machine::index::BLOCK;
use crate::queue::machine::migrate::BuildIndex;
use crate::queue::machine::rig::{Rig, name};
use crate::queue::*;
use crate::ring::{Position, Ring};
use crate::store::Rows;
use serde_json::json;

const NODES: [&str; 3] = ["n1", "n2", "n3"];

/// A wrapper that counts the rows that are read.
struct Counted<'a>(&'a dyn Rows, Cell<usize>);

impl Rows for Counted<'_> {
    fn read(&self, key: &str) -> io::Result<Option<Bytes>> {
        self.1.update(|count| count + 1);
        self.0.read(key)
    }

    fn scan(
        &self,
        prefix: &str,
        from: &str,
        visit: &mut dyn FnMut(&str, &[u8]) -> io::Result<bool>,
    ) -> io::Result<()> {
        self.0.scan(prefix, from, &mut |key, row| {
            self.1.update(|count| count + 1);
            visit(key, row)
        })
    }
}

fn owner(key: &str) -> usize {
    let ring = Ring::shared(NODES.map(|node| (node.parse().unwrap(), 1)).into());
    ring.preference(Position::of(key.as_bytes())).next().unwrap()
}

fn keys_of(member: usize) -> impl Iterator<Item = String> {
    (0..).map(|number| format!("key-{number}")).filter(move |key| owner(key) == member)
}

/// Returns two keys that n1 owns and that have the same ring position.
fn twins() -> [String; 2] {
    let mut seen = HashMap::new();
    let keys = (0..).map(|number| format!("twin-{number}"));
    let mut pairs =
        keys.filter_map(|key| Some([seen.insert(Position::of(key.as_bytes()).0, key.clone())?, key]));
    pairs.find(|[key, _]| owner(key) == 0).unwrap()
}

fn publish<'a>(rig: &mut Rig, keys: impl IntoIterator<Item = &'a String>) -> Vec<u64> {
    let events = Vec::from_iter(keys.into_iter().map(|key| (key.as_str(), None, None)));
    rig.publish(&events).unwrap().iter().map(|receipt| receipt.seq.unwrap()).collect()
}

/// Scans up to `end` as a consumer would, with a catch-up scan for each key that is cut. Returns the sequence
/// numbers that were found, and the number of rows that the main scans read.
fn scan_all(rig: &Rig, session: u64, range: ScanRange, end: u64) -> (Vec<u64>, usize) {
    let mut seqs = Vec::new();
    let mut reads = 0;
    for (found, count) in scans(rig, session, range, end) {
        seqs.extend(found.events.iter().map(|(seq, ..)| seq));
        for (from, key) in found.cut {
            let behind = Some((found.next, [key].into_iter().collect()));
            seqs.extend(scan_all(rig, session, ScanRange { from, behind }, found.next).0);
        }
        reads += count;
    }
    seqs.sort_unstable();
    (seqs, reads)
}

fn scans(
    rig: &Rig,
    session: u64,
    mut range: ScanRange,
    end: u64,
) -> impl Iterator<Item = (ScanResult, usize)> {
    let grant = rig.grant(session);
    std::iter::from_fn(move || {
        let rows = Counted(&rig.store.rows, Cell::new(0));
        let scan = Scan { queue: name(), grant, range: range.clone() };
        let found = (range.from < end).then(|| scan.answer(&rows).unwrap().unwrap())?;
        assert!(found.next > range.from && found.next <= end);
        range.from = found.next;
        Some((found, rows.1.get()))
    })
}

fn from_the_start() -> ScanRange {
    ScanRange { from: 0, behind: None }
}

#[test]
fn a_backlog_that_is_held_for_another_member_or_behind_a_dead_letter_is_not_read() {
    let mut rig = Rig::new(json!({ "path": "/" }));
    rig.join("n2");
    rig.join("n3");
    let mine = Vec::from_iter(keys_of(0).take(21));
    let theirs = Vec::from_iter(keys_of(1).take(10_000));
    let first = publish(&mut rig, &mine[..1]);
    for seq in publish(&mut rig, &mine[1..]) {
        rig.store.apply(AddDeadLetter { queue: name(), seq }).unwrap();
    }
    publish(&mut rig, theirs.iter().zip(mine[1..].iter().cycle()).flat_map(<[_; 2]>::from));
    let last = publish(&mut rig, &mine[..1]);

    let end = last[0] + 1;
    for behind in [None, Some((end, [mine[0].as_str().into()].into()))] {
        let (seqs, reads) = scan_all(&rig, rig.session, ScanRange { from: 0, behind }, end);
        assert_eq!(seqs, [first[0], last[0]]);
        assert!(reads < 100, "{reads} rows were read");
    }
}

#[test]
fn large_events_of_another_member_are_not_stepped_over() {
    let mut rig = Rig::new(json!({ "path": "/" }));
    rig.join("n2");
    rig.join("n3");
    let event = |(key, size): (String, usize)| {
        serde_json::from_str(&json!({ "key": key, "data": "x".repeat(size) }).to_string()).unwrap()
    };
    let pairs = keys_of(0).zip(keys_of(1)).take(50).flat_map(|(mine, theirs)| [(mine, 1), (theirs, 20_000)]);
    rig.store.apply(Publish { queue: name(), events: pairs.map(event).collect(), trace: None }).unwrap();
    let (seqs, reads) = scan_all(&rig, rig.session, from_the_start(), 101);
    assert!(seqs.len() == 50 && reads < 60, "{reads} rows were read");
}

#[test]
fn one_scan_gets_past_the_backlogs_of_keys_that_are_stuck() {
    for (stuck, batch_size) in [(1, 100), (1, 1000), (30, 100)] {
        let mut rig = Rig::new(json!({ "path": "/", "batch_size": batch_size }));
        let keys = Vec::from_iter((0..=stuck).map(|key| key.to_string()));
        publish(&mut rig, keys[1..].iter().cycle().take(10_000).chain(&keys[..1]));
        let (found, reads) = scans(&rig, rig.session, from_the_start(), 10_002).next().unwrap();
        assert_eq!((found.events.last().map(|(seq, ..)| *seq), found.cut.len()), (Some(10_001), stuck));
        assert!(reads < 600, "{reads} rows were read");
    }
}

#[test]
fn a_dead_letter_hides_no_other_key_at_its_position() {
    for bad in [0, 1] {
        let mut rig = Rig::new(json!({ "path": "/" }));
        let twins = twins();
        let seqs = publish(&mut rig, twins.iter().cycle().take(8));
        rig.store.apply(AddDeadLetter { queue: name(), seq: seqs[2 + bad] }).unwrap();
        let expected = [vec![1, 2, 4, 6, 8], vec![1, 2, 3, 5, 7]];
        assert_eq!(scan_all(&rig, rig.session, from_the_start(), 9).0, expected[bad]);
    }
}

#[test]
fn scans_find_what_a_plain_search_finds_though_the_queue_changes_while_it_is_indexed() {
    let keys = Vec::from_iter((0..3).flat_map(|member| keys_of(member).take(3)).chain(twins()));
    let owners: HashMap<_, _> = keys.iter().map(|key| (key, owner(key))).collect();
    for seed in 0..4 {
        let mut random = SmallRng::seed_from_u64(seed);
        let mut rig = Rig::salted(json!({ "path": "/", "batch_size": 10 }), None);
        let sessions = [rig.session, rig.join("n2"), rig.join("n3")];
        let mut waiting = BTreeMap::new();
        let mut dead = BTreeMap::new();
        let mut end = 1;
        for step in 0..40 {
            match if step == 0 { 0 } else { random.random_range(0..6) } {
                0 => {
                    let count = if step == 0 { 9000 } else { random.random_range(1..700) };
                    let chosen = Vec::from_iter((0..count).filter_map(|_| keys.choose(&mut random)));
                    waiting.extend(publish(&mut rig, chosen.clone()).into_iter().zip(chosen));
                    end += count;
                }
                1 | 2 => {
                    let Some((&seq, _)) = waiting.range(random.random_range(0..end)..).next() else {
                        continue;
                    };
                    rig.store.apply(AddDeadLetter { queue: name(), seq }).unwrap();
                    dead.extend(waiting.remove_entry(&seq));
                }
                3 => {
                    let (Some((seq, key)), is_retry) = (dead.pop_first(), random.random()) else { continue };
                    rig.store
                        .apply(ResolveDeadLetters {
                            queue: name(),
                            is_retry,
                            which: DeadLetterSelection::These(vec![seq]),
                        })
                        .unwrap();
                    waiting.extend(is_retry.then_some((seq, key)));
                }
                4 if rig.metadata().is_indexed() => {
                    let Some((batch_id, events)) = rig.claim(700, &HashSet::new()) else { continue };
                    let acknowledged = Vec::from_iter(events.iter().map(|(seq, _)| *seq).take(600));
                    acknowledged.iter().for_each(|seq| assert!(waiting.remove(seq).is_some()));
                    rig.store.apply(AckBatch { flight: batch_id.key(), acknowledged, ..AckBatch::default() });
                }
                _ => rig.store.apply(BuildIndex { queue: name(), salt: random.random() }),
            }
            let metadata = rig.metadata();
            assert!(
                waiting.range(..metadata.indexed_below).map(|(seq, _)| seq).eq(&rig.indexed()),
                "seed {seed}"
            );
            let member = random.random_range(0..3);
            let from = random.random_range(0..end);
            if !metadata.is_indexed() {
                let scan = Scan { queue: name(), grant: rig.grant(rig.session), range: from_the_start() };
                assert!(rig.store.answer(scan).is_none());
                continue;
            }
            let search = |end, is_wanted: &dyn Fn(&String) -> bool| {
                let is_free = |seq, key| dead.range(..seq).all(|(_, dead)| *dead != key);
                let found =
                    waiting.range(from..end).filter(|(seq, key)| is_wanted(key) && is_free(**seq, **key));
                Vec::from_iter(found.map(|(seq, _)| *seq))
            };
            let (found, _) = scan_all(&rig, sessions[member], ScanRange { from, behind: None }, end);
            assert_eq!(found, search(end, &|key| owners[key] == member), "seed {seed}");

            let key = keys.choose(&mut random).unwrap();
            let stop = random.random_range(from..=end);
            let behind = Some((stop, [key.as_str().into()].into()));
            let (found, _) = scan_all(&rig, sessions[owners[key]], ScanRange { from, behind }, stop);
            assert_eq!(found, search(stop, &|other| other == key), "seed {seed}");
        }
        assert!(rig.metadata().is_indexed(), "seed {seed}");
    }
}

#[test]
fn a_scan_of_more_blocks_than_it_may_read_says_where_to_go_on() {
    let mut rig = Rig::new(json!({ "path": "/" }));
    let mut seqs = Vec::new();
    for key in 0..600 {
        seqs.extend(publish(&mut rig, [&key.to_string()]));
        let skip = |queue: &mut machine::edit::Queue<'_>| {
            queue.counters.last_seq += BLOCK;
            Ok(())
        };
        machine::edit::edit(&mut rig.store.rows, rig.store.context, &name(), skip).unwrap().unwrap();
    }
    let first = Scan { queue: name(), grant: rig.grant(rig.session), range: from_the_start() };
    assert!(rig.store.answer(first).unwrap().events.len() < seqs.len());
    assert_eq!(scan_all(&rig, rig.session, from_the_start(), 600 * (BLOCK + 1) + 1).0, seqs);
}
