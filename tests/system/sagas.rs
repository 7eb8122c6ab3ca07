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
    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let start =
        cluster.nodes[0].send("PUT", "/v1/sagas/s?wait=30s", plan.clone()).header("traceparent", trace);
    let saga = start.await.expect(201).json();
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
    assert!(
        seen.iter().all(|seen| seen.header("traceparent") == trace)
            && service.last_seen().headers["traceparent"] == trace
    );

    assert_eq!(cluster.nodes[1].send("PUT", "/v1/sagas/s", plan).await.expect(200).json(), saga);
    cluster.nodes[1].send("PUT", "/v1/sagas/s", self::plan(&["a"])).await.problem(409, "conflict");
    assert!(cluster.nodes[2].cli("saga list --state completed").await.unwrap().contains("\ns "));
    assert_eq!(cluster.nodes[2].ask("/v1/sagas?state=running").await["sagas"], json!([]));
}

#[tokio::test]
async fn all_of_a_plan_is_checked_before_any_of_it_runs() {
    let cluster = Cluster::with_store(1, "").await;
    for (field, value, cause) in [
        ("name", json!("a"), "a unique `name`"),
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
        (_, 1) => 0,
        ("do/b", _) => 422,
        _ => 200,
    });
    let mut plan = plan(&["a", "b"]);
    // No call may time out before its kill, and the last action's timeout must pass before it is undone.
    (plan["steps"][0]["timeout"], plan["steps"][1]["timeout"]) = ("10s".into(), "5s".into());
    cluster.nodes[0].send("PUT", "/v1/sagas/s", plan).await.expect(201);
    let story = ["do/a", "do/b", "undo/b", "undo/a"];
    for call in story {
        until(call, async || calls.story().contains(&call.into())).await;
        cluster.crash_and_restart().await;
    }
    cluster.nodes[1].await_value("/v1/sagas/s", "/state", "compensated").await;
    assert_eq!(calls.story(), story.map(|call| [call; 2]).concat());
}

#[tokio::test]
async fn waiting_on_an_open_breaker_uses_no_attempt() {
    let service = App::start().await;
    let config =
        format!("services.bank.url = '{}'\nbreaker = {{ failures = 1, open_for = '1h' }}", service.url());
    let cluster = Cluster::with_store(1, &config).await;
    let (node, mut plan) = (&cluster.nodes[0], plan(&["a"]));
    service.set_status(503);
    plan["steps"][0]["action"] = json!({ "path": "/charge", "service": "bank" });
    plan["steps"][0]["retry"] = json!({ "max_attempts": 2, "initial_delay": "1ms" });
    node.send("PUT", "/v1/sagas/s", plan).await.expect(201);
    let held_back = "the service bank has been failing, so its breaker is open";
    let saga = node.await_value("/v1/sagas/s", "/steps/0/errors/1", held_back).await;
    assert_eq!(
        json!([saga["state"], saga["steps"][0]["attempts"], service.seen().len()]),
        json!(["running", 1, 1])
    );

    // Another URL has a breaker of its own.
    node.reload(&format!("services.bank.url = '{}'", cluster.apps[0].url())).await;
    assert_eq!(node.await_value("/v1/sagas/s", "/state", "completed").await["steps"][0]["attempts"], 2);
}

#[tokio::test]
async fn an_output_past_its_limit_turns_the_saga_back_and_its_step_is_undone() {
    let cluster = Cluster::with_store(1, "").await;
    cluster
        .play(|_, seen| async move { (200, "x".repeat(65_536 + usize::from(seen.path().ends_with("/b")))) });
    let saga = cluster.nodes[0].send("PUT", "/v1/sagas/s?wait=30s", plan(&["a", "b"])).await.json();
    assert!(saga["reason"].as_str().unwrap().contains("more than 65536 bytes"), "{}", saga["reason"]);
    assert_eq!(saga["steps"][0]["output"].as_str().unwrap().len(), 65_536);
    assert_eq!([&saga["state"], &saga["steps"][0]["state"], &saga["steps"][1]["state"]], ["compensated"; 3]);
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
