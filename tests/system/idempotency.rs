//! `Idempotency-Key`.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crate::support::app::{App, Requests};
use crate::support::http::{Answer, Call, Wire};
use crate::support::{Cluster, Latch, Launch, Node, until};

const ROUTES: &str = "
routes.pay = { path = '/pay/{id}', key = 'path:id', idempotency = { caller = 'header:Authorization', required = true } }
routes.safe = { path = '/safe', dedupes = true, idempotency = { caller = 'none' } }
routes.brief = { path = '/brief', idempotency = { caller = 'none', expiry = '200ms' } }";

/// Has the apps count their runs. The last segment of a path may ask for a status, a long reply or a wait.
fn count_runs(cluster: &Cluster) -> (Arc<AtomicUsize>, Latch) {
    let (runs, latch) = (Arc::new(AtomicUsize::new(0)), Latch::new());
    let kept = (runs.clone(), latch.clone());
    cluster.play(move |_, seen| {
        let (run, latch) = (runs.fetch_add(1, SeqCst) + 1, latch.clone());
        async move {
            match seen.path().rsplit('/').next().unwrap() {
                "long" => return (201, "x".repeat(300_000)),
                "wait" => latch.cancelled().await,
                last if let Ok(status) = last.parse() => return (status, run.to_string()),
                _ => {}
            }
            (201, run.to_string())
        }
    });
    kept
}

fn pay(node: &Node, path: &str, key: &str) -> Call {
    node.post(path).header("idempotency-key", key).header("authorization", "alice").body("12")
}

#[tokio::test]
async fn a_request_runs_once_and_only_its_own_caller_gets_the_reply_again() {
    let mut cluster = Cluster::with_store(3, ROUTES).await;
    let (runs, _) = count_runs(&cluster);
    assert_eq!(pay(&cluster.nodes[0], "/pay/a", "k").await.expect(201).header("idempotent-replayed"), "");
    cluster.crash_and_restart().await;
    let node = &cluster.nodes[1];
    let again = pay(node, "/pay/a", "\"k\"").await.expect(201);
    assert_eq!((again.text().as_str(), again.header("idempotent-replayed")), ("1", "true"));

    let stranger =
        node.post("/pay/a").header("idempotency-key", "k").header("authorization", "mallory").body("12");
    for other in [
        stranger,
        pay(node, "/pay/a", "k").body("13"),
        pay(node, "/pay/a?x", "k"),
        pay(node, "/pay/a", "k").method("PUT"),
    ] {
        other.await.problem(422, "key_reused");
    }
    for incomplete in
        [node.post("/pay/a"), node.post("/pay/a").header("idempotency-key", "k"), pay(node, "/pay/a", "\"")]
    {
        incomplete.await.problem(400, "bad_request");
    }
    pay(node, "/pay/a", "big").body(vec![0; (1 << 20) + 1]).await.problem(413, "body_too_large");
    assert_eq!(runs.load(SeqCst), 1);
    cluster.await_whole_ring().await;
    assert_eq!(pay(node, "/pay/b", "k").await.text(), "2", "another routing key is another scope");
    assert_eq!(node.get("/pay/a").await.text(), "3", "a GET needs no key");
}

#[tokio::test]
async fn what_is_remembered_depends_on_what_the_app_did() {
    let cluster = Cluster::with_store(1, ROUTES).await;
    let (node, (runs, latch)) = (&cluster.nodes[0], count_runs(&cluster));
    for (status, is_kept) in
        [(401, false), (403, false), (408, false), (429, false), (400, true), (500, true)]
    {
        let call =
            async || pay(node, &format!("/pay/a/{status}"), &status.to_string()).await.expect(status).text();
        assert_eq!(call().await == call().await, is_kept, "{status}");
    }
    assert_eq!(pay(node, "/pay/a/long", "long").await.expect(201).body.len(), 300_000);
    pay(node, "/pay/a/long", "long").await.problem(410, "reply_not_kept");
    let first = pay(node, "/brief", "k").await.text();
    until("the key expires", async || pay(node, "/brief", "k").await.text() != first).await;

    let before = runs.load(SeqCst);
    let caller = Wire::send(node.gateway, "POST /pay/a/wait HTTP/1.1\r\nHost: a\r\nIdempotency-Key: w\r\nAuthorization: alice\r\nContent-Length: 2\r\n\r\n12").await;
    until("it runs", async || runs.load(SeqCst) > before).await;
    drop(caller);
    pay(node, "/pay/a/wait", "w").await.problem(409, "key_in_use");
    latch.cancel();
    node.await_value("/v1/idempotency/pay/w", "/records/0/status", 201).await;
    assert_eq!(pay(node, "/pay/a/wait", "w").await.text(), (before + 1).to_string());

    cluster.apps[0].kill().await;
    assert_eq!(pay(node, "/pay/a", "unsent").await.expect(503).json()["outcome"], "not_sent");
    node.call("GET", "/v1/idempotency/pay/unsent", "").await.problem(404, "not_found");
}

#[tokio::test]
async fn an_unknown_outcome_is_run_again_only_if_the_app_dedupes_or_an_operator_says() {
    let mut cluster = Cluster::with_store(3, ROUTES).await;
    let (runs, latch) = count_runs(&cluster);
    let path = format!("/pay/{}/wait", cluster.key_of(&["n1"]).await);
    let _calls = [&*path, "/safe/wait"].map(|path| tokio::spawn(pay(&cluster.nodes[0], path, "k").open()));
    until("both run", async || runs.load(SeqCst) == 2).await;
    cluster.nodes[0].kill().await;
    latch.cancel();
    let node = &cluster.nodes[1];
    node.await_value("/v1/idempotency/pay/k", "/records/0/state", "unknown").await;
    assert_eq!(pay(node, &path, "k").await.problem(502, "outcome_unknown")["outcome"], "unknown");
    assert_eq!(pay(node, "/safe/wait", "k").await.expect(201).text(), "3");
    node.cli("idempotency clear pay k").await.unwrap();
    assert_eq!(pay(node, &path, "k").await.expect(201).text(), "4");
}

#[tokio::test]
async fn a_keyed_put_is_not_retried_for_its_methods_sake() {
    let cluster = Cluster::with_store(1, ROUTES).await;
    let (runs, _) = count_runs(&cluster);
    pay(&cluster.nodes[0], "/pay/a/503", "k").method("PUT").await.expect(503);
    assert_eq!(runs.load(SeqCst), 1);
    for path in ["/pay/a\\x", "/pay/a/../../elsewhere"] {
        cluster.nodes[0].post(path).await.problem(400, "ambiguous_path");
    }
}

async fn node_beside_scripted_app(config: &str) -> (Node, Requests) {
    let (app, requests) = App::by_hand().await;
    let launch = Launch::named("n1").config(config).flag("--app", app.url()).with_disk().flag("--expect", 1);
    let node = launch.start().await;
    node.await_value("/v1/cluster", "/store/available", true).await;
    node.await_ring(&["n1"]).await;
    (node, requests)
}

/// Makes a call that must reach the app, which gives this status line, header and body.
async fn answered(call: Call, app: &mut Requests, head: &str, body: &str) -> Answer {
    let reply =
        format!("HTTP/1.1 {head}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}", body.len());
    tokio::join!(call.into_future(), app.answer(reply)).0
}

async fn assert_replayed(call: Call, status: u16) {
    assert_eq!(call.await.expect(status).header("idempotent-replayed"), "true");
}

#[tokio::test]
async fn a_503_that_asks_for_a_retry_frees_the_key_unless_its_outcome_is_unknown() {
    let (node, mut app) = node_beside_scripted_app(ROUTES).await;
    let call = |key| node.post("/pay/a").header("idempotency-key", key).header("authorization", "alice");
    for body in ["", r#"{"outcome": "not_sent"}"#, &"long ".repeat(20_000)] {
        let answer = answered(call("busy"), &mut app, "503 Busy\r\nRetry-After: 1", body).await;
        assert!(answer.expect(503).text() == body);
    }
    answered(call("busy"), &mut app, "201 Created", "").await.expect(201);

    answered(call("plain"), &mut app, "503 Busy", "").await;
    assert_replayed(call("plain"), 503).await;
    answered(call("unknown"), &mut app, "503 Busy\r\nRetry-After: 1", r#"{"outcome": "unknown"}"#).await;
    assert_replayed(call("unknown"), 503).await;
}

#[tokio::test]
async fn a_redirect_admits_its_key_once_more_at_its_location() {
    let (node, mut app) = node_beside_scripted_app(ROUTES).await;
    let call = |path, host| {
        node.post(path).header("host", host).header("idempotency-key", "k").header("authorization", "alice")
    };
    answered(call("/pay/a", "shop"), &mut app, "307 Moved\r\nLocation: a/?v=2", "").await.expect(307);
    call("/pay/a/elsewhere", "shop").await.problem(422, "key_reused");
    call("/pay/a/?v=2", "shop").body("another").await.problem(422, "key_reused");
    answered(call("/pay/a/?v=2", "shop"), &mut app, "308 Moved\r\nLocation: http://www.shop/pay/a/?v=2", "")
        .await
        .expect(308);
    answered(call("/pay/a/?v=2", "www.shop"), &mut app, "201 Created", "").await.expect(201);

    assert_replayed(call("/pay/a", "shop"), 307).await;
    assert_replayed(call("/pay/a/?v=2", "shop"), 308).await;
    assert_replayed(call("/pay/a/?v=2", "www.shop"), 201).await;
    call("/pay/a/elsewhere", "www.shop").await.problem(422, "key_reused");
    node.cli("idempotency clear pay k").await.unwrap();
    assert_eq!(node.ask("/v1/idempotency").await["routes"], serde_json::json!([]));
}

#[tokio::test]
async fn a_form_is_the_same_request_whatever_its_boundary() {
    let cluster = Cluster::with_store(1, ROUTES).await;
    let form = |boundary: &str, amount: u32| {
        let part = format!("Content-Disposition: form-data; name=\"amount\"\r\n\r\n{amount}");
        pay(&cluster.nodes[0], "/pay/a", "k")
            .header("content-type", format!("multipart/form-data; boundary={boundary}"))
            .body(format!("--{0}\r\n{part}\r\n--{0}--\r\n", boundary.trim_matches('"')))
    };
    form("----first", 12).await.expect(200);
    assert_replayed(form("\"a:second=one\"", 12), 200).await;
    form("----first", 13).await.problem(422, "key_reused");
}

#[tokio::test]
async fn clearing_a_key_clears_it_for_every_routing_key() {
    let cluster = Cluster::with_store(1, ROUTES).await;
    let node = &cluster.nodes[0];
    for account in 0..120 {
        pay(node, &format!("/pay/{account}"), "k").await.expect(200);
    }
    node.call("DELETE", "/v1/idempotency/pay/k", "").await.expect(204);
    node.call("GET", "/v1/idempotency/pay/k", "").await.problem(404, "not_found");
}
