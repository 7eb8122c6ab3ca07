//! Each limit refuses quickly, and says why.

use crate::support::http::Wire;
use crate::support::{TwoHops, soon, until};

#[track_caller]
fn assert_problem(reply: &str, status: u16, code: &str) {
    let is_problem =
        reply.contains("proxy-status: ringway; error=") && reply.contains(&format!(r#""code":"{code}""#));
    assert!(reply.starts_with(&format!("HTTP/1.1 {status} ")) && is_problem, "{reply}");
}

#[tokio::test]
async fn headers_just_within_the_limits_pass_both_hops_and_larger_ones_are_refused() {
    let (hops, _app) = TwoHops::start("").await;
    for is_http2 in [false, true] {
        let call = || hops.front.get("/").http2(is_http2);
        call().header("x-big", "a".repeat(32_000)).await.expect(200);
        call().header("x-big", "a".repeat(33_000)).await.problem(431, "headers_too_large");
        (0..101).fold(call(), |call, _| call.header("x-many", "1")).await.problem(431, "headers_too_large");
        call().key(&"k".repeat(1025)).await.problem(400, "bad_key");
    }
    let flood = format!("GET / HTTP/1.1\r\nHost: a\r\nX-Big: {}", "a".repeat(3_000_000));
    assert_problem(
        &Wire::send(hops.front.gateway, flood).await.read_to_end().await.unwrap(),
        431,
        "headers_too_large",
    );
}

#[tokio::test]
async fn a_malformed_request_is_refused_with_a_problem() {
    let (hops, app) = TwoHops::start("").await;
    for (request, status, code) in [
        ("hello there\r\n\r\n", 400, "bad_request"),
        ("GET / HTTP/1.1\r\nConnection: close\r\n\r\n", 400, "bad_request"),
        ("GET / HTTP/1.1\r\nHost: a\r\nHost: b\r\nConnection: close\r\n\r\n", 400, "bad_request"),
        ("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n", 400, "bad_request"),
        ("POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: gzip, chunked\r\n\r\n", 501, "not_implemented"),
        ("CONNECT a:443 HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n", 501, "not_implemented"),
    ] {
        assert_problem(
            &Wire::send(hops.front.gateway, request).await.read_to_end().await.unwrap(),
            status,
            code,
        );
    }
    assert!(app.seen().is_empty());

    let mut caller =
        Wire::send(hops.front.gateway, "GET / HTTP/1.1\r\nHost: a\r\n\r\nand now nonsense\r\n\r\n").await;
    assert!(caller.read_head().await.starts_with("HTTP/1.1 200"));
    assert_problem(&caller.read_to_end().await.unwrap(), 400, "bad_request");
}

#[tokio::test]
async fn slow_headers_time_out_while_an_idle_connection_stays() {
    let (hops, _app) = TwoHops::start("limits.header_timeout = '300ms'").await;
    let request = "GET / HTTP/1.1\r\nHost: a\r\n\r\n";
    let mut idle = Wire::send(hops.front.gateway, request).await;
    idle.read_head().await;

    for start in ["G", "PRI", "GET / HTTP/1.1\r\nHost:"] {
        assert_problem(
            &Wire::send(hops.front.gateway, start).await.read_to_end().await.unwrap(),
            408,
            "request_timeout",
        );
    }
    idle.write(request).await;
    assert!(idle.read_head().await.starts_with("HTTP/1.1 200"));
    idle.write("GET /second HTT").await;
    assert_problem(&idle.read_to_end().await.unwrap(), 408, "request_timeout");
}

#[tokio::test]
async fn an_idle_connection_closes_in_order_and_a_busy_one_stays() {
    let (hops, app) = TwoHops::start("limits.idle_timeout = '500ms'").await;
    let mut busy = Wire::send(hops.front.gateway, "GET /hold HTTP/1.1\r\nHost: a\r\n\r\n").await;
    app.await_requests(1).await;
    assert_eq!(Wire::send(hops.front.gateway, "").await.read_to_end().await.unwrap(), "");
    app.release();
    assert!(busy.read_to_end().await.unwrap().starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn a_caller_that_stalls_in_a_body_is_cut_off() {
    let (hops, app) = TwoHops::start("limits.body_timeout = '300ms'").await;
    let mut sender =
        Wire::send(hops.front.gateway, "PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\npart").await;
    assert_problem(&sender.read_to_end().await.unwrap(), 408, "request_timeout");
    drop(sender);

    let mut reader = Wire::send(hops.front.gateway, "GET /endless HTTP/1.1\r\nHost: a\r\n\r\n").await;
    app.await_requests(2).await;
    until("the reader is dropped", async || hops.front.metric("gateway_connections").await == 0.0).await;
    assert!(reader.read_to_end().await.is_err());
}

#[tokio::test]
async fn a_silent_stream_is_cut_off_in_the_end() {
    let (hops, _app) = TwoHops::start("limits.stream_timeout = '1s'").await;
    let mut caller = Wire::send(hops.front.gateway, "GET /events HTTP/1.1\r\nHost: a\r\n\r\n").await;
    assert!(caller.read_through("data: first").await.starts_with("HTTP/1.1 200"));
    assert!(caller.read_to_end().await.is_err());
}

#[tokio::test]
async fn connections_past_the_limit_are_told_so() {
    let (hops, _app) = TwoHops::start("limits.connections = 4").await;
    let mut held = Vec::new();
    for _ in 0..4 {
        held.push(Wire::send(hops.front.gateway, "").await);
    }
    hops.front.get("/").await.problem(503, "too_many_connections");
    held.pop();
    until("there is room again", async || hops.front.get("/").await.status == 200).await;
}

#[tokio::test]
async fn a_connection_that_hyper_has_stopped_reading_still_times_out() {
    let (hops, app) = TwoHops::start("limits.stream_timeout = '1s'").await;
    let mut caller = Wire::send(hops.owner.gateway, "GET /events HTTP/1.1\r\nHost: a\r\n\r\n\r\n").await;
    caller.read_through("data: first").await;
    drop(caller);
    until("both sides are closed", async || {
        hops.owner.metric("gateway_connections").await == 0.0 && app.open_connections() == 0
    })
    .await;
}

#[tokio::test]
async fn an_http2_caller_that_stops_reading_is_cut_off_and_an_idle_one_is_told_to_go_away() {
    let (hops, _app) = TwoHops::start("limits = { body_timeout = '300ms', idle_timeout = '1s' }").await;
    let socket = tokio::net::TcpStream::connect(hops.front.gateway).await.unwrap();
    let (mut sender, connection) = h2::client::handshake(socket).await.unwrap();
    let connection = tokio::spawn(connection);
    let (reply, mut upload) =
        sender.send_request(http::Request::get("http://a/endless").body(()).unwrap(), true).unwrap();
    let _unread = reply.await.unwrap();
    soon("the reset", std::future::poll_fn(|cx| upload.poll_reset(cx))).await.unwrap();

    soon("the close", connection).await.unwrap().unwrap();
    assert!(sender.ready().await.unwrap_err().is_go_away());
}

#[tokio::test]
async fn connections_to_one_upstream_are_limited_too() {
    let (hops, _app) = TwoHops::start("limits.connections = 4").await;
    let socket = tokio::net::TcpStream::connect(hops.front.gateway).await.unwrap();
    let (mut sender, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let mut open = Vec::new();
    for expected in [200, 200, 200, 200, 503] {
        let (reply, _) =
            sender.send_request(http::Request::get("http://a/events").body(()).unwrap(), true).unwrap();
        open.push(reply.await.unwrap());
        assert_eq!(open.last().unwrap().status(), expected);
    }
}
