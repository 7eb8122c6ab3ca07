//! Who gets into the cluster, and who gets into the API.

use tokio::net::UdpSocket;

use crate::support::app::App;
use crate::support::http::{Wire, get};
use crate::support::{Launch, Relay, SECRET, Udp, until};

#[tokio::test]
async fn nodes_that_differ_in_cluster_or_secret_never_merge() {
    let (open, closed) = (Launch::named("n1").without("RINGWAY_SECRET"), Launch::named("n1"));
    let stranger = Launch::named("n2");
    for (seed, stranger, cause, remedy) in [
        (
            &closed,
            stranger.clone().env("RINGWAY_SECRET", SECRET.to_uppercase()),
            "tls",
            "same --cluster and RINGWAY_SECRET",
        ),
        (&closed, stranger.clone().flag("--cluster", "other"), "tls", "same --cluster and RINGWAY_SECRET"),
        (&closed, stranger.clone().without("RINGWAY_SECRET"), "one_sided_secret", "same RINGWAY_SECRET"),
        (
            &open,
            stranger.clone().without("RINGWAY_SECRET").flag("--cluster", "other"),
            "other_cluster",
            "same --cluster",
        ),
    ] {
        let seed = seed.clone().start().await;
        let stranger = stranger.join(&seed).start().await;
        stranger.await_log(remedy).await;
        until("it is counted", async || {
            seed.metric(&format!("peer_links_refused_total{{cause=\"{cause}\"}}")).await > 0.0
        })
        .await;
        for node in [seed, stranger] {
            assert_eq!(node.ask("/v1/cluster").await["live_members"], 1);
        }
    }
}

#[tokio::test]
async fn a_secret_saved_by_an_editor_is_the_same_secret() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("\u{feff}{SECRET}\r\n")).unwrap();
    let n1 = Launch::named("n1").start().await;
    let n2 = Launch::named("n2").without("RINGWAY_SECRET").env("RINGWAY_SECRET_FILE", file.path().display());
    assert_eq!(n2.join(&n1).start().await.member("n1").await["state"], "alive");
}

#[tokio::test]
async fn only_with_a_secret_is_nothing_readable_between_nodes() {
    for has_secret in [true, false] {
        let launch = |name| {
            if has_secret { Launch::named(name) } else { Launch::named(name).without("RINGWAY_SECRET") }
        };
        let app = App::start().await;
        let (relay, _owner) = Relay::start(launch("the-owner").flag("--app", app.url()), Udp::Passed).await;
        let front = launch("the-front").flag("--join", relay.address).start().await;
        front.await_ring(&["the-owner"]).await;
        until("they gossip", async || front.metric("gossip_packets_total{fate=\"received\"}").await > 1.0)
            .await;
        front.post("/").body("my card number").await.expect(200);
        assert_eq!(
            [relay.network.overheard("my card number"), relay.network.overheard("the-front")],
            [!has_secret; 2]
        );
    }
}

#[tokio::test]
async fn malformed_foreign_and_replayed_packets_are_counted_and_change_nothing() {
    let (relay, n1) = Relay::start(Launch::named("n1"), Udp::Doubled).await;
    let _n2 = Launch::named("n2").flag("--join", relay.address).start().await;
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    for packet in [&[][..], b"hello", &[1; 100], &[1; 9000]] {
        socket.send_to(packet, n1.peer).await.unwrap();
    }
    Wire::send(n1.peer, "GET /internal HTTP/1.1\r\nHost: a\r\n\r\n").await.read_to_end().await.ok();

    for (series, count) in [
        ("gossip_packets_total{fate=\"malformed\"}", 2.0),
        ("gossip_packets_total{fate=\"foreign\"}", 2.0),
        ("gossip_packets_total{fate=\"replayed\"}", 3.0),
        ("peer_links_refused_total{cause=\"not_ringway\"}", 1.0),
    ] {
        until(series, async || n1.metric(series).await >= count).await;
    }
    assert_eq!(n1.ask("/v1/cluster").await["live_members"], 2);
}

#[tokio::test]
async fn no_port_opens_beyond_loopback_without_its_credential() {
    let launch = Launch::named("n1");
    for (launch, complaint) in [
        (
            launch.clone().without("RINGWAY_SECRET").flag("--peer-listen", "0.0.0.0:0"),
            "without RINGWAY_SECRET",
        ),
        (launch.clone().flag("--api-listen", "0.0.0.0:0"), "without RINGWAY_API_TOKEN"),
        (launch.clone().env("RINGWAY_SECRET", "hunter2"), "needs at least 32"),
        (launch.clone().env("RINGWAY_API_TOKEN", " "), "RINGWAY_API_TOKEN is empty"),
        (launch.clone().env("RINGWAY_SECRET_FILE", "/nowhere"), "unset one"),
    ] {
        let log = launch.try_start().await.err().unwrap();
        assert!(log.contains(complaint) && !log.contains("hunter2"), "{log}");
    }
}

#[tokio::test]
async fn a_token_guards_everything_but_the_docs() {
    let node = Launch::named("n1").env("RINGWAY_API_TOKEN", "open sesame").start().await;
    for path in ["/v1/cluster", "/v1/events", "/metrics"] {
        get(node.api, path).await.problem(401, "unauthorized");
        get(node.api, path).header("authorization", "Bearer open sesam").await.problem(401, "unauthorized");
    }
    get(node.api, "/v1/cluster")
        .header("authorization", "bearer open sesame")
        .header("host", "n1.example")
        .await
        .expect(200);
    get(node.api, "/openapi.json").await.expect(200);
    assert!(!node.log().contains("sesame") && !node.log().contains(SECRET));
}

#[tokio::test]
async fn with_no_token_the_api_refuses_other_sites_and_foreign_names() {
    let node = Launch::named("n1").start().await;
    let call = |name, value: &str| get(node.api, "/v1/cluster").header(name, value);
    for (name, value) in [
        ("host", "rebound.example"),
        ("host", "127.0.0.1.example"),
        ("origin", "https://evil.example"),
        ("origin", "http://127.0.0.1:1"),
        ("origin", "null"),
        ("sec-fetch-site", "cross-site"),
        ("sec-fetch-site", "same-site"),
    ] {
        call(name, value).await.problem(403, "forbidden");
    }
    let own_origin = format!("http://{}", node.api);
    for (name, value) in
        [("host", "localhost:1"), ("host", "[::1]"), ("origin", &own_origin), ("sec-fetch-site", "none")]
    {
        call(name, value).await.expect(200);
    }
}
