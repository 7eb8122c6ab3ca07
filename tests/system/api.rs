//! The REST API.

use serde_json::json;

use crate::support::app::App;
use crate::support::http::{get, read_through};
use crate::support::{Cluster, Launch};

#[tokio::test]
async fn the_committed_openapi_document_is_what_the_code_gives() {
    let node = Launch::named("n1").start().await;
    let served = format!("{:#}\n", node.ask("/openapi.json").await);
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/openapi/openapi.json");
    if std::env::var_os("UPDATE_OPENAPI").is_some() {
        std::fs::write(path, &served).unwrap();
    }
    let committed = std::fs::read_to_string(path).unwrap();
    assert!(
        committed.lines().eq(served.lines()),
        "run `UPDATE_OPENAPI=1 cargo test openapi`, and commit the result"
    );
}

#[tokio::test]
async fn the_docs_are_built_in() {
    let node = Launch::named("n1").start().await;
    assert_eq!(get(node.api, "/docs").await.header("location"), "/docs/");
    assert_eq!(
        get(node.api, "/docs/swagger-ui.css")
            .header("accept-encoding", "gzip")
            .await
            .header("content-encoding"),
        "gzip"
    );
    assert!(get(node.api, "/docs/").await.expect(200).text().contains("swagger-ui"));
    assert!(get(node.api, "/docs/swagger-initializer.js").await.text().contains(r#""validatorUrl": "none""#));
}

#[tokio::test]
async fn every_node_gives_the_same_ring() {
    let cluster = Cluster::of(3).await;
    let first = cluster.nodes[0].ask("/v1/cluster").await;
    assert_eq!(first["store"]["available"], false);
    for node in &cluster.nodes {
        assert_eq!(node.ask("/v1/cluster").await["ring_checksum"], first["ring_checksum"]);
        assert_eq!(node.ask("/v1/owners?key=%C3%BC1&n=9").await["owners"], json!(["n1", "n2", "n3"]));
    }
}

#[tokio::test]
async fn members_come_in_pages() {
    let cluster = Cluster::of(3).await;
    let first = cluster.nodes[0].ask("/v1/members?limit=2").await;
    assert_eq!((first["members"].as_array().unwrap().len(), &first["next"]), (2, &json!("n2")));
    let last = cluster.nodes[0].ask("/v1/members?limit=2&after=n2").await;
    assert_eq!(last.get("next"), None);
    let n3 = &last["members"][0];
    assert_eq!(
        [&n3["name"], &n3["state"], &n3["damped"], &n3["in_ring"]],
        [&json!("n3"), &json!("alive"), &json!(false), &json!(true)]
    );
    assert_eq!(n3["gateway_address"], cluster.nodes[2].gateway.to_string());
    assert_eq!(n3["version"], env!("CARGO_PKG_VERSION"));
}

#[tokio::test]
async fn every_error_is_a_problem() {
    let node = Launch::named("n1").start().await;
    for (target, status, code) in [
        ("/v1/owners", 400, "bad_key"),
        ("/v1/owners?key=a&n=0", 400, "bad_request"),
        ("/v1/owners?key=a&n=many", 400, "bad_request"),
        ("/v1/members?limit=0", 400, "bad_request"),
        ("/v1/members/%FF", 400, "bad_request"),
        ("/v1/members/n9", 404, "not_found"),
        ("/v2", 404, "not_found"),
    ] {
        get(node.api, target).await.problem(status, code);
    }
    let refusal = get(node.api, "/v1/cluster").method("PUT").await;
    assert!(refusal.header("allow").contains("GET"));
    refusal.problem(405, "method_not_allowed");
}

#[tokio::test]
async fn the_control_stream_opens_with_the_state_and_follows_changes() {
    let mut cluster = Cluster::of(1).await;
    let mut events = get(cluster.nodes[0].api, "/v1/events").open().await.unwrap().into_body();
    let opening = read_through(&mut events, "\n\n").await;
    assert!(opening.starts_with("event: state\ndata: {") && opening.contains(r#""name":"n1""#), "{opening}");

    cluster.add(App::start().await).await;
    let changes = read_through(&mut events, r#""members":["n1","n2"]"#).await;
    assert!(changes.contains("event: member\ndata: {\"name\":\"n2\",\"state\":\"alive\""), "{changes}");
}

#[tokio::test]
async fn metrics_count_requests_and_members() {
    let cluster = Cluster::of(2).await;
    let node = &cluster.nodes[0];
    node.get("/").await.expect(200);
    node.get("/status/799").await.expect(799);
    node.get("/internal").await.expect(403);
    assert_eq!(node.metric("requests_total{status=\"2xx\"}").await, 1.0);
    assert_eq!(node.metric("request_errors_total{code=\"internal_route\"}").await, 1.0);
    assert_eq!(node.metric("request_duration_seconds_count").await, 3.0);
    assert_eq!(node.metric("members{state=\"alive\"}").await, 2.0);
}
