//! Raft's types as Ringway stores and sends them, so that no upgrade of openraft changes the format.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;
use openraft::type_config::alias::{EntryOf, LogIdOf, StoredMembershipOf, VoteOf};
use openraft::vote::leader_id_adv::LeaderId;
use openraft::{EntryPayload, StoredMembership};
use prost::Message;

use crate::runtime::RaftRuntime;
use crate::store::StoreError;

openraft::declare_raft_types!(
    /// To openraft, a node's id is a replica's random id, and its `Node` is the name of the member that holds it.
    pub Types: D = Proposal, R = Replies, Node = String, AsyncRuntime = RaftRuntime
);

pub type Entry = EntryOf<Types>;
pub type LogId = LogIdOf<Types>;
pub type Vote = VoteOf<Types>;
pub type Membership = openraft::Membership<u64, String>;

/// One reply for each command that was applied. An entry that reaches its limit leaves its last commands unapplied, and
/// they have no replies.
pub type Replies = Vec<Result<Bytes, StoreError>>;

/// The payload of a normal log entry. A proposal with no `sender` is the leader's own, and also fires the timers that
/// are due.
#[derive(Clone, PartialEq, Message)]
pub struct Proposal {
    #[prost(message, repeated, tag = "6")]
    pub commands: Vec<EncodedCommand>,
    /// Log time in milliseconds. It advances by the leader's monotonic clock.
    #[prost(uint64, tag = "3")]
    pub time: u64,
    /// Identifies a client's entry, so that the entry applies once even if it is resent.
    #[prost(message, optional, tag = "4")]
    pub sender: Option<EntryId>,
    /// The term in which the leader proposed its own commands. They are skipped if the entry has any other term.
    #[prost(uint64, optional, tag = "5")]
    pub term: Option<u64>,
    /// The leader's wall clock when it proposed the entry.
    #[prost(uint64, tag = "7")]
    pub wall: u64,
    /// The entries that the sender's process has given up on. None of them can apply after this entry.
    #[prost(message, repeated, tag = "8")]
    pub abandoned: Vec<EntryId>,
    /// The leader's data format, which selects the rules for applying the entry. It is 0 before format 4.
    #[prost(uint64, tag = "9")]
    pub format: u64,
    /// The least free space on a voter's disk, above `store.min_free`.
    #[prost(uint64, tag = "10")]
    pub disk_room: u64,
}

#[derive(Clone, PartialEq, Message, serde::Serialize, serde::Deserialize)]
pub struct EncodedCommand {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub body: Bytes,
}

impl EncodedCommand {
    /// The name that replaces the name of a command which the leader refused. The body is then the encoded error. The
    /// refusal goes in the log so that a client that resends the entry gets the same reply.
    pub const REFUSED: &str = "";

    /// The approximate number of bytes that the command takes in an entry.
    pub fn size(&self) -> usize {
        self.name.len() + self.body.len()
    }
}

/// A client's id for one of its entries, by which replicas detect duplicates.
#[derive(Clone, Copy, PartialEq, Message, serde::Serialize, serde::Deserialize)]
pub struct EntryId {
    /// The random id of one lane of one process.
    #[prost(fixed64, tag = "1")]
    pub client: u64,
    /// The entry's serial number within that lane.
    #[prost(uint64, tag = "2")]
    pub number: u64,
    /// The client waits for no lower number. This equals `number`, except in the log entries of format 1, whose clients had
    /// several entries under way at once.
    #[prost(uint64, tag = "3")]
    pub floor: u64,
}

impl std::fmt::Display for Proposal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} commands", self.commands.len())
    }
}

/// A term, and the candidate that was voted for in that term.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct VoteRecord {
    #[prost(uint64, tag = "1")]
    term: u64,
    #[prost(fixed64, tag = "2")]
    replica: u64,
    /// Whether a majority has granted the vote, which makes the candidate the leader.
    #[prost(bool, tag = "3")]
    is_committed: bool,
}

/// An entry's index, with the term and id of the leader that created it.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct LogIdRecord {
    #[prost(uint64, tag = "1")]
    term: u64,
    #[prost(fixed64, tag = "2")]
    replica: u64,
    #[prost(uint64, tag = "3")]
    index: u64,
}

/// A log entry. With neither a proposal nor a membership, it is the no-op entry that starts a term.
#[derive(Clone, PartialEq, Message)]
pub struct EntryRecord {
    #[prost(message, required, tag = "1")]
    pub id: LogIdRecord,
    #[prost(message, optional, tag = "2")]
    pub proposal: Option<Proposal>,
    #[prost(message, optional, tag = "3")]
    membership: Option<MembershipRecord>,
}

/// One record of the journal: either an entry, or a truncation of the log.
#[derive(Clone, PartialEq, Message)]
pub struct LogRecord {
    #[prost(message, optional, tag = "1")]
    pub entry: Option<EntryRecord>,
    /// Truncates the log: earlier records of entries with this index or a higher one are discarded.
    #[prost(uint64, optional, tag = "2")]
    pub void_from: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct MembershipRecord {
    /// One set of voters, or the old and the new set during joint consensus.
    #[prost(message, repeated, tag = "1")]
    voters: Vec<VoterSet>,
    /// The member's name for each voter and learner, by replica id.
    #[prost(btree_map = "fixed64, string", tag = "2")]
    names: BTreeMap<u64, String>,
}

#[derive(Clone, PartialEq, Message)]
struct VoterSet {
    #[prost(fixed64, repeated, tag = "1")]
    replicas: Vec<u64>,
}

/// How much of the log the state machine has applied. It is also a snapshot's metadata.
#[derive(Clone, PartialEq, Message)]
pub struct Progress {
    /// The last entry that was applied.
    #[prost(message, optional, tag = "1")]
    pub applied: Option<LogIdRecord>,
    /// The entry that set `membership`.
    #[prost(message, optional, tag = "2")]
    pub membership_at: Option<LogIdRecord>,
    #[prost(message, optional, tag = "3")]
    pub membership: Option<MembershipRecord>,
}

/// One row of a snapshot.
#[derive(Clone, PartialEq, Message)]
pub struct Row {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub value: Bytes,
}

impl From<Vote> for VoteRecord {
    fn from(vote: Vote) -> Self {
        Self { term: vote.leader_id.term, replica: vote.leader_id.node_id, is_committed: vote.committed }
    }
}

impl From<VoteRecord> for Vote {
    fn from(vote: VoteRecord) -> Self {
        Self { leader_id: LeaderId { term: vote.term, node_id: vote.replica }, committed: vote.is_committed }
    }
}

impl From<LogId> for LogIdRecord {
    fn from(id: LogId) -> Self {
        Self { term: id.leader_id.term, replica: id.leader_id.node_id, index: id.index }
    }
}

impl From<LogIdRecord> for LogId {
    fn from(id: LogIdRecord) -> Self {
        Self::new(LeaderId { term: id.term, node_id: id.replica }, id.index)
    }
}

impl From<&Membership> for MembershipRecord {
    fn from(membership: &Membership) -> Self {
        let voters = membership
            .get_joint_config()
            .iter()
            .map(|set| VoterSet { replicas: set.iter().copied().collect() });
        Self {
            voters: voters.collect(),
            names: membership.nodes().map(|(id, name)| (*id, name.clone())).collect(),
        }
    }
}

impl TryFrom<MembershipRecord> for Membership {
    type Error = io::Error;

    fn try_from(record: MembershipRecord) -> io::Result<Self> {
        let voters = record.voters.into_iter().map(|set| set.replicas.into_iter().collect());
        Self::new(voters.collect(), record.names).map_err(io::Error::other)
    }
}

impl From<Entry> for EntryRecord {
    fn from(entry: Entry) -> Self {
        let (proposal, membership) = match entry.payload {
            EntryPayload::Blank => (None, None),
            EntryPayload::Normal(proposal) => (Some(proposal), None),
            EntryPayload::Membership(membership) => (None, Some((&membership).into())),
        };
        Self { id: entry.log_id.into(), proposal, membership }
    }
}

impl EntryRecord {
    pub fn into_entry(self) -> io::Result<Entry> {
        let payload = match (self.proposal, self.membership) {
            (Some(proposal), _) => EntryPayload::Normal(proposal),
            (_, Some(membership)) => EntryPayload::Membership(membership.try_into()?),
            (None, None) => EntryPayload::Blank,
        };
        Ok(Entry { log_id: self.id.into(), payload })
    }
}

impl Progress {
    pub fn new(applied: Option<LogId>, membership: &StoredMembershipOf<Types>) -> Self {
        let membership_at = membership.log_id().map(Into::into);
        Self {
            applied: applied.map(Into::into),
            membership_at,
            membership: Some(membership.membership().into()),
        }
    }

    pub fn into_parts(self) -> io::Result<(Option<LogId>, StoredMembershipOf<Types>)> {
        let membership = self.membership.map(Membership::try_from).transpose()?.unwrap_or_default();
        Ok((
            self.applied.map(Into::into),
            StoredMembership::new(self.membership_at.map(Into::into), membership),
        ))
    }
}
