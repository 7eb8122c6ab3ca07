//! SIGHUP.

use crate::support::app::App;
use crate::support::http::{Answer, Wire};
use crate::support::tls::Certificate;
use crate::support::{Cluster, run, until};

#[tokio::test]
async fn routes_services_and_policies_change_with_no_connection_dropped() {
    let (cluster, service) = (Cluster::of(1).await, App::start().await);
    let node = &cluster.nodes[0];
    let download = node.get("/download").open().await.unwrap();
    let mut caller = Wire::send(node.gateway, "GET /out HTTP/1.1\r\nHost: a\r\n\r\n").await;
    assert!(caller.read_head().await.contains("ringway-owner"));

    let routes = "routes.out = { path = '/out', service = 's' }\npolicies.default.max_attempts = 2";
    node.reload(&format!("{routes}\nservices.s.url = '{}'", service.url())).await;
    service.set_status(503);
    caller.write("GET /out HTTP/1.1\r\nHost: a\r\n\r\n").await;
    assert!(caller.read_head().await.starts_with("HTTP/1.1 503"));
    assert_eq!(service.seen().len(), 2);
    cluster.apps[0].release();
    Answer::read(download).await.unwrap();
}

#[tokio::test]
async fn a_bad_file_leaves_the_old_config_running_and_says_why() {
    let cluster = Cluster::configured(1, "routes.a = { path = '/a', internal = true }").await;
    let node = &cluster.nodes[0];
    for (config, complaint) in [
        ("\nroutes.a = { path = 'a' }", "ringway.toml:2:"),
        ("services.s = { url = 'https://localhost', ca_file = 'ringway.toml' }", "holds no PEM certificate"),
    ] {
        node.reload(config).await;
        node.await_log(complaint).await;
        node.get("/a").await.problem(403, "internal_route");
    }
    until("it is counted", async || node.metric("config_reload_failed").await == 1.0).await;

    node.reload("limits.key_size = '2KiB'").await;
    node.get("/a").await.expect(200);
    node.await_log("take effect at the next start").await;
}

#[tokio::test]
async fn a_new_certificate_is_served() {
    let (old, new) = (Certificate::new(), Certificate::new());
    let cluster = Cluster::configured(1, &old.config()).await;
    let node = &cluster.nodes[0];
    let earlier = old.connect(node.gateway, "h2").await.unwrap();
    node.reload(&new.config()).await;
    assert!(old.connect(node.gateway, "h2").await.is_err());
    for stream in [earlier, new.connect(node.gateway, "h2").await.unwrap()] {
        assert_eq!(node.get("/").http2(true).open_over(stream).await.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn members_whose_routes_differ_show_as_such() {
    let cluster = Cluster::of(2).await;
    let (n1, routes) = (&cluster.nodes[0], "routes.a = { path = '/a', key = 'query:id' }");
    let status = async || run(&["status", "--api", &n1.api.to_string()]).await.unwrap();

    cluster.nodes[1].reload(routes).await;
    until("n1 notices", async || n1.metric("members_with_other_routes").await == 1.0).await;
    assert!(status().await.contains("Routes differ from n1's on n2"));
    n1.reload(routes).await;
    until("they agree", async || n1.metric("members_with_other_routes").await == 0.0).await;
    assert!(!status().await.contains("differ"));
}
