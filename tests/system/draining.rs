//! Draining a member, and stopping a node.

use nix::sys::signal::Signal;

use crate::support::http::{Answer, Wire, get};
use crate::support::{Cluster, Load, run, until};

#[tokio::test]
async fn a_drained_member_finishes_its_requests_and_goes_on_forwarding() {
    let cluster = Cluster::of(2).await;
    let (key, [n1, n2]) = (cluster.key_of(&["n2"]).await, &cluster.nodes[..]) else { unreachable!() };
    let download = n1.get("/download").key(&key).open().await.unwrap();

    let drained = get(n1.api, "/v1/members/n2/drain").method("POST").await.expect(200).json();
    assert!(
        drained["draining"] == true && drained["in_ring"] == false && drained["state"] == "alive",
        "{drained}"
    );
    n2.await_ring(&["n1"]).await;
    n2.get("/_ringway/ready").await.problem(503, "not_ready");
    n2.get("/_ringway/live").await.expect(200);
    assert_eq!([n2.get("/").key(&key).await.owner(), n2.get("/").await.owner()], ["n1", "n1"]);
    cluster.apps[1].release();
    assert!(Answer::read(download).await.unwrap().text().ends_with("last\n\n"));

    let api = n2.api.to_string();
    assert!(run(&["status", "--api", &api]).await.unwrap().contains("out (draining)"));
    assert!(run(&["undrain", "n2", "--api", &api]).await.unwrap().contains("undrained"));
    n2.get("/_ringway/ready").await.expect(200);
    cluster.await_whole_ring().await;
    assert!(run(&["drain", "n9", "--api", &api]).await.unwrap_err().contains("no member is named"));
}

#[tokio::test]
async fn a_member_that_cannot_be_reached_is_not_reported_as_drained() {
    let mut cluster = Cluster::of(2).await;
    cluster.nodes[1].kill().await;
    get(cluster.nodes[0].api, "/v1/members/n2/drain").method("POST").await.problem(503, "unreachable");
}

#[tokio::test]
async fn through_the_grace_period_even_a_lone_node_serves_and_a_second_signal_ends_it() {
    let mut cluster = Cluster::configured(1, "shutdown.grace = '1h'").await;
    let node = &mut cluster.nodes[0];
    let mut caller = Wire::send(node.gateway, "GET / HTTP/1.1\r\nHost: a\r\n\r\n").await;
    assert!(!caller.read_head().await.contains("connection: close"));

    node.signal(Signal::SIGTERM);
    until("readiness fails", async || node.get("/_ringway/ready").await.status == 503).await;
    caller.write("POST / HTTP/1.1\r\nHost: a\r\n\r\n").await;
    let last = caller.read_to_end().await.unwrap();
    assert!(last.starts_with("HTTP/1.1 200") && last.contains("connection: close"), "{last}");

    node.signal(Signal::SIGTERM);
    assert!(!node.exit().await.success());
}

#[tokio::test]
async fn a_stopping_node_ends_its_streams_finishes_its_requests_and_says_goodbye() {
    let mut cluster = Cluster::configured(2, "shutdown = { grace = '100ms', timeout = '1h' }").await;
    let key = cluster.key_of(&["n2"]).await;
    let forwarded = cluster.nodes[0].get("/download").key(&key).open().await.unwrap();
    let events = cluster.nodes[1].get("/events").open().await.unwrap();
    let control = get(cluster.nodes[1].api, "/v1/events").open().await.unwrap();
    let mut idle = Wire::send(cluster.nodes[1].gateway, "GET / HTTP/1.1\r\nHost: a\r\n\r\n").await;
    idle.read_head().await;

    cluster.nodes[1].signal(Signal::SIGTERM);
    assert_eq!(idle.read_to_end().await.unwrap(), "");
    assert!(Answer::read(events).await.is_err());
    cluster.apps[1].release();
    assert!(Answer::read(forwarded).await.unwrap().text().ends_with("last\n\n"));
    Answer::read(control).await.unwrap();
    assert!(cluster.nodes[1].exit().await.success());
    until("it has left", async || cluster.nodes[0].member("n2").await["state"] == "left").await;
}

#[tokio::test]
async fn a_node_exits_by_its_deadline_with_replies_still_open() {
    let mut cluster = Cluster::configured(1, "shutdown = { grace = '1ms', timeout = '100ms' }").await;
    let download = cluster.nodes[0].get("/download").open().await.unwrap();
    let mut old_caller = Wire::send(cluster.nodes[0].gateway, "GET /download HTTP/1.0\r\n\r\n").await;
    old_caller.read_through("first").await;
    cluster.nodes[0].signal(Signal::SIGTERM);
    assert!(cluster.nodes[0].exit().await.success());
    assert!(Answer::read(download).await.is_err() && old_caller.read_to_end().await.is_err());
}

#[tokio::test]
async fn restarting_nodes_under_load_fails_nothing_and_damps_nobody() {
    let mut cluster = Cluster::configured(3, "shutdown.grace = '1s'\ndamping.limit = 1").await;
    let load = Load::start(&[cluster.nodes[0].gateway]);
    for index in [1, 2, 1] {
        load.advance(50).await;
        cluster.nodes[index].signal(Signal::SIGTERM);
        cluster.nodes[index].exit().await;
        cluster.restart(index).await;
        cluster.await_whole_ring().await;
    }
    let failed = load.finish(&cluster.apps).await;
    assert!(failed.is_empty(), "{failed:?}");
    assert!(!cluster.nodes[0].log().contains("damped"));
}
