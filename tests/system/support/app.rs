//! An app that records what it saw, and does what a request's path asks of it.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU16, AtomicUsize};
use std::sync::{Arc, Mutex};

use axum::body::Body;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{SinkExt, StreamExt, stream};
use http::request::Parts;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, UnixListener};
use tokio::sync::{mpsc, watch};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_util::sync::CancellationToken;

use super::http::Wire;
use super::soon;

/// For [`App::set_health`].
pub const NO_ANSWER: u16 = 0;

/// | path | reply |
/// | --- | --- |
/// | `/echo` | the request's body and trailers, as they stream |
/// | `/events`, `/download` | one piece at once, and the last on [`App::release`] |
/// | `/endless` | as many bytes as are read |
/// | `/hold` | begins on [`App::release`] |
/// | `/status/503` | that status |
/// | `/ws` | a WebSocket that echoes |
/// | `/healthz` | [`App::set_health`], and is not recorded |
/// | any other | [`App::set_status`], with the request's body once all of it has come |
pub struct App {
    url: String,
    state: Arc<State>,
    running: CancellationToken,
    /// Keeps the port this app's own while it is dead.
    reservation: Option<TcpSocket>,
}

type Script = Arc<dyn Fn(Seen) -> BoxFuture<'static, (u16, String)> + Send + Sync>;

/// A request, for [`App::play`].
#[derive(Clone, Debug)]
pub struct Seen {
    pub head: Parts,
    pub body: String,
}

impl Seen {
    pub fn path(&self) -> &str {
        self.head.uri.path()
    }

    pub fn header(&self, name: &str) -> &str {
        self.head.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

struct State {
    seen: Mutex<Vec<Parts>>,
    open_connections: AtomicUsize,
    health: AtomicU16,
    health_checks: AtomicUsize,
    status: AtomicU16,
    is_released: watch::Sender<bool>,
    script: Mutex<Option<Script>>,
}

impl App {
    pub async fn start() -> Self {
        let reservation = bind(([127, 0, 0, 1], 0).into());
        let mut app = Self::at(format!("http://{}", reservation.local_addr().unwrap()));
        app.reservation = Some(reservation);
        app.revive();
        app
    }

    pub fn on_unix_socket(path: &std::path::Path) -> Self {
        let (app, listener) =
            (Self::at(format!("unix:{}", path.display())), UnixListener::bind(path).unwrap());
        let (state, running) = (app.state.clone(), app.running.clone());
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(serve(socket, state.clone(), running.clone()));
            }
        });
        app
    }

    /// An app that the test plays itself, byte by byte.
    pub async fn by_hand() -> (Self, Requests) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (app, (sender, requests)) =
            (Self::at(format!("http://{}", listener.local_addr().unwrap())), mpsc::channel(16));
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                // A health check connects and says nothing.
                if socket.peek(&mut [0]).await.is_ok_and(|count| count > 0)
                    && sender.send(Wire(socket)).await.is_err()
                {
                    break;
                }
            }
        });
        (app, Requests(requests))
    }

    fn at(url: String) -> Self {
        let state = State {
            seen: Mutex::default(),
            open_connections: 0.into(),
            health: 200.into(),
            health_checks: 0.into(),
            status: 200.into(),
            is_released: watch::Sender::new(false),
            script: Mutex::default(),
        };
        Self { url, state: state.into(), running: CancellationToken::new(), reservation: None }
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Drops every connection, and refuses new ones.
    pub async fn kill(&self) {
        self.running.cancel();
        super::until("the app is dead", async || self.open_connections() == 0).await;
    }

    pub fn revive(&mut self) {
        self.running = CancellationToken::new();
        let listener = bind(self.reservation.as_ref().unwrap().local_addr().unwrap()).listen(1024).unwrap();
        let (state, running) = (self.state.clone(), self.running.clone());
        tokio::spawn(async move {
            while let Some(Ok((socket, _))) = running.run_until_cancelled(listener.accept()).await {
                socket.set_nodelay(true).unwrap();
                tokio::spawn(serve(socket, state.clone(), running.clone()));
            }
        });
    }

    /// Has `script` answer every path that is not in the table. Like a real app, it goes on if the caller hangs up.
    pub fn play<F: Future<Output = (u16, String)> + Send + 'static>(
        &self,
        script: impl Fn(Seen) -> F + Send + Sync + 'static,
    ) {
        *self.state.script.lock().unwrap() = Some(Arc::new(move |seen| Box::pin(script(seen))));
    }

    pub fn release(&self) {
        self.state.is_released.send_replace(true);
    }

    pub fn set_health(&self, status: u16) {
        self.state.health.store(status, SeqCst);
    }

    pub fn set_status(&self, status: u16) {
        self.state.status.store(status, SeqCst);
    }

    pub fn seen(&self) -> Vec<Parts> {
        self.state.seen.lock().unwrap().clone()
    }

    pub fn last_seen(&self) -> Parts {
        self.seen().pop().expect("the app saw no request")
    }

    pub async fn await_requests(&self, count: usize) {
        super::until(&format!("the app has seen {count} requests"), async || self.seen().len() >= count)
            .await;
    }

    pub fn health_checks(&self) -> usize {
        self.state.health_checks.load(SeqCst)
    }

    pub fn open_connections(&self) -> usize {
        self.state.open_connections.load(SeqCst)
    }
}

/// The connections on which requests reached an [`App::by_hand`].
pub struct Requests(mpsc::Receiver<Wire>);

impl Requests {
    /// The next connection, and the head of its first request.
    pub async fn next(&mut self) -> (Wire, String) {
        let mut wire = soon("a request to the app", self.0.recv()).await.unwrap();
        let head = wire.read_head().await;
        (wire, head)
    }

    /// Answers the next request with these bytes, and closes the connection.
    pub async fn answer(&mut self, reply: impl AsRef<[u8]>) -> String {
        let (mut wire, head) = self.next().await;
        wire.write(reply).await;
        head
    }
}

fn bind(address: SocketAddr) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    // Set late on the first socket, so that the system does not hand it a port that another app holds.
    if address.port() != 0 {
        socket.set_reuseport(true).unwrap();
    }
    socket.bind(address).unwrap();
    socket.set_reuseport(true).unwrap();
    socket
}

async fn serve(
    socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    state: Arc<State>,
    running: CancellationToken,
) {
    let service = service_fn(|request| respond(state.clone(), request));
    let http = auto::Builder::new(TokioExecutor::new());
    state.open_connections.fetch_add(1, SeqCst);
    running.run_until_cancelled(http.serve_connection_with_upgrades(TokioIo::new(socket), service)).await;
    state.open_connections.fetch_sub(1, SeqCst);
}

async fn respond(state: Arc<State>, mut request: Request<Incoming>) -> hyper::Result<Response<Body>> {
    let upgrade = hyper::upgrade::on(&mut request);
    let (head, body) = request.into_parts();
    let (path, reply) = (head.uri.path(), Response::builder());
    if path == "/healthz" {
        state.health_checks.fetch_add(1, SeqCst);
    } else {
        state.seen.lock().unwrap().push(head.clone());
    }
    let mut is_released = state.is_released.subscribe();
    let released = async move { drop(is_released.wait_for(|is_released| *is_released).await) };
    let script = state.script.lock().unwrap().clone();
    let reply = match path {
        "/healthz" if state.health.load(SeqCst) == NO_ANSWER => std::future::pending().await,
        "/healthz" => reply.status(state.health.load(SeqCst)).body(Body::empty()),
        "/echo" => {
            let echoed = ["trailer", "content-type"]
                .into_iter()
                .filter_map(|name| Some((name, head.headers.get(name)?)));
            echoed.fold(reply, |reply, (name, value)| reply.header(name, value)).body(Body::new(body))
        }
        "/events" | "/download" => {
            let pieces =
                stream::iter(["data: first\n\n"]).chain(stream::once(released).map(|()| "data: last\n\n"));
            let kind = if path == "/events" { "text/event-stream" } else { "text/plain" };
            reply.header("content-type", kind).body(Body::from_stream(pieces.map(Ok::<_, Infallible>)))
        }
        "/endless" => {
            reply.body(Body::from_stream(stream::repeat(Ok::<_, Infallible>(Bytes::from(vec![0; 65_536])))))
        }
        "/hold" => {
            released.await;
            reply.body(Body::empty())
        }
        "/ws" => {
            tokio::spawn(async {
                let mut socket = WebSocketStream::from_raw_socket(
                    TokioIo::new(upgrade.await.unwrap()),
                    Role::Server,
                    None,
                )
                .await;
                while let Some(Ok(message)) = socket.next().await
                    && (message.is_close() || socket.send(message).await.is_ok())
                {}
            });
            let accept = derive_accept_key(head.headers["sec-websocket-key"].as_bytes());
            let reply = reply.status(101).header("connection", "upgrade").header("upgrade", "websocket");
            reply.header("sec-websocket-accept", accept).body(Body::empty())
        }
        _ if let Some(script) = script => {
            let body = String::from_utf8_lossy(&body.collect().await?.to_bytes()).into();
            let (status, text) = tokio::spawn(script(Seen { head, body })).await.unwrap();
            reply.status(status).body(text.into())
        }
        _ => {
            let status = path
                .strip_prefix("/status/")
                .map_or(state.status.load(SeqCst), |status| status.parse().unwrap());
            reply.status(status).body(body.collect().await?.to_bytes().into())
        }
    };
    Ok(reply.unwrap())
}
