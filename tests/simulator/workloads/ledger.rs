//! Turns that must happen exactly once.
//!
//! Each account is a list of entries. A turn appends its request's number and sends that number to the account's
//! statement, which is another actor with a durable mailbox. The app never looks for duplicates, so any repeat shows.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::call_until;
use super::queues::Queues;
use crate::app::{Reply, Visit, reply};
use crate::client::{Answer, Call};
use crate::cluster::cluster;
use crate::host::Host;
use crate::plan::Opening;
use crate::run::TIME_TO_HEAL;
use crate::trace::{self, DURABLE, EXACTLY_ONCE, Milestone, WORK_FINISHES, check};
use crate::world::{random, wait};

pub const ROUTES: &str = r#"
    [routes.account]
    path = "/account/{id}"
    key = "path:id"
    mode = "actor"
    dedupes = true
    idempotency = { caller = "none", required = true }
    [routes.hasty]
    path = "/hasty/{id}"
    key = "path:id"
    mode = "actor"
    actor = "account"
    dedupes = true
    idempotency = { caller = "none", required = true }
    policy = "hasty"
    [policies.hasty]
    attempt_timeout = "500ms"
"#;
const POSTINGS: &str = "postings";
/// This account also gets saves from outside its turns. Its turns often outlast their attempts, so a request is repeated
/// while its first turn is still running.
const SHARED_ACCOUNT: &str = "a0";

#[derive(Default)]
pub struct Ledger {
    next_number: Cell<u64>,
    /// The longest list of each account that any read or reply has shown. Every later read must begin with it.
    accounts: RefCell<BTreeMap<String, Vec<u64>>>,
    /// The position in its account of each entry that a caller has had acknowledged, by account and number.
    acknowledged: RefCell<BTreeMap<String, BTreeMap<u64, usize>>>,
    /// The requests whose callers have had no answer yet, each with its account.
    unanswered: RefCell<BTreeMap<u64, String>>,
}

impl Ledger {
    pub async fn declare(&self) {
        let settings = json!({
            "path": "/internal/statement", "actor": "statement", "timeout": "3s", "max_delay": "500ms",
            "max_attempts": 1000, "batch_size": random::one_of([1, 3, 100]),
        });
        call_until(&[200, 201], "PUT", &format!("/v1/queues/{POSTINGS}"), &settings.to_string()).await;
    }

    /// Makes one entry, and repeats the request a few times if it is not answered.
    pub async fn call(&self) -> bool {
        let number = self.next_number.replace(self.next_number.get() + 1);
        if random::chance(0.2) {
            return self.save_from_outside(number).await;
        }
        // A flood slows every commit. With few keys, turns would then wait for each other and not for the flood.
        let last_key = if cluster().plan.opening == Opening::Flood { 31 } else { 3 };
        let key = format!("a{}", random::within(0..=last_key));
        self.unanswered.borrow_mut().insert(number, key.clone());
        let first = self.send(number, &key).await;
        if key != SHARED_ACCOUNT {
            first.expect_service(&[200, 422]);
        }
        for _ in 0..random::within(0..=3) {
            wait(random::seconds(0.001..=1.0)).await;
            self.send(number, &key).await;
        }
        first.is(200)
    }

    async fn send(&self, number: u64, key: &str) -> Answer {
        let route = if key == SHARED_ACCOUNT { "hasty" } else { "account" };
        let answer = Call::post(&format!("/{route}/{key}"))
            .header("Idempotency-Key", number)
            .body(number)
            .send()
            .await;
        trace::reach_if(answer.code() == "not_committed", Milestone::CommitRefused);
        if let Some(position) = answer.json.as_u64().filter(|_| answer.is(200)) {
            self.acknowledge(key, number, position as usize);
        }
        // The app's own failure is stored as the key's reply, and its save is discarded.
        if answer.body.is_some() && answer.code().is_empty() {
            self.unanswered.borrow_mut().remove(&number);
        }
        answer
    }

    fn acknowledge(&self, key: &str, number: u64, position: usize) {
        let earlier = self.acknowledged.borrow_mut().entry(key.into()).or_default().insert(number, position);
        check!(
            EXACTLY_ONCE,
            earlier.is_none_or(|earlier| earlier == position),
            "the entry {number} had two replies"
        );
    }

    /// Appends an entry through any node, with a version and a fence. The owner's next read must see it.
    async fn save_from_outside(&self, number: u64) -> bool {
        let host = cluster().any_host();
        let Some((mut entries, saved)) = self.read(&host, SHARED_ACCOUNT, "").await else { return false };
        entries.push(number);
        let send = [json!({ "queue": POSTINGS, "key": SHARED_ACCOUNT, "data": number })];
        let save =
            json!({ "state": entries, "version": saved["version"], "fence": saved["fence"], "send": send });
        let answer =
            Call::api(&host, "PUT", &format!("/v1/actors/account/{SHARED_ACCOUNT}")).body(save).send().await;
        trace::reach_if(answer.code() == "stale", Milestone::StaleSaveRefused);
        if answer.is(200) {
            trace::reach(Milestone::SavedOutsideTurn);
            self.acknowledge(SHARED_ACCOUNT, number, entries.len() - 1);
        }
        answer.is(200)
    }

    pub async fn serve_account(&self, visit: &Visit) -> Reply {
        let (key, turn, number) = (&visit.subject, visit.header("Ringway-Turn"), visit.json());
        let Some((mut entries, _)) = self.read(&visit.host, key, turn).await else { return reply(500, "") };
        trace::reach_if(entries.iter().any(|entry| number == *entry), Milestone::CommittedTurnRanAgain);
        entries.extend(number.as_u64());
        let save = json!({ "state": entries, "turn": turn, "send": [{ "queue": POSTINGS, "key": key, "data": number }] });
        let held =
            Call::api(&visit.host, "PUT", &format!("/v1/actors/account/{key}")).body(save).send().await;
        visit.host.app.work().await;
        if key == SHARED_ACCOUNT && random::chance(0.3) {
            wait(Duration::from_millis(600)).await;
        }
        let failure = visit.host.app.fails(key).or((!held.is(200)).then_some(500));
        let failure = failure.or(random::chance(0.05).then_some(422));
        trace::reach_if(failure.is_some() && held.is(200), Milestone::HeldSaveDiscarded);
        failure.map_or_else(|| reply(200, entries.len() - 1), |status| reply(status, ""))
    }

    pub async fn serve_statement(&self, visit: &Visit) -> Reply {
        let events = visit.json()["events"].as_array().cloned().unwrap_or_default();
        let (key, turn) = (events[0]["key"].as_str().unwrap_or_default(), visit.header("Ringway-Turn"));
        let path = format!("/v1/actors/statement/{key}");
        let read = Call::api(&visit.host, "GET", &format!("{path}?turn={turn}")).send().await;
        if !read.is(200) {
            return reply(500, "");
        }
        let mut entries = entries_in(&read.json);
        entries.extend(events.iter().filter_map(|event| event["data"].as_u64()));
        let held =
            Call::api(&visit.host, "PUT", &path).body(json!({ "state": entries, "turn": turn })).send().await;
        visit.host.app.work().await;
        let failed =
            random::chance(0.05).then(|| json!({ "id": events[random::within(0..=events.len() - 1)]["id"] }));
        reply(if held.is(200) { 200 } else { 500 }, json!({ "failed": Vec::from_iter(failed) }))
    }

    /// Reads an account, and checks that the read is linearizable and shows each entry once.
    async fn read(&self, host: &Rc<Host>, key: &str, turn: &str) -> Option<(Vec<u64>, Value)> {
        let known = self.accounts.borrow().get(key).cloned().unwrap_or_default();
        let acknowledged = self.acknowledged.borrow().get(key).cloned().unwrap_or_default();
        let answer = Call::api(host, "GET", &format!("/v1/actors/account/{key}?turn={turn}")).send().await;
        let entries = answer.is(200).then(|| entries_in(&answer.json))?;
        check!(EXACTLY_ONCE, BTreeSet::from_iter(&entries).len() == entries.len(), "{key} has {entries:?}");
        check!(
            DURABLE,
            entries.starts_with(&known),
            "{key} had {known:?}, and {} read {entries:?}",
            host.name
        );
        for (number, position) in acknowledged {
            let is_there = entries.get(position) == Some(&number);
            check!(
                DURABLE,
                is_there,
                "{number} was acknowledged at {position}, and {} read {entries:?}",
                host.name
            );
        }
        let mut accounts = self.accounts.borrow_mut();
        let longest = accounts.entry(key.into()).or_default();
        if entries.len() > longest.len() {
            longest.clone_from(&entries);
        }
        Some((entries, answer.json))
    }

    /// Repeats some unanswered requests until they are answered. Then each statement must equal its account.
    pub async fn finish(&self, queues: &Queues) {
        let unanswered = random::shuffled(self.unanswered.borrow().clone());
        let repeat = async |(number, key): (u64, String)| {
            let is_answered = async || {
                self.send(number, &key).await;
                !self.unanswered.borrow().contains_key(&number)
            };
            cluster()
                .until(WORK_FINISHES, &format!("the entry {number} is answered"), TIME_TO_HEAL, is_answered)
                .await;
        };
        join_all(unanswered.into_iter().take(10).map(repeat)).await;
        let keys = Vec::from_iter(self.accounts.borrow().keys().cloned());
        for key in keys {
            // A turn whose caller has gone may still commit between the two reads.
            let mut lists = None;
            for _ in 0..10 {
                queues.drain(POSTINGS).await;
                let statement = call_until(&[200], "GET", &format!("/v1/actors/statement/{key}"), "").await;
                let account = self.read(&cluster().any_host(), &key, "").await.map(|(entries, _)| entries);
                lists = Some((entries_in(&statement.json), account))
                    .filter(|(statement, account)| Some(statement) != account.as_ref());
                if lists.is_none() {
                    trace::reach_times(
                        Milestone::TurnHappenedOnce,
                        2 * self.accounts.borrow()[&key].len() as u64,
                    );
                    break;
                }
                wait(Duration::from_secs(1)).await;
            }
            check!(EXACTLY_ONCE, lists.is_none(), "the statement and the account of {key} are {lists:?}");
        }
    }
}

fn entries_in(saved: &Value) -> Vec<u64> {
    serde_json::from_value(saved["state"].clone()).unwrap_or_default()
}
