//! Raft's calls to other replicas, over peer links. A replica is found by its member's name.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::v2::RaftNetworkV2;
use openraft::network::{RPCOption, RaftNetworkFactory};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::SnapshotOf;
use tokio::time::timeout;

use super::chunks;
use super::followers::Followers;
use super::records::{LogId, Progress, Types, Vote, VoteRecord};
use super::state::SnapshotRows;
use super::wire::{Append, Ballot, Kind, RaftRequest, RaftResponse, SnapshotHead, exchange, read_response};
use crate::peer;
use crate::peer::write_frame;
use crate::store::peers::Peers;

/// Generous, since giving up on a slow disk only makes more work for it.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// Appends that are sent ahead of their replies.
const PIPELINE: usize = 8;

type Outcome<T> = Result<T, RPCError<Types>>;

pub struct Network {
    pub peers: Arc<Peers>,
    pub followers: Followers,
}

pub struct Remote {
    peers: Arc<Peers>,
    followers: Followers,
    replica: u64,
    name: String,
    /// Taken for each use and put back only after a whole exchange, so it is never out of step.
    link: Option<peer::Stream>,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Remote;

    async fn new_client(&mut self, replica: u64, name: &String) -> Remote {
        Remote {
            peers: self.peers.clone(),
            followers: self.followers.clone(),
            replica,
            name: name.clone(),
            link: None,
        }
    }
}

impl Remote {
    fn call(&self, kind: Kind) -> RaftRequest {
        RaftRequest { store: self.peers.store_id(), replica: self.replica, kind: Some(kind) }
    }

    async fn take_link(&mut self) -> io::Result<peer::Stream> {
        match self.link.take() {
            Some(link) => Ok(link),
            None => self.peers.connect(&self.name).await,
        }
    }

    async fn exchange(&mut self, kind: Kind) -> io::Result<RaftResponse> {
        let mut link = self.take_link().await?;
        let reply = timeout(REPLY_TIMEOUT, exchange(&mut link, &self.call(kind))).await??;
        self.link = Some(link);
        Ok(reply)
    }

    async fn ballot(
        &mut self,
        kind: fn(Ballot) -> Kind,
        request: VoteRequest<Types>,
    ) -> Outcome<VoteResponse<Types>> {
        let (last, handed_over_by) =
            (request.last_log_id.map(Into::into), request.leadership_transfer_from.map(Into::into));
        let reply = self
            .exchange(kind(Ballot { vote: request.vote.into(), last, handed_over_by, successor: 0 }))
            .await
            .map_err(unreachable)?;
        let vote = Vote::from(reply.vote.unwrap_or_default());
        Ok(VoteResponse::new(vote, reply.log_id.map(Into::into), reply.is_accepted))
    }

    async fn send_snapshot(
        &mut self,
        vote: Vote,
        snapshot: SnapshotOf<Types, SnapshotRows>,
    ) -> io::Result<RaftResponse> {
        let mut link = self.take_link().await?;
        let progress = Progress::new(snapshot.meta.last_log_id, &snapshot.meta.last_membership);
        write_frame(&mut link, &self.call(Kind::Snapshot(SnapshotHead { vote: vote.into(), progress })))
            .await?;
        for chunk in chunks::seal(snapshot.snapshot) {
            timeout(REPLY_TIMEOUT, write_frame(&mut link, &chunk?)).await??;
            // Heartbeats and renewals share this thread.
            tokio::task::yield_now().await;
        }
        loop {
            let reply = timeout(REPLY_TIMEOUT, read_response(&mut link)).await??;
            if !reply.is_keepalive {
                return Ok(reply);
            }
        }
    }

    fn append(&self, request: AppendEntriesRequest<Types>) -> Kind {
        Kind::Append(Append {
            vote: request.vote.into(),
            previous: request.prev_log_id.map(Into::into),
            entries: request.entries.into_iter().map(Into::into).collect(),
            committed: request.leader_commit.map(Into::into),
            acknowledged: self.followers.acknowledged(request.vote, self.replica),
        })
    }

    /// `vote` is the leader's, as the append carried it.
    fn appended(&self, vote: Vote, reply: RaftResponse) -> AppendResult<Types> {
        let log_id = reply.log_id.map(LogId::from);
        match reply.vote {
            _ if reply.is_accepted => {
                self.followers.note_accepted(vote, self.replica, log_id.map(|id| id.index), reply.disk_room);
                Ok(log_id)
            }
            Some(vote) => Err(AppendError::HigherVote(vote.into())),
            None => {
                Err(AppendError::Conflict { log_id: reply.log_id.unwrap_or_default().into(), hint: None })
            }
        }
    }
}

/// Appends whose replies are awaited, on the link that they were sent over.
struct Pipeline<'a, S> {
    remote: &'a mut Remote,
    requests: stream::Fuse<S>,
    awaited: Option<(peer::Stream, usize)>,
    /// Every append of one stream carries the same.
    vote: Vote,
}

impl<S: Stream<Item = AppendEntriesRequest<Types>> + Unpin> Pipeline<'_, S> {
    async fn next_reply(&mut self) -> io::Result<Option<AppendResult<Types>>> {
        let (mut link, mut count, mut next) = match self.awaited.take() {
            Some((link, count)) => (link, count, self.requests.next().now_or_never().flatten()),
            None => match self.requests.next().await {
                Some(request) => (self.remote.take_link().await?, 0, Some(request)),
                None => return Ok(None),
            },
        };
        while let Some(request) = next {
            self.vote = request.vote;
            timeout(REPLY_TIMEOUT, write_frame(&mut link, &self.remote.call(self.remote.append(request))))
                .await??;
            count += 1;
            next = if count < PIPELINE { self.requests.next().now_or_never().flatten() } else { None };
        }
        let reply = timeout(REPLY_TIMEOUT, read_response(&mut link)).await??;
        if count == 1 {
            self.remote.link = Some(link);
        } else {
            self.awaited = Some((link, count - 1));
        }
        Ok(Some(self.remote.appended(self.vote, reply)))
    }
}

impl RaftNetworkV2<Types> for Remote {
    type SnapshotData = SnapshotRows;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Outcome<AppendResult<Types>> {
        let vote = request.vote;
        let reply = self.exchange(self.append(request)).await.map_err(unreachable)?;
        Ok(self.appended(vote, reply))
    }

    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Outcome<BoxStream<'s, Outcome<AppendResult<Types>>>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let pipeline = Pipeline {
            remote: self,
            requests: requests.fuse(),
            awaited: None,
            vote: VoteRecord::default().into(),
        };
        let replies = stream::try_unfold(pipeline, |mut pipeline| async {
            Ok(pipeline.next_reply().await.map_err(unreachable)?.map(|reply| (reply, pipeline)))
        });
        std::future::ready(Ok(replies.boxed())).boxed()
    }

    async fn vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> Outcome<VoteResponse<Types>> {
        self.ballot(Kind::Vote, request).await
    }

    async fn pre_vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> Outcome<VoteResponse<Types>> {
        self.ballot(Kind::PreVote, request).await
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Outcome<TransferLeaderResponse<Types>> {
        let (vote, last) = ((*request.from_leader()).into(), request.last_log_id().map(|id| (*id).into()));
        let ballot = Ballot { vote, last, handed_over_by: None, successor: *request.to_node_id() };
        self.exchange(Kind::Transfer(ballot)).await.map(|_| Ok(())).map_err(unreachable)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: SnapshotOf<Types, SnapshotRows>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let sent = tokio::select! {
            closed = cancel => return Err(closed.into()),
            sent = timeout(option.hard_ttl(), self.send_snapshot(vote, snapshot)) => sent,
        };
        let reply =
            sent.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| Unreachable::new(&error))?;
        Ok(SnapshotResponse { vote: reply.vote.unwrap_or_default().into() })
    }
}

fn unreachable(error: io::Error) -> RPCError<Types> {
    Unreachable::new(&error).into()
}
