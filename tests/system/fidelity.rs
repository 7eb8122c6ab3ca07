//! The app sees the request as sent, and the caller the reply as given, through two hops.

use http::Version;

use crate::support::app::App;
use crate::support::http::{Answer, Wire};
use crate::support::tls::Certificate;
use crate::support::{Launch, TwoHops, until};

#[tokio::test]
async fn the_target_host_and_header_bytes_arrive_as_sent() {
    let (hops, app) = TwoHops::start("").await;
    for is_http2 in [false, true] {
        let target = "//a/./b/../%2f%7E;p=1?x=%20+&x=&{y}";
        let call =
            hops.front.get(target).method("DELETE").http2(is_http2).header("host", "Shop.Example:8443");
        call.header("x-many", "1")
            .header("x-bytes", b"\xff\t\xc3\xa9")
            .header("x-many", "2, 3")
            .header("x-empty", "")
            .await
            .expect(200);

        let seen = app.last_seen();
        assert_eq!(
            (seen.method.as_str(), seen.uri.to_string(), seen.version),
            ("DELETE", target.into(), Version::HTTP_11)
        );
        assert_eq!(seen.headers["host"], "Shop.Example:8443");
        assert_eq!(seen.headers["x-bytes"].as_bytes(), b"\xff\t\xc3\xa9");
        assert_eq!(Vec::from_iter(seen.headers.get_all("x-many")), ["1", "2, 3"]);
        let mut names = Vec::from_iter(seen.headers.keys().map(|name| name.as_str()));
        names.sort_unstable();
        let expected = "host ringway-source x-bytes x-empty x-forwarded-for x-forwarded-host x-forwarded-proto x-many x-request-id";
        assert_eq!(names.join(" "), expected);
    }
}

#[tokio::test]
async fn cookies_that_http2_split_are_joined() {
    let (hops, app) = TwoHops::start("").await;
    hops.front.get("/").http2(true).header("cookie", "a=1").header("cookie", "b=2").await.expect(200);
    assert_eq!(Vec::from_iter(app.last_seen().headers.get_all("cookie")), ["a=1; b=2"]);
}

#[tokio::test]
async fn hop_by_hop_headers_stop_in_both_directions() {
    let (hops, mut app) = TwoHops::by_hand("").await;
    let request = "GET / HTTP/1.1\r\nHost: a\r\nConnection: X-Private, Upgrade\r\nConnection: x-forwarded-for\r\nX-Private: 1\r\n\
        Keep-Alive: timeout=5\r\nProxy-Authorization: x\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\nTE: gzip\r\n\r\n";
    let mut caller = Wire::send(hops.front.gateway, request).await;
    let seen = app.answer("HTTP/1.1 200 Fine\r\nConnection: x-private, close\r\nX-Private: 1\r\nKeep-Alive: 5\r\nSet-Cookie: a\r\nSet-Cookie: b\r\nContent-Length: 0\r\n\r\n").await;
    let reply = caller.read_head().await;
    for name in ["connection", "x-private", "keep-alive", "proxy-", "upgrade", "http2", "\nte:"] {
        assert!(!seen.contains(name) && !reply.contains(name), "{name} in {seen}{reply}");
    }
    assert!(seen.contains("x-forwarded-for: 127.0.0.1\r\n"));
    assert!(
        reply.starts_with("HTTP/1.1 200 Fine\r\n") && reply.contains("set-cookie: a\r\nset-cookie: b\r\n"),
        "{reply}"
    );
}

#[tokio::test]
async fn a_callers_claims_count_only_from_a_trusted_proxy() {
    for (config, expected) in [
        ("trusted_proxies = ['10.0.0.0/8']", ["127.0.0.1", "http", "real"]),
        ("trusted_proxies = ['127.0.0.1']", ["192.0.2.1, 192.0.2.2, 127.0.0.1", "https", "claimed"]),
    ] {
        let (hops, app) = TwoHops::start(config).await;
        let call = hops
            .front
            .get("/")
            .header("host", "real")
            .header("x-forwarded-for", "192.0.2.1")
            .header("x-forwarded-for", "192.0.2.2");
        call.header("x-forwarded-proto", "https")
            .header("x-forwarded-host", "claimed")
            .header("x_forwarded_for", "x")
            .await
            .expect(200);
        let seen = app.last_seen().headers;
        for (name, value) in
            ["x-forwarded-for", "x-forwarded-proto", "x-forwarded-host"].into_iter().zip(expected)
        {
            assert_eq!(Vec::from_iter(seen.get_all(name)), [value]);
        }
        assert!(!seen.contains_key("x_forwarded_for"));
    }
}

#[tokio::test]
async fn no_forwarding_header_of_an_untrusted_caller_reaches_the_app_and_a_steady_sender_is_reported_once() {
    let names =
        ["forwarded", "x-real-ip", "x-forwarded-ssl", "x-forwarded-prefix", "x_real_ip", "x.forwarded_port"];
    for (config, passed) in [("trusted_proxies = ['127.0.0.1']", &names[..4]), ("", &[])] {
        let (hops, app) = TwoHops::start(config).await;
        for _ in 0..25 {
            names.iter().fold(hops.front.get("/"), |call, name| call.header(name, "claim")).await.expect(200);
        }
        let seen = app.last_seen().headers;
        assert_eq!(Vec::from_iter(names.into_iter().filter(|name| seen.contains_key(*name))), passed);
        if passed.is_empty() {
            hops.owner.await_value("/v1/members/front", "/untrusted_proxy", "127.0.0.1").await;
            hops.front.await_log("trusted_proxies").await;
        }
        let reports = usize::from(passed.is_empty());
        assert_eq!(hops.front.log().matches("trusted_proxies").count(), reports);
        assert_eq!(hops.owner.cli("status").await.unwrap().matches("trusted_proxies").count(), reports);
    }
}

#[tokio::test]
async fn a_space_before_a_colon_and_a_folded_line_are_mended_in_a_reply() {
    let (hops, mut app) = TwoHops::by_hand("").await;
    let reply = "HTTP/1.1 200 OK\r\nX-Spaced : a\r\nX-Folded: b\r\n c\r\nContent-Length\t: 2\r\n\r\nok";
    let (answer, _) = tokio::join!(hops.front.get("/").into_future(), app.answer(reply));
    assert_eq!([answer.header("x-spaced"), answer.header("x-folded"), &answer.text()], ["a", "b c", "ok"]);
}

#[tokio::test]
async fn a_reply_that_only_describes_a_body_is_given_no_length() {
    let (hops, mut app) = TwoHops::by_hand("").await;
    for (method, status) in [("GET", 304), ("GET", 204), ("HEAD", 200)] {
        for is_http2 in [false, true] {
            let call = hops.front.get("/").method(method).http2(is_http2);
            let (answer, _) = tokio::join!(
                call.into_future(),
                app.answer(format!("HTTP/1.1 {status} A\r\nConnection: close\r\n\r\n"))
            );
            assert_eq!(answer.expect(status).header("content-length"), "", "{method} {status}");
        }
    }
}

#[tokio::test]
async fn neither_caller_nor_app_can_forge_ringways_headers() {
    let (hops, mut app) = TwoHops::by_hand("").await;
    let call = hops.front.get("/").key("k").header("ringway-chain", "c").header("ringway-source", "forged");
    let call = call.header("ringway-fence", "forged").header("ringway_source", "forged");
    let forged_reply =
        "HTTP/1.1 200 OK\r\nRingway-Owner: forged\r\nRingway-Failure: forged\r\nContent-Length: 0\r\n\r\n";
    let (reply, seen) = tokio::join!(call.into_future(), app.answer(forged_reply));
    assert!(!seen.contains("forged"), "{seen}");
    assert!(
        ["ringway-key: k", "ringway-chain: c", "ringway-source: caller"]
            .iter()
            .all(|header| seen.contains(header))
    );
    assert!(!reply.headers.contains_key("ringway-failure"));
    assert_eq!(reply.owner(), "owner");
}

#[tokio::test]
async fn nothing_follows_a_redirect_decompresses_or_obeys_a_proxy_variable() {
    let ((app, mut requests), proxy) = (App::by_hand().await, App::start().await);
    let launch = Launch::named("n1").flag("--app", app.url());
    let node = ["HTTP_PROXY", "http_proxy", "ALL_PROXY"]
        .iter()
        .fold(launch, |launch, name| launch.env(name, proxy.url()))
        .start()
        .await;
    node.await_ring(&["n1"]).await;
    let redirect = format!(
        "HTTP/1.1 302 Found\r\nLocation: {}\r\nContent-Encoding: gzip\r\nContent-Length: 3\r\n\r\nraw",
        proxy.url()
    );
    let (reply, seen) = tokio::join!(node.get("/").into_future(), requests.answer(redirect));
    assert_eq!((reply.status, reply.header("content-encoding"), reply.text()), (302, "gzip", "raw".into()));
    assert!(!seen.contains("accept-encoding") && proxy.seen().is_empty());
}

#[tokio::test]
async fn replies_without_a_body_leave_the_connection_in_step() {
    let (hops, mut app) = TwoHops::by_hand("").await;
    let mut caller = Wire::send(hops.front.gateway, "").await;
    for (method, status, length, has_length) in [
        ("HEAD", "200 OK", "Content-Length: 42\r\n", true),
        ("HEAD", "200 OK", "", false),
        ("GET", "204 No Content", "", false),
        ("GET", "304 Not Modified", "", false),
    ] {
        caller.write(format!("{method} / HTTP/1.1\r\nHost: a\r\n\r\n")).await;
        app.answer(format!("HTTP/1.1 {status}\r\n{length}Connection: close\r\n\r\n")).await;
        let head = caller.read_head().await;
        assert!(
            head.starts_with(&format!("HTTP/1.1 {status}")) && !head.contains("transfer-encoding"),
            "{head}"
        );
        assert_eq!(
            (head.contains("content-length"), head.contains("content-length: 42")),
            (has_length, has_length),
            "{head}"
        );
    }
    let call = hops.front.get("/").method("HEAD").http2(true);
    let (reply, _) =
        tokio::join!(call.into_future(), app.answer("HTTP/1.1 200 OK\r\nContent-Length: 42\r\n\r\n"));
    assert_eq!((reply.header("content-length"), reply.body.len()), ("42", 0));
}

#[tokio::test]
async fn http_1_0_and_replies_that_end_by_closing_work() {
    let (hops, mut app) = TwoHops::by_hand("").await;
    let mut caller = Wire::send(hops.front.gateway, "GET / HTTP/1.0\r\n\r\n").await;
    let seen = app.answer("HTTP/1.0 200 OK\r\n\r\nall of it").await;
    let reply = caller.read_to_end().await.unwrap();
    assert!(seen.contains("host: "), "{seen}");
    assert!(reply.starts_with("HTTP/1.0 200 OK") && reply.ends_with("\r\n\r\nall of it"), "{reply}");

    let (reply, _) =
        tokio::join!(hops.front.get("/").into_future(), app.answer("HTTP/1.0 200 OK\r\n\r\nall of it"));
    assert_eq!((reply.header("transfer-encoding"), reply.text()), ("chunked", "all of it".into()));
}

#[tokio::test]
async fn a_get_keeps_a_body_of_unknown_length() {
    let (hops, _app) = TwoHops::start("").await;
    let request = "GET / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n5\r\nquery\r\n0\r\n\r\n";
    assert!(Wire::send(hops.front.gateway, request).await.read_to_end().await.unwrap().ends_with("query"));
}

#[tokio::test]
async fn a_reply_that_cannot_be_passed_on_faithfully_is_an_error() {
    let (hops, mut app) = TwoHops::by_hand("").await;
    for (reply, code) in [
        ("", "connection_lost"),
        ("SSH-2.0\r\n", "bad_reply"),
        ("HTTP/1.1 101 Switching Protocols\r\nUpgrade: h2c\r\n\r\n", "bad_reply"),
        (
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\nConnection: close\r\n\r\n0\r\n\r\n",
            "bad_reply",
        ),
    ] {
        let (reply, _) = tokio::join!(hops.front.post("/").into_future(), app.answer(reply));
        assert_eq!(reply.problem(502, code)["outcome"], "unknown");
    }
}

#[tokio::test]
async fn the_app_may_speak_http2_on_a_unix_socket() {
    let directory = tempfile::tempdir().unwrap();
    let app = App::on_unix_socket(&directory.path().join("app.sock"));
    let hops = TwoHops::before(&app, "app.protocol = 'http2'").await;
    assert_eq!(hops.front.post("/a?b").header("host", "shop").body("hello").await.text(), "hello");
    assert_eq!(
        (app.last_seen().version, app.last_seen().uri.to_string()),
        (Version::HTTP_2, "http://shop/a?b".into())
    );
}

#[tokio::test]
async fn connections_to_the_app_are_reused_checked_and_closed_when_idle() {
    let (hops, mut app) = TwoHops::by_hand("").await;
    let (post, ok) = ("POST / HTTP/1.1\r\nHost: a\r\n\r\n", "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n");
    let mut caller = Wire::send(hops.owner.gateway, post).await;
    let (mut first, _) = app.next().await;
    first.write(ok).await;
    caller.read_head().await;

    caller.write(post).await;
    assert!(first.read_head().await.starts_with("POST"), "the connection is reused");
    first.write(ok).await;
    caller.read_head().await;

    // The app closes it while it is idle, and the next POST is not lost on it.
    tokio::io::AsyncWriteExt::shutdown(&mut first.0).await.unwrap();
    first.read_to_end().await.unwrap();
    caller.write(post).await;
    let (mut second, _) = app.next().await;
    second.write(ok).await;
    assert!(caller.read_head().await.starts_with("HTTP/1.1 200"));
    assert_eq!(second.read_to_end().await.unwrap(), "", "Ringway closes it once it is idle");
}

#[tokio::test]
async fn callers_may_use_tls_with_either_protocol() {
    let certificate = Certificate::new();
    let (hops, app) = TwoHops::start(&certificate.config()).await;
    for protocol in ["h2", "http/1.1"] {
        let stream = certificate.connect(hops.front.gateway, protocol).await.unwrap();
        assert_eq!(stream.get_ref().1.alpn_protocol(), Some(protocol.as_bytes()));
        let reply =
            hops.front.post("/").http2(protocol == "h2").body("hello").open_over(stream).await.unwrap();
        assert_eq!(Answer::read(reply).await.unwrap().text(), "hello");
        assert_eq!(app.last_seen().headers["x-forwarded-proto"], "https");
    }
    until("idle connections to the app are closed", async || app.open_connections() == 0).await;
}

#[tokio::test]
async fn http2_callers_get_nothing_that_only_http1_allows() {
    let (hops, mut app) = TwoHops::by_hand("").await;
    assert!(hops.front.get("/_ringway/ready").method("HEAD").http2(true).await.expect(200).body.is_empty());
    let repeated = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nContent-Length: 2\r\n\r\nok";
    let (reply, _) = tokio::join!(hops.front.get("/").http2(true).into_future(), app.answer(repeated));
    assert_eq!(Vec::from_iter(reply.headers.get_all("content-length")), ["2"]);
}

#[tokio::test]
async fn an_ambiguous_length_smuggles_no_request_through_either_hop() {
    let (hops, app) = TwoHops::start("").await;
    let body = "0\r\n\r\nGET /smuggled HTTP/1.1\r\nHost: a\r\n\r\n";
    let length = format!("Content-Length: {}", body.len());
    for (framing, status) in [
        (format!("{length}\r\nTransfer-Encoding: chunked"), 200),
        (format!("Transfer-Encoding: chunked\r\n{length}"), 200),
        (format!("{length}\r\nContent-Length: 5"), 400),
        (format!("{length}, 5"), 400),
        ("Content-Length: +5".into(), 400),
        (format!("{length}\r\nTransfer-Encoding : chunked"), 400),
        (format!("{length}\r\nTransfer-Encoding:\r\n chunked"), 400),
        (format!("{length}\r\nTransfer-Encoding: chunked, identity"), 400),
        (format!("{length}\r\nTransfer-Encoding: chunked\r\nTransfer-Encoding: chunked"), 501),
    ] {
        let mut caller =
            Wire::send(hops.front.gateway, format!("POST / HTTP/1.1\r\nHost: a\r\n{framing}\r\n\r\n{body}"))
                .await;
        let replies = caller.read_to_end().await.unwrap();
        assert!(
            replies.starts_with(&format!("HTTP/1.1 {status}")) && replies.matches("HTTP/1.1 ").count() == 1,
            "{framing}: {replies}"
        );
    }
    hops.front.get("/").await.expect(200);
    let is_plain = |seen: &http::request::Parts| {
        !(seen.headers.contains_key("content-length") && seen.headers.contains_key("transfer-encoding"))
    };
    assert!(app.seen().iter().all(|seen| seen.uri == "/" && is_plain(seen)), "{:?}", app.seen());
}
