//! A caller: polite through hyper, or byte by byte.

use std::convert::Infallible;
use std::net::SocketAddr;

use axum::body::Body;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, stream};
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use super::soon;

/// A request on a connection of its own. Awaiting it gives the whole reply.
pub struct Call {
    to: SocketAddr,
    request: Request<Body>,
    is_http2: bool,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
}

pub fn get(to: SocketAddr, target: &str) -> Call {
    let request = Request::get(target).header("host", to.to_string()).body(Body::empty()).unwrap();
    Call { to, request, is_http2: false }
}

impl Call {
    pub fn method(mut self, method: &str) -> Self {
        *self.request.method_mut() = method.parse().unwrap();
        self
    }

    pub fn header(mut self, name: &'static str, value: impl AsRef<[u8]>) -> Self {
        if name == "host" {
            self.request.headers_mut().remove(name);
        }
        self.request.headers_mut().append(name, HeaderValue::from_bytes(value.as_ref()).unwrap());
        self
    }

    pub fn key(self, key: &str) -> Self {
        self.header("ringway-key", key)
    }

    pub fn body(mut self, body: impl Into<Body>) -> Self {
        *self.request.body_mut() = body.into();
        self
    }

    pub fn http2(self, is_http2: bool) -> Self {
        Self { is_http2, ..self }
    }

    /// `None` if the node is dead, or takes longer than this.
    pub async fn within(self, patience: std::time::Duration) -> Option<Answer> {
        let exchange = async {
            let socket = TcpStream::connect(self.to).await.ok()?;
            Answer::read(self.open_over(socket).await.ok()?).await.ok()
        };
        tokio::time::timeout(patience, exchange).await.ok()?
    }

    /// The reply as soon as it begins.
    pub async fn open(self) -> hyper::Result<Response<Incoming>> {
        let socket = TcpStream::connect(self.to).await.unwrap();
        self.open_over(socket).await
    }

    pub async fn open_over(
        mut self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> hyper::Result<Response<Incoming>> {
        if self.is_http2 {
            let host = self.request.headers_mut().remove("host").unwrap();
            *self.request.uri_mut() =
                format!("http://{}{}", host.to_str().unwrap(), self.request.uri()).parse().unwrap();
            let (mut sender, connection) =
                http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            return soon("a reply", sender.send_request(self.request)).await;
        }
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        soon("a reply", sender.send_request(self.request)).await
    }
}

impl IntoFuture for Call {
    type Output = Answer;
    type IntoFuture = BoxFuture<'static, Answer>;

    fn into_future(self) -> Self::IntoFuture {
        async { Answer::read(self.open().await.unwrap()).await.unwrap() }.boxed()
    }
}

impl Answer {
    pub async fn read(reply: Response<Incoming>) -> hyper::Result<Self> {
        let (head, body) = reply.into_parts();
        let body = soon("the end of a reply", body.collect()).await?;
        let trailers = body.trailers().cloned().unwrap_or_default();
        Ok(Self { status: head.status.as_u16(), headers: head.headers, body: body.to_bytes(), trailers })
    }

    #[track_caller]
    pub fn expect(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{self:?}");
        self
    }

    /// Checks that Ringway made this reply, and returns its body.
    #[track_caller]
    pub fn problem(self, status: u16, code: &str) -> Value {
        let answer = self.expect(status);
        assert_eq!(answer.headers["content-type"], "application/problem+json");
        assert!(answer.header("proxy-status").starts_with("ringway; error="));
        let problem = answer.json();
        assert_eq!((&problem["status"], &problem["code"]), (&status.into(), &code.into()), "{problem}");
        problem
    }

    /// The node whose app answered, with success.
    #[track_caller]
    pub fn owner(self) -> String {
        self.expect(200).header("ringway-owner").into()
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

/// A body that is written as the test goes. It ends when the sender is dropped.
pub fn piped_body() -> (mpsc::UnboundedSender<Frame<Bytes>>, Body) {
    let (sender, mut frames) = mpsc::unbounded_channel();
    let frames = stream::poll_fn(move |cx| frames.poll_recv(cx).map(|frame| frame.map(Ok::<_, Infallible>)));
    (sender, Body::new(StreamBody::new(frames)))
}

/// Reads a streaming body until `text` has come, and returns all that came.
pub async fn read_through(body: &mut Incoming, text: &str) -> String {
    let mut seen = String::new();
    while !seen.contains(text) {
        let frame = soon(text, body.frame()).await.expect("the body ended").unwrap();
        seen += &String::from_utf8_lossy(frame.data_ref().unwrap());
    }
    seen
}

/// One end of a connection, with no HTTP library in between.
pub struct Wire(pub TcpStream);

impl Wire {
    pub async fn send(to: SocketAddr, bytes: impl AsRef<[u8]>) -> Self {
        let mut wire = Self(TcpStream::connect(to).await.unwrap());
        wire.write(bytes).await;
        wire
    }

    pub async fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.write_all(bytes.as_ref()).await.unwrap();
    }

    /// Reads up to the end of `text`, or of the connection.
    pub async fn read_through(&mut self, text: &str) -> String {
        let mut seen = Vec::new();
        while !seen.ends_with(text.as_bytes())
            && let Ok(byte) = soon(text, self.0.read_u8()).await
        {
            seen.push(byte);
        }
        String::from_utf8_lossy(&seen).into()
    }

    pub async fn read_head(&mut self) -> String {
        self.read_through("\r\n\r\n").await
    }

    /// An error if the connection ends in a reset.
    pub async fn read_to_end(&mut self) -> std::io::Result<String> {
        let mut seen = Vec::new();
        soon("the end of a connection", self.0.read_to_end(&mut seen)).await?;
        Ok(String::from_utf8_lossy(&seen).into())
    }
}
