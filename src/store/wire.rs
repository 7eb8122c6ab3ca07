//! What travels over a store link: a [`Call`], answered by a [`Return`], again and again.

use std::io;

use bytes::Bytes;
use prost::{Message, Oneof};
use serde::{Deserialize, Serialize};

use super::records::{EntryRecord, LogIdRecord, Order, Progress, Replies, Sender, VoteRecord};
use crate::peer::{Stream, read_frame, write_frame};

pub const MAX_FRAME_SIZE: u32 = 64 << 20;

#[derive(Clone, PartialEq, Message)]
pub struct Call {
    #[prost(uint64, tag = "1")]
    pub store: u64,
    /// Raft's calls are for one replica, so a wiped node can never answer for its past self.
    #[prost(fixed64, tag = "2")]
    pub replica: u64,
    #[prost(oneof = "Kind", tags = "21, 22, 23, 24, 25, 26, 27")]
    pub kind: Option<Kind>,
}

/// Lower tags were those of earlier formats, whose nodes must not take these calls for theirs.
#[derive(Clone, PartialEq, Oneof)]
pub enum Kind {
    #[prost(message, tag = "21")]
    Append(Append),
    #[prost(message, tag = "22")]
    Vote(Ballot),
    #[prost(message, tag = "23")]
    PreVote(Ballot),
    /// From the leader, to its successor and the other voters.
    #[prost(message, tag = "24")]
    Transfer(Ballot),
    /// Followed by [`Chunk`](super::chunks::Chunk)s, of which the last is empty.
    #[prost(message, tag = "25")]
    Snapshot(SnapshotHead),
    /// From here on the link is a client's line, and nothing is returned.
    #[prost(bool, tag = "26")]
    Line(bool),
    /// For the leader. Chunks follow its return.
    #[prost(bool, tag = "27")]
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
pub struct Return {
    /// Set if the call could not be handled, and then nothing else is.
    #[prost(string, optional, tag = "1")]
    pub error: Option<String>,
    #[prost(bool, tag = "2")]
    pub is_accepted: bool,
    #[prost(message, optional, tag = "3")]
    pub vote: Option<VoteRecord>,
    #[prost(message, optional, tag = "4")]
    pub log_id: Option<LogIdRecord>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    Write {
        commands: Vec<Order>,
        sender: Sender,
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
    /// "Do you see just these fresh nodes too?" It goes to each of them, and not to a leader.
    Found {
        founders: Vec<(String, u64)>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Read {
    pub name: String,
    pub query: Bytes,
    /// How long the leader waits for the news that the query asks for.
    pub wait: std::time::Duration,
    pub may_be_stale: bool,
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

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Told {
    Written(Replies),
    Done { value: Bytes, shape: Option<Shape> },
    NotLeader { hint: Option<String> },

    Refused { reason: String },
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

pub async fn read_return(link: &mut Stream) -> io::Result<Return> {
    let reply: Return = read_frame(link, MAX_FRAME_SIZE).await?;
    reply.error.clone().map_or(Ok(reply), |error| Err(io::Error::other(error)))
}

pub async fn exchange(link: &mut Stream, call: &Call) -> io::Result<Return> {
    write_frame(link, call).await?;
    read_return(link).await
}
