//! One caller's load is slowed or refused, and costs nobody else a request.

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use serde_json::json;

use crate::support::http::{Call, Wire};
use crate::support::{Cluster, Launch, Node, until};

const ROUTES: &str = "
routes.pay = { path = '/pay', idempotency = { caller = 'none' } }
routes.other = { path = '/other', idempotency = { caller = 'none' } }";

/// The app echoes the body, so the reply has this size too.
fn keyed(node: &Node, path: &str, key: impl ToString, size: usize) -> Call {
    node.post(path).header("idempotency-key", key.to_string()).body(vec![b'x'; size])
}

#[tokio::test]
async fn a_repeat_of_a_finished_key_writes_nothing() {
    let mut cluster = Cluster::with_store(3, ROUTES).await;
    let [leader, follower, _] = cluster.await_store_leader().await.map(|index| &cluster.nodes[index]);
    keyed(follower, "/pay", "k", 250_000).await.expect(200);
    for repeat in join_all((0..100).map(|_| keyed(follower, "/pay", "k", 250_000).into_future())).await {
        let repeat = repeat.expect(200);
        assert_eq!((repeat.header("idempotent-replayed"), repeat.body.len()), ("true", 250_000));
    }
    assert_eq!(leader.count_in_journal("claim_key"), 1);

    for node in &mut cluster.nodes {
        node.launch = node.launch.clone().config(&format!("store.min_free = '1000PiB'\n{ROUTES}"));
    }
    cluster.crash_and_restart().await;
    cluster.nodes[0].await_problem("low on disk").await;
    keyed(&cluster.nodes[0], "/pay", "k", 250_000).await.expect(200);
}

#[tokio::test]
async fn past_its_budget_a_route_keeps_only_outcomes_and_then_refuses_new_keys() {
    let config = "
routes.pay = { path = '/pay', idempotency = { caller = 'none', max_bytes = '250KB', max_keys = 4 } }
routes.other = { path = '/other', idempotency = { caller = 'none' } }";
    let cluster = Cluster::with_store(1, config).await;
    let node = &cluster.nodes[0];
    for key in 0..4 {
        assert_eq!(keyed(node, "/pay", key, 100_000).await.expect(200).body.len(), 100_000);
    }
    assert_eq!(keyed(node, "/pay", 4, 1).await.problem(429, "too_many_keys")["outcome"], "not_sent");
    for key in 0..2 {
        keyed(node, "/pay", key, 100_000).await.expect(200);
        keyed(node, "/pay", key + 2, 100_000).await.problem(410, "reply_not_kept");
    }
    assert_eq!(cluster.apps[0].seen().len(), 4);
    keyed(node, "/other", 0, 100_000).await.expect(200);

    let usage = node.ask("/v1/idempotency/pay").await;
    assert_eq!(json!([usage["keys"], usage["replies_not_kept"], usage["keys_refused"]]), json!([4, 2, 1]));
    assert!((200_000..250_000).contains(&usage["reply_bytes"].as_u64().unwrap()), "{usage}");
    assert_eq!(node.metric(r#"idempotency_keys{route="pay"}"#).await, 4.0);
    assert!(node.cli("idempotency list").await.unwrap().contains("other"));
    assert!(node.cli("status").await.unwrap().contains("The route pay refuses new idempotency keys"));

    node.cli("idempotency clear pay").await.unwrap_err();
    node.cli("idempotency clear pay --all").await.unwrap();
    assert_eq!(keyed(node, "/pay", 0, 1).await.expect(200).header("idempotent-replayed"), "");
    assert_eq!(keyed(node, "/other", 0, 100_000).await.header("idempotent-replayed"), "true");
}

#[tokio::test]
async fn the_ids_that_a_queue_remembers_count_towards_its_size() {
    let cluster = Cluster::with_store(1, "").await;
    let node = &cluster.nodes[0];
    node.send("PUT", "/v1/queues/q", json!({ "path": "/internal", "max_bytes": 4096 })).await.expect(201);
    let publish = |number| {
        node.send(
            "POST",
            "/v1/queues/q/events",
            json!({ "key": "k", "data": 0, "id": format!("{number:0200}") }),
        )
    };
    let mut accepted = 0;
    while publish(accepted).await.status == 202 {
        accepted += 1;
        assert!(accepted * 200 < 4096, "the ids alone are larger than the queue may be");
        node.await_value("/v1/queues/q", "/depth", 0).await;
    }
    assert!(
        publish(accepted).await.problem(429, "queue_full")["detail"].as_str().unwrap().contains("id_window")
    );
    assert_eq!(publish(0).await.expect(202).json()["duplicate"], true);

    let forgetful = json!({ "path": "/internal", "max_bytes": 4096, "id_window": "1ms" });
    node.send("PUT", "/v1/queues/q", forgetful).await.expect(200);
    node.await_value("/v1/queues/q", "/bytes", 0).await;
}

#[tokio::test]
async fn unfinished_uploads_share_one_budget_and_leave_room_for_others() {
    let cluster = Cluster::with_store(1, &format!("limits.body_memory = '16MiB'\n{ROUTES}")).await;
    let node = &cluster.nodes[0];
    node.declare_paused("q").await;
    let framings = ["Content-Length: 1000000\r\n\r\n", "Transfer-Encoding: chunked\r\n\r\nf4240\r\n"];
    let floods = [("/pay", framings[0], 20), ("/pay", framings[1], 70), ("/", framings[0], 70)];
    for (round, (path, framing, count)) in floods.into_iter().enumerate() {
        let mut uploads = Vec::new();
        for key in 0..count {
            let head = format!("POST {path} HTTP/1.1\r\nHost: a\r\nIdempotency-Key: {key}\r\n{framing}");
            uploads.push(Wire::send(node.gateway, head + &"x".repeat(140_000)).await);
        }
        let refusal = FuturesUnordered::from_iter(uploads.iter_mut().map(|upload| upload.read_through("}")))
            .next()
            .await
            .unwrap();
        assert!(refusal.contains("503") && refusal.contains("limits.body_memory"), "{refusal}");
        assert!((8e6..16.0 * 1024.0 * 1024.0).contains(&node.metric("body_memory_bytes").await));
        keyed(node, path, format!("small {round}"), 20_000).await.expect(200);
        keyed(node, "/other", round, 500_000).await.expect(200);
        node.publish_to("q", "x".repeat(200_000)).await.expect(202);
        drop(uploads);
        until("the memory is free", async || node.metric("body_memory_bytes").await == 0.0).await;
    }
}

#[tokio::test]
async fn unfinished_uploads_do_not_keep_other_requests_from_the_app() {
    let cluster = Cluster::configured(1, "overload.max_in_flight = 4").await;
    let mut uploads = Vec::new();
    for _ in 0..4 {
        uploads.push(
            Wire::send(cluster.nodes[0].gateway, "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nx")
                .await,
        );
    }
    cluster.apps[0].await_requests(4).await;
    until("another request is served", async || cluster.nodes[0].get("/").await.status == 200).await;
    uploads[0].write("y").await;
    assert!(uploads[0].read_through("xy").await.starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn work_that_the_store_has_no_time_for_is_refused_before_it_is_proposed() {
    let cluster = Cluster::founded(3, Launch::with_faults).await;
    let [leader, follower, other] = cluster.await_store_leader().await.map(|index| &cluster.nodes[index]);
    leader.declare_paused("q").await;
    [follower, other].iter().for_each(|node| node.begin_fault("hang-sync"));
    let publish = |mark: &str| {
        tokio::spawn(follower.publish_to("q", mark.to_owned() + &"x".repeat(900_000)).into_future())
    };
    let first = publish("first large");
    until("it is in the log", async || leader.count_in_journal("first large") > 0).await;
    let (second, small) =
        (publish("second large"), tokio::spawn(follower.publish_to("q", "a small one").into_future()));
    until("a small write has overtaken", async || leader.count_in_journal("a small one") > 0).await;
    let refusal = second.await.unwrap();
    assert_eq!(refusal.header("retry-after"), "1");
    refusal.problem(429, "busy");

    [follower, other].iter().for_each(|node| node.end_fault("hang-sync"));
    first.await.unwrap().expect(202);
    small.await.unwrap().expect(202);
    assert_eq!(["first large", "second large"].map(|mark| leader.count_in_journal(mark)), [1, 0]);
    assert_eq!(leader.ask("/v1/queues/q").await["depth"], 2);
}
