//! A client's link to a replica. Any number of asks share it, and are answered in any order.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use futures_util::{FutureExt, StreamExt, TryStreamExt, future, stream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::codec::{Framed, LengthDelimitedCodec};
use tokio_util::task::AbortOnDropHandle;

use crate::peer::{Stream, write_frame};
use crate::store::raft::serve::IDLE_TIMEOUT;
use crate::store::raft::wire::{ClientRequest, ClientResponse, Kind, MAX_FRAME_SIZE, RaftRequest};
use crate::store::{Context, decode, encode};

/// Asks that one line has a replica work on at once. Most of them only wait for news.
const MAX_OPEN_ASKS: usize = 65_536;

type PendingRequest = (ClientRequest, oneshot::Sender<ClientResponse>);

/// Dropping it fails every ask that is open on it.
pub struct Connection {
    questions: mpsc::UnboundedSender<PendingRequest>,
    _carrier: AbortOnDropHandle<io::Result<()>>,
}

impl Connection {
    pub fn open(context: Arc<Context>, name: String) -> Self {
        let (questions, queue) = mpsc::unbounded_channel();
        Self { questions, _carrier: AbortOnDropHandle::new(tokio::spawn(carry(context, name, queue))) }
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
    context: Arc<Context>,
    name: String,
    mut queue: mpsc::UnboundedReceiver<PendingRequest>,
) -> io::Result<()> {
    let mut link = context.connect(&name).await?;
    write_frame(
        &mut link,
        &RaftRequest { store: context.store_id(), replica: 0, kind: Some(Kind::Line(true)) },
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

impl Context {
    pub async fn serve_client(&self, link: Stream) -> io::Result<()> {
        let (output, input) = framed(link).split();
        let asks = stream::try_unfold(input, |mut input| async {
            let frame = timeout(IDLE_TIMEOUT, input.try_next()).await??;
            io::Result::Ok(Some((
                decode::<(usize, ClientRequest)>(&frame.ok_or(io::ErrorKind::UnexpectedEof)?)?,
                input,
            )))
        });
        let answers = asks.map_ok(|(number, ask)| async move { Ok(encode(&(number, self.tell(ask).await))) });
        answers.try_buffer_unordered(MAX_OPEN_ASKS).boxed().forward(output).boxed().await
    }
}

fn framed(link: Stream) -> Framed<Stream, LengthDelimitedCodec> {
    LengthDelimitedCodec::builder().max_frame_length(MAX_FRAME_SIZE as usize).new_framed(link)
}
