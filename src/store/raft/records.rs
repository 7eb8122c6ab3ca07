//! Raft's types as Ringway stores and sends them, so that no upgrade of openraft changes the format.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;
use openraft::type_config::alias::{EntryOf, LogIdOf, StoredMembershipOf, VoteOf};
use openraft::vote::leader_id_adv::LeaderId;
use openraft::{EntryPayload, StoredMembership};
use prost::Message;

use crate::store::StoreError;

openraft::declare_raft_types!(
    /// A node is a replica's random id, and the name of the member that holds it.
    pub Types: D = Proposal, R = Replies, Node = String
);

pub type Entry = EntryOf<Types>;
pub type LogId = LogIdOf<Types>;
pub type Vote = VoteOf<Types>;
pub type Membership = openraft::Membership<u64, String>;

/// One for each command of an entry that was applied. An entry that reaches its limit leaves the rest unapplied.
pub type Replies = Vec<Result<Bytes, StoreError>>;

/// The commands of one entry. With no sender it is the leader's own, and also rings the timers.
#[derive(Clone, PartialEq, Message)]
pub struct Proposal {
    #[prost(message, repeated, tag = "6")]
    pub commands: Vec<EncodedCommand>,
    /// Log time in milliseconds. It advances by the leader's monotonic clock.
    #[prost(uint64, tag = "3")]
    pub time: u64,
    /// For a client's command, which may be resent.
    #[prost(message, optional, tag = "4")]
    pub sender: Option<EntryId>,
    /// For the leader's own command, which is void in any other term.
    #[prost(uint64, optional, tag = "5")]
    pub term: Option<u64>,
    #[prost(uint64, tag = "7")]
    pub wall: u64,
    /// The entries that the sender's process has given up on. None of them applies after this one.
    #[prost(message, repeated, tag = "8")]
    pub abandoned: Vec<EntryId>,
    /// The data format of the leader, whose rules the entry applies by. It is 0 before format 4.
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
    /// In place of a machine, for a command that the leader turned away. The body is the error, so that
    /// a client that resends is told the same.
    pub const REFUSED: &str = "";

    /// About what the command takes in an entry.
    pub fn size(&self) -> usize {
        self.name.len() + self.body.len()
    }
}

#[derive(Clone, Copy, PartialEq, Message, serde::Serialize, serde::Deserialize)]
pub struct EntryId {
    #[prost(fixed64, tag = "1")]
    pub client: u64,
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

#[derive(Clone, Copy, PartialEq, Message)]
pub struct VoteRecord {
    #[prost(uint64, tag = "1")]
    term: u64,
    #[prost(fixed64, tag = "2")]
    replica: u64,
    #[prost(bool, tag = "3")]
    is_committed: bool,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct LogIdRecord {
    #[prost(uint64, tag = "1")]
    term: u64,
    #[prost(fixed64, tag = "2")]
    replica: u64,
    #[prost(uint64, tag = "3")]
    index: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct EntryRecord {
    #[prost(message, required, tag = "1")]
    pub id: LogIdRecord,
    #[prost(message, optional, tag = "2")]
    pub proposal: Option<Proposal>,
    #[prost(message, optional, tag = "3")]
    membership: Option<MembershipRecord>,
}

/// What the journal holds: an entry, or word that those from an index on no longer count.
#[derive(Clone, PartialEq, Message)]
pub struct LogRecord {
    #[prost(message, optional, tag = "1")]
    pub entry: Option<EntryRecord>,
    #[prost(uint64, optional, tag = "2")]
    pub void_from: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct MembershipRecord {
    /// Two sets during a change.
    #[prost(message, repeated, tag = "1")]
    voters: Vec<VoterSet>,
    #[prost(btree_map = "fixed64, string", tag = "2")]
    names: BTreeMap<u64, String>,
}

#[derive(Clone, PartialEq, Message)]
struct VoterSet {
    #[prost(fixed64, repeated, tag = "1")]
    replicas: Vec<u64>,
}

/// How far the state has got. It also heads a snapshot.
#[derive(Clone, PartialEq, Message)]
pub struct Progress {
    #[prost(message, optional, tag = "1")]
    pub applied: Option<LogIdRecord>,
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
