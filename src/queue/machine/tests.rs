//! Tests of the queue's commands, mainly by comparison with a simple model.

use std::collections::{BTreeMap, HashSet};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::batches::AckBatch;
use super::records::{BatchId, Event};
use super::rig::{Rig, name};
use crate::config::Name;
use crate::problem::Code;
use crate::queue::query::status::Running;
use crate::queue::*;
use crate::ring::Position;
use crate::roster;
use crate::units::{Span, Timestamp};
use serde_json::json;

const TTL: u64 = 4000;
const RETAIN: u64 = 6000;
const ID_WINDOW: u64 = 3000;

#[derive(Clone, Debug, Default)]
struct Entry {
    key: String,
    since: u64,
    attempts: u32,
    was_sent: bool,
}

#[derive(Default)]
struct Model {
    conflates: bool,
    now: u64,
    last_seq: u64,
    is_paused: bool,
    waiting: BTreeMap<u64, Entry>,
    dead: BTreeMap<u64, Entry>,
    retained: BTreeMap<u64, Entry>,
    delayed: Vec<String>,
    seen: BTreeMap<String, u64>,
    batches: Vec<(BatchId, Vec<(u64, String)>)>,
}

impl Model {
    fn is_in_flight(&self, seq: u64) -> bool {
        self.batches.iter().flat_map(|(_, events)| events).any(|(in_flight, _)| *in_flight == seq)
    }

    fn enqueue(&mut self, seq: u64, entry: Entry) {
        let rival = self
            .waiting
            .iter()
            .find(|(other, it)| self.conflates && it.key == entry.key && !self.is_in_flight(**other));
        match rival.map(|(other, _)| *other) {
            Some(other) if other > seq => return,
            Some(other) => drop(self.waiting.remove(&other)),
            None => {}
        }
        self.waiting.insert(seq, entry);
    }

    fn append(&mut self, key: String) {
        self.last_seq += 1;
        self.enqueue(self.last_seq, Entry { key, since: self.now, ..Entry::default() });
    }

    fn requeue(&mut self, entries: BTreeMap<u64, Entry>) {
        for (seq, entry) in entries {
            self.enqueue(seq, Entry { since: self.now, attempts: 0, was_sent: true, ..entry });
        }
    }

    /// Ends a batch. The first `acknowledged` events succeed. If `charges` is set, the next event uses an attempt.
    fn complete(&mut self, batch: usize, acknowledged: usize, charges: bool) {
        let events = self.batches.remove(batch).1;
        let entries: Vec<_> = events.iter().map(|(seq, _)| (*seq, self.waiting.remove(seq))).collect();
        for (index, (seq, entry)) in entries.into_iter().enumerate() {
            let Some(mut entry) = entry else { continue };
            entry.was_sent = true;
            entry.attempts += u32::from(charges && index == acknowledged);
            match entry {
                _ if index < acknowledged => {
                    drop(self.retained.insert(seq, Entry { since: self.now, ..entry }))
                }
                Entry { attempts: 2, .. } => drop(self.dead.insert(seq, entry)),
                _ => self.enqueue(seq, entry),
            }
        }
    }

    fn expire(&mut self, ttl: u64) {
        let is_over =
            |(seq, entry): &(&u64, &Entry)| entry.since + ttl <= self.now && !self.is_in_flight(**seq);
        for seq in self.waiting.iter().filter(is_over).map(|(seq, _)| *seq).collect::<Vec<_>>() {
            self.waiting.remove(&seq);
        }
        self.retained.retain(|_, entry| entry.since + RETAIN > self.now);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_store_does_what_the_model_does(
        (conflates, expires, skips) in any::<(bool, bool, bool)>(),
        steps in prop::collection::vec((0..26_u8, 0..4_usize, any::<bool>()), 0..120),
    ) {
        let ttl = if expires { TTL } else { 1 << 30 };
        let mut rig = Rig::new(json!({
            "path": "/", "max_attempts": 2, "conflate": conflates, "ttl": Span(ttl), "retain": Span(RETAIN),
            "id_window": Span(ID_WINDOW), "on_dead_letter": if skips { "skip" } else { "hold" },
        }));
        let mut model = Model { conflates, ..Model::default() };
        for (step, pick, flag) in steps {
            let key = format!("k{pick}");
            match step {
                0..=7 => {
                    let id = (step < 2).then(|| format!("id{pick}"));
                    let delay = (step == 1 || step == 2).then_some(Span(1000));
                    let is_repeat = id.as_ref().and_then(|id| model.seen.get(id)).is_some_and(|at| model.now < at + ID_WINDOW);
                    let receipt = rig.publish(&[(&key, id.clone(), delay)]).unwrap().remove(0);
                    prop_assert_eq!(receipt.duplicate, is_repeat);
                    if !is_repeat {
                        model.seen.extend(id.map(|id| (id, model.now)));
                        if delay.is_some() { model.delayed.push(key) } else { model.append(key) }
                        prop_assert_eq!(receipt.seq, delay.is_none().then_some(model.last_seq));
                    }
                }
                8..=12 => {
                    let busy: HashSet<_> = model.batches.iter().flat_map(|(_, events)| events).map(|(_, key)| key.clone()).collect();
                    let is_open = |seq, key: &String| !busy.contains(key) && (skips || model.dead.range(..seq).all(|(_, dead)| dead.key != *key));
                    let due = model.waiting.iter().filter(|(seq, entry)| is_open(**seq, &entry.key) && !model.is_paused).take(pick + 1);
                    let due: Vec<_> = due.map(|(seq, entry)| (*seq, entry.was_sent)).collect();
                    let claimed = rig.claim(pick + 1, &busy);
                    let events = claimed.iter().flat_map(|(_, events)| events);
                    prop_assert_eq!(events.map(|(seq, event)| (*seq, event.past.is_some())).collect::<Vec<_>>(), due);
                    model.batches.extend(claimed.map(|(batch_id, events)| (batch_id, events.into_iter().map(|(seq, event)| (seq, event.key)).collect())));
                }
                13..=18 if !model.batches.is_empty() => {
                    let batch = pick % model.batches.len();
                    let (batch_id, events) = model.batches[batch].clone();
                    let count = if step < 15 { events.len() } else { usize::from(step == 15) };
                    let ack = || AckBatch {
                        flight: batch_id.key(),
                        was_sent: true,
                        acknowledged: events.iter().take(count).map(|(seq, _)| *seq).collect(),
                        charged: events.get(count).map(|(seq, _)| (*seq, "no".into())).into_iter().collect(),
                        error: None,
                    };
                    rig.store.apply(ack());
                    rig.store.apply(ack());
                    model.complete(batch, count, true);
                }
                19 => {
                    let batches = model.batches.clone();
                    rig.restart_node();
                    for (batch_id, events) in batches {
                        let acknowledged = events.iter().map(|(seq, _)| *seq).collect();
                        rig.store.apply(AckBatch { flight: batch_id.key(), acknowledged, ..AckBatch::default() });
                        model.complete(0, 0, false);
                    }
                }
                20 => {
                    let change = if pick == 0 { HoldChange::Pause } else { HoldChange::Resume };
                    let is_changed = rig.store.apply(Hold { queue: name(), node: None, change }).unwrap();
                    prop_assert_eq!(is_changed, std::mem::replace(&mut model.is_paused, pick == 0) != (pick == 0));
                }
                21 => {
                    rig.store.apply(ResolveDeadLetters { queue: name(), is_retry: flag, which: DeadLetterSelection::From(0) }).unwrap();
                    let dead = std::mem::take(&mut model.dead);
                    model.requeue(if flag { dead } else { BTreeMap::new() });
                }
                22 if pick == 0 => {
                    prop_assert_eq!(rig.store.apply(Purge(name())).unwrap() as usize, model.waiting.len() + model.delayed.len());
                    (model.waiting, model.delayed) = Default::default();
                }
                23 if model.batches.is_empty() => {
                    let selection = ReplaySelection { from_seq: pick as u64, from_time: Timestamp(0), key: flag.then(|| key.clone()) };
                    rig.store.apply(Replay { queue: name(), selection }).unwrap();
                    let chosen = model.retained.extract_if(pick as u64.., |_, entry| !flag || entry.key == key).collect();
                    model.requeue(chosen);
                }
                _ => {
                    rig.store.pass(1000);
                    model.now += 1000;
                    std::mem::take(&mut model.delayed).into_iter().for_each(|key| model.append(key));
                }
            }
            rig.store.pass(0);
            model.expire(ttl);

            let listed = |entries: &BTreeMap<u64, Entry>| entries.iter().map(|(seq, it)| (*seq, it.key.clone(), it.attempts)).collect::<Vec<_>>();
            prop_assert_eq!((rig.peek(false), rig.peek(true)), (listed(&model.waiting), listed(&model.dead)));
            prop_assert_eq!(rig.indexed(), Vec::from_iter(model.waiting.keys().copied()));
            let QueueStatus { state, depth, delayed, dead_letters, retained, bytes, totals, .. } = rig.status();
            let held = [model.waiting.len(), model.delayed.len(), model.dead.len(), model.retained.len()].map(|count| count as u64);
            prop_assert_eq!([depth, delayed, dead_letters, retained], held);
            prop_assert_eq!(bytes == rig.recount_id_bytes(), held == [0; 4]);
            prop_assert_eq!(state == State::Paused, model.is_paused && model.batches.is_empty());
            let dropped = totals.conflated + totals.expired + totals.purged + totals.discarded + totals.forgotten;
            prop_assert_eq!(totals.published, held.iter().sum::<u64>() + dropped, "nothing is dropped uncounted");
        }
        rig.store.apply(Delete { queue: name(), is_forced: true }).unwrap();
        rig.restart_node();
        rig.store.pass(0);
        let left: Vec<_> = rig.store.rows.keys().filter(|key| key.starts_with("q/") || key.starts_with("store/timer/")).collect();
        prop_assert!(left.is_empty(), "{left:?}");
    }
}

#[test]
fn a_full_queue_refuses_a_whole_batch_and_still_knows_a_repeat() {
    let mut rig = Rig::new(json!({ "path": "/", "max_bytes": 1024 }));
    rig.publish(&[("a", Some("first".into()), None)]).unwrap();
    let refusal = (0..100).find_map(|_| rig.publish(&[("a", None, None), ("b", None, None)]).err()).unwrap();
    assert_eq!((refusal.code, rig.status().depth % 2), (Code::QueueFull, 1));
    assert_eq!(rig.publish(&[("a", Some("first".into()), None)]).unwrap()[0].seq, Some(1));
    assert_eq!(rig.publish(&vec![("a", None, None); 100]).unwrap_err().code, Code::BodyTooLarge);
}

#[test]
fn a_key_that_moves_waits_for_its_batch_under_the_old_fence() {
    let mut rig = Rig::new(json!({ "path": "/" }));
    rig.publish(&[("a", None, None), ("a", None, None), ("b", None, None)]).unwrap();
    let (old, _) = rig.claim(1, &HashSet::new()).unwrap();
    rig.store.apply(roster::Command::Raise { above: old.grant.fence });
    let seqs = |claimed: Option<(BatchId, Vec<(u64, Event)>)>| {
        claimed.unwrap().1.iter().map(|(seq, _)| *seq).collect::<Vec<_>>()
    };
    assert_eq!(seqs(rig.claim(9, &HashSet::new())), [3]);

    rig.store.apply(AckBatch { flight: old.key(), acknowledged: vec![1], ..AckBatch::default() });
    assert_eq!(seqs(rig.claim(9, &["b".into()].into())), [2]);
}

#[test]
fn an_epoch_names_the_only_keys_that_it_concerns() {
    let mut rig = Rig::new(json!({ "path": "/" }));
    rig.publish(&[("a", None, None), ("b", None, None)]).unwrap();
    let reopened = |rig: &Rig, after, up_to| rig.store.answer(Reopened { queue: name(), after, up_to });
    let positions = |keys: &[&str]| Some(keys.iter().map(|key| Position::of(key.as_bytes()).0).collect());
    let set_aside = |rig: &mut Rig, seq| {
        rig.store.apply(AddDeadLetter { queue: name(), seq }).unwrap();
        rig.store
            .apply(ResolveDeadLetters { queue: name(), is_retry: true, which: DeadLetterSelection::From(0) })
            .unwrap();
    };
    set_aside(&mut rig, 1);
    set_aside(&mut rig, 2);
    assert_eq!((reopened(&rig, 0, 4), reopened(&rig, 3, 4)), (positions(&["a", "b"]), positions(&["b"])));

    for settings in [json!({ "path": "/other" }), json!({ "path": "/", "on_dead_letter": "skip" })] {
        let settings = serde_json::from_value::<QueueSettings>(settings).unwrap().into();
        rig.store
            .apply(CreateQueue { queue: name(), settings, running: Running::new(), salt: Some(2) })
            .unwrap();
    }
    assert_eq!((reopened(&rig, 4, 5), reopened(&rig, 4, 6)), (positions(&[]), None));

    (0..40).for_each(|_| set_aside(&mut rig, 1));
    assert_eq!((reopened(&rig, 6, 86), reopened(&rig, 80, 86)), (None, positions(&["a"])));
}

#[test]
fn nodes_that_are_gone_are_forgotten_unless_an_operator_held_them() {
    let mut rig = Rig::new(json!({ "path": "/" }));
    let mut hold = |node: &str, change| {
        rig.store.apply(Hold { queue: name(), node: Some((node.parse().unwrap(), 1)), change }).unwrap()
    };
    hold("held", HoldChange::Pause);
    hold("n1", HoldChange::Unready);
    for pod in 0..63 {
        hold(&format!("pod-{pod}"), HoldChange::Unready);
    }
    assert_eq!(Vec::from_iter(rig.metadata().nodes.keys().map(Name::as_str)), ["held", "n1"]);
}
