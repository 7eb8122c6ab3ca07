//! Sagas, through real nodes.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::support::app::{App, Seen};
use crate::support::http::{get, read_through};
use crate::support::{Cluster, Latch, until};

pub fn plan(names: &[&str]) -> Value {
    let step = |name: &&str| {
        let call = |verb| json!({ "path": format!("/internal/{verb}/{name}"), "key": name });
        json!({ "name": name, "input": { "for": name }, "action": call("do"), "compensation": call("undo"), "timeout": "2s" })
    };
    json!({ "steps": names.iter().map(step).collect::<Vec<_>>() })
}

#[derive(Clone, Default)]
struct Calls(Arc<Mutex<Vec<Seen>>>);

impl Calls {
    /// `status` is given each path and how often it has been called. With 0 the reply waits for the latch.
    fn answering(cluster: &Cluster, status: fn(&str, usize) -> u16) -> (Self, Latch) {
        let (calls, latch) = (Self::default(), Latch::new());
        let kept = (calls.clone(), latch.clone());
        cluster.play(move |_, seen| {
            let (path, latch) = (seen.path().trim_start_matches("/internal/").to_owned(), latch.clone());
            calls.0.lock().unwrap().push(seen);
            let status = status(&path, calls.story().iter().filter(|earlier| **earlier == path).count());
            async move {
                if status == 0 {
                    latch.cancelled().await;
                }
                (status.max(200), json!({ "did": path }).to_string())
            }
        });
        kept
    }

    fn all(&self) -> Vec<Seen> {
        self.0.lock().unwrap().clone()
    }

    fn story(&self) -> Vec<String> {
        self.all().iter().map(|seen| seen.path().trim_start_matches("/internal/").into()).collect()
    }
}

#[tokio::test]
async fn steps_run_in_order_with_earlier_outputs_and_one_key_for_all_attempts() {
    let service = App::start().await;
    let cluster = Cluster::with_store(3, &format!("services.bank.url = '{}/v2'", service.url())).await;
    let (calls, _) =
        Calls::answering(&cluster, |path, count| if (path, count) == ("do/b", 1) { 409 } else { 200 });
    let mut plan = plan(&["a", "b", "c"]);
    plan["steps"][2]["action"] = json!({ "path": "/charge", "service": "bank" });
    let saga = cluster.nodes[0].send("PUT", "/v1/sagas/s?wait=30s", plan.clone()).await.expect(201).json();
    assert_eq!(
        json!([saga["state"], saga["steps"][1]["attempts"], saga["steps"][1]["output"]]),
        json!(["completed", 2, { "did": "do/b" }])
    );
    assert_eq!(
        (calls.story(), service.last_seen().uri.path()),
        (vec!["do/a".into(), "do/b".into(), "do/b".into()], "/v2/charge")
    );
    let seen = calls.all();
    assert_eq!(
        seen[2].json(),
        json!({ "saga": "s", "step": "b", "key": "b", "input": { "for": "b" }, "outputs": { "a": { "did": "do/a" } } })
    );
    let keys: Vec<_> = seen.iter().map(|seen| seen.header("idempotency-key")).collect();
    assert!(keys[0] != keys[1] && keys[1] == keys[2] && seen[0].header("ringway-source") == "saga");

    assert_eq!(cluster.nodes[1].send("PUT", "/v1/sagas/s", plan).await.expect(200).json(), saga);
    cluster.nodes[1].send("PUT", "/v1/sagas/s", self::plan(&["a"])).await.problem(409, "conflict");
    assert!(cluster.nodes[2].cli("saga list --state completed").await.unwrap().contains("\ns "));
    assert_eq!(cluster.nodes[2].ask("/v1/sagas?state=running").await["sagas"], json!([]));
}

#[tokio::test]
async fn all_of_a_plan_is_checked_before_any_of_it_runs() {
    let cluster = Cluster::with_store(1, "").await;
    for (field, value, cause) in [
        ("name", json!("a"), "`name` of its own"),
        ("compensation", json!({ "path": "/refund" }), "could forge"),
        ("action", json!({ "path": "/internal/../x" }), "spell it plainly"),
        ("action", json!({ "path": "/x", "service": "bank" }), "no service bank"),
        ("action", json!({ "path": "http://elsewhere/" }), "start with `/`"),
        ("retry", json!({ "max_attempts": 0 }), "`max_attempts`"),
        ("timeout", json!("soon"), "not a duration"),
    ] {
        let mut plan = plan(&["a", "b"]);
        plan["steps"][1][field] = value;
        let refusal = cluster.nodes[0].send("PUT", "/v1/sagas/s", plan).await.expect(400);
        assert!(refusal.text().contains(cause), "{refusal:?}");
    }
    assert!(cluster.apps[0].seen().is_empty());
}

#[tokio::test]
async fn a_refusal_undoes_the_earlier_steps_and_a_failed_compensation_is_stuck_loudly() {
    let cluster = Cluster::with_store(1, "").await;
    let node = &cluster.nodes[0];
    let (calls, _) =
        Calls::answering(
            &cluster,
            |path, count| if matches!((path, count), ("do/c" | "undo/b", 1)) { 422 } else { 200 },
        );
    let mut stream = get(node.api, "/v1/events").open().await.unwrap().into_body();
    assert_eq!(
        node.send("PUT", "/v1/sagas/s?wait=30s", plan(&["a", "b", "c"])).await.json()["state"],
        "stuck"
    );
    read_through(&mut stream, "event: saga_stuck").await;
    assert_eq!(node.metric(r#"sagas{state="stuck"}"#).await, 1.0);
    assert!(node.cli("status").await.unwrap().contains("is stuck"));

    assert!(node.cli("saga resume s --wait 30s").await.unwrap().contains("compensated"));
    assert_eq!(calls.story(), ["do/a", "do/b", "do/c", "undo/b", "undo/b", "undo/a"]);
    let seen = calls.all();
    assert_eq!(
        [seen[3].header("ringway-compensates"), seen[3].json()["compensates"].as_str().unwrap()],
        [seen[1].header("idempotency-key"); 2]
    );
}

#[tokio::test]
async fn a_saga_goes_on_after_every_node_is_killed_during_each_of_its_calls() {
    let mut cluster = Cluster::with_store(3, "").await;
    let (calls, _latch) = Calls::answering(&cluster, |path, count| match (path, count) {
        ("do/b", 2..) => 422,
        ("do/b" | "undo/a", 1) => 0,
        _ => 200,
    });
    let mut plan = plan(&["a", "b"]);
    plan["steps"][0]["timeout"] = "1m".into();
    cluster.nodes[0].send("PUT", "/v1/sagas/s", plan).await.expect(201);
    for call in ["do/b", "undo/a"] {
        until(call, async || calls.story().contains(&call.into())).await;
        cluster.crash_and_restart().await;
    }
    cluster.nodes[1].await_value("/v1/sagas/s", "/state", "compensated").await;
    assert_eq!(calls.story(), ["do/a", "do/b", "do/b", "undo/b", "undo/a", "undo/a"]);
}

#[tokio::test]
async fn cancelling_waits_for_the_call_in_flight_and_undoes_it() {
    let cluster = Cluster::with_store(1, "").await;
    let (node, (calls, latch)) =
        (&cluster.nodes[0], Calls::answering(&cluster, |path, _| if path == "do/b" { 0 } else { 200 }));
    node.send("PUT", "/v1/sagas/s", plan(&["a", "b", "c"])).await.expect(201);
    until("b runs", async || calls.story().len() == 2).await;
    assert_eq!(node.call("POST", "/v1/sagas/s/cancel", "").await.json()["state"], "compensating");
    latch.cancel();
    assert_eq!(node.ask("/v1/sagas/s?wait=30s").await["reason"], "it was cancelled");
    assert_eq!(calls.story(), ["do/a", "do/b", "undo/b", "undo/a"]);
}
