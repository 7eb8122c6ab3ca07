//! Serves store links: Raft's RPCs from other replicas, and requests from clients.

use std::io::{self, BufReader, Seek, Write};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use openraft::raft::{AppendEntriesRequest, AppendError, TransferLeaderRequest, VoteRequest, VoteResponse};
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf};

use super::chunks::{self, Chunk, ChunkChecksum};
use super::current::CurrentReplica;
use super::network::RPC_TIMEOUT;
use super::records::{EntryRecord, LogId, Types};
use super::replica::Replica;
use super::wire::{
    Append, Ballot, ClientRequest, ClientResponse, Kind, MAX_FRAME_SIZE, RaftRequest, RaftResponse,
    SnapshotHead,
};
use crate::peer::{Stream, encode_frame, framed, read_frame, write_frame};
use crate::runtime::{self, timeout};
use crate::store::cluster::founding::Founding;
use crate::store::disk::health::damaged;
use crate::store::disk::volume::Volume;
use crate::store::peers::Peers;
use crate::store::{decode, encode};

/// How often a follower sends a keepalive to the leader while it installs a snapshot.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// The most requests from one connection that are handled at once. Most open requests are idle long polls.
const MAX_CONCURRENT_REQUESTS: usize = 65_536;

pub struct Server {
    pub peers: Arc<Peers>,
    pub volume: Arc<Volume>,
    pub current: Arc<CurrentReplica>,
    pub founding: Arc<Founding>,
}

impl Server {
    pub async fn serve(&self, mut link: Stream) -> io::Result<()> {
        loop {
            let request: RaftRequest = timeout(IDLE_TIMEOUT, read_frame(&mut link, MAX_FRAME_SIZE)).await??;
            if matches!(request.kind, Some(Kind::ClientConnection(_)))
                && request.store == self.peers.store_id()
            {
                return self.serve_client(link).await;
            }
            // RPCs time out, or a replica with a hung disk would keep a link open for each RPC that its sender gave up.
            // Backups and snapshots are exempt, because they can take any time.
            let is_stream = matches!(request.kind, Some(Kind::Backup(_) | Kind::Snapshot(_)));
            let response =
                timeout(if is_stream { Duration::MAX } else { RPC_TIMEOUT }, self.handle(request, &mut link))
                    .await?;
            let has_failed = response.is_err();
            let response = response.unwrap_or_else(|error| RaftResponse {
                error: Some(error.to_string()),
                ..RaftResponse::default()
            });
            timeout(IDLE_TIMEOUT, write_frame(&mut link, &response)).await??;
            if has_failed {
                return Ok(());
            }
        }
    }

    /// Handles a client's requests concurrently. Each response carries the number of its request.
    async fn serve_client(&self, link: Stream) -> io::Result<()> {
        let (output, input) = framed(link, MAX_FRAME_SIZE).split();
        let requests = stream::try_unfold(input, |mut input| async {
            let frame = timeout(IDLE_TIMEOUT, input.try_next()).await??;
            io::Result::Ok(Some((
                decode::<(usize, ClientRequest)>(&frame.ok_or(io::ErrorKind::UnexpectedEof)?)?,
                input,
            )))
        });
        let responses = requests
            .map_ok(|(number, request)| async move { Ok(encode(&(number, self.respond(request).await))) });
        responses.try_buffer_unordered(MAX_CONCURRENT_REQUESTS).boxed().forward(output).boxed().await
    }

    /// Answers a client, whether it is another node or this one.
    pub async fn respond(&self, request: ClientRequest) -> ClientResponse {
        match (request, self.current.get()) {
            (ClientRequest::Found { founders }, _) => {
                ClientResponse::Agreed(self.founding.agrees_to(&founders))
            }
            (request, Some(replica)) => replica.handle_as_leader(request).await,
            (_, None) => ClientResponse::NotLeader { hint: None },
        }
    }

    async fn handle(&self, request: RaftRequest, link: &mut Stream) -> io::Result<RaftResponse> {
        if request.store != self.peers.store_id() {
            return Err(io::Error::other("this node does not know that store"));
        }
        let replica = || self.replica_for(request.replica);
        let vote_response = |response: VoteResponse<Types>| RaftResponse {
            is_accepted: response.vote_granted,
            vote: Some(response.vote.into()),
            log_id: response.last_log_id.map(Into::into),
            ..RaftResponse::default()
        };
        match request
            .kind
            .ok_or_else(|| io::Error::other("this version does not know that kind of request"))?
        {
            Kind::ClientConnection(_) => {
                Err(io::Error::other("a client's connection cannot be handled as a Raft request"))
            }
            Kind::Backup(_) => {
                let replica = self.current.get().ok_or(io::ErrorKind::NotFound)?;
                replica
                    .stopped
                    .run_until_cancelled(replica.send_backup(link))
                    .await
                    .ok_or(io::ErrorKind::Interrupted)?
            }
            Kind::Append(append) => self.append(&*replica().await?, append).await,
            Kind::Vote(ballot) => replica()
                .await?
                .raft
                .vote(vote_request(ballot))
                .await
                .map(vote_response)
                .map_err(io::Error::other),
            Kind::PreVote(ballot) => replica()
                .await?
                .raft
                .pre_vote(vote_request(ballot))
                .await
                .map(vote_response)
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

    /// Returns the replica that a Raft RPC is addressed to. It first binds the data directory to the store, so that an
    /// unbound directory never holds the store's data.
    async fn replica_for(&self, id: u64) -> io::Result<Arc<Replica>> {
        let replica = self.current.get().filter(|replica| replica.id == id);
        let replica = replica.ok_or_else(|| io::Error::other("this node does not hold that replica"))?;
        // While the disk hangs, Raft would buffer every entry that it receives in memory.
        if self.volume.health.stall() > RPC_TIMEOUT {
            return Err(io::Error::other("this node's disk does not answer"));
        }
        let store = self.peers.store_id();
        if !self.volume.is_bound_to(store) {
            let bound = self.volume.relabel(move |directory| directory.bind(store)).await;
            bound.inspect_err(|error| replica.state.disk.health.record(error))?;
        }
        Ok(replica)
    }

    /// Handles AppendEntries. A conflict at an index that this replica has acknowledged means that it has lost data, so
    /// the replica is marked as damaged.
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

    /// Handles InstallSnapshot. The chunks are spooled to a file, so that a slow transfer holds neither memory nor a
    /// write transaction.
    async fn receive_snapshot(
        &self,
        replica: &Replica,
        head: SnapshotHead,
        link: &mut Stream,
    ) -> io::Result<RaftResponse> {
        let mut spool =
            self.volume.on_directory(|directory| runtime::fs::create_unnamed_in(&directory.path)).await?;
        let mut checksum = ChunkChecksum::default();
        let mut is_complete = false;
        while !is_complete {
            let chunk: Chunk = timeout(IDLE_TIMEOUT, read_frame(link, MAX_FRAME_SIZE)).await??;
            checksum.check(&chunk)?;
            is_complete = chunk.rows.is_empty();
            spool = runtime::spawn_disk_work(move || spool.write_all(&encode_frame(&chunk)).map(|()| spool))
                .await??;
        }
        spool.rewind()?;
        let (last_log_id, last_membership) = head.progress.into_parts()?;
        let snapshot = SnapshotOf::<Types, _> {
            meta: SnapshotMetaOf::<Types> { last_log_id, last_membership },
            snapshot: chunks::read(BufReader::new(spool)),
        };
        let mut installing = pin!(replica.raft.install_full_snapshot(head.vote.into(), snapshot));
        let response = loop {
            match timeout(KEEPALIVE_INTERVAL, &mut installing).await {
                Ok(installed) => break installed.map_err(io::Error::other)?,
                Err(_) => {
                    timeout(
                        RPC_TIMEOUT,
                        write_frame(link, &RaftResponse { is_keepalive: true, ..RaftResponse::default() }),
                    )
                    .await??
                }
            }
        };
        tracing::info!("this node's replica caught up from a snapshot");
        Ok(RaftResponse { vote: Some(response.vote.into()), ..RaftResponse::default() })
    }
}

fn vote_request(ballot: Ballot) -> VoteRequest<Types> {
    let last_log_id = ballot.last.map(Into::into);
    let leadership_transfer_from = ballot.handed_over_by.map(Into::into);
    VoteRequest { vote: ballot.vote.into(), last_log_id, leadership_transfer_from }
}
