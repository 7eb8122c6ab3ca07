//! Bodies that stream, and what happens when they break.

use futures_util::{SinkExt, StreamExt};
use http::HeaderMap;
use http_body::Frame;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;

use crate::support::app::App;
use crate::support::http::{Answer, Wire, piped_body, read_through};
use crate::support::{Cluster, Node, TwoHops, soon};

pub async fn websocket(node: &Node, key: &str) -> WebSocketStream<TcpStream> {
    let mut request = "ws://shop/ws".into_client_request().unwrap();
    request.headers_mut().insert("ringway-key", key.parse().unwrap());
    let mut socket =
        tokio_tungstenite::client_async(request, TcpStream::connect(node.gateway).await.unwrap())
            .await
            .unwrap()
            .0;
    assert!(echoes(&mut socket).await);
    socket
}

pub async fn echoes(socket: &mut WebSocketStream<TcpStream>) -> bool {
    let message = Message::binary(vec![7; 100_000]);
    socket.send(message.clone()).await.is_ok()
        && soon("an echo", socket.next()).await.is_some_and(|echo| echo.ok() == Some(message))
}

/// Whether the next message is a close frame that asks the client to reconnect.
pub async fn is_told_to_reconnect(socket: &mut WebSocketStream<TcpStream>) -> bool {
    let next = soon("the close", socket.next()).await;
    matches!(next, Some(Ok(Message::Close(Some(close)))) if u16::from(close.code) == 1012)
}

fn trailers(fields: &[(&'static str, &str)]) -> Frame<bytes::Bytes> {
    Frame::trailers(HeaderMap::from_iter(
        fields.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())),
    ))
}

#[tokio::test]
async fn bodies_stream_both_ways_at_once_with_their_trailers() {
    let (hops, _app) = TwoHops::start("").await;
    for is_http2 in [false, true] {
        let (upload, body) = piped_body();
        let call = hops
            .front
            .post("/echo")
            .http2(is_http2)
            .header("te", "trailers")
            .header("trailer", "x-sum, ringway-fence");
        let mut reply = call.body(body).open().await.unwrap();
        for piece in ["one", "two"] {
            upload.send(Frame::data(piece.into())).unwrap();
            read_through(reply.body_mut(), piece).await;
        }
        upload.send(trailers(&[("x-sum", "3"), ("ringway-fence", "forged")])).unwrap();
        let trailers = Answer::read(reply).await.unwrap().trailers;
        assert_eq!((trailers.len(), trailers["x-sum"].to_str().unwrap()), (1, "3"));
    }
}

#[tokio::test]
async fn grpc_keeps_its_undeclared_trailers() {
    let (hops, app) = TwoHops::start("app.protocol = 'http2'").await;
    let (upload, body) = piped_body();
    let call = hops
        .front
        .post("/echo")
        .http2(true)
        .header("content-type", "application/grpc")
        .header("te", "trailers");
    let mut reply = call.body(body).open().await.unwrap();
    upload.send(Frame::data("\0\0\0\0\x02hi".into())).unwrap();
    read_through(reply.body_mut(), "hi").await;
    upload.send(trailers(&[("grpc-status", "5")])).unwrap();
    assert_eq!(Answer::read(reply).await.unwrap().trailers["grpc-status"], "5");
    assert_eq!(app.last_seen().headers["te"], "trailers");
}

#[tokio::test]
async fn a_large_body_arrives_whole() {
    let (hops, _app) = TwoHops::start("").await;
    let body: bytes::Bytes = (0..2_000_000u32).flat_map(u32::to_le_bytes).collect();
    for is_http2 in [false, true] {
        assert!(hops.front.post("/").http2(is_http2).body(body.clone()).await.body == body);
    }
}

#[tokio::test]
async fn readers_that_stall_delay_no_other_request() {
    let (hops, _app) = TwoHops::start("").await;
    let socket = TokioIo::new(TcpStream::connect(hops.front.gateway).await.unwrap());
    let mut http2 = hyper::client::conn::http2::Builder::new(TokioExecutor::new());
    let (mut sender, connection) = http2.initial_stream_window_size(65_535).handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let mut get = async |path| {
        let request = http::Request::get(format!("http://shop{path}")).body(String::new()).unwrap();
        soon("a reply", sender.send_request(request)).await.unwrap()
    };
    let mut stalled = Vec::new();
    for _ in 0..8 {
        stalled.extend([get("/endless").await, hops.front.get("/endless").open().await.unwrap()]);
    }
    for _ in 0..20 {
        assert_eq!(get("/").await.status(), 200);
        hops.front.post("/").body(vec![0; 500_000]).await.expect(200);
    }
}

#[tokio::test]
async fn the_app_decides_whether_to_continue() {
    let (hops, mut app) = TwoHops::by_hand("").await;
    let request = "PUT / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 5\r\n\r\n";

    let mut caller = Wire::send(hops.front.gateway, request).await;
    app.answer("HTTP/1.1 401 Unauthorized\r\nContent-Length: 0\r\n\r\n").await;
    let head = caller.read_head().await;
    assert!(head.starts_with("HTTP/1.1 401") && head.contains("connection: close"), "{head}");

    // The second app has never heard of `Expect`.
    for go_ahead in ["HTTP/1.1 100 Continue\r\n\r\n", ""] {
        let mut caller = Wire::send(hops.front.gateway, request).await;
        let (mut connection, _) = app.next().await;
        connection.write(go_ahead).await;
        assert!(caller.read_head().await.starts_with("HTTP/1.1 100"));
        caller.write("hello").await;
        assert_eq!(connection.read_through("hello").await, "hello");
        connection.write("HTTP/1.1 201 Created\r\nContent-Length: 0\r\nConnection: close\r\n\r\n").await;
        assert!(caller.read_head().await.starts_with("HTTP/1.1 201"));
    }
}

#[tokio::test]
async fn an_early_refusal_reaches_a_caller_that_is_still_uploading() {
    let (hops, mut app) = TwoHops::by_hand("").await;
    for _ in 0..5 {
        let mut caller =
            Wire::send(hops.front.gateway, "PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: 8000000\r\n\r\n")
                .await;
        let refusal = app.answer("HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
        tokio::join!(caller.write(vec![0; 8_000_000]), refusal);
        assert!(caller.read_head().await.starts_with("HTTP/1.1 413"));
    }
}

#[tokio::test]
async fn a_reply_that_is_cut_off_never_looks_complete() {
    let (hops, mut app) = TwoHops::by_hand("").await;
    for start in ["Content-Length: 99\r\n\r\npart", "Transfer-Encoding: chunked\r\n\r\n4\r\npart\r\n"] {
        let mut begin = async || {
            let (mut connection, _) = app.next().await;
            connection.write(format!("HTTP/1.1 200 OK\r\n{start}")).await;
            connection
        };
        for is_http2 in [false, true] {
            let (reply, connection) = tokio::join!(hops.front.get("/").http2(is_http2).open(), begin());
            let mut reply = reply.unwrap();
            read_through(reply.body_mut(), "part").await;
            drop(connection);
            assert!(Answer::read(reply).await.is_err());
        }
        let mut old_caller = Wire::send(hops.front.gateway, "GET / HTTP/1.0\r\n\r\n").await;
        let connection = begin().await;
        old_caller.read_through("part").await;
        drop(connection);
        assert!(old_caller.read_to_end().await.is_err(), "only a reset tells HTTP/1.0");
    }
}

#[tokio::test]
async fn the_app_sees_a_caller_break_off() {
    let (hops, mut app) = TwoHops::by_hand("").await;
    let upload = "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n4\r\npart\r\n";
    let mut caller = Wire::send(hops.front.gateway, upload).await;
    let (mut connection, _) = app.next().await;
    connection.read_through("part\r\n").await;
    caller.0.shutdown().await.unwrap();
    assert_eq!(connection.read_to_end().await.unwrap_or_default(), "", "no last chunk");

    for reply_so_far in ["", "HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\npart"] {
        let caller = Wire::send(hops.front.gateway, "GET / HTTP/1.1\r\nHost: a\r\n\r\n").await;
        let (mut connection, _) = app.next().await;
        connection.write(reply_so_far).await;
        drop(caller);
        assert_eq!(connection.read_to_end().await.unwrap_or_default(), "");
    }
}

#[tokio::test]
async fn an_http2_upload_that_is_reset_does_not_look_complete() {
    let (hops, mut app) = TwoHops::by_hand("").await;
    for reason in [h2::Reason::CANCEL, h2::Reason::NO_ERROR] {
        let (mut sender, connection) =
            h2::client::handshake(TcpStream::connect(hops.front.gateway).await.unwrap()).await.unwrap();
        tokio::spawn(connection);
        let (_reply, mut upload) =
            sender.send_request(http::Request::post("http://shop/").body(()).unwrap(), false).unwrap();
        upload.send_data("part".into(), false).unwrap();
        let (mut connection, _) = app.next().await;
        connection.read_through("part\r\n").await;
        upload.send_reset(reason);
        assert_eq!(connection.read_to_end().await.unwrap_or_default(), "", "no last chunk");
    }
}

#[tokio::test]
async fn a_websocket_closes_in_order_or_breaks_as_its_far_end_did() {
    let (mut hops, _app) = TwoHops::start("").await;
    let mut socket = websocket(&hops.front, "k").await;
    socket.close(None).await.unwrap();
    assert!(soon("the close", socket.next()).await.unwrap().unwrap().is_close());

    let mut socket = websocket(&hops.front, "k").await;
    hops.owner.kill().await;
    assert!(soon("the break", socket.next()).await.unwrap().is_err());
}

#[tokio::test]
async fn when_a_key_moves_its_endless_streams_close_and_the_rest_go_on() {
    // With n3 in the ring, the first key passes from n2 to n3, and the second stays.
    let (moving, staying) = ("alice", "a");
    let mut cluster = Cluster::of(2).await;
    let mut open = Vec::new();
    for node in &cluster.nodes {
        let stream = async |path, key| node.get(path).key(key).open().await.unwrap();
        let replies = [
            stream("/events", moving).await,
            stream("/events", staying).await,
            stream("/download", moving).await,
            node.post("/events").key(moving).open().await.unwrap(),
        ];
        open.push((replies, websocket(node, moving).await, websocket(node, staying).await));
    }

    cluster.add(App::start().await).await;
    let mut surviving = Vec::new();
    for ([moved_events, kept_events, download, posted], mut moved_socket, mut kept_socket) in open {
        assert!(Answer::read(moved_events).await.is_err());
        assert!(is_told_to_reconnect(&mut moved_socket).await);
        assert!(echoes(&mut kept_socket).await);
        surviving.extend([kept_events, download, posted]);
    }
    cluster.apps.iter().for_each(App::release);
    for reply in surviving {
        assert!(Answer::read(reply).await.unwrap().text().ends_with("data: last\n\n"));
    }
    assert_eq!(cluster.nodes[0].get("/events").key(moving).await.owner(), "n3");
}
