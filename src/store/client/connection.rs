//! A client's link to a replica. Any number of asks share it, and are answered in any order.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, TryStreamExt, future, stream};
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use crate::peer::write_frame;
use crate::store::peers::Peers;
use crate::store::raft::wire::{ClientRequest, ClientResponse, Kind, RaftRequest, framed};
use crate::store::{decode, encode};

type PendingRequest = (ClientRequest, oneshot::Sender<ClientResponse>);

/// Dropping it fails every ask that is open on it.
pub struct Connection {
    questions: mpsc::UnboundedSender<PendingRequest>,
    _carrier: AbortOnDropHandle<io::Result<()>>,
}

impl Connection {
    pub fn open(peers: Arc<Peers>, name: String) -> Self {
        let (questions, queue) = mpsc::unbounded_channel();
        Self { questions, _carrier: AbortOnDropHandle::new(tokio::spawn(carry(peers, name, queue))) }
    }

    pub fn is_broken(&self) -> bool {
        self.questions.is_closed()
    }

    pub fn ask(&self, ask: ClientRequest) -> oneshot::Receiver<ClientResponse> {
        let (tell, response) = oneshot::channel();
        // On a broken line the receiver fails.
        let _ = self.questions.send((ask, tell));
        response
    }
}

async fn carry(
    peers: Arc<Peers>,
    name: String,
    mut queue: mpsc::UnboundedReceiver<PendingRequest>,
) -> io::Result<()> {
    let mut link = peers.connect(&name).await?;
    write_frame(
        &mut link,
        &RaftRequest { store: peers.store_id(), replica: 0, kind: Some(Kind::Line(true)) },
    )
    .await?;
    let ((output, input), open) = (framed(link).split(), Mutex::new(HashMap::new()));
    let open = || open.lock().expect("no holder panics");
    let asks = stream::poll_fn(|cx| queue.poll_recv(cx)).enumerate().map(|(number, (ask, tell))| {
        open().insert(number, tell);
        Ok(encode(&(number, ask)))
    });
    let answers = input.try_for_each(|frame| {
        future::ready(decode(&frame).map(|(number, response): (usize, ClientResponse)| {
            if let Some(tell) = open().remove(&number) {
                let _ = tell.send(response);
            }
        }))
    });
    tokio::select! {
        ended = asks.forward(output) => ended,
        ended = answers => ended,
    }
}
