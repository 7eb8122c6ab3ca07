//! gRPC calls that fail, wait or stream.

use std::time::{Duration, Instant};

use http_body::{Body, Frame};

use crate::support::app::App;
use crate::support::http::{Call, piped_body, read_through};
use crate::support::{Cluster, Node, TwoHops, until};

const ACTOR: &str = "app.protocol = 'http2'\nroutes.all = { path = '/', mode = 'actor' }";

fn call(node: &Node, path: &str) -> Call {
    node.post(path).http2(true).header("content-type", "application/grpc").header("te", "trailers")
}

#[tokio::test]
async fn a_reply_that_ends_with_its_headers_stays_one_frame_on_an_actor_route() {
    let cluster = Cluster::with_store(2, ACTOR).await;
    for node in &cluster.nodes {
        let reply = call(node, "/status/200").key("k").open().await.unwrap();
        assert!(reply.status() == 200 && reply.body().is_end_stream());
    }
}

#[tokio::test]
async fn a_call_to_an_actor_may_wait_for_a_reply_before_it_sends_more() {
    let cluster = Cluster::with_store(1, ACTOR).await;
    let (upload, body) = piped_body();
    upload.send(Frame::data("\0\0\0\0\x02hi".into())).unwrap();
    let mut reply = call(&cluster.nodes[0], "/echo").key("k").body(body).open().await.unwrap();
    read_through(reply.body_mut(), "hi").await;
}

#[tokio::test]
async fn only_a_call_that_was_not_sent_is_unavailable() {
    let config = "app = { protocol = 'http2', health_interval = '1h' }
        policies.quick.attempt_timeout = '300ms'
        routes.slow = { path = '/hold', policy = 'quick' }
        routes.keyed = { path = '/keyed', key = 'header:x-key' }";
    let (hops, app): (_, App) = TwoHops::start(config).await;
    let refusal = async |path| {
        let reply = call(&hops.front, path).open().await.unwrap();
        assert!(reply.status() == 200 && reply.body().is_end_stream());
        assert_eq!(reply.headers()["content-type"], "application/grpc");
        let [status, message] =
            ["grpc-status", "grpc-message"].map(|name| reply.headers()[name].to_str().unwrap());
        format!("{status} {}", message.split(':').next().unwrap())
    };
    assert_eq!(refusal("/keyed").await, "3 bad_key");
    assert_eq!(refusal("/internal").await, "7 internal_route");
    assert_eq!(refusal("/hold").await, "4 timeout");

    app.play(|_| std::future::pending());
    let crash = async {
        app.await_requests(2).await;
        app.kill().await;
    };
    assert_eq!(tokio::join!(refusal("/"), crash).0, "2 connection_lost");
    assert_eq!(refusal("/").await, "14 unreachable");
}

#[tokio::test]
async fn the_app_gets_what_is_left_of_a_deadline() {
    let cluster = Cluster::with_store(1, ACTOR).await;
    call(&cluster.nodes[0], "/").key("k").header("grpc-timeout", "90S").await.expect(200);
    let seen = cluster.apps[0].last_seen();
    let left: u64 =
        seen.headers["grpc-timeout"].to_str().unwrap().strip_suffix('u').unwrap().parse().unwrap();
    assert!((50_000_000..90_000_000).contains(&left), "{left}");

    let late = call(&cluster.nodes[0], "/").key("k").header("grpc-timeout", "1n").await;
    assert_eq!((late.header("grpc-status"), cluster.apps[0].seen().len()), ("4", 1));
}

#[tokio::test]
async fn the_turn_after_one_that_outlived_its_deadline_has_a_higher_fence() {
    let cluster = Cluster::with_store(1, ACTOR).await;
    let (node, app) = (&cluster.nodes[0], &cluster.apps[0]);
    let fence = || app.last_seen().headers["ringway-fence"].to_str().unwrap().parse::<u64>().unwrap();
    let deadline = Instant::now() + Duration::from_millis(600);
    let expiring = tokio::spawn(call(node, "/hold").key("k").header("grpc-timeout", "500m").into_future());
    app.await_requests(1).await;
    let first = fence();
    until("the deadline has passed", async || Instant::now() > deadline).await;
    app.release();
    expiring.await.unwrap();

    call(node, "/").key("k").header("grpc-timeout", "90S").await.expect(200);
    let second = fence();
    call(node, "/").key("k").await.expect(200);
    assert!(second > first && fence() == second);
}
