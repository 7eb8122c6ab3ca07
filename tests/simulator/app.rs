//! The model of the app beside each node. It has no lock and no memory, and passes each request to a workload.

use std::cell::Cell;
use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use crate::cluster::cluster;
use crate::host::{APP_PORT, Host};
use crate::runtime::net::TcpListener;
use crate::world::{self, Process, random, wait};
use crate::{runtime, trace};

pub type Reply = Response<UnsyncBoxBody<Bytes, io::Error>>;

#[derive(Default)]
pub struct App {
    process: Cell<Option<Process>>,
    /// Whether a fault is keeping the app from starting.
    pub is_kept_down: Cell<bool>,
    pub is_hung: Cell<bool>,
    /// The most that each request takes, on top of the usual time.
    pub delay: Cell<Duration>,
    /// A status with which the app fails the requests and batches of a third of the keys.
    pub failure_status: Cell<Option<u16>>,
}

/// One request that an app has received in full.
pub struct Visit {
    pub host: Rc<Host>,
    /// The first segment of the path, not counting `/internal`.
    pub route: String,
    /// The rest of the path.
    pub subject: String,
    pub headers: http::HeaderMap,
    pub body: Bytes,
    /// Whether the node may have frozen between deciding to send this request and sending it.
    pub may_be_late: bool,
    /// Cancelled when the node closes the request's connection, or the app has replied or died.
    pub closed: CancellationToken,
}

impl App {
    pub fn start_if_due(&self, host: &Rc<Host>) {
        if !self.is_kept_down.get() && self.process().is_none() {
            let process = Process::start(host.machine, &format!("{}'s app", host.name));
            self.process.set(Some(process));
            process.start_thread("main").spawn(serve(host.clone()));
        }
    }

    pub fn process(&self) -> Option<Process> {
        self.process.get().filter(|process| process.is_alive())
    }

    pub fn kill(&self) {
        self.process.take().into_iter().for_each(Process::kill);
    }

    /// Takes as long as the app needs for one request.
    pub async fn work(&self) {
        wait(random::seconds(0.0001..=0.05) + self.delay.get().mul_f64(runtime::random())).await;
        while self.is_hung.get() {
            wait(Duration::from_millis(100)).await;
        }
    }

    /// The status with which a fault makes the app fail this key.
    pub fn fails(&self, key: &str) -> Option<u16> {
        self.failure_status.get().filter(|_| key.bytes().map(usize::from).sum::<usize>() % 3 == 0)
    }
}

async fn serve(host: Rc<Host>) {
    let Ok(listener) = TcpListener::bind(host.address(APP_PORT)) else { return };
    while let Ok((socket, _)) = listener.accept().await {
        let host = host.clone();
        let service = service_fn(move |request| receive(host.clone(), request));
        world::spawn(async {
            let _ = hyper::server::conn::http1::Builder::new()
                .serve_connection(TokioIo::new(socket), service)
                .await;
        });
    }
}

async fn receive(host: Rc<Host>, request: Request<Incoming>) -> Result<Reply, Infallible> {
    let may_be_late = host.has_just_thawed();
    let (head, body) = request.into_parts();
    let Ok(body) = body.collect().await else { return Ok(reply(400, "")) };
    let path = head.uri.path().trim_start_matches("/internal").trim_start_matches('/');
    let (route, subject) = path.split_once('/').unwrap_or((path, ""));
    if matches!(route, "healthz" | "*") {
        host.app.work().await;
        return Ok(reply(200, ""));
    }
    let closed = CancellationToken::new();
    let _closes_when_dropped = closed.clone().drop_guard();
    let (route, subject) = (route.into(), subject.into());
    let visit =
        Visit { host, route, subject, headers: head.headers, body: body.to_bytes(), may_be_late, closed };
    trace::detail(format_args!(
        "/{path} with the fence {}: {:.600}",
        visit.fence(),
        String::from_utf8_lossy(&visit.body)
    ));
    // The work goes on if the node closes the connection, as in most frameworks.
    Ok(runtime::spawn(cluster().workloads.serve(visit)).await.unwrap_or_else(|_| reply(500, "")))
}

impl Visit {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    pub fn fence(&self) -> u64 {
        self.header("Ringway-Fence").parse().unwrap_or(0)
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}

pub fn reply(status: u16, body: impl ToString) -> Reply {
    let body = Full::new(body.to_string().into()).map_err(|never| match never {}).boxed_unsync();
    // Without this header hyper would add the real date, which would reach the store in a stored reply.
    Response::builder()
        .status(status)
        .header("Date", "Fri, 01 Jan 2027 00:00:00 GMT")
        .body(body)
        .expect("the status is valid")
}

/// A 200 whose connection breaks after `start`. The reply does not state its length.
pub fn cut_off_reply(start: Bytes) -> Reply {
    let end = async {
        runtime::sleep(Duration::from_millis(2)).await;
        Err(io::ErrorKind::BrokenPipe.into())
    };
    Response::new(
        StreamBody::new(stream::iter([Ok(Frame::data(start))]).chain(stream::once(end))).boxed_unsync(),
    )
}
