//! A request reaches its key's owner through any node.

use std::collections::HashSet;

use crate::support::app::{App, NO_ANSWER};
use crate::support::{Cluster, Launch};

#[tokio::test]
async fn a_key_reaches_one_app_through_any_node_however_it_is_carried() {
    let routes = r#"[routes]
        a = { path = "/path/{id}", key = "path:id" }
        b = { path = "/query", key = "query:id" }
        c = { path = "/cookie", key = "cookie:id" }
        d = { path = "/header", key = "header:X-Id" }"#;
    let cluster = Cluster::configured(3, routes).await;
    let mut owners = HashSet::new();
    for number in 0..8 {
        let (key, encoded) = (format!("é/{number}"), format!("%C3%A9%2F{number}"));
        let owner = cluster.nodes[0].ask(&format!("/v1/owners?key={encoded}")).await["owners"][0].clone();
        for node in &cluster.nodes {
            for call in [
                node.get("/").key(&key),
                node.get(&format!("/path/{encoded}")),
                node.get(&format!("/query?id={encoded}")),
                node.get("/cookie").header("cookie", format!("id={encoded}")),
                node.get("/header").header("x-id", &key),
            ] {
                assert_eq!(call.await.owner(), owner);
            }
        }
        owners.insert(owner);
    }
    assert!(owners.len() > 1);
    cluster.nodes[0].get("/query").await.problem(400, "bad_key");
    assert_eq!(cluster.apps.iter().map(|app| app.seen().len()).sum::<usize>(), 8 * 3 * 5);
}

#[tokio::test]
async fn with_no_key_the_local_app_serves_or_else_any_ready_one() {
    let cluster = Cluster::of(2).await;
    assert_eq!(cluster.nodes[1].get("/").await.owner(), "n2");

    let witness = Launch::named("witness").join(&cluster.nodes[0]).start().await;
    assert_eq!(witness.ring().await, ["n1", "n2"], "it serves only once it has joined");
    witness.get("/_ringway/ready").await.expect(200);
    assert_ne!(witness.get("/").await.owner(), "witness");
}

#[tokio::test]
async fn only_a_member_with_a_healthy_app_is_in_the_ring() {
    let cluster =
        Cluster::configured(2, "app = { health_path = '/healthz', health_interval = '100ms' }").await;
    let (n1, key) = (&cluster.nodes[0], cluster.key_of(&["n1"]).await);

    cluster.apps[0].set_health(500);
    n1.await_ring(&["n2"]).await;
    assert_eq!(n1.get("/").key(&key).await.owner(), "n2");
    assert_eq!(n1.member("n1").await["state"], "alive");

    cluster.apps[1].kill().await;
    n1.await_ring(&[]).await;
    assert_eq!(n1.get("/").key(&key).await.problem(503, "no_owner")["outcome"], "not_sent");
    n1.get("/_ringway/ready").await.problem(503, "not_ready");
    n1.get("/_ringway/live").await.expect(200);

    cluster.apps[0].set_health(200);
    n1.await_ring(&["n1"]).await;
    assert_eq!(n1.get("/").key(&key).await.owner(), "n1");
}

#[tokio::test]
async fn a_forwarded_request_is_served_where_it_lands() {
    let apps = [App::start().await, App::start().await];
    // The two read different keys from one request, as nodes with different rings would disagree on it.
    let by = |name: &str, header: &str, app: &App| {
        Launch::named(name)
            .config(&format!("routes.all = {{ path = '/', key = 'header:{header}' }}"))
            .flag("--app", app.url())
    };
    let n1 = by("n1", "x-a", &apps[0]).start().await;
    let n2 = by("n2", "x-b", &apps[1]).join(&n1).start().await;
    n1.await_ring(&["n1", "n2"]).await;
    n2.await_ring(&["n1", "n2"]).await;

    let (of_n1, of_n2) = ("ü1", "a");
    assert_eq!(n1.get("/").header("x-a", of_n2).header("x-b", of_n1).await.owner(), "n2");
    assert_eq!(n2.get("/").header("x-a", of_n2).header("x-b", of_n1).await.owner(), "n1");
}

#[tokio::test]
async fn weight_is_shared_and_changes_the_ring() {
    let cluster = Cluster::of(1).await;
    let heavy =
        Launch::named("n2").flag("--app", cluster.apps[0].url()).flag("--weight", 50).join(&cluster.nodes[0]);
    let heavy = heavy.start().await;
    cluster.nodes[0].await_ring(&["n1", "n2"]).await;
    assert_eq!(cluster.nodes[0].member("n2").await["weight"], 50);
    assert_eq!(cluster.nodes[0].get("/").key("ü1").await.owner(), heavy.name, "at equal weights it is n1's");
}

#[tokio::test]
async fn internal_and_reserved_paths_never_reach_the_app() {
    let cluster = Cluster::of(1).await;
    for path in ["/internal/refund", "/x/%2e%2e/Internal;a", "http://host/internal"] {
        cluster.nodes[0].post(path).await.problem(403, "internal_route");
    }
    cluster.nodes[0].get("/_ringway/other").await.problem(404, "not_found");
    assert!(cluster.apps[0].seen().is_empty());
}

#[tokio::test]
async fn an_app_too_busy_for_its_health_check_is_healthy_while_it_answers_requests() {
    let config = "app = { health_path = '/healthz', health_interval = '50ms', health_timeout = '1s', health_failures = 1 }";
    let cluster = Cluster::configured(1, config).await;
    let (node, app) = (&cluster.nodes[0], &cluster.apps[0]);
    app.set_health(NO_ANSWER);
    let before = app.health_checks();
    crate::support::until("two checks have timed out", async || {
        node.get("/").await.expect(200);
        app.health_checks() > before + 2
    })
    .await;
    node.await_ring(&[]).await;
}
