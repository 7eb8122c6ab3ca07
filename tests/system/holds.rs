//! Pausing queues, and what kills and partitions do to them.

use std::collections::HashSet;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::queues::{QUEUE, declare, publish, publish_many};
use crate::support::http::{get, read_through};
use crate::support::{Cluster, Inbox, Latch, Node, ok, until};

fn holds(status: &Value) -> Value {
    status["holds"].as_array().unwrap().iter().map(|hold| json!([hold["kind"], hold["node"]])).collect()
}

async fn order(node: &Node, verb: &str) -> Value {
    node.call("POST", &format!("{QUEUE}/{verb}"), "").await.expect(200).json()
}

/// Has another queue deliver to every app, which shows that a held one has had its chance.
async fn let_time_pass(cluster: &Cluster) {
    let node = &cluster.nodes[0];
    let done =
        node.send("PUT", "/v1/queues/other", json!({ "path": "/echo" })).await.json()["totals"]["delivered"]
            .as_u64()
            .unwrap();
    let events: Vec<_> = (0..30).map(|key| json!({ "key": key.to_string(), "data": 0 })).collect();
    node.send("POST", "/v1/queues/other/batch", json!({ "events": events })).await.expect(202);
    node.await_value("/v1/queues/other", "/totals/delivered", done + 30).await;
}

const ECHO: &str = "routes.echo.path = '/echo'";

#[tokio::test]
async fn after_a_restart_nothing_arrives_before_the_app_is_ready_and_then_all_of_it_in_order() {
    let mut cluster = Cluster::with_store(3, ECHO).await;
    let inbox = Inbox::of(&cluster);
    declare(&cluster.nodes[0], json!({ "ready_path": "/healthz", "start_paused": true })).await;
    publish_many(&cluster.nodes[0], 1000, 30).await;
    cluster.crash_and_restart().await;
    cluster.apps.iter().for_each(|app| app.set_health(503));
    assert_eq!(declare(&cluster.nodes[1], json!({ "ready_path": "/healthz" })).await["state"], "paused");
    cluster.crash_and_restart().await;

    order(&cluster.nodes[2], "resume").await;
    publish_many(&cluster.nodes[1], 30, 30).await;
    let status = cluster.nodes[0].await_value(QUEUE, "/holds/2/node", "n3").await;
    assert_eq!(holds(&status), json!([["readiness", "n1"], ["readiness", "n2"], ["readiness", "n3"]]));
    let_time_pass(&cluster).await;
    assert!(inbox.all().is_empty());

    cluster.apps.iter().for_each(|app| app.set_health(200));
    assert_eq!(holds(&cluster.nodes[0].await_value(QUEUE, "/depth", 0).await), json!([]));
    assert_eq!(inbox.check().len(), 1030);
}

#[tokio::test]
async fn an_app_that_restarts_is_asked_again_whether_it_is_ready() {
    let mut cluster = Cluster::with_store(1, "").await;
    let inbox = Inbox::of(&cluster);
    declare(&cluster.nodes[0], json!({ "ready_path": "/healthz" })).await;
    publish(&cluster.nodes[0], "k", 1).await;
    cluster.nodes[0].await_value(QUEUE, "/totals/delivered", 1).await;
    cluster.apps[0].kill().await;
    cluster.apps[0].set_health(503);
    cluster.apps[0].revive();

    publish(&cluster.nodes[0], "k", 2).await;
    cluster.nodes[0].await_value(QUEUE, "/holds/0/kind", "readiness").await;
    assert_eq!(inbox.data(), json!([1]));
    cluster.apps[0].set_health(200);
    inbox.await_count(2).await;
}

#[tokio::test]
async fn a_members_hold_keeps_its_keys_waiting_and_comes_back_with_each_start() {
    let mut cluster = Cluster::with_store(3, ECHO).await;
    let (inbox, of_n1, of_n2) =
        (Inbox::of(&cluster), cluster.key_of(&["n1"]).await, cluster.key_of(&["n2"]).await);
    declare(&cluster.nodes[0], json!({ "resume_on_start": false })).await;
    assert_eq!(order(&cluster.nodes[0], "pause?node=n2").await["changed"], true);
    publish(&cluster.nodes[0], &of_n2, "held").await;
    publish(&cluster.nodes[0], &of_n1, "free").await;
    inbox.await_count(1).await;
    assert_eq!(order(&cluster.nodes[0], "resume").await["changed"], false);
    let_time_pass(&cluster).await;
    assert_eq!(inbox.data(), json!(["free"]));
    order(&cluster.nodes[1], "resume?node=self").await;
    assert_eq!(inbox.await_count(2).await[1]["app"], 1);

    cluster.nodes[1].kill().await;
    cluster.restart(1).await;
    cluster.await_store().await;
    assert_eq!(holds(&cluster.nodes[1].ask(QUEUE).await), json!([["node", "n2"]]));
    assert_eq!(holds(&order(&cluster.nodes[1], "resume?node=self").await["queue"]), json!([]));
}

#[tokio::test]
async fn a_pause_is_reached_only_when_the_last_batch_has_ended_or_its_node_has_expired() {
    let cluster = Cluster::with_store(3, ECHO).await;
    let (node, inbox, latch) = (&cluster.nodes[0], Inbox::default(), Latch::new());
    let (kept, waiting) = (inbox.clone(), latch.clone());
    cluster.play(move |app, seen| {
        kept.note(app, &seen);
        let waiting = waiting.clone();
        async move {
            waiting.cancelled().await;
            ok()
        }
    });
    declare(node, json!({})).await;
    let mut stream = get(node.api, "/v1/events").open().await.unwrap().into_body();
    publish(node, &cluster.key_of(&["n2"]).await, 1).await;
    inbox.await_count(1).await;
    let slow = node.call("POST", "/v1/queues/q/pause", "").await.expect(202).json();
    assert_eq!(
        json!([slow["state"], slow["changed"], slow["queue"]["state"]]),
        json!(["pausing", true, "pausing"])
    );
    read_through(&mut stream, r#""paused":true"#).await;

    cluster.nodes[1].signal(Signal::SIGSTOP);
    node.await_value(QUEUE, "/state", "paused").await;
    latch.cancel();
    cluster.nodes[1].signal(Signal::SIGCONT);
    let_time_pass(&cluster).await;
    assert_eq!(
        (inbox.all().len(), &node.ask(QUEUE).await["depth"]),
        (1, &json!(1)),
        "the late reply acknowledged nothing"
    );
    assert_eq!(order(node, "pause").await["changed"], false);
    order(node, "resume").await;
    assert_eq!(inbox.await_count(2).await[1]["possible_duplicate"], true);
}

#[tokio::test]
async fn kills_and_partitions_lose_nothing_and_break_no_pause() {
    let (mut cluster, network) = Cluster::behind_relays(3, ECHO).await;
    let (inbox, mut accepted, mut number) = (Inbox::of(&cluster), HashSet::new(), 0);
    declare(&cluster.nodes[0], json!({ "batch_size": 5 })).await;
    let mut publish_some = async |node: &Node| {
        let goal = accepted.len() + 100;
        until("events are accepted", async || {
            let ids: Vec<_> = (0..20).map(|key| (key, format!("{number}-{key}"))).collect();
            let events: Vec<_> =
                ids.iter().map(|(key, id)| json!({ "key": key.to_string(), "id": id, "data": 0 })).collect();
            let answer = node
                .send("POST", "/v1/queues/q/batch", json!({ "events": events }))
                .within(Duration::from_secs(5))
                .await;
            accepted.extend(
                ids.into_iter()
                    .map(|(_, id)| id)
                    .filter(|_| answer.as_ref().is_some_and(|answer| answer.status == 202)),
            );
            number += 1;
            accepted.len() >= goal
        })
        .await;
    };
    for is_partition in [true, false] {
        let victim = cluster.index_of(&cluster.nodes[0].store().await["leader"]);
        let other = (victim + 1) % 3;
        publish_some(&cluster.nodes[victim]).await;
        if is_partition {
            network.cut_off(&cluster.nodes[victim])
        } else {
            cluster.nodes[victim].kill().await
        }
        publish_some(&cluster.nodes[other]).await;
        until("the pause is reached", async || {
            cluster.nodes[other].call("POST", "/v1/queues/q/pause", "").await.status == 200
        })
        .await;
        let before = inbox.all().len();
        publish_some(&cluster.nodes[other]).await;
        if is_partition {
            network.heal()
        } else {
            cluster.restart(victim).await
        }
        cluster.await_store().await;
        let_time_pass(&cluster).await;
        assert_eq!(inbox.all().len(), before);
        order(&cluster.nodes[victim], "resume").await;
    }
    cluster.nodes[0].await_value(QUEUE, "/depth", 0).await;
    assert!(inbox.check().is_superset(&accepted));
}
