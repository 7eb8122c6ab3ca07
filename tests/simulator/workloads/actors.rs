//! Actors that count. Each turn reads its count, saves the next one, and sends that to the actor's durable mailbox.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use serde_json::json;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::call_until;
use super::grants::Grants;
use super::once::AtMostOnce;
use super::queues::{MAILBOX, Queues};
use crate::app::{Reply, Visit, reply};
use crate::client::Call;
use crate::cluster::cluster;
use crate::host::Host;
use crate::plan::Opening;
use crate::trace::{self, DURABLE, Milestone, ONE_AT_A_TIME, check};
use crate::world::{now, random, wait};

pub const ROUTES: &str = r#"
    [routes.counter]
    path = "/counter/{id}"
    key = "path:id"
    mode = "actor"
    [routes.watch]
    path = "/watch/{id}"
    key = "path:id"
    mode = "actor"
    actor = "counter"
    concurrent = true
    [routes.crowded]
    path = "/crowded/{id}"
    key = "path:id"
    mode = "actor"
"#;
/// How long `actors.turn_limit` lasts on the fastest clock.
const SHORTEST_TURN_LIMIT: Duration = Duration::from_millis(3600);

#[derive(Default)]
pub struct Actors {
    requests: AtMostOnce,
    counters: RefCell<BTreeMap<String, Counter>>,
}

#[derive(Default)]
struct Counter {
    grants: Grants,
    turns: Vec<Turn>,
    /// The counts whose saves were acknowledged, each with its fence.
    saved: BTreeMap<u64, u64>,
}

struct Turn {
    host: Rc<Host>,
    fence: u64,
    /// Whether the request takes no turn. It may then overlap other requests, but only on its own node.
    is_concurrent: bool,
    began: Duration,
    /// The node's session when the turn began.
    session: Option<u64>,
    /// Cancelled when the node closes the turn's connection.
    closed: CancellationToken,
    /// Cancelled when the app has stopped working on the turn.
    ended: CancellationToken,
}

impl Actors {
    pub async fn call(&self) -> bool {
        // A flood slows every save. With few keys, these turns would then wait for each other and not for the flood.
        let last_key = if cluster().plan.opening == Opening::Flood { 31 } else { 3 };
        let number = self.requests.begin();
        let route = if random::chance(0.2) { "watch" } else { "counter" };
        let answer = Call::post(&format!("/{route}/c{}", random::within(0..=last_key)))
            .header("X-Number", number)
            .send()
            .await;
        self.requests.end(number, &answer);
        // A request that takes no turn may be cut off when its key moves.
        answer.expect_service(if route == "watch" { &[200, 502] } else { &[200] }) && answer.is(200)
    }

    /// Checks that the actor may begin a turn now. The turn lasts until the guard is dropped.
    pub fn begin_turn(&self, key: &str, visit: &Visit) -> DropGuard {
        let mut counters = self.counters.borrow_mut();
        let counter = counters.entry(key.into()).or_default();
        trace::reach_if(counter.grants.check(key, visit), Milestone::ActorMoved);
        counter.turns.retain(|turn| !turn.ended.is_cancelled());
        let (host, fence) = (visit.host.clone(), visit.fence());
        check!(
            ONE_AT_A_TIME,
            visit.header("Ringway-Epoch") == fence.to_string(),
            "{key} has another epoch than its fence"
        );
        let is_concurrent = visit.route == "watch";
        let may_overlap = |earlier: &Turn| {
            let is_beside = (is_concurrent || earlier.is_concurrent) && earlier.host.machine == host.machine;
            is_beside || (visit.may_be_late && earlier.fence != fence)
        };
        for earlier in counter.turns.iter().filter(|earlier| !may_overlap(earlier)) {
            let has_lost_lease = earlier.session.is_none() || earlier.host.session() != earlier.session;
            trace::reach_if(has_lost_lease, Milestone::SessionEndedDuringTurn);
            // A stuck thread can keep a connection open after its turn was abandoned at the limit.
            let is_abandoned = earlier.closed.is_cancelled() || now() - earlier.began >= SHORTEST_TURN_LIMIT;
            check!(
                ONE_AT_A_TIME,
                fence > earlier.fence && (has_lost_lease || is_abandoned),
                "{} began a turn of {key} with the fence {fence}, while {} ran one with the fence {}",
                host.name,
                earlier.host.name,
                earlier.fence
            );
        }
        let ended = CancellationToken::new();
        counter.turns.push(Turn {
            began: now(),
            session: host.session(),
            host,
            fence,
            is_concurrent,
            closed: visit.closed.clone(),
            ended: ended.clone(),
        });
        ended.drop_guard()
    }

    pub async fn serve(&self, visit: &Visit) -> Reply {
        let (key, fence) = (&visit.subject, visit.fence());
        let _turn = self.begin_turn(key, visit);
        self.requests.run(visit);
        let Some((count, version)) = self.read(&visit.host, key).await else { return reply(500, "") };
        visit.host.app.work().await;
        if let Some(status) = visit.host.app.fails(key) {
            return reply(status, "");
        }
        let count = count + 1;
        let event = json!({ "queue": MAILBOX, "key": key, "data": count });
        let save = json!({ "state": count, "version": version, "fence": fence, "send": [event] });
        let answer = Call::api(&visit.host, "PUT", &state_path(key)).body(save).send().await;
        trace::reach_if(answer.code() == "stale", Milestone::StaleSaveRefused);
        if answer.status != 200 {
            return reply(500, "");
        }
        let mut counters = self.counters.borrow_mut();
        let saved = &mut counters.entry(key.clone()).or_default().saved;
        check!(DURABLE, saved.insert(count, fence).is_none(), "{key} was saved with the count {count} twice");
        check!(
            ONE_AT_A_TIME,
            saved.values().is_sorted(),
            "a save of {key} with a lower fence succeeded: {saved:?}"
        );
        reply(200, count)
    }

    /// Serves a request that takes no turn. Some last longer than a moving key waits for them.
    pub async fn watch(&self, visit: &Visit) -> Reply {
        let _request = self.begin_turn(&visit.subject, visit);
        self.requests.run(visit);
        visit.host.app.work().await;
        wait(random::seconds(0.001..=2.5)).await;
        reply(200, "")
    }

    /// Returns an actor's count and version. The read must see every save that was acknowledged before it began.
    async fn read(&self, host: &Rc<Host>, key: &str) -> Option<(u64, u64)> {
        let at_least = self.last_saved(key);
        let answer = Call::api(host, "GET", &state_path(key)).send().await;
        let (count, version) = (answer.json["state"].as_u64().unwrap_or(0), answer.json["version"].as_u64()?);
        check!(DURABLE, count >= at_least, "a save of {at_least} was acknowledged, yet {answer}");
        Some((count, version))
    }

    fn last_saved(&self, key: &str) -> u64 {
        self.counters.borrow().get(key).and_then(|counter| counter.saved.keys().last().copied()).unwrap_or(0)
    }

    /// Checks that each save is still there, and sent exactly one event.
    pub async fn finish(&self, queues: &Queues) {
        let keys = Vec::from_iter(self.counters.borrow().keys().cloned());
        for key in keys {
            let count =
                call_until(&[200], "GET", &state_path(&key), "").await.json["state"].as_u64().unwrap_or(0);
            check!(DURABLE, count >= self.last_saved(&key), "{key} has fallen to {count}");
            queues.drain(MAILBOX).await;
            let sent = queues.taken_data(MAILBOX, &key);
            let distinct = BTreeSet::from_iter(sent.iter().copied());
            // A turn whose caller has gone may have saved once more since the read.
            let is_whole = sent.len() as u64 >= count && distinct.into_iter().eq(1..=sent.len() as u64);
            check!(DURABLE, is_whole, "{key} has counted to {count}, and has sent {sent:?}");
        }
    }
}

fn state_path(key: &str) -> String {
    format!("/v1/actors/counter/{key}")
}
