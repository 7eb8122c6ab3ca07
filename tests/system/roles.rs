//! One leader, its routes, and its successors.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::http::{Answer, Wire, get, read_through};
use crate::support::{Cluster, Load, run, until};

pub const LEADER_ROUTE: &str = "routes.all = { path = '/', mode = 'leader' }\n";

#[tokio::test]
async fn a_leader_route_reaches_only_the_leader_with_its_fence() {
    let cluster = Cluster::with_store(3, LEADER_ROUTE).await;
    let (leader, fence) = cluster.await_leader("primary").await;
    assert!(fence < 1 << 53);
    for (index, node) in cluster.nodes.iter().enumerate() {
        let call = node.post("/").header("ringway-fence", "1").header("ringway-leader-of", "other");
        assert_eq!(call.await.owner(), cluster.nodes[leader].name);
        let seen = cluster.apps[leader].last_seen().headers;
        assert!(seen["ringway-fence"] == fence.to_string() && !seen.contains_key("ringway-leader-of"));
        assert_eq!(node.role("primary").await["is_leader"], index == leader);
        node.get("/_ringway/leader/primary").await.expect(if index == leader { 200 } else { 503 });
    }
}

#[tokio::test]
async fn requests_wait_out_a_failover_and_the_old_leader_takes_nothing_back() {
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        let mut cluster = Cluster::with_store(3, LEADER_ROUTE).await;
        let (old, old_fence) = cluster.await_leader("primary").await;
        cluster.nodes[old].signal(signal);
        let successor = cluster.nodes[(old + 1) % 3].get("/").await.owner();
        assert_ne!(successor, cluster.nodes[old].name);

        if signal == Signal::SIGSTOP {
            let mut asked = Wire::send(
                cluster.nodes[old].gateway,
                "GET /_ringway/leader/primary HTTP/1.1\r\nHost: a\r\n\r\n",
            )
            .await;
            let (role, ()) = tokio::join!(cluster.nodes[old].role("primary"), async {
                cluster.nodes[old].signal(Signal::SIGCONT)
            });
            assert_eq!(role["is_leader"], false);
            assert!(asked.read_head().await.starts_with("HTTP/1.1 503"), "its very first reply");
        } else {
            cluster.nodes[old].exit().await;
            cluster.restart(old).await;
        }
        cluster.await_candidates("primary", 3).await;
        let (leader, fence) = cluster.await_leader("primary").await;
        assert!(cluster.nodes[leader].name == successor && fence > old_fence);
        assert!(cluster.apps[old].seen().is_empty());
    }
}

#[tokio::test]
async fn a_leader_that_is_cut_off_stops_before_its_successor_starts() {
    let (cluster, network) =
        Cluster::behind_relays(3, &format!("{LEADER_ROUTE}store.leader_wait = '1s'")).await;
    let (old, fence) = cluster.await_leader("primary").await;
    let (old, others) = (&cluster.nodes[old], [&cluster.nodes[(old + 1) % 3], &cluster.nodes[(old + 2) % 3]]);
    network.cut_off(old);
    let claims = async |node: &crate::support::Node| node.get("/_ringway/leader/primary").await.status == 200;
    until("a successor claims it", async || claims(others[0]).await || claims(others[1]).await).await;
    assert!(!claims(old).await);
    assert_eq!(old.post("/").await.problem(503, "no_leader")["outcome"], "not_sent");

    network.heal();
    cluster.await_candidates("primary", 3).await;
    assert!(cluster.await_leader("primary").await.1 > fence && !claims(old).await);
}

#[tokio::test]
async fn the_death_of_the_stores_leader_costs_no_other_node_its_role() {
    let mut cluster = Cluster::with_store(3, "").await;
    let store_leader = cluster.index_of(&cluster.nodes[0].store().await["leader"]);
    let holder = (store_leader + 1) % 3;
    let fence = cluster.transfer("primary", holder).await["fence"].clone();
    cluster.nodes[store_leader].kill().await;
    let node = &cluster.nodes[holder];
    until("the dead node's session expires", async || {
        node.role("primary").await["candidates"].as_array().is_some_and(|all| all.len() == 2)
    })
    .await;
    let role = node.role("primary").await;
    assert_eq!((&role["fence"], &role["is_leader"]), (&fence, &json!(true)));
}

#[tokio::test]
async fn a_transfer_waits_for_the_old_leaders_requests_and_ends_its_streams() {
    let cluster = Cluster::with_store(3, LEADER_ROUTE).await;
    cluster.transfer("primary", 0).await;
    let n3 = &cluster.nodes[2];
    let (download, events) =
        (n3.get("/download").open().await.unwrap(), n3.get("/events").open().await.unwrap());
    let meanwhile = async {
        assert!(Answer::read(events).await.is_err());
        let release = async {
            assert_eq!(n3.role("primary").await["state"], "demoting");
            cluster.apps[0].release();
            Answer::read(download).await.unwrap()
        };
        tokio::join!(n3.post("/").into_future(), release).0.owner()
    };
    let (role, owner) = tokio::join!(cluster.transfer("primary", 1), meanwhile);
    assert_eq!((role["leader"].as_str(), owner.as_str()), (Some("n2"), "n2"));
}

#[tokio::test]
async fn transfers_drains_and_stops_under_load_fail_nothing() {
    let mut cluster = Cluster::with_store(3, &format!("{LEADER_ROUTE}shutdown.grace = '500ms'")).await;
    let load = Load::start(&[cluster.nodes[0].gateway]);
    for to in [1, 0, 2, 1] {
        cluster.transfer("primary", to).await;
        load.advance(20).await;
    }
    cluster.nodes[0].call("POST", "/v1/members/n2/drain", "").await.expect(200);
    cluster.await_candidates("primary", 2).await;
    cluster.transfer("primary", 2).await;
    cluster.nodes[2].signal(Signal::SIGTERM);
    assert!(cluster.nodes[2].exit().await.success());
    let failed = load.finish(&cluster.apps).await;
    assert!(failed.is_empty(), "{failed:?}");
    assert_eq!(cluster.nodes[0].role("primary").await["leader"], "n1");
}

#[tokio::test]
async fn priority_chooses_the_first_leader_and_one_whose_app_fails_gives_way() {
    let cluster = Cluster::with_store(3, "roles.primary.priorities = { n3 = 2, n2 = 1 }").await;
    cluster.transfer("primary", 2).await;
    let mut events = get(cluster.nodes[0].api, "/v1/events").open().await.unwrap().into_body();
    assert!(read_through(&mut events, "\n\n").await.contains(r#""roles":[{"#));
    let version = cluster.nodes[0].role("primary").await["version"].clone();
    let poll = cluster.nodes[0].call("GET", &format!("/v1/roles/primary?wait=5m&after={version}"), "");
    let (changed, ()) = tokio::join!(poll.into_future(), cluster.apps[2].kill());
    assert!(changed.json()["version"].as_u64() > version.as_u64());
    read_through(
        &mut events,
        "event: role\ndata: {\"name\":\"primary\",\"state\":\"leading\",\"leader\":\"n2\"",
    )
    .await;
}

#[tokio::test]
async fn roles_are_declared_stopped_resigned_and_deleted() {
    let config = "roles.configured = {}\nroutes.r = { path = '/r', mode = 'leader', role = 'reports' }";
    let cluster = Cluster::with_store(2, config).await;
    let (n1, api) = (&cluster.nodes[0], cluster.nodes[0].api.to_string());
    let role = async |arguments: &[&str]| run(&[&["role"], arguments, &["--api", &api]].concat()).await;

    role(&["create", "reports"]).await.unwrap();
    let first = n1.get("/r").await.owner();
    role(&["resign", "reports"]).await.unwrap();
    assert_ne!(n1.get("/r").await.owner(), first);
    assert!(role(&["stop", "reports"]).await.unwrap().contains("stopped"));
    assert_eq!(
        n1.call("PUT", "/v1/roles/reports", "\u{feff}{}\r\n").await.json()["stopped"],
        true,
        "declaring again changes nothing"
    );
    n1.get("/r").await.problem(503, "no_leader");
    assert!(role(&["transfer", "reports", "--to", "n1"]).await.unwrap_err().contains("stopped"));
    role(&["start", "reports"]).await.unwrap();
    assert!(role(&["transfer", "reports", "--to", "n9"]).await.unwrap_err().contains("no candidate"));

    role(&["delete", "reports"]).await.unwrap();
    assert!(!role(&["list"]).await.unwrap().contains("reports"));
    for (method, target, body, status) in [
        ("DELETE", "primary", "", 409),
        ("DELETE", "configured", "", 409),
        ("GET", "reports", "", 404),
        ("GET", "primary?wait=1h", "", 400),
        ("PUT", "a%20b", "", 400),
        ("PUT", "primary", r#"{"run": ["rm"]}"#, 400),
        ("PUT", "primary/gates", r#"{"input": "enabled"}"#, 400),
        ("POST", "primary/transfer", "{", 400),
    ] {
        n1.call(method, &format!("/v1/roles/{target}"), body).await.expect(status);
    }
}

#[tokio::test]
async fn a_node_refuses_what_its_own_routes_treat_more_strictly_than_the_senders() {
    let cluster = Cluster::with_store(2, "").await;
    let key = cluster.key_of(&["n2"]).await;
    cluster.nodes[1]
        .reload("routes.a = { path = '/a', mode = 'leader' }\nroutes.b = { path = '/b', internal = true }")
        .await;
    cluster.nodes[0].post("/a").key(&key).await.problem(503, "routes_differ");
    cluster.nodes[0].post("/b").key(&key).await.problem(403, "internal_route");
    assert!(cluster.apps[1].seen().is_empty());
}
