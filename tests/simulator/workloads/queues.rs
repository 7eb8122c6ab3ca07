//! Queues: one in order by key, one serial, the actors' durable mailbox, and one that only floods publish to.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::call_until;
use super::pauses::Pauses;
use crate::app::{Reply, Visit, reply};
use crate::client::Call;
use crate::cluster::cluster;
use crate::run::TIME_TO_HEAL;
use crate::trace::{
    self, DURABLE, HONEST_PROXY, IN_ORDER, Milestone, NO_UNSAFE_REPEAT, NOTHING_DROPPED, WORK_FINISHES, check,
};
use crate::world::{random, wait};

const KEYED: &str = "keyed";
const SERIAL: &str = "serial";
pub const MAILBOX: &str = "mailbox";
/// This queue is paused, and drops each event after a second.
pub const FLOODED_QUEUE: &str = "flooded";
const MAX_ATTEMPTS: u32 = 2;

#[derive(Default)]
pub struct Queues {
    /// What callers and apps have seen of each queue.
    queues: RefCell<BTreeMap<String, Queue>>,
    pauses: Pauses,
    batches_published: Cell<u64>,
    /// How many events the flooded queue has acknowledged.
    flooded_events: Cell<u64>,
}

#[derive(Default)]
struct Queue {
    events: BTreeMap<String, Event>,
    id_by_seq: BTreeMap<u64, String>,
    /// For each key, or for all keys of the serial queue: the events that an app has seen, and whether one took them.
    lines: BTreeMap<String, BTreeMap<u64, bool>>,
}

#[derive(Default)]
struct Event {
    /// The events of one publish have the same number as their data.
    data: u64,
    key: String,
    seq: Option<u64>,
    is_acknowledged: bool,
    deliveries: u32,
    was_delivered_unmarked: bool,
    refusals: u32,
    is_taken: bool,
}

#[derive(Deserialize)]
struct Delivered {
    id: String,
    key: String,
    seq: u64,
    data: u64,
    possible_duplicate: bool,
}

pub fn count_flooded_events(count: u64) {
    cluster().workloads.queues.flooded_events.update(|before| before + count);
}

impl Queues {
    pub async fn declare(&self) {
        let kinds = [
            (KEYED, json!({})),
            (SERIAL, json!({ "order": "serial" })),
            (MAILBOX, json!({ "actor": "counter" })),
            (FLOODED_QUEUE, json!({ "start_paused": true, "ttl": "1s" })),
        ];
        for (name, mut settings) in kinds {
            settings["path"] = format!("/internal/{name}").into();
            settings["timeout"] = "3s".into();
            settings["max_delay"] = "500ms".into();
            settings["max_attempts"] = MAX_ATTEMPTS.into();
            settings["batch_size"] = random::one_of([1, 3, 100]).into();
            settings["concurrency"] = random::one_of([1, 8]).into();
            if random::chance(0.2) {
                settings["retain"] = "2s".into();
            }
            call_until(&[200, 201], "PUT", &format!("/v1/queues/{name}"), &settings.to_string()).await;
        }
    }

    /// Publishes a batch. If its outcome is unknown, the publisher may send it again with the same ids.
    pub async fn publish(&self) -> bool {
        let name = random::one_of([KEYED, SERIAL]);
        let number = self.batches_published.replace(self.batches_published.get() + 1);
        let new_event = |index| {
            let (id, key) = (format!("{number}-{index}"), format!("k{}", random::within(0..=7)));
            let event = Event { data: number, key: key.clone(), ..Event::default() };
            self.with_queue(name, |queue| queue.events.insert(id.clone(), event));
            json!({ "id": id, "key": key, "data": number, "delay": random::chance(0.05).then_some("700ms") })
        };
        let body = json!({ "events": Vec::from_iter((0..random::within(1..=3)).map(new_event)) });
        loop {
            let answer = Call::api(&cluster().any_host(), "POST", &format!("/v1/queues/{name}/batch"))
                .body(&body)
                .send()
                .await;
            for receipt in answer.json["events"].as_array().into_iter().flatten() {
                trace::reach_if(receipt["duplicate"] == true, Milestone::DuplicatePublishIgnored);
                let id = receipt["id"].as_str().unwrap_or_default();
                self.with_queue(name, |queue| {
                    queue.event(id, receipt["seq"].as_u64()).is_acknowledged = true
                });
            }
            let is_served = answer.expect_service(&[202]);
            if is_served || random::chance(0.4) {
                return is_served;
            }
        }
    }

    /// In some runs, an operator pauses queues. In every run, an operator retries the dead letters.
    pub async fn keep_operating(&self, stop: &CancellationToken) {
        let pausing = async {
            if random::chance(0.5) {
                self.pauses.keep_pausing([KEYED, SERIAL], stop).await;
            }
        };
        let retrying = async {
            while stop.run_until_cancelled(wait(random::seconds(1.0..=4.0))).await.is_some() {
                let name = random::one_of([KEYED, SERIAL, MAILBOX]);
                if self.check_totals(name).await["dead_letters"] != 0 {
                    retry_dead_letters(name).await;
                }
            }
        };
        tokio::join!(pausing, retrying);
    }

    /// Checks that each event which the queue has acknowledged is delivered or still held. Returns the queue's status.
    async fn check_totals(&self, name: &str) -> Value {
        let acknowledged =
            self.with_queue(name, |queue| queue.events.values().filter(|it| it.is_acknowledged).count());
        let answer = Call::api(&cluster().any_host(), "GET", &format!("/v1/queues/{name}")).send().await;
        let count = |path: &str| answer.json.pointer(path).and_then(Value::as_u64).unwrap_or(0);
        let accounted: u64 =
            ["/totals/delivered", "/depth", "/delayed", "/dead_letters"].map(count).iter().sum();
        let is_whole = accounted == count("/totals/published") && accounted >= acknowledged as u64;
        check!(
            NOTHING_DROPPED,
            is_whole || !answer.is(200),
            "{acknowledged} events were acknowledged, yet {answer}"
        );
        answer.json
    }

    pub async fn serve(&self, visit: &Visit) -> Reply {
        self.pauses.check_delivery(visit);
        let name = visit.route.as_str();
        let batch: Vec<Delivered> =
            serde_json::from_value(visit.json()["events"].take()).expect("a batch has events");
        self.with_queue(name, |queue| batch.iter().for_each(|event| queue.see(name, event, visit)));
        visit.host.app.work().await;
        if let Some(status) = batch.iter().find_map(|event| visit.host.app.fails(&event.key)) {
            return reply(status, "");
        }
        reply(200, json!({ "failed": self.with_queue(name, |queue| queue.take(name, &batch)) }))
    }

    /// Ends every hold, and checks that each acknowledged event has been delivered and each drop has been counted.
    pub async fn finish(&self) {
        for name in [KEYED, SERIAL, MAILBOX] {
            let totals = self.drain(name).await;
            self.with_queue(name, |queue| {
                let taken =
                    BTreeSet::from_iter(queue.events.values().filter(|it| it.is_taken).map(|it| it.data));
                for (id, event) in queue.events.iter().filter(|(_, event)| !event.is_taken) {
                    check!(DURABLE, !event.is_acknowledged, "the event {id} of {name} was never delivered");
                    check!(
                        DURABLE,
                        !taken.contains(&event.data),
                        "{name} stored the batch of {id} only in part"
                    );
                }
                let taken = queue.events.values().filter(|event| event.is_taken).count();
                let is_counted = totals["published"] == taken && totals["delivered"] == taken;
                check!(
                    NOTHING_DROPPED,
                    is_counted,
                    "apps took {taken} events of {name}, whose totals are {totals}"
                );
            });
        }
        let totals = self.drain(FLOODED_QUEUE).await;
        let is_counted = totals["published"] == totals["expired"]
            && totals["expired"].as_u64() >= Some(self.flooded_events.get());
        check!(
            NOTHING_DROPPED,
            is_counted,
            "{} events flooded a queue whose totals are {totals}",
            self.flooded_events.get()
        );
    }

    /// Waits until a queue is empty, and returns its totals.
    pub async fn drain(&self, name: &str) -> Value {
        let mut status = Value::Null;
        let is_empty = async || {
            status = call_until(&[200], "GET", &format!("/v1/queues/{name}"), "").await.json;
            if status["dead_letters"] != 0 {
                retry_dead_letters(name).await;
            }
            // A pause with an unknown outcome may have taken effect after its resume.
            for hold in status["holds"].as_array().into_iter().flatten().filter(|_| name != FLOODED_QUEUE) {
                let scope = hold["node"].as_str().map(|node| format!("?node={node}")).unwrap_or_default();
                Call::api(&cluster().any_host(), "POST", &format!("/v1/queues/{name}/resume{scope}"))
                    .send()
                    .await;
            }
            ["depth", "delayed", "dead_letters", "in_flight"].iter().all(|count| status[count] == 0)
        };
        cluster().until(WORK_FINISHES, &format!("the queue {name} is empty"), TIME_TO_HEAL, is_empty).await;
        status["totals"].take()
    }

    /// The data of the events of one key that apps have taken.
    pub fn taken_data(&self, name: &str, key: &str) -> Vec<u64> {
        self.with_queue(name, |queue| {
            queue.events.values().filter(|it| it.is_taken && it.key == key).map(|it| it.data).collect()
        })
    }

    fn with_queue<T>(&self, name: &str, act: impl FnOnce(&mut Queue) -> T) -> T {
        act(self.queues.borrow_mut().entry(name.into()).or_default())
    }
}

async fn retry_dead_letters(name: &str) {
    Call::api(&cluster().any_host(), "POST", &format!("/v1/queues/{name}/dead-letters/retry"))
        .body("{}")
        .send()
        .await;
}

/// The name of the line in which an event must keep its order.
fn line_of<'a>(queue: &str, event: &'a Delivered) -> &'a str {
    if queue == SERIAL { "" } else { &event.key }
}

impl Queue {
    /// Returns an event, after checking that it has one `seq` and that no other event has the same.
    fn event(&mut self, id: &str, seq: Option<u64>) -> &mut Event {
        let event = self.events.entry(id.into()).or_default();
        if let Some(seq) = seq {
            let (first_id, first_seq) =
                (self.id_by_seq.entry(seq).or_insert(id.into()), *event.seq.get_or_insert(seq));
            check!(DURABLE, first_id == id, "the events {first_id} and {id} both got the seq {seq}");
            check!(DURABLE, first_seq == seq, "the event {id} got the seq {first_seq}, and then {seq}");
        }
        event
    }

    /// Checks an event that has just reached an app.
    fn see(&mut self, name: &str, delivered: &Delivered, visit: &Visit) {
        let Delivered { id, key, seq, data, possible_duplicate } = delivered;
        let event = self.event(id, Some(*seq));
        if name == MAILBOX && event.deliveries == 0 {
            (event.key, event.data) = (key.clone(), *data);
        }
        check!(
            HONEST_PROXY,
            (&event.key, event.data) == (key, *data),
            "the event {id} of {name} has changed"
        );
        let is_first = event.deliveries == 0;
        let may_be_unmarked = is_first || (visit.may_be_late && !event.was_delivered_unmarked);
        check!(
            NO_UNSAFE_REPEAT,
            *possible_duplicate || may_be_unmarked,
            "the event {id} of {name} came again unmarked"
        );
        trace::reach_if(!is_first, Milestone::BatchRedelivered);
        event.deliveries += 1;
        event.was_delivered_unmarked |= !possible_duplicate;
        let line = self.lines.entry(line_of(name, delivered).into()).or_default();
        let later = line.range(seq + 1..).next().filter(|_| is_first);
        check!(
            IN_ORDER,
            later.is_none(),
            "the event {id} of {name}, with the seq {seq}, first came after {later:?}"
        );
        line.entry(*seq).or_insert(false);
    }

    /// Takes a batch's events in order, and returns the failures. The app refuses some events until they have been
    /// dead letters, and takes no event that waits behind one that it refuses.
    fn take(&mut self, name: &str, batch: &[Delivered]) -> Vec<Value> {
        let mut failed = BTreeMap::new();
        for delivered in batch {
            let (line_name, id) = (line_of(name, delivered), &delivered.id);
            let event = self.events.get_mut(id).expect("the event has been seen");
            if failed.contains_key(line_name) {
                continue;
            }
            if id.ends_with("37-0") && event.refusals <= MAX_ATTEMPTS {
                event.refusals += 1;
                failed.insert(line_name, json!({ "id": id, "error": "not yet" }));
                continue;
            }
            event.is_taken = true;
            let line = self.lines.get_mut(line_name).expect("the event has been seen");
            let skipped = line.range(..delivered.seq).find(|(_, is_taken)| !**is_taken).map(|(seq, _)| *seq);
            check!(
                IN_ORDER,
                skipped.is_none(),
                "the event {id} of {name} has overtaken the failed seq {skipped:?}"
            );
            line.insert(delivered.seq, true);
        }
        failed.into_values().collect()
    }
}
