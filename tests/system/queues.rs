//! Publishing and delivery.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use serde_json::{Value, json};

use crate::support::http::{get, read_through};
use crate::support::{Cluster, Inbox, Launch, Node, ok, until};

pub const QUEUE: &str = "/v1/queues/q";

pub async fn declare(node: &Node, mut settings: Value) -> Value {
    settings["path"] = "/internal/q".into();
    let answer = node.send("PUT", QUEUE, settings).await;
    assert!(matches!(answer.status, 200 | 201), "{answer:?}");
    answer.json()
}

pub async fn publish(node: &Node, key: &str, data: impl Into<Value>) -> Value {
    node.send("POST", "/v1/queues/q/events", json!({ "key": key, "data": data.into() }))
        .await
        .expect(202)
        .json()
}

pub async fn publish_many(node: &Node, count: usize, keys: usize) {
    let events: Vec<_> =
        (0..count).map(|number| json!({ "key": format!("key-{}", number % keys), "data": number })).collect();
    node.send("POST", "/v1/queues/q/batch", json!({ "events": events })).await.expect(202);
}

#[tokio::test]
async fn events_reach_their_keys_owners_in_order() {
    let cluster = Cluster::with_store(3, "").await;
    let inbox = Inbox::of(&cluster);
    declare(&cluster.nodes[0], json!({ "batch_size": 7 })).await;
    for node in &cluster.nodes {
        publish_many(node, 300, 20).await;
    }
    let status = cluster.nodes[1].await_value(QUEUE, "/totals/delivered", 900).await;
    assert_eq!(
        (inbox.check().len(), inbox.all().len(), &status["depth"], &status["bytes"]),
        (900, 900, &json!(0), &json!(0))
    );
    for event in &inbox.all()[880..] {
        let owners =
            cluster.nodes[0].ask(&format!("/v1/owners?key={}", event["key"].as_str().unwrap())).await;
        assert_eq!(event["app"], cluster.index_of(&owners["owners"][0]));
        assert_eq!((&event["attempt"], &event["possible_duplicate"]), (&json!(1), &json!(false)));
    }
    assert_eq!(cluster.nodes[2].metric(r#"queue_events_total{queue="q",what="delivered"}"#).await, 900.0);
}

#[tokio::test]
async fn data_arrives_byte_for_byte_an_id_is_stored_once_and_a_delay_joins_the_order_late() {
    let cluster = Cluster::with_store(1, "").await;
    let (node, (sender, mut seen)) = (&cluster.nodes[0], tokio::sync::mpsc::unbounded_channel());
    cluster.play(move |_, request| std::future::ready(sender.send(request).map(|()| ok()).unwrap()));
    declare(node, json!({})).await;
    let late = node
        .call("POST", "/v1/queues/q/events", r#"{"key": "k", "data": 0, "delay": "2s"}"#)
        .await
        .expect(202)
        .json();
    let (data, trace) = (
        r#"{"big": 123456789012345678901234567890,  "x": 1.10, "é": "\u00e9"}"#,
        "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
    );
    let event = format!("\u{feff}{{\"key\": \"k\",\r\n\"id\": \"one\", \"data\": {data}}}\r\n");
    for duplicate in [false, true] {
        let receipt = node
            .call("POST", "/v1/queues/q/events", &event)
            .header("traceparent", trace)
            .await
            .expect(202)
            .json();
        assert_eq!(receipt, json!({ "id": "one", "seq": 1, "duplicate": duplicate }));
    }
    let first = seen.recv().await.unwrap();
    assert!(first.body.contains(data), "{first:?}");
    assert_eq!([first.header("ringway-source"), first.header("traceparent")], ["queue", trace]);
    let second = &seen.recv().await.unwrap().json()["events"][0];
    assert_eq!((&second["id"], &second["seq"], &late["seq"]), (&late["id"], &json!(2), &Value::Null));
}

#[tokio::test]
async fn bad_calls_are_refused_with_their_cause_and_store_nothing() {
    let cluster = Cluster::with_store(1, "").await;
    let node = &cluster.nodes[0];
    declare(node, json!({ "start_paused": true, "max_bytes": 1024 })).await;
    let event = json!({ "key": "k", "data": 1 });
    for (method, below, body, status, cause) in [
        ("PUT", "", json!({ "path": "/public" }), 400, "could forge"),
        ("PUT", "", json!({ "path": "/internal/q", "batchsize": 1 }), 400, "`batchsize`"),
        ("PUT", "", json!({ "path": "/internal/q", "batch_size": 0 }), 400, "from 1 to 1000"),
        ("PUT", "", json!({ "path": "/internal/q", "order": "serial" }), 409, "`order`"),
        ("POST", "x/events", event.clone(), 404, "no queue qx"),
        ("POST", "/events", json!({ "key": "k" }), 400, "`data`"),
        ("POST", "/events", json!({ "key": "k", "data": "x".repeat(1 << 20) }), 413, "`data`"),
        ("POST", "/batch", json!({ "events": [event, { "key": "", "data": 1 }] }), 400, "event 1"),
        ("POST", "/batch", json!({ "events": vec![&event; 1001] }), 413, "1000"),
        ("POST", "/resume?nod=n1", json!({}), 400, "`nod`"),
        ("POST", "/pause?node=n9", json!({}), 404, "n9"),
        ("POST", "/purge", json!({ "key": "k" }), 400, "`key`"),
        ("POST", "/replay", json!({}), 409, "`retain`"),
    ] {
        let answer = node.send(method, &format!("{QUEUE}{below}"), body).await.expect(status);
        assert!(answer.json()["detail"].as_str().unwrap().contains(cause), "{answer:?}");
    }
    assert_eq!(node.ask(QUEUE).await["totals"]["published"], 0);

    publish_many(node, 10, 1).await;
    let full = node.send("POST", "/v1/queues/q/batch", json!({ "events": vec![&event; 10] })).await;
    assert_eq!(full.header("retry-after"), "1");
    full.problem(429, "queue_full");
    node.call("DELETE", QUEUE, "").await.problem(409, "conflict");
    node.call("DELETE", "/v1/queues/q?force=true", "").await.expect(204);
    assert_eq!(declare(node, json!({})).await["depth"], 0);
}

#[tokio::test]
async fn a_bad_event_holds_up_its_own_key_until_its_dead_letter_is_settled() {
    let cluster = Cluster::with_store(1, "").await;
    let (node, inbox, is_mended) = (&cluster.nodes[0], Inbox::default(), Arc::new(AtomicBool::new(false)));
    let (kept, mended) = (inbox.clone(), is_mended.clone());
    cluster.play(move |app, seen| {
        let fails = seen.body.contains("poison") && !mended.load(SeqCst);
        if !fails {
            kept.note(app, &seen);
        }
        std::future::ready(if fails { (500, "cannot parse".into()) } else { ok() })
    });
    declare(node, json!({ "max_attempts": 2, "initial_delay": "1ms", "max_delay": "5ms" })).await;
    let mut stream = get(node.api, "/v1/events").open().await.unwrap().into_body();
    for data in ["before", "poison", "after"] {
        publish(node, "bad", data).await;
    }
    until("it is a dead letter", async || {
        publish(node, "good", 0).await;
        node.ask(QUEUE).await["dead_letters"] == 1
    })
    .await;
    let status = node.await_value(QUEUE, "/depth", 1).await;
    assert_eq!((&status["head"]["seq"], &status["head"]["blocked"]), (&json!(3), &json!(true)));
    let dead = &node.ask("/v1/queues/q/dead-letters").await["events"][0];
    assert_eq!(
        json!([dead["data"], dead["attempts"], dead["error"]]),
        json!(["poison", 2, "the answer was 500: cannot parse"])
    );
    read_through(&mut stream, "event: dead_letter").await;
    assert!(node.cli("status").await.unwrap().contains("ringway queue dead-letters q"));

    is_mended.store(true, SeqCst);
    assert_eq!(node.cli("queue dead-letters q --retry").await.unwrap(), "Dead letters retried: 1.\n");
    node.await_value(QUEUE, "/depth", 0).await;
    let bad: Value =
        inbox.all().iter().filter(|event| event["key"] == "bad").map(|event| event["data"].clone()).collect();
    assert_eq!(bad, json!(["before", "poison", "after"]));
}

#[tokio::test]
async fn failed_names_what_is_not_acknowledged_and_an_unreadable_one_acknowledges_nothing() {
    let cluster = Cluster::with_store(1, "").await;
    let (node, inbox) = (&cluster.nodes[0], Inbox::default());
    let kept = inbox.clone();
    cluster.play(move |app, seen| {
        let is_first = kept.all().is_empty();
        kept.note(app, &seen);
        let failed = if is_first { json!("all of them") } else { json!([{ "id": "b", "error": "no" }]) };
        std::future::ready(if seen.body.contains(r#""id":"b""#) {
            (200, json!({ "failed": failed }).to_string())
        } else {
            ok()
        })
    });
    declare(node, json!({ "max_attempts": 1, "on_dead_letter": "skip" })).await;
    let events = ["a", "b", "c", "d", "e", "f"].map(|id| json!({ "key": "k", "id": id, "data": id }));
    node.send("POST", "/v1/queues/q/batch", json!({ "events": events })).await.expect(202);
    let status = node.await_value(QUEUE, "/depth", 0).await;
    assert_eq!(inbox.data(), json!(["a", "b", "c", "d", "e", "f", "a", "b", "c", "c", "d", "e", "f"]));
    assert_eq!(
        (&status["totals"]["delivered"], &status["dead_letters"], inbox.check().len()),
        (&json!(5), &json!(1), 6)
    );
}

#[tokio::test]
async fn an_outage_uses_no_attempts_and_an_operator_can_set_the_head_aside() {
    let cluster = Cluster::with_store(1, "").await;
    let (node, app) = (&cluster.nodes[0], &cluster.apps[0]);
    app.set_status(500);
    declare(node, json!({ "max_attempts": 1, "initial_delay": "1ms", "max_delay": "5ms" })).await;
    publish_many(node, 20, 20).await;
    app.await_requests(100).await;
    let status = node.ask(QUEUE).await;
    assert_eq!(json!([status["depth"], status["dead_letters"], status["head"]["seq"]]), json!([20, 0, 1]));
    assert!(status["last_error"].as_str().unwrap().contains("500"));
    node.cli("queue dead-letters q --add 1").await.unwrap();
    node.cli("queue pause q").await.unwrap();

    let inbox = Inbox::of(&cluster);
    node.cli("queue resume q").await.unwrap();
    assert!(inbox.await_count(19).await.iter().all(|event| event["attempt"] == 1 && event["seq"] != 1));
}

#[tokio::test]
async fn a_serial_queue_follows_its_roles_leader_and_can_be_replayed() {
    let cluster = Cluster::with_store(3, "").await;
    let (node, inbox) = (&cluster.nodes[0], Inbox::of(&cluster));
    declare(node, json!({ "order": "serial", "batch_size": 3, "retain": "1h" })).await;
    for leader in [1, 2] {
        let fence = cluster.transfer("primary", leader).await["fence"].to_string();
        publish_many(node, 30, 10).await;
        assert!(
            inbox.await_count(30 * leader).await[30 * (leader - 1)..]
                .iter()
                .all(|event| event["app"] == leader)
        );
        assert_eq!(cluster.apps[leader].last_seen().headers["ringway-fence"], fence);
    }
    node.await_value(QUEUE, "/retained", 60).await;
    assert!(inbox.all().iter().map(|event| event["seq"].as_u64().unwrap()).eq(1..=60));

    node.cli("queue replay q --key key-0 --from-seq 11").await.unwrap();
    let again = inbox.await_count(65).await;
    assert!(again[60..].iter().map(|event| event["seq"].as_u64().unwrap()).eq([11, 21, 31, 41, 51]));
    inbox.check();
}

#[tokio::test]
async fn conflation_delivers_each_keys_newest_in_either_order() {
    let cluster = Cluster::with_store(1, "").await;
    let node = &cluster.nodes[0];
    for order in ["key", "serial"] {
        let inbox = Inbox::of(&cluster);
        declare(node, json!({ "conflate": true, "order": order, "start_paused": true })).await;
        publish_many(node, 100, 2).await;
        node.cli("queue resume q").await.unwrap();
        assert_eq!(node.await_value(QUEUE, "/depth", 0).await["totals"]["conflated"], 98);
        assert_eq!(inbox.data(), json!([98, 99]));
        node.cli("queue delete q").await.unwrap();
    }
}

#[tokio::test]
async fn the_output_gate_drops_a_standbys_publish() {
    let cluster = Cluster::with_store(2, "").await;
    let (leader, _) = cluster.await_leader("primary").await;
    cluster.nodes[1 - leader]
        .send("PUT", "/v1/roles/primary/gates", json!({ "output": "drop" }))
        .await
        .expect(200);
    declare(&cluster.nodes[0], json!({})).await;
    for (index, node) in cluster.nodes.iter().enumerate() {
        let call = node
            .send("POST", "/v1/queues/q/events", json!({ "key": "k", "data": 1 }))
            .header("ringway-role", "primary");
        assert_eq!(call.await.expect(202).header("ringway-dropped") == "true", index != leader);
    }
    assert_eq!(cluster.nodes[0].ask(QUEUE).await["totals"]["published"], 1);
}

#[tokio::test]
async fn a_low_disk_gets_back_the_space_of_a_backlog_that_has_gone() {
    for voters in [1, 3] {
        let (mut cluster, file) = (Cluster::with_store(voters, "").await, |node: &Node| {
            node.launch.data_dir().join("replica.redb")
        });
        let node = &cluster.nodes[0];
        declare(node, json!({ "start_paused": true })).await;
        node.cli("queue create other --path /internal --start-paused").await.unwrap();
        for number in 0..64 {
            // One that stays, far into the file, keeps that from getting shorter by itself.
            let path = if number == 52 { "/v1/queues/other/events" } else { "/v1/queues/q/events" };
            node.send("POST", path, json!({ "key": "k", "data": "x".repeat(1_000_000) })).await.expect(202);
        }
        node.cli("queue purge q").await.unwrap();
        for node in &mut cluster.nodes {
            node.kill().await;
            node.launch = node.launch.clone().config("store.min_free = '1PB'");
        }
        for index in 0..voters {
            if index == 2 {
                for node in &cluster.nodes[..2] {
                    node.await_log("once the store can spare it").await;
                    assert!(!node.log().contains("pauses to give back"), "it is half of the majority");
                }
            }
            let launch = cluster.nodes[index].launch.clone();
            cluster.nodes[index] = cluster.nodes[..index].iter().fold(launch, Launch::join).start().await;
        }
        for node in &cluster.nodes {
            node.await_log("pauses to give back").await;
            until("the file is small", async || file(node).metadata().unwrap().len() < 32 << 20).await;
            assert!(!node.log().contains("has stopped"), "{}", node.log());
        }
        cluster.nodes[0]
            .await_value("/v1/queues/other/events", "/events/0/data", "x".repeat(1_000_000))
            .await;
    }
}
