//! The calls that Ringway itself makes to an app: their `Host`, and what their failures cost others.

use serde_json::json;

use crate::queues::{QUEUE, declare, publish, publish_many};
use crate::support::app::{App, Seen};
use crate::support::http::get;
use crate::support::{Cluster, Launch, Node, ok, until};

const REFUSAL: &str = "<!doctype html>\n<html><head>\n<title>Bad Request\n (400)</title></head></html>";

/// Answers as Django does with `ALLOWED_HOSTS = ["shop.example"]`.
async fn check_host(seen: Seen) -> (u16, String) {
    if seen.header("host") == "shop.example" { ok() } else { (400, REFUSAL.into()) }
}

async fn await_status(node: &Node, text: &str) -> String {
    let mut said = String::new();
    until(&format!("status says {text:?}"), async || {
        said = node.cli("status").await.unwrap();
        said.contains(text)
    })
    .await;
    said
}

#[tokio::test]
async fn health_checks_batches_and_saga_calls_carry_the_apps_host() {
    let cluster = Cluster::with_store(2, "app.host = 'shop.example'").await;
    cluster.play(|_, seen| check_host(seen));
    let node = &cluster.nodes[0];
    declare(node, json!({ "ready_path": "/internal/ready" })).await;
    publish_many(node, 20, 20).await;
    node.await_value(QUEUE, "/totals/delivered", 20).await;
    let step = |key| json!({ "name": key, "action": { "path": "/internal/step", "key": key } });
    let steps = [cluster.key_of(&["n1"]).await, cluster.key_of(&["n2"]).await].map(step);
    let saga = node.send("PUT", "/v1/sagas/s?wait=30s", json!({ "steps": steps })).await;
    assert_eq!(saga.json()["state"], "completed");

    let checked = Launch::named("checked").config("app = { host = 'shop.example', health_path = '/up' }");
    checked.flag("--app", cluster.apps[0].url()).start().await.await_ring(&["checked"]).await;
}

#[tokio::test]
async fn status_on_any_node_quotes_an_app_that_fails_its_health_check() {
    let app = App::start().await;
    app.play(check_host);
    let node = Launch::named("n1").config("app.health_path = '/up'").flag("--app", app.url()).start().await;
    let other = Launch::named("n2").join(&node).start().await;
    assert!(await_status(&other, "/up answered 400: Bad Request (400).").await.contains("`[app] host`"));
    node.get("/_ringway/app").await.problem(503, "not_ready");

    app.play(async |_| ok());
    other.await_ring(&["n1"]).await;
    assert!(!other.cli("status").await.unwrap().contains("answered 400"));
    node.get("/_ringway/app").await.expect(200);
    other.get("/_ringway/app").await.problem(503, "not_ready");
}

#[tokio::test]
async fn status_names_the_host_setting_until_the_app_accepts_one_of_ringways_calls() {
    let cluster = Cluster::with_store(1, "").await;
    cluster.play(|_, seen| check_host(seen));
    let node = &cluster.nodes[0];
    let plan = json!({ "steps": [{ "name": "a", "action": { "path": "/internal/step" } }] });
    node.send("PUT", "/v1/sagas/s?wait=30s", plan).await.expect(201);
    assert!(
        await_status(node, "/internal/step answered 400: Bad Request (400).").await.contains("`[app] host`")
    );

    cluster.play(async |_, _| ok());
    declare(node, json!({})).await;
    publish(node, "k", 1).await;
    until("the advice is gone", async || !node.cli("status").await.unwrap().contains("[app] host")).await;
}

#[tokio::test]
async fn an_app_that_closes_every_connection_at_once_is_not_healthy() {
    let forwarder = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap().into_std().unwrap();
    forwarder.set_nonblocking(false).unwrap();
    let url = format!("http://{}", forwarder.local_addr().unwrap());
    std::thread::spawn(move || forwarder.incoming().for_each(drop));
    await_status(&Launch::named("n1").flag("--app", url).start().await, "closes each connection at once")
        .await;
}

#[tokio::test]
async fn failed_deliveries_open_no_breaker_and_hold_up_no_other_key() {
    for actor in [None, Some("a")] {
        let config = "breaker.open_for = '1h'\nroutes.a = { path = '/internal/a', mode = 'actor' }";
        let cluster = Cluster::with_store(1, config).await;
        cluster.play(async |_, seen| if seen.body.contains("key-") { (502, String::new()) } else { ok() });
        let node = &cluster.nodes[0];
        let path = if actor.is_some() { "/internal/a" } else { "/internal/q" };
        node.send("PUT", QUEUE, json!({ "path": path, "actor": actor })).await.expect(201);
        publish_many(node, 30, 30).await;
        cluster.apps[0].await_requests(22).await;
        publish(node, "healthy", 1).await;
        node.await_value(QUEUE, "/totals/delivered", 1).await;
        assert_eq!(get(node.api, "/v1/breakers").await.json()["breakers"][0]["state"], "closed");
    }
}

#[tokio::test]
async fn a_failure_that_an_untagged_go_struct_names_is_not_acknowledged() {
    let cluster = Cluster::with_store(1, "").await;
    cluster.play(async |_, _| (200, r#"{"Failed":[{"Id":"17","Error":"no stock"}]}"#.into()));
    let node = &cluster.nodes[0];
    declare(node, json!({ "max_attempts": 1, "max_bytes": "1MiB", "ttl": null, "timeout": null })).await;
    node.send("POST", "/v1/queues/q/events", json!({ "key": 7, "id": 17, "data": null })).await.expect(202);
    let page = node.await_value("/v1/queues/q/dead-letters", "/events/0/key", "7").await;
    assert!(page.to_string().contains("no stock"));

    for verb in ["retry", "discard"] {
        let none = node.send("POST", &format!("/v1/queues/q/dead-letters/{verb}"), json!({ "seqs": [] }));
        none.await.problem(400, "bad_request");
    }
    assert_eq!(node.ask(QUEUE).await["dead_letters"], 1);
}
