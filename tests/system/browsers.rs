//! What browsers send: preflights, first visits and cookies.

use std::collections::HashSet;

use crate::support::http::Wire;
use crate::support::{Cluster, TwoHops};

#[tokio::test]
async fn a_preflight_needs_no_key_and_takes_no_turn() {
    let routes = "routes.team = { path = '/team', key = 'header:X-Team' }
        routes.cart = { path = '/cart', key = 'cookie:sid', mode = 'actor' }
        routes.busy = { path = '/{id}', key = 'path:id', mode = 'actor' }";
    let cluster = Cluster::with_store(1, routes).await;
    let (node, app) = (&cluster.nodes[0], &cluster.apps[0]);
    let _turn = node.get("/download").open().await.unwrap();
    for path in ["/team", "/cart", "/download/x"] {
        let preflight = node.get(path).method("OPTIONS").header("origin", "https://other.example");
        preflight.header("access-control-request-method", "PUT").await.expect(200);
        assert!(!app.last_seen().headers.contains_key("ringway-fence"), "{path}");
    }
    node.get("/team").method("OPTIONS").await.problem(400, "bad_key");
    node.get("/cart").await.problem(400, "bad_key");
    let preflight = node.get("/internal").method("OPTIONS").header("access-control-request-method", "PUT");
    preflight.await.problem(403, "internal_route");
}

#[tokio::test]
async fn a_first_visit_reaches_an_app_and_equal_cookies_are_one_key() {
    let cluster = Cluster::configured(2, "routes.all = { path = '/', key = 'cookie:sid' }").await;
    let (node, key) = (&cluster.nodes[0], cluster.key_of(&["n2"]).await);
    assert_eq!(node.get("/").await.owner(), "n1");
    assert_eq!(node.get("/").header("cookie", "sid=; other=1").await.owner(), "n1");
    assert_eq!(node.get("/").header("cookie", format!("sid={key}; sid=\"{key}\"")).await.owner(), "n2");
    node.get("/").header("cookie", "sid=a; sid=b").await.problem(400, "bad_key");
}

#[tokio::test]
async fn affinity_keeps_a_browser_with_the_app_of_its_first_request() {
    let cluster = Cluster::configured(3, "routes.all = { path = '/', key = 'affinity' }").await;
    let mut owners = HashSet::new();
    for visit in 0..30 {
        let first =
            cluster.nodes[0].get("/").header("cookie", ["a=1", "ringway_affinity=made-up"][visit % 2]).await;
        let set_cookie = first.header("set-cookie").to_owned();
        let (cookie, attributes) = set_cookie.split_once("; ").unwrap();
        assert_eq!(attributes, "Path=/; HttpOnly; SameSite=Lax");
        assert_eq!(first.header("cache-control"), "private");
        let owner = first.owner();
        for node in &cluster.nodes {
            let later = node.post("/").header("cookie", format!("ringway_affinity=made-up; {cookie}")).await;
            assert_eq!(
                (later.header("set-cookie").to_owned(), later.owner()),
                (String::new(), owner.clone())
            );
        }
        owners.insert(owner);
    }
    assert!(owners.len() > 1);
}

#[tokio::test]
async fn a_repeat_from_a_browser_that_has_no_affinity_yet_is_replayed() {
    let route = "routes.all = { path = '/', key = 'affinity', idempotency = { caller = 'none' } }";
    let cluster = Cluster::with_store(1, route).await;
    for replayed in ["", "true"] {
        let answer = cluster.nodes[0].post("/").header("idempotency-key", "k").await.expect(200);
        assert_eq!(answer.header("idempotent-replayed"), replayed);
    }
}

#[tokio::test]
async fn a_caller_may_cancel_as_many_streams_as_it_may_open() {
    let (hops, app) = TwoHops::start("").await;
    let frame = |kind: u8, flags: u8, stream: u32, payload: &[u8]| {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
    };
    // A GET of `/` on the host `a`, from HPACK's static table, with END_STREAM and END_HEADERS.
    let request = |stream| frame(1, 0x5, stream, b"\x82\x86\x84\x01\x01a");
    let cancel = |stream| frame(3, 0, stream, &8_u32.to_be_bytes());
    let mut bytes = [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(4, 0, 0, b"")].concat();
    bytes.extend((0..127).flat_map(|index| [request(2 * index + 1), cancel(2 * index + 1)].concat()));
    bytes.extend(frame(1, 0x4, 255, b"\x83\x86\x84\x01\x01a"));
    bytes.extend(frame(0, 0x1, 255, b"survivor"));
    let mut caller = Wire::send(hops.front.gateway, bytes).await;
    assert!(caller.read_through("survivor").await.ends_with("survivor"));
    assert!(app.seen().iter().any(|seen| seen.method == "POST"));
}
