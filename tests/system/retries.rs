//! What is tried again, where, and how often.

use futures_util::future::join_all;
use nix::sys::signal::Signal;

use crate::support::app::App;
use crate::support::{Cluster, Load, TwoHops};

/// Keeps a member in the ring after its app has died, so that only failover can save a request.
pub const SLOW_TO_NOTICE: &str = "app.health_interval = '1h'\n";
const NO_BREAKER: &str = "breaker.failures = 1000000\n";
const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";

#[tokio::test]
async fn an_error_is_retried_only_when_repeating_is_harmless_and_only_by_the_first_node() {
    let config = "retry_budget.per_second = 100\nroutes.r = { path = '/deduped', dedupes = true }";
    let (hops, app) = TwoHops::start(&format!("{NO_BREAKER}{config}")).await;
    for (method, path, status, attempts) in [
        ("GET", "/", 503, 3),
        ("PUT", "/", 502, 3),
        ("DELETE", "/", 504, 3),
        ("GET", "/", 500, 1),
        ("POST", "/", 503, 1),
        ("PATCH", "/", 503, 1),
        ("POST", "/deduped", 503, 3),
    ] {
        app.set_status(status);
        let before = app.seen().len();
        let answer = hops.front.get(path).method(method).body("whole").await.expect(status);
        assert_eq!(
            (app.seen().len() - before, answer.text()),
            (attempts, "whole".into()),
            "{method} {path} {status}"
        );
    }
}

#[tokio::test]
async fn a_post_whose_connection_dies_after_it_was_written_is_not_repeated() {
    let (hops, mut app) = TwoHops::by_hand("").await;
    let (answer, _) = tokio::join!(hops.front.post("/pay").into_future(), app.answer(""));
    let problem = answer.problem(502, "connection_lost");
    assert!(
        problem["outcome"] == "unknown"
            && problem["detail"].as_str().unwrap().contains("the outcome is unknown")
    );

    let script = async { [app.answer("").await, app.answer(OK).await] };
    let (answer, seen) = tokio::join!(hops.front.get("/look").into_future(), script);
    answer.expect(200);
    assert!(seen.iter().all(|head| head.starts_with("GET /look")), "{seen:?}");
}

#[tokio::test]
async fn a_policy_sets_the_timeouts_of_its_route() {
    let config = "policies.quick = { attempt_timeout = '300ms', max_attempts = 2 }\nroutes.r = { path = '/hold', policy = 'quick' }";
    let (hops, app) = TwoHops::start(config).await;
    assert_eq!(hops.front.post("/hold").await.problem(504, "timeout")["outcome"], "unknown");
    app.await_requests(1).await;
    hops.front.get("/hold").await.problem(504, "timeout");
    app.await_requests(3).await;
    assert_eq!(Vec::from_iter(app.seen().iter().map(|seen| seen.method.as_str())), ["POST", "GET", "GET"]);
}

#[tokio::test]
async fn a_long_retry_after_is_passed_to_the_caller() {
    let (hops, mut app) = TwoHops::by_hand("").await;
    let busy = |seconds| {
        format!(
            "HTTP/1.1 503 Busy\r\nRetry-After: {seconds}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
        )
    };
    let script = async { [app.answer(busy(0)).await, app.answer(busy(30)).await] };
    let (answer, _) = tokio::join!(hops.front.get("/").into_future(), script);
    assert_eq!(answer.expect(503).header("retry-after"), "30");
}

#[tokio::test]
async fn a_body_past_the_replay_size_is_never_repeated() {
    let (hops, app) = TwoHops::start(NO_BREAKER).await;
    app.set_status(503);
    for (size, is_chunked, attempts) in
        [(65_536, false, 3), (65_536, true, 3), (65_537, false, 1), (65_537, true, 1)]
    {
        let (before, body) =
            (app.seen().len(), bytes::Bytes::from_iter((0..size).map(|index: u32| (index % 251) as u8)));
        let call = hops.front.get("/").method("PUT").body(body.clone());
        let answer =
            if is_chunked { call.header("transfer-encoding", "chunked") } else { call }.await.expect(503);
        assert_eq!((app.seen().len() - before, answer.body == body), (attempts, true), "{size} bytes");
    }
}

#[tokio::test]
async fn while_an_owner_cannot_be_reached_every_node_sends_its_keys_to_the_same_stand_in() {
    let cluster = Cluster::configured(3, SLOW_TO_NOTICE).await;
    let key = cluster.key_of(&["n2", "n3"]).await;
    cluster.apps[1].kill().await;
    for node in cluster.nodes.iter().cycle().take(30) {
        let answer = node.post("/").key(&key).body("whole").await;
        assert_eq!((answer.text(), answer.owner()), ("whole".into(), "n3".into()));
    }
    assert_eq!((cluster.apps[2].seen().len(), cluster.nodes[0].ring().await.len()), (30, 3));
}

#[tokio::test]
async fn a_request_that_was_sent_once_is_never_reported_as_not_sent() {
    let (hops, app) = TwoHops::start(SLOW_TO_NOTICE).await;
    let kill = async {
        app.await_requests(1).await;
        app.kill().await;
    };
    let (answer, ()) = tokio::join!(hops.front.get("/hold").into_future(), kill);
    assert_eq!(answer.problem(502, "connection_lost")["outcome"], "unknown");
    assert_eq!(hops.front.post("/").await.json()["outcome"], "not_sent");
}

#[tokio::test]
async fn the_budget_caps_retries_when_everything_fails() {
    let (hops, app) = TwoHops::start(&format!("{NO_BREAKER}retry_budget.per_second = 0")).await;
    app.set_status(503);
    for _ in 0..100 {
        hops.front.get("/").await.expect(503);
    }
    assert!((105..=125).contains(&app.seen().len()), "{} requests", app.seen().len());
    assert!(hops.front.metric("retries_total{kind=\"over_budget\"}").await > 0.0);
}

#[tokio::test]
async fn gets_in_flight_outlast_their_owner_even_with_no_budget() {
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        let cluster = Cluster::configured(3, "retry_budget = { ratio = 0, per_second = 0 }").await;
        let (n1, key) = (&cluster.nodes[0], cluster.key_of(&["n2", "n3"]).await);
        cluster.apps[2].release();
        let gets = join_all((0..20).map(|_| n1.get("/hold").key(&key).into_future()));
        let strike = async {
            cluster.apps[1].await_requests(21).await;
            cluster.nodes[1].signal(signal);
        };
        let (gets, post, ()) = tokio::join!(gets, n1.post("/hold").key(&key).into_future(), strike);
        assert!(gets.into_iter().all(|answer| answer.owner() == "n3"));
        assert_eq!(post.problem(502, "connection_lost")["outcome"], "unknown");
    }
}

#[tokio::test]
async fn under_load_a_crash_fails_no_get_and_runs_no_post_twice() {
    for kills_only_the_app in [false, true] {
        let mut cluster = Cluster::of(3).await;
        let load = Load::start(&[cluster.nodes[0].gateway, cluster.nodes[1].gateway]);
        load.advance(100).await;
        if kills_only_the_app {
            cluster.apps[2].kill().await
        } else {
            cluster.nodes[2].kill().await
        }
        cluster.nodes[0].await_ring(&["n1", "n2"]).await;
        let failed = load.finish(&cluster.apps).await;
        assert!(
            failed.iter().all(|exchange| exchange.method == "POST" && exchange.answer.status == 502),
            "{failed:?}"
        );
    }
}

#[tokio::test]
async fn a_get_leaves_an_app_that_hangs_once_that_is_out_of_the_ring() {
    let cluster =
        Cluster::configured(2, "app = { health_path = '/healthz', health_interval = '500ms' }").await;
    let key = cluster.key_of(&["n2"]).await;
    cluster.apps[0].release();
    let sicken = async {
        cluster.apps[1].await_requests(1).await;
        cluster.apps[1].set_health(crate::support::app::NO_ANSWER);
    };
    assert_eq!(tokio::join!(cluster.nodes[0].get("/hold").key(&key).into_future(), sicken).0.owner(), "n1");
}

#[tokio::test]
async fn a_slow_owner_keeps_its_keys_and_only_a_request_with_none_goes_elsewhere() {
    let cluster = Cluster::configured(2, "policies.default.attempt_timeout = '300ms'").await;
    cluster.apps[0].release();
    let key = cluster.key_of(&["n2"]).await;
    cluster.nodes[0].get("/hold").method("PUT").key(&key).await.problem(504, "timeout");
    assert_eq!(cluster.apps[0].seen().len(), 0);
    assert_eq!(cluster.nodes[1].get("/hold").await.owner(), "n1");
}

#[tokio::test]
async fn an_owner_that_drops_connections_keeps_its_keys() {
    let (dropping, mut requests) = App::by_hand().await;
    let mut cluster = Cluster::of(1).await;
    cluster.add(dropping).await;
    tokio::spawn(async move {
        loop {
            requests.answer("").await;
        }
    });
    let key = cluster.key_of(&["n2"]).await;
    for _ in 0..4 {
        assert!(cluster.nodes[0].get("/").method("PUT").key(&key).await.status >= 502);
    }
    assert_eq!(cluster.apps[0].seen().len(), 0);
}
