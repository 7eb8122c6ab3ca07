//! Answers the calls that arrive over a store link.

use std::io::{self, BufReader, Seek, Write};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use openraft::raft::{AppendEntriesRequest, AppendError, TransferLeaderRequest, VoteRequest, VoteResponse};
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf};
use tokio::time::timeout;

use super::chunks;
use super::chunks::{Chunk, ChunkChecksum};
use super::current::CurrentReplica;
use super::network::REPLY_TIMEOUT;
use super::records::{EntryRecord, LogId, Types};
use super::replica::Replica;
use super::wire::{
    Append, Ballot, ClientRequest, ClientResponse, Kind, MAX_FRAME_SIZE, RaftRequest, RaftResponse,
    SnapshotHead, framed,
};
use crate::peer::{Stream, read_frame, write_frame};
use crate::store::cluster::founding::Founding;
use crate::store::disk::health::damaged;
use crate::store::disk::volume::Volume;
use crate::store::peers::Peers;
use crate::store::{decode, encode};

/// While a snapshot is installed, its sender hears this often that the link is alive.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// Asks that one line has a replica work on at once. Most of them only wait for news.
const MAX_OPEN_ASKS: usize = 65_536;

pub struct Server {
    pub peers: Arc<Peers>,
    pub volume: Arc<Volume>,
    pub current: Arc<CurrentReplica>,
    pub founding: Arc<Founding>,
}

impl Server {
    pub async fn serve(&self, mut link: Stream) -> io::Result<()> {
        loop {
            let call: RaftRequest = timeout(IDLE_TIMEOUT, read_frame(&mut link, MAX_FRAME_SIZE)).await??;
            if matches!(call.kind, Some(Kind::Line(_))) && call.store == self.peers.store_id() {
                return self.serve_client(link).await;
            }
            // A replica whose disk hangs would otherwise hold the link of every call that its sender has given up.
            let is_stream = matches!(call.kind, Some(Kind::Backup(_) | Kind::Snapshot(_)));
            let reply =
                timeout(if is_stream { Duration::MAX } else { REPLY_TIMEOUT }, self.handle(call, &mut link))
                    .await?;
            let has_failed = reply.is_err();
            let reply = reply.unwrap_or_else(|error| RaftResponse {
                error: Some(error.to_string()),
                ..RaftResponse::default()
            });
            timeout(IDLE_TIMEOUT, write_frame(&mut link, &reply)).await??;
            if has_failed {
                return Ok(());
            }
        }
    }

    async fn serve_client(&self, link: Stream) -> io::Result<()> {
        let (output, input) = framed(link).split();
        let asks = stream::try_unfold(input, |mut input| async {
            let frame = timeout(IDLE_TIMEOUT, input.try_next()).await??;
            io::Result::Ok(Some((
                decode::<(usize, ClientRequest)>(&frame.ok_or(io::ErrorKind::UnexpectedEof)?)?,
                input,
            )))
        });
        let answers =
            asks.map_ok(|(number, ask)| async move { Ok(encode(&(number, self.respond(ask).await))) });
        answers.try_buffer_unordered(MAX_OPEN_ASKS).boxed().forward(output).boxed().await
    }

    /// Answers a client, whether it is another node or this one.
    pub async fn respond(&self, ask: ClientRequest) -> ClientResponse {
        match (ask, self.current.get()) {
            (ClientRequest::Found { founders }, _) => {
                ClientResponse::Agreed(self.founding.agrees_to(&founders))
            }
            (ask, Some(replica)) => replica.lead(ask).await,
            (_, None) => ClientResponse::NotLeader { hint: None },
        }
    }

    async fn handle(&self, call: RaftRequest, link: &mut Stream) -> io::Result<RaftResponse> {
        if call.store != self.peers.store_id() {
            return Err(io::Error::other("this node does not know that store"));
        }
        let replica = || self.replica_for(call.replica);
        let voted = |reply: VoteResponse<Types>| RaftResponse {
            is_accepted: reply.vote_granted,
            vote: Some(reply.vote.into()),
            log_id: reply.last_log_id.map(Into::into),
            ..RaftResponse::default()
        };
        match call.kind.ok_or_else(|| io::Error::other("this version does not know that call"))? {
            Kind::Line(_) => Err(io::Error::other("a line is served apart")),
            Kind::Backup(_) => {
                let replica = self.current.get().ok_or(io::ErrorKind::NotFound)?;
                replica
                    .stopped
                    .run_until_cancelled(replica.send_backup(link))
                    .await
                    .ok_or(io::ErrorKind::Interrupted)?
            }
            Kind::Append(append) => self.append(&*replica().await?, append).await,
            Kind::Vote(ballot) => {
                replica().await?.raft.vote(vote_request(ballot)).await.map(voted).map_err(io::Error::other)
            }
            Kind::PreVote(ballot) => replica()
                .await?
                .raft
                .pre_vote(vote_request(ballot))
                .await
                .map(voted)
                .map_err(io::Error::other),
            Kind::Transfer(ballot) => {
                let request = TransferLeaderRequest::new(
                    ballot.vote.into(),
                    ballot.successor,
                    ballot.last.map(Into::into),
                );
                let handled =
                    replica().await?.raft.handle_transfer_leader(request).await.map_err(io::Error::other)?;
                handled.map(|()| RaftResponse::default()).map_err(io::Error::other)
            }
            Kind::Snapshot(head) => self.receive_snapshot(&*replica().await?, head, link).await,
        }
    }

    /// The replica that a Raft call names. The directory is bound to the store before it holds anything.
    async fn replica_for(&self, id: u64) -> io::Result<Arc<Replica>> {
        let replica = self.current.get().filter(|replica| replica.id == id);
        let replica = replica.ok_or_else(|| io::Error::other("this node does not hold that replica"))?;
        // Raft would keep in memory whatever it is given meanwhile.
        if self.volume.health.stall() > REPLY_TIMEOUT {
            return Err(io::Error::other("this node's disk does not answer"));
        }
        let store = self.peers.store_id();
        if !self.volume.is_bound_to(store) {
            let bound = self.volume.relabel(move |directory| directory.bind(store)).await;
            bound.inspect_err(|error| replica.state.disk.health.record(error))?;
        }
        Ok(replica)
    }

    async fn append(&self, replica: &Replica, append: Append) -> io::Result<RaftResponse> {
        let request = AppendEntriesRequest {
            vote: append.vote.into(),
            prev_log_id: append.previous.map(LogId::from),
            entries: append.entries.into_iter().map(EntryRecord::into_entry).collect::<io::Result<_>>()?,
            leader_commit: append.committed.map(Into::into),
        };
        match replica.raft.append_entries(request).await.map_err(io::Error::other)? {
            Ok(matched) => {
                let log_id = matched.map(Into::into);
                Ok(RaftResponse {
                    is_accepted: true,
                    log_id,
                    disk_room: self.volume.disk_room(),
                    ..RaftResponse::default()
                })
            }
            Err(AppendError::Conflict { log_id, .. }) if Some(log_id.index) <= append.acknowledged => {
                let error = damaged(
                    "its log went backwards, and lacks entries that it had acknowledged; was it restored from a copy?",
                );
                replica.state.disk.health.record(&error);
                Err(error)
            }
            Err(AppendError::Conflict { log_id, .. }) => {
                Ok(RaftResponse { log_id: Some(log_id.into()), ..RaftResponse::default() })
            }
            Err(AppendError::HigherVote(vote)) => {
                Ok(RaftResponse { vote: Some(vote.into()), ..RaftResponse::default() })
            }
        }
    }

    /// The rows wait in a file, so that neither memory nor a write transaction is held while they arrive.
    async fn receive_snapshot(
        &self,
        replica: &Replica,
        head: SnapshotHead,
        link: &mut Stream,
    ) -> io::Result<RaftResponse> {
        let mut spool = self.volume.on_directory(|directory| tempfile::tempfile_in(&directory.path)).await?;
        let (mut tally, mut is_whole) = (ChunkChecksum::default(), false);
        while !is_whole {
            let chunk: Chunk = timeout(IDLE_TIMEOUT, read_frame(link, MAX_FRAME_SIZE)).await??;
            tally.check(&chunk)?;
            is_whole = chunk.rows.is_empty();
            spool = tokio::task::spawn_blocking(move || spool.write_all(&chunk.framed()).map(|()| spool))
                .await??;
        }
        spool.rewind()?;
        let (last_log_id, last_membership) = head.progress.into_parts()?;
        let snapshot = SnapshotOf::<Types, _> {
            meta: SnapshotMetaOf::<Types> { last_log_id, last_membership },
            snapshot: chunks::read(BufReader::new(spool)),
        };
        let mut installing = pin!(replica.raft.install_full_snapshot(head.vote.into(), snapshot));
        let reply = loop {
            match timeout(KEEPALIVE_INTERVAL, &mut installing).await {
                Ok(installed) => break installed.map_err(io::Error::other)?,
                Err(_) => {
                    timeout(
                        REPLY_TIMEOUT,
                        write_frame(link, &RaftResponse { is_keepalive: true, ..RaftResponse::default() }),
                    )
                    .await??
                }
            }
        };
        tracing::info!("this node's replica caught up from a snapshot");
        Ok(RaftResponse { vote: Some(reply.vote.into()), ..RaftResponse::default() })
    }
}

fn vote_request(ballot: Ballot) -> VoteRequest<Types> {
    let (last_log_id, leadership_transfer_from) =
        (ballot.last.map(Into::into), ballot.handed_over_by.map(Into::into));
    VoteRequest { vote: ballot.vote.into(), last_log_id, leadership_transfer_from }
}
