//! The messages on a store link.
//!
//! A link between replicas carries [`RaftRequest`]s, each answered by a [`RaftResponse`]. A client's link starts with
//! [`Kind::ClientConnection`], and then carries numbered [`ClientRequest`]s and [`ClientResponse`]s.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use prost::{Message, Oneof};
use serde::{Deserialize, Serialize};

use super::records::{EncodedCommand, EntryId, EntryRecord, LogIdRecord, Progress, Replies, VoteRecord};
use crate::peer::{Stream, read_frame, write_frame};
use crate::store::StoreError;

pub const MAX_FRAME_SIZE: u32 = 64 << 20;
/// The limit on a query's answer. It is well below [`MAX_FRAME_SIZE`], so that no answer can break a shared link.
pub const MAX_ANSWER_SIZE: usize = 32 << 20;

#[derive(Clone, PartialEq, Message)]
pub struct RaftRequest {
    /// The id of the sender's store. A node of another store refuses the request.
    #[prost(uint64, tag = "1")]
    pub store: u64,
    /// The id of the replica that a Raft RPC is for, or 0 in other requests. A wiped node has a new id, so it can never
    /// answer for its former replica.
    #[prost(fixed64, tag = "2")]
    pub replica: u64,
    #[prost(oneof = "Kind", tags = "31, 32, 33, 34, 35, 36, 37")]
    pub kind: Option<Kind>,
}

/// The body of a [`RaftRequest`]. Earlier formats used the lower tags. Those are not reused, so that an older node
/// cannot misread a request.
#[derive(Clone, PartialEq, Oneof)]
pub enum Kind {
    /// Raft's AppendEntries RPC, which is also the heartbeat.
    #[prost(message, tag = "31")]
    Append(Append),
    /// Raft's RequestVote RPC.
    #[prost(message, tag = "32")]
    Vote(Ballot),
    /// Asks whether the receiver would grant a vote, without starting a new term.
    #[prost(message, tag = "33")]
    PreVote(Ballot),
    /// A leadership transfer. The leader sends it to its successor and to the other voters.
    #[prost(message, tag = "34")]
    Transfer(Ballot),
    /// Raft's InstallSnapshot RPC. [`Chunk`](super::chunks::Chunk)s follow the request, and the last chunk is empty.
    #[prost(message, tag = "35")]
    Snapshot(SnapshotHead),
    /// Turns the link into a client's connection. This request gets no [`RaftResponse`].
    #[prost(bool, tag = "36")]
    ClientConnection(bool),
    /// Asks the leader for a backup. The backup's chunks follow the response.
    #[prost(bool, tag = "37")]
    Backup(bool),
}

/// The arguments of AppendEntries.
#[derive(Clone, PartialEq, Message)]
pub struct Append {
    /// The leader's term and id.
    #[prost(message, required, tag = "1")]
    pub vote: VoteRecord,
    /// The id of the entry just before `entries` (the paper's `prevLogIndex` and `prevLogTerm`).
    #[prost(message, optional, tag = "2")]
    pub previous: Option<LogIdRecord>,
    #[prost(message, repeated, tag = "3")]
    pub entries: Vec<EntryRecord>,
    /// The leader's last committed entry (the paper's `leaderCommit`).
    #[prost(message, optional, tag = "4")]
    pub committed: Option<LogIdRecord>,
    /// The highest index that the follower has acknowledged to this leader. A follower that lacks this entry has lost
    /// data.
    #[prost(uint64, optional, tag = "5")]
    pub acknowledged: Option<u64>,
}

/// The arguments of RequestVote, PreVote and a leadership transfer.
#[derive(Clone, PartialEq, Message)]
pub struct Ballot {
    /// The sender's term and id.
    #[prost(message, required, tag = "1")]
    pub vote: VoteRecord,
    /// The id of the last entry in the sender's log.
    #[prost(message, optional, tag = "2")]
    pub last: Option<LogIdRecord>,
    /// The vote of the previous leader, if that leader asked the candidate to start this election.
    #[prost(message, optional, tag = "3")]
    pub handed_over_by: Option<VoteRecord>,
    /// In a leadership transfer, the replica that should become the leader. Otherwise it is 0.
    #[prost(fixed64, tag = "4")]
    pub successor: u64,
}

/// The arguments of InstallSnapshot, without the rows.
#[derive(Clone, PartialEq, Message)]
pub struct SnapshotHead {
    #[prost(message, required, tag = "1")]
    pub vote: VoteRecord,
    #[prost(message, required, tag = "2")]
    pub progress: Progress,
}

#[derive(Clone, PartialEq, Message)]
pub struct RaftResponse {
    /// Why the request could not be handled. If this field is set, no other field is.
    #[prost(string, optional, tag = "1")]
    pub error: Option<String>,
    /// Whether the entries were appended, or the vote was granted.
    #[prost(bool, tag = "2")]
    pub is_accepted: bool,
    /// The responder's vote. In a response to AppendEntries it is set only if it is higher than the leader's vote.
    #[prost(message, optional, tag = "3")]
    pub vote: Option<VoteRecord>,
    /// For AppendEntries, the last matching entry or the entry that conflicts. For a vote, the responder's last entry.
    #[prost(message, optional, tag = "4")]
    pub log_id: Option<LogIdRecord>,
    /// The follower's free space above `store.min_free`. It is set when entries are accepted.
    #[prost(uint64, optional, tag = "5")]
    pub disk_room: Option<u64>,
    /// The request is still being handled, and another `RaftResponse` follows.
    #[prost(bool, tag = "6")]
    pub is_keepalive: bool,
}

/// A request from a client. Every variant except `Found` is for the leader.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClientRequest {
    Write(Write),
    /// Polls for the outcome of a write, after a [`ClientResponse::Pending`].
    Outcome {
        sender: EntryId,
        lane: Lane,
    },
    Read(Read),
    /// Removes the named member's replica from the voters, or checks that it could be removed.
    Retire {
        name: String,
        step: Retirement,
    },
    /// Asks whether a replica may go offline for a few seconds, to compact its file.
    Pause {
        replica: u64,
    },
    /// Asks whether a replica's node may stop now.
    Depart {
        replica: u64,
    },
    /// Asks a fresh node whether it sees the same list of founders. The request goes to each founder.
    Found {
        founders: Vec<(String, u64)>,
    },
}

/// A class of traffic. A client has one connection to the leader for each lane, so that no request waits behind another
/// lane's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lane {
    /// Session renewals, and the commands that sessions and handovers wait for.
    Urgent,
    /// Queries that are not urgent, and requests about the store's membership.
    Reads,
    /// Commands up to [`BULK_SIZE`](crate::store::client::writes::BULK_SIZE).
    Small,
    /// Larger commands.
    Bulk,
}

/// The commands that a client wants in one log entry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Write {
    pub commands: Vec<EncodedCommand>,
    /// Identifies the entry, so that it applies once even if it is resent.
    pub sender: EntryId,
    pub lane: Lane,
    /// See [`Proposal::abandoned`](super::records::Proposal::abandoned).
    pub abandoned: Vec<EntryId>,
}

impl ClientRequest {
    pub fn lane(&self) -> Lane {
        match self {
            Self::Write(Write { lane, .. }) | Self::Outcome { lane, .. } => *lane,
            Self::Read(Read { is_urgent: true, .. }) => Lane::Urgent,
            _ => Lane::Reads,
        }
    }

    /// How long the leader may hold the request as a long poll before it answers.
    pub fn wait(&self) -> Duration {
        if let Self::Read(read) = self { read.wait } else { Duration::ZERO }
    }
}

impl Write {
    pub fn size(&self) -> usize {
        self.commands.iter().map(EncodedCommand::size).sum()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Read {
    /// The query's registered name.
    pub name: String,
    pub query: Bytes,
    /// How long the leader may wait for the change that the query awaits. Zero means that it answers at once.
    pub wait: Duration,
    /// Whether the read uses the urgent lane. The response to an urgent read also carries the store's [`Shape`].
    pub is_urgent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Retirement {
    /// Only checks whether the retirement would be refused.
    Check,
    /// Removes the replica from the voters.
    Do,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClientResponse {
    /// The write was committed and applied.
    Written(Replies),
    /// The leader has the write, and has yet to apply it.
    Pending,
    /// The encoded result of a request that is not a write.
    Done {
        value: Bytes,
        shape: Option<Shape>,
    },
    /// The answer to a query that [may be stale](crate::store::Query::may_be_stale).
    Unconfirmed(Bytes),
    /// This node is not the leader, or could not finish the request in time. `hint` names the leader that it knows of.
    NotLeader {
        hint: Option<String>,
    },
    Refused(StoreError),
    /// The answer to [`ClientRequest::Found`].
    Agreed(bool),
}

/// The names of the members that hold the store's replicas, as its leader last reported them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub leader: String,
    pub voters: Vec<String>,
    pub learners: Vec<String>,
    /// Why the store has fewer working voters than it should.
    pub warning: Option<String>,
}

/// Reads one response, and turns its `error` field into an error.
pub async fn read_response(link: &mut Stream) -> io::Result<RaftResponse> {
    let response: RaftResponse = read_frame(link, MAX_FRAME_SIZE).await?;
    response.error.clone().map_or(Ok(response), |error| Err(io::Error::other(error)))
}

pub async fn exchange(link: &mut Stream, request: &RaftRequest) -> io::Result<RaftResponse> {
    write_frame(link, request).await?;
    read_response(link).await
}
