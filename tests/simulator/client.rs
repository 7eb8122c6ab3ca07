//! The HTTP client of the callers and the apps, and the checks that apply to every call.

use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use serde_json::Value;

use crate::cluster::cluster;
use crate::host::{API_PORT, GATEWAY_PORT, Host};
use crate::runtime::net::TcpStream;
use crate::runtime::{select, timeout};
use crate::trace::{self, BOUNDED, Milestone, NO_BUG, check};
use crate::world::{Machine, now, random, wait};

const CONNECT_TIMEOUT: Duration = Duration::from_millis(900);
/// Every call must be answered within this time, which exceeds a node's longest wait plus the longest fault.
const MAX_WAIT: Duration = Duration::from_secs(60);
/// A call that must be served has been starved if it takes longer than this.
pub const MAX_PROMPT_WAIT: Duration = Duration::from_secs(3);

/// Every call through a healthy node that begins in this span of time must succeed promptly.
pub struct Guarantee {
    pub promise: &'static str,
    pub milestone: Milestone,
    pub from: Duration,
    pub until: Duration,
    pub sick: Vec<Machine>,
}

thread_local! {
    pub static GUARANTEE: RefCell<Option<Guarantee>> = const { RefCell::new(None) };
}

pub struct Call {
    host: Rc<Host>,
    port: u16,
    request: http::request::Builder,
    body: Bytes,
    hangs_up_after: Option<Duration>,
}

#[derive(Default)]
pub struct Answer {
    /// The status, or 0 if no reply began.
    pub status: u16,
    pub headers: http::HeaderMap,
    /// The body, if all of it arrived.
    pub body: Option<Bytes>,
    /// The body as JSON, or `Null`.
    pub json: Value,
    has_connected: bool,
    pub has_hung_up: bool,
    description: String,
    entry: Machine,
    began: Duration,
    took: Duration,
}

impl Call {
    pub fn api(host: &Rc<Host>, method: &str, target: &str) -> Self {
        Self::new(host, API_PORT, method, target)
    }

    /// A caller's POST through any gateway. In some runs, some of these callers hang up early.
    pub fn post(target: &str) -> Self {
        let hangs_up_after = random::chance(cluster().plan.hang_ups).then(|| random::seconds(0.0001..=0.5));
        Self { hangs_up_after, ..Self::new(&cluster().any_host(), GATEWAY_PORT, "POST", target) }
    }

    pub fn new(host: &Rc<Host>, port: u16, method: &str, target: &str) -> Self {
        let request = Request::builder().method(method).uri(target).header("Host", "localhost");
        Self { host: host.clone(), port, request, body: Bytes::new(), hangs_up_after: None }
    }

    pub fn method(self, method: &str) -> Self {
        Self { request: self.request.method(method), ..self }
    }

    pub fn header(self, name: &str, value: impl ToString) -> Self {
        Self { request: self.request.header(name, value.to_string()), ..self }
    }

    pub fn body(self, body: impl ToString) -> Self {
        Self { body: body.to_string().into(), ..self }
    }

    pub async fn send(self) -> Answer {
        let request = self.request.body(Full::new(self.body)).expect("the request is valid");
        let description = format!("{} {} through {}", request.method(), request.uri(), self.host.name);
        let mut answer = Answer { description, entry: self.host.machine, began: now(), ..Answer::default() };
        if let Ok(Ok(socket)) =
            timeout(CONNECT_TIMEOUT, TcpStream::connect(self.host.address(self.port))).await
        {
            answer.has_connected = true;
            let process = self.host.process();
            // A machine that has lost power never closes the connection, so the caller gives up, as keepalives would.
            let lost = async {
                while process.is_some_and(|process| process.is_alive()) {
                    wait(Duration::from_secs(1)).await;
                }
            };
            let limit = self.hangs_up_after.unwrap_or(MAX_WAIT);
            let exchange = async {
                select! { biased; () = exchange(socket, request, &mut answer) => {}, () = lost => {} }
            };
            answer.has_hung_up = timeout(limit, exchange).await.is_err();
            answer.took = now() - answer.began;
            check!(BOUNDED, !answer.has_hung_up || limit < MAX_WAIT, "{answer}");
        }
        trace::record(answer.status);
        trace::detail(&answer);
        check!(NO_BUG, answer.code() != "internal_error", "{answer}");
        answer
    }
}

/// Sends the request, and writes to `answer` as much of the reply as arrives.
async fn exchange(socket: TcpStream, request: Request<Full<Bytes>>, answer: &mut Answer) {
    let Ok((mut sender, connection)) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await
    else {
        return;
    };
    let reading = async move {
        let Ok((head, body)) = sender.send_request(request).await.map(Response::into_parts) else { return };
        (answer.status, answer.headers) = (head.status.as_u16(), head.headers);
        answer.body = body.collect().await.ok().map(|body| body.to_bytes());
        answer.json =
            answer.body.as_ref().and_then(|body| serde_json::from_slice(body).ok()).unwrap_or_default();
    };
    let _ = tokio::join!(reading, connection);
}

impl Answer {
    /// Whether the whole reply arrived, with this status.
    pub fn is(&self, status: u16) -> bool {
        self.status == status && self.body.is_some()
    }

    /// The code of Ringway's own error, or an empty string.
    pub fn code(&self) -> &str {
        self.json["code"].as_str().unwrap_or_default()
    }

    pub fn was_not_sent(&self) -> bool {
        !self.has_connected || self.json["outcome"] == "not_sent"
    }

    /// Checks that the call got one of `statuses` promptly, if a [`Guarantee`] covers it. Returns whether it got one.
    pub fn expect_service(&self, statuses: &[u16]) -> bool {
        let is_served = statuses.iter().any(|status| self.is(*status));
        GUARANTEE.with_borrow(|guarantee| {
            let Some(Guarantee { promise, milestone, from, until, sick }) = guarantee else { return };
            if (*from..*until).contains(&self.began) && !sick.contains(&self.entry) && !self.has_hung_up {
                check!(promise, is_served && self.took < MAX_PROMPT_WAIT, "{self}");
                trace::reach(*milestone);
            }
        });
        is_served
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}, sent at {:.6} s and ended after {:.3?}, ",
            self.description,
            self.began.as_secs_f64(),
            self.took
        )?;
        match &self.body {
            _ if !self.has_connected => write!(f, "could not connect"),
            _ if self.status == 0 => write!(f, "got no reply"),
            None => write!(f, "got {} and a part of its body", self.status),
            Some(body) => write!(f, "got {} {:.400}", self.status, String::from_utf8_lossy(body).trim()),
        }
    }
}
