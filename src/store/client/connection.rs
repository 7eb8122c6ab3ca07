//! A client's RPC connection to a replica. Concurrent requests share the connection, and responses arrive in any order.

use std::io;
use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, TryStreamExt, future, stream};
use tokio::sync::{mpsc, oneshot};

use crate::peer::{framed, write_frame};
use crate::runtime::{self, AbortOnDropHandle, HashMap, select};
use crate::store::peers::Peers;
use crate::store::raft::wire::{ClientRequest, ClientResponse, Kind, MAX_FRAME_SIZE, RaftRequest};
use crate::store::{decode, encode};

type PendingRequest = (ClientRequest, oneshot::Sender<ClientResponse>);

/// Dropping a connection fails every request that is in flight on it.
pub struct Connection {
    requests: mpsc::UnboundedSender<PendingRequest>,
    _task: AbortOnDropHandle<io::Result<()>>,
}

impl Connection {
    pub fn open(peers: Arc<Peers>, name: String) -> Self {
        let (requests, queue) = mpsc::unbounded_channel();
        Self { requests, _task: AbortOnDropHandle::new(runtime::spawn(run_connection(peers, name, queue))) }
    }

    pub fn is_broken(&self) -> bool {
        self.requests.is_closed()
    }

    pub fn send(&self, request: ClientRequest) -> oneshot::Receiver<ClientResponse> {
        let (respond_to, response) = oneshot::channel();
        // If the connection is broken, `respond_to` is dropped here and the receiver gets an error.
        let _ = self.requests.send((request, respond_to));
        response
    }
}

/// Connects to the member `name`, and then sends requests and routes responses until the link fails. Each request gets
/// a number, which its response repeats.
async fn run_connection(
    peers: Arc<Peers>,
    name: String,
    mut queue: mpsc::UnboundedReceiver<PendingRequest>,
) -> io::Result<()> {
    let mut link = peers.connect(&name).await?;
    write_frame(
        &mut link,
        &RaftRequest { store: peers.store_id(), replica: 0, kind: Some(Kind::ClientConnection(true)) },
    )
    .await?;
    let (output, input) = framed(link, MAX_FRAME_SIZE).split();
    let in_flight = Mutex::new(HashMap::default());
    let in_flight = || in_flight.lock().expect("no holder panics");
    let requests =
        stream::poll_fn(|cx| queue.poll_recv(cx)).enumerate().map(|(number, (request, respond_to))| {
            in_flight().insert(number, respond_to);
            Ok(encode(&(number, request)))
        });
    let responses = input.try_for_each(|frame| {
        future::ready(decode(&frame).map(|(number, response): (usize, ClientResponse)| {
            if let Some(respond_to) = in_flight().remove(&number) {
                let _ = respond_to.send(response);
            }
        }))
    });
    select! {
        ended = requests.forward(output) => ended,
        ended = responses => ended,
    }
}
