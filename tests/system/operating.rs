//! Tokens, rotation, TLS on the API port, logs and exit codes.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::queues::{declare, publish};
use crate::support::app::App;
use crate::support::http::get;
use crate::support::tls::Certificate;
use crate::support::{Cluster, Launch, SECRET, TwoHops, ringway, run};

#[tokio::test]
async fn a_read_only_token_changes_nothing_and_tokens_are_read_again_on_a_reload() {
    let files = tempfile::tempdir().unwrap();
    let twin = files.path().join("also");
    std::fs::write(&twin, "").unwrap();
    let launch =
        Launch::named("n1").env("RINGWAY_API_TOKEN", "old").env("RINGWAY_API_READ_TOKEN", "dashboard");
    let node = launch.env("RINGWAY_API_TOKEN_ALSO_FILE", twin.display()).start().await;
    let status = async |token, method, target| {
        node.call(method, target, "").header("authorization", format!("Bearer {token}")).await.status
    };
    assert_eq!(status("dashboard", "GET", "/metrics").await, 200);
    for (method, target) in
        [("POST", "/v1/members/n1/drain"), ("GET", "/v1/backup"), ("GET", "/v1/services/bank/balance")]
    {
        assert_eq!(status("dashboard", method, target).await, 403, "{target}");
    }
    assert_eq!([status("new", "GET", "/v1/cluster").await, status("new", "GET", "/").await], [401, 200]);
    std::fs::write(&twin, "\u{feff}new\r\n").unwrap();
    node.reload("").await;
    assert_eq!(
        [
            status("new", "POST", "/v1/members/n1/drain").await,
            status("old", "POST", "/v1/members/n1/undrain").await
        ],
        [200; 2]
    );
    node.await_log("/v1/members/n1/undrain").await;
    assert!(!node.log().contains("dashboard"));
}

#[tokio::test]
async fn nodes_at_neighbouring_steps_of_a_rotation_share_a_cluster() {
    let (app, new) = (App::start().await, "another secret of thirty-two characters");
    let owner = Launch::named("owner").flag("--app", app.url()).env("RINGWAY_SECRET_ALSO", new).start().await;
    let before = Launch::named("before").join(&owner).start().await;
    before.await_ring(&["owner"]).await;
    before.get("/").await.expect(200);
    let after = Launch::named("after")
        .env("RINGWAY_SECRET", new)
        .env("RINGWAY_SECRET_ALSO", SECRET)
        .join(&owner)
        .start()
        .await;
    after.await_ring(&["owner"]).await;
    after.get("/").await.expect(200);
}

#[tokio::test]
async fn the_api_port_serves_tls() {
    let certificate = Certificate::new();
    let node = Launch::named("n1").config(&format!("api_{}", certificate.config())).start().await;
    let status = async |trusted: &Certificate| {
        let pem = std::fs::read_to_string(trusted.path("cert")).unwrap();
        std::fs::write(trusted.path("ca"), pem.trim_start_matches('\u{feff}')).unwrap();
        let url = format!("https://localhost:{}", node.api.port());
        ringway()
            .args(["status", "--api", &url])
            .env("SSL_CERT_FILE", trusted.path("ca"))
            .output()
            .await
            .unwrap()
            .status
            .code()
    };
    assert_eq!([status(&certificate).await, status(&Certificate::new()).await], [Some(0), Some(4)]);
}

#[tokio::test]
async fn one_request_id_is_seen_by_the_caller_the_app_and_both_access_logs() {
    let (hops, app) = TwoHops::start("access_log = true").await;
    let id = hops.front.get("/a?token=hush").await.expect(200).header("x-request-id").to_owned();
    assert_eq!(app.last_seen().headers["x-request-id"], id);
    for node in [&hops.front, &hops.owner] {
        node.await_log(&id).await;
        assert!(!node.log().contains("hush"));
    }
    assert_eq!(
        hops.front.get("/internal").header("x-request-id", "mine").await.header("x-request-id"),
        "mine"
    );
}

#[tokio::test]
async fn json_logs_have_one_object_a_line() {
    let node = Launch::named("n1").flag("--log-format", "json").start().await;
    get(node.api, "/v1/members/n1/drain").method("POST").await.expect(200);
    node.await_log("change through the API").await;
    let lines: Vec<Value> = node.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let change = lines.iter().find(|line| line["message"] == "change through the API").unwrap();
    assert_eq!(
        json!([change["path"], change["status"], change["from"]]),
        json!(["/v1/members/n1/drain", 200, "127.0.0.1"])
    );
}

#[tokio::test]
async fn exit_codes_tell_failures_apart() {
    let (open, guarded) =
        (Launch::named("n1").start().await, Launch::named("n2").env("RINGWAY_API_TOKEN", "t").start().await);
    for (node, words, code) in [
        (&open, "member list", 0),
        (&open, "queue shw", 2),
        (&open, "member drain n9", 3),
        (&open, "queue list", 4),
        (&guarded, "status", 5),
    ] {
        let output =
            ringway().args(words.split(' ')).args(["--api", &node.api.to_string()]).output().await.unwrap();
        assert_eq!(output.status.code(), Some(code), "{words}: {output:?}");
    }
    assert!(
        run(&["ready", &open.gateway.to_string()]).await.unwrap_err().contains("no member has a healthy app")
    );
    assert!(run(&["completions", "bash"]).await.unwrap().contains("dead-letters"));
}

#[tokio::test]
async fn every_publish_is_logged_unless_traffic_is_turned_off() {
    for (filter, lines) in [("", 500), ("traffic=off", 0)] {
        let cluster = Cluster::founded(1, |launch| launch.env("RINGWAY_LOG", filter)).await;
        let node = &cluster.nodes[0];
        declare(node, json!({ "start_paused": true })).await;
        for _ in 0..50 {
            join_all((0..10).map(|_| publish(node, "k", "hush"))).await;
        }
        node.call("POST", "/v1/queues/q/purge", "").await.expect(200);
        node.await_log("/v1/queues/q/purge").await;
        let log = node.log();
        assert_eq!(log.matches("/v1/queues/q/events").count(), lines);
        assert!(!log.contains("hush"));
    }
}
