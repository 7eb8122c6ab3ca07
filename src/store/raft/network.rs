//! Sends Raft's RPCs to other replicas, over peer links. A replica is addressed by its member's name.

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

use super::chunks;
use super::followers::Followers;
use super::records::{LogId, Progress, Types, Vote, VoteRecord};
use super::state::SnapshotRows;
use super::wire::{Append, Ballot, Kind, RaftRequest, RaftResponse, SnapshotHead, exchange, read_response};
use crate::peer::{self, write_frame};
use crate::runtime::{self, select, timeout};
use crate::store::peers::Peers;

/// How long an RPC may take. The limit is generous, because a retry only makes more work for a slow disk.
pub const RPC_TIMEOUT: Duration = Duration::from_secs(5);
/// The most AppendEntries requests that may be in flight to one follower.
const MAX_APPENDS_IN_FLIGHT: usize = 8;

type RpcResult<T> = Result<T, RPCError<Types>>;

/// Creates a [`Remote`] for each replica that Raft contacts.
pub struct Network {
    pub peers: Arc<Peers>,
    pub followers: Followers,
}

/// The RPC client for one other replica.
pub struct Remote {
    peers: Arc<Peers>,
    followers: Followers,
    replica: u64,
    name: String,
    /// The idle link, if there is one. An RPC takes the link, and puts it back only after reading the response. A
    /// cancelled RPC therefore cannot leave its response for the next RPC to read.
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
    fn request(&self, kind: Kind) -> RaftRequest {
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
        let response = timeout(RPC_TIMEOUT, exchange(&mut link, &self.request(kind))).await??;
        self.link = Some(link);
        Ok(response)
    }

    /// Sends a RequestVote or PreVote RPC, as `kind` selects.
    async fn request_vote(
        &mut self,
        kind: fn(Ballot) -> Kind,
        request: VoteRequest<Types>,
    ) -> RpcResult<VoteResponse<Types>> {
        let last = request.last_log_id.map(Into::into);
        let handed_over_by = request.leadership_transfer_from.map(Into::into);
        let response = self
            .exchange(kind(Ballot { vote: request.vote.into(), last, handed_over_by, successor: 0 }))
            .await
            .map_err(unreachable)?;
        let vote = Vote::from(response.vote.unwrap_or_default());
        Ok(VoteResponse::new(vote, response.log_id.map(Into::into), response.is_accepted))
    }

    /// Sends an InstallSnapshot RPC with all of its chunks, and waits until the follower has installed the snapshot.
    async fn send_snapshot(
        &mut self,
        vote: Vote,
        snapshot: SnapshotOf<Types, SnapshotRows>,
    ) -> io::Result<RaftResponse> {
        let mut link = self.take_link().await?;
        let progress = Progress::new(snapshot.meta.last_log_id, &snapshot.meta.last_membership);
        write_frame(&mut link, &self.request(Kind::Snapshot(SnapshotHead { vote: vote.into(), progress })))
            .await?;
        for chunk in chunks::seal(snapshot.snapshot) {
            timeout(RPC_TIMEOUT, write_frame(&mut link, &chunk?)).await??;
            // Yield, because heartbeats and session renewals share this thread.
            runtime::yield_now().await;
        }
        loop {
            let response = timeout(RPC_TIMEOUT, read_response(&mut link)).await??;
            if !response.is_keepalive {
                return Ok(response);
            }
        }
    }

    fn encode_append(&self, request: AppendEntriesRequest<Types>) -> Kind {
        Kind::Append(Append {
            vote: request.vote.into(),
            previous: request.prev_log_id.map(Into::into),
            entries: request.entries.into_iter().map(Into::into).collect(),
            committed: request.leader_commit.map(Into::into),
            acknowledged: self.followers.acknowledged(request.vote, self.replica),
        })
    }

    /// Converts a follower's response to AppendEntries, and records the follower's progress. `vote` is the leader's
    /// vote, as the request carried it.
    fn append_result(&self, vote: Vote, response: RaftResponse) -> AppendResult<Types> {
        let log_id = response.log_id.map(LogId::from);
        match response.vote {
            _ if response.is_accepted => {
                self.followers.note_accepted(
                    vote,
                    self.replica,
                    log_id.map(|id| id.index),
                    response.disk_room,
                );
                Ok(log_id)
            }
            Some(vote) => Err(AppendError::HigherVote(vote.into())),
            None => {
                Err(AppendError::Conflict { log_id: response.log_id.unwrap_or_default().into(), hint: None })
            }
        }
    }
}

/// A stream of AppendEntries requests to one follower, which are sent without waiting for earlier responses.
struct Pipeline<'a, S> {
    remote: &'a mut Remote,
    requests: stream::Fuse<S>,
    /// The link and the number of requests in flight on it, or `None` if no request is in flight.
    in_flight: Option<(peer::Stream, usize)>,
    /// The leader's vote, which is the same in every request of one stream.
    vote: Vote,
}

impl<S: Stream<Item = AppendEntriesRequest<Types>> + Unpin> Pipeline<'_, S> {
    /// Sends the requests that are ready, up to [`MAX_APPENDS_IN_FLIGHT`], and then reads one response. Returns `None`
    /// once the requests have ended and all are answered.
    async fn next_response(&mut self) -> io::Result<Option<AppendResult<Types>>> {
        let (mut link, mut count, mut next) = match self.in_flight.take() {
            Some((link, count)) => (link, count, self.requests.next().now_or_never().flatten()),
            None => match self.requests.next().await {
                Some(request) => (self.remote.take_link().await?, 0, Some(request)),
                None => return Ok(None),
            },
        };
        while let Some(request) = next {
            self.vote = request.vote;
            timeout(
                RPC_TIMEOUT,
                write_frame(&mut link, &self.remote.request(self.remote.encode_append(request))),
            )
            .await??;
            count += 1;
            next = if count < MAX_APPENDS_IN_FLIGHT {
                self.requests.next().now_or_never().flatten()
            } else {
                None
            };
        }
        let response = timeout(RPC_TIMEOUT, read_response(&mut link)).await??;
        if count == 1 {
            self.remote.link = Some(link);
        } else {
            self.in_flight = Some((link, count - 1));
        }
        Ok(Some(self.remote.append_result(self.vote, response)))
    }
}

impl RaftNetworkV2<Types> for Remote {
    type SnapshotData = SnapshotRows;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> RpcResult<AppendResult<Types>> {
        let vote = request.vote;
        let response = self.exchange(self.encode_append(request)).await.map_err(unreachable)?;
        Ok(self.append_result(vote, response))
    }

    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<'s, RpcResult<BoxStream<'s, RpcResult<AppendResult<Types>>>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let pipeline = Pipeline {
            remote: self,
            requests: requests.fuse(),
            in_flight: None,
            vote: VoteRecord::default().into(),
        };
        let responses = stream::try_unfold(pipeline, |mut pipeline| async {
            Ok(pipeline.next_response().await.map_err(unreachable)?.map(|response| (response, pipeline)))
        });
        std::future::ready(Ok(responses.boxed())).boxed()
    }

    async fn vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> RpcResult<VoteResponse<Types>> {
        self.request_vote(Kind::Vote, request).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> RpcResult<VoteResponse<Types>> {
        self.request_vote(Kind::PreVote, request).await
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> RpcResult<TransferLeaderResponse<Types>> {
        let vote = (*request.from_leader()).into();
        let last = request.last_log_id().map(|id| (*id).into());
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
        let sent = select! {
            closed = cancel => return Err(closed.into()),
            sent = timeout(option.hard_ttl(), self.send_snapshot(vote, snapshot)) => sent,
        };
        let response =
            sent.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| Unreachable::new(&error))?;
        Ok(SnapshotResponse { vote: response.vote.unwrap_or_default().into() })
    }
}

fn unreachable(error: io::Error) -> RPCError<Types> {
    Unreachable::new(&error).into()
}
