//! What travels over a store link: a [`RaftRequest`], answered by a [`RaftResponse`], again and again.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use prost::{Message, Oneof};
use serde::{Deserialize, Serialize};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::records::{EncodedCommand, EntryId, EntryRecord, LogIdRecord, Progress, Replies, VoteRecord};
use crate::peer::{Stream, read_frame, write_frame};
use crate::store::StoreError;

pub const MAX_FRAME_SIZE: u32 = 64 << 20;
/// Well within a frame, so that no answer can break the link that it shares with others.
pub const MAX_ANSWER_SIZE: usize = 32 << 20;

#[derive(Clone, PartialEq, Message)]
pub struct RaftRequest {
    #[prost(uint64, tag = "1")]
    pub store: u64,
    /// Raft's calls are for one replica, so a wiped node can never answer for its past self.
    #[prost(fixed64, tag = "2")]
    pub replica: u64,
    #[prost(oneof = "Kind", tags = "31, 32, 33, 34, 35, 36, 37")]
    pub kind: Option<Kind>,
}

/// Lower tags were those of earlier formats, whose nodes must not take these calls for theirs.
#[derive(Clone, PartialEq, Oneof)]
pub enum Kind {
    #[prost(message, tag = "31")]
    Append(Append),
    #[prost(message, tag = "32")]
    Vote(Ballot),
    #[prost(message, tag = "33")]
    PreVote(Ballot),
    /// From the leader, to its successor and the other voters.
    #[prost(message, tag = "34")]
    Transfer(Ballot),
    /// Followed by [`Chunk`](super::chunks::Chunk)s, of which the last is empty.
    #[prost(message, tag = "35")]
    Snapshot(SnapshotHead),
    /// From here on the link is a client's line, and nothing is returned.
    #[prost(bool, tag = "36")]
    Line(bool),
    /// For the leader. Chunks follow its return.
    #[prost(bool, tag = "37")]
    Backup(bool),
}

#[derive(Clone, PartialEq, Message)]
pub struct Append {
    #[prost(message, required, tag = "1")]
    pub vote: VoteRecord,
    #[prost(message, optional, tag = "2")]
    pub previous: Option<LogIdRecord>,
    #[prost(message, repeated, tag = "3")]
    pub entries: Vec<EntryRecord>,
    #[prost(message, optional, tag = "4")]
    pub committed: Option<LogIdRecord>,
    /// The highest index that the follower has acknowledged to this leader. If it no longer has that, it has lost data.
    #[prost(uint64, optional, tag = "5")]
    pub acknowledged: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Ballot {
    #[prost(message, required, tag = "1")]
    pub vote: VoteRecord,
    #[prost(message, optional, tag = "2")]
    pub last: Option<LogIdRecord>,
    #[prost(message, optional, tag = "3")]
    pub handed_over_by: Option<VoteRecord>,
    #[prost(fixed64, tag = "4")]
    pub successor: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct SnapshotHead {
    #[prost(message, required, tag = "1")]
    pub vote: VoteRecord,
    #[prost(message, required, tag = "2")]
    pub progress: Progress,
}

#[derive(Clone, PartialEq, Message)]
pub struct RaftResponse {
    /// Set if the call could not be handled, and then nothing else is.
    #[prost(string, optional, tag = "1")]
    pub error: Option<String>,
    #[prost(bool, tag = "2")]
    pub is_accepted: bool,
    #[prost(message, optional, tag = "3")]
    pub vote: Option<VoteRecord>,
    #[prost(message, optional, tag = "4")]
    pub log_id: Option<LogIdRecord>,
    /// With an accepted append: the free space on the follower's disk, above `store.min_free`.
    #[prost(uint64, optional, tag = "5")]
    pub disk_room: Option<u64>,
    /// The call is still being handled, and another `RaftResponse` follows.
    #[prost(bool, tag = "6")]
    pub is_keepalive: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClientRequest {
    Write(Write),
    /// "What became of this write?" It follows [`ClientResponse::Pending`].
    Outcome {
        sender: EntryId,
        lane: Lane,
    },
    Read(Read),
    Retire {
        name: String,
        step: Retirement,
    },
    /// "May this replica be away for a few seconds?"
    Pause {
        replica: u64,
    },
    /// "May this replica's node stop?"
    Depart {
        replica: u64,
    },
    /// "Do you see just these fresh nodes too?" It goes to each of them, and not to a leader.
    Found {
        founders: Vec<(String, u64)>,
    },
}

/// A client has one link to the leader for each of these, so that no kind of request waits behind another's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lane {
    /// Renewals, and the commands that sessions and handovers wait for.
    Urgent,
    Reads,
    Small,
    Bulk,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Write {
    pub commands: Vec<EncodedCommand>,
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

    /// How long the leader may wait for news before it answers.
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
    pub name: String,
    pub query: Bytes,
    /// How long the leader waits for the news that the query asks for.
    pub wait: Duration,
    /// The answer then also tells the store's shape.
    pub is_urgent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Retirement {
    /// Only finds out whether it would be refused.
    Check,
    Do,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClientResponse {
    Written(Replies),
    /// The leader has the write, and has yet to apply it.
    Pending,
    Done {
        value: Bytes,
        shape: Option<Shape>,
    },
    /// The answer to a query that [may be stale](crate::store::Query::may_be_stale).
    Unconfirmed(Bytes),
    NotLeader {
        hint: Option<String>,
    },
    Refused(StoreError),
    Agreed(bool),
}

/// Who holds the store, as its leader last said.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub leader: String,
    pub voters: Vec<String>,
    pub learners: Vec<String>,
    /// Why the store has fewer working voters than it should.
    pub warning: Option<String>,
}

pub async fn read_response(link: &mut Stream) -> io::Result<RaftResponse> {
    let reply: RaftResponse = read_frame(link, MAX_FRAME_SIZE).await?;
    reply.error.clone().map_or(Ok(reply), |error| Err(io::Error::other(error)))
}

pub async fn exchange(link: &mut Stream, call: &RaftRequest) -> io::Result<RaftResponse> {
    write_frame(link, call).await?;
    read_response(link).await
}

/// Splits a client's link into frames, each of which holds one numbered request or response.
pub fn framed(link: crate::peer::Stream) -> Framed<crate::peer::Stream, LengthDelimitedCodec> {
    LengthDelimitedCodec::builder().max_frame_length(MAX_FRAME_SIZE as usize).new_framed(link)
}
