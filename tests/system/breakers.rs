//! Circuit breakers, the cap on requests in flight, and flap damping.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::retries::SLOW_TO_NOTICE;
use crate::support::http::{Wire, get, read_through};
use crate::support::{Cluster, Node, TwoHops, run, until};

async fn breaker(node: &Node, id: &str) -> (Value, Value) {
    let breakers = node.ask("/v1/breakers").await["breakers"].take();
    let breaker = breakers.as_array().unwrap().iter().find(|breaker| breaker["id"] == id).unwrap();
    (breaker["state"].clone(), breaker["partial"].clone())
}

#[tokio::test]
async fn an_open_breaker_fails_at_once_and_shows_everywhere() {
    let cluster = Cluster::configured(1, "breaker.open_for = '1h'").await;
    let (node, app) = (&cluster.nodes[0], &cluster.apps[0]);
    let mut events = get(node.api, "/v1/events").open().await.unwrap().into_body();
    app.set_status(503);
    for name in ["a", "b", "c", "d", "e"] {
        node.post(&format!("/{name}")).key(&format!("key-{name}")).await.expect(503);
    }
    assert_eq!(node.get("/f").await.problem(503, "breaker_open")["outcome"], "not_sent");
    assert_eq!((app.seen().len(), node.metric("retries_total{kind=\"retried\"}").await), (5, 0.0));

    assert_eq!(breaker(node, "app/n1").await, (json!("open"), json!(false)));
    assert_eq!(node.metric("breaker_state{kind=\"app\",name=\"n1\"}").await, 2.0);
    read_through(
        &mut events,
        "event: breaker\ndata: {\"id\":\"app/n1\",\"kind\":\"app\",\"name\":\"n1\",\"state\":\"open\"",
    )
    .await;
    assert!(
        run(&["status", "--api", &node.api.to_string()])
            .await
            .unwrap()
            .contains("breaker for the app n1 is open")
    );
}

#[tokio::test]
async fn a_peers_breaker_reroutes_and_closes_when_a_probe_succeeds() {
    let mut cluster = Cluster::configured(2, &format!("{SLOW_TO_NOTICE}breaker.open_for = '1s'")).await;
    let key = cluster.key_of(&["n2"]).await;
    let mut events = get(cluster.nodes[0].api, "/v1/events").open().await.unwrap().into_body();
    cluster.apps[1].kill().await;
    for _ in 0..6 {
        assert_eq!(cluster.nodes[0].post("/").key(&key).await.owner(), "n1");
    }
    let seen = read_through(&mut events, r#""name":"n2","state":"half_open""#).await;
    assert!(seen.contains(r#""kind":"peer","name":"n2","state":"open""#));

    cluster.apps[1].revive();
    until("n2 serves again", async || cluster.nodes[0].post("/").key(&key).await.owner() == "n2").await;
    assert_eq!(breaker(&cluster.nodes[0], "peer/n2").await.0, "closed");
}

#[tokio::test]
async fn an_app_that_answers_keeps_its_keys_when_its_breaker_opens() {
    let cluster = Cluster::configured(3, "breaker.open_for = '1h'\nretry_budget.per_second = 100").await;
    let key = cluster.key_of(&["n2"]).await;
    cluster.apps[1].set_status(503);
    for _ in 0..2 {
        cluster.nodes[0].get("/").key(&key).await.expect(503);
    }
    for node in &cluster.nodes {
        assert_eq!(node.post("/").key(&key).await.problem(503, "breaker_open")["outcome"], "not_sent");
    }
    assert_eq!([0, 2].map(|other| cluster.apps[other].seen().len()), [0, 0]);
}

#[tokio::test]
async fn actors_and_leaders_go_on_when_their_app_is_back_although_its_breaker_is_open() {
    let routes = "routes.a = { path = '/a', mode = 'actor' }\nroutes.l = { path = '/l', mode = 'leader' }";
    let mut cluster =
        Cluster::with_store(2, &format!("{SLOW_TO_NOTICE}breaker.open_for = '1h'\n{routes}")).await;
    cluster.transfer("primary", 1).await;
    let key = cluster.key_of(&["n2"]).await;
    for path in ["/a", "/l"] {
        until("n2 serves", async || cluster.nodes[0].post(path).key(&key).await.owner() == "n2").await;
        cluster.apps[1].kill().await;
        let waiting = tokio::spawn(cluster.nodes[0].post(path).key(&key).into_future());
        until("the breaker opens", async || breaker(&cluster.nodes[1], "app/n2").await.0 == "open").await;
        cluster.apps[1].revive();
        assert_eq!(waiting.await.unwrap().owner(), "n2");
    }
}

#[tokio::test]
async fn a_probe_whose_caller_hangs_up_gives_its_place_back() {
    let cluster =
        Cluster::configured(1, &format!("{SLOW_TO_NOTICE}breaker = {{ failures = 2, open_for = '2s' }}"))
            .await;
    let (node, app) = (&cluster.nodes[0], &cluster.apps[0]);
    app.set_status(503);
    for path in ["/a", "/b"] {
        node.post(path).await.expect(503);
    }
    app.set_status(200);
    until("it is half-open", async || breaker(node, "app/n1").await.0 == "half_open").await;
    let probe = Wire::send(node.gateway, "GET /hold HTTP/1.1\r\nHost: a\r\n\r\n").await;
    app.await_requests(3).await;
    drop(probe);
    until("the probe is gone", async || {
        node.metric("upstream_in_flight{kind=\"app\",name=\"n1\"}").await == 0.0
    })
    .await;
    assert_eq!(breaker(node, "app/n1").await.0, "half_open", "a hang-up is neither failure nor success");
    node.get("/").await.expect(200);
}

#[tokio::test]
async fn business_errors_hang_ups_and_one_bad_key_or_path_leave_the_app_to_the_rest() {
    let (hops, app) = TwoHops::start("breaker.open_for = '1h'").await;
    for number in 0..10 {
        hops.front.get("/status/500").key(&format!("key-{number}")).await.expect(500);
        let _hung_up = Wire::send(hops.front.gateway, "GET /hold HTTP/1.1\r\nHost: a\r\n\r\n").await;
        app.await_requests(2 * number + 2).await;
    }
    assert_eq!(breaker(&hops.front, "peer/owner").await.0, "closed");

    app.set_status(503);
    for word in ["a", "b", "c", "d", "e", "f", "g"] {
        hops.front.post(&format!("/{word}")).key("poison").await.expect(503);
    }
    for number in 0..7 {
        hops.front
            .post(&format!("/reports/{number}"))
            .method(["POST", "PATCH"][number % 2])
            .key(&format!("key-{number}"))
            .await
            .expect(503);
    }
    app.set_status(200);
    hops.front.post("/h").key("poison").await.problem(503, "breaker_open");
    hops.front.post("/reports/99").key("other").await.problem(503, "breaker_open");
    for (node, id) in [(&hops.front, "peer/owner"), (&hops.owner, "app/owner")] {
        node.post("/carts/1").key("other").await.expect(200);
        assert_eq!(breaker(node, id).await, (json!("open"), json!(true)));
    }
}

#[tokio::test]
async fn past_the_cap_requests_are_refused_and_their_keys_stay_put() {
    let cluster = Cluster::configured(2, "overload.max_in_flight = 4").await;
    let (key, [n1, n2]) = (cluster.key_of(&["n2"]).await, &cluster.nodes[..]) else { unreachable!() };
    let _stream = n2.get("/events").key(&key).open().await.unwrap();
    let held = join_all((0..4).map(|_| n2.get("/hold").key(&key).into_future()));
    let excess = async {
        cluster.apps[1].await_requests(5).await;
        for refusal in
            join_all([n1, n2].repeat(10).into_iter().map(|node| node.get("/").key(&key).into_future())).await
        {
            assert_eq!(refusal.header("retry-after"), "1");
            assert_eq!(refusal.problem(503, "overloaded")["outcome"], "not_sent");
        }
        cluster.apps[1].release();
    };
    assert!(tokio::join!(held, excess).0.iter().all(|answer| answer.status == 200));
    assert_eq!((n1.get("/").key(&key).await.owner(), cluster.apps[0].seen().len()), ("n2".into(), 0));
}

#[tokio::test]
async fn a_request_waits_for_a_place() {
    let cluster = Cluster::configured(1, "overload = { max_in_flight = 1, max_wait = '1h' }").await;
    let mut calls = futures_util::stream::FuturesUnordered::from_iter(
        (0..3).map(|_| cluster.nodes[0].get("/hold").into_future()),
    );
    futures_util::StreamExt::next(&mut calls).await.unwrap().problem(503, "overloaded");
    cluster.apps[0].release();
    assert_eq!(Vec::from_iter(join_all(calls).await.iter().map(|answer| answer.status)), [200, 200]);
}

#[tokio::test]
async fn a_flapping_member_leaves_every_ring_until_it_is_undamped() {
    let cluster =
        Cluster::configured(3, "app = { health_path = '/healthz', health_interval = '50ms' }").await;
    let [n1, n2, n3] = &cluster.nodes[..] else { unreachable!() };
    until("n3 is damped", async || {
        for (status, health) in [(500, "unhealthy"), (200, "healthy")] {
            cluster.apps[2].set_health(status);
            until(health, async || {
                n1.member("n3").await["app"] == health && n2.member("n3").await["app"] == health
            })
            .await;
        }
        n1.member("n3").await["damped"] == true
    })
    .await;
    for node in &cluster.nodes {
        node.await_ring(&["n1", "n2"]).await;
        assert_eq!(
            (node.member("n3").await["state"].clone(), node.metric("members_damped").await),
            (json!("alive"), 1.0)
        );
    }
    assert_ne!(n3.get("/").await.owner(), "n3");

    run(&["undamp", "n3", "--api", &n2.api.to_string()]).await.unwrap();
    cluster.await_whole_ring().await;
}
