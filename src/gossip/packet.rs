//! The messages of the gossip protocol. The `wire` module encodes them.

use std::sync::Arc;
use std::time::Duration;

use super::{Contact, Member};
use crate::config::Name;

/// One message, with the membership updates that are piggybacked on it.
#[derive(Clone, Debug, PartialEq)]
pub struct Packet {
    pub from: Contact,
    /// A checksum of the sender's live members. A mismatch starts a sync, once neither node has updates left to
    /// send.
    pub checksum: u64,
    /// The id of the store that the sender knows, or 0. Nodes that know different stores ignore each other.
    pub store: u64,
    pub body: Body,
    pub updates: Vec<Update>,
}

/// A packet's message. A `probe` field is the id that matches an ack or nack to its ping.
#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    /// No message. The packet only carries updates.
    Gossip,
    /// Asks the recipient for an ack.
    Ping { probe: u64 },
    /// Answers a ping, either directly or through the member that handled a ping-req.
    Ack { probe: u64 },
    /// SWIM's ping-req. Asks the recipient to ping `target`, and to relay the ack.
    PingReq { probe: u64, target: Contact },
    /// Lifeguard's nack. The target of a ping-req did not answer in time. A nack shows the prober that its own
    /// network works.
    Nack { probe: u64 },
    /// Starts a full exchange of tables. The updates are the sender's whole table. TCP only.
    Sync,
    /// Answers a sync. The updates are the sender's whole table.
    SyncReply,
    /// Tells the recipient that the sender has the same name. The process with the longer uptime keeps the name.
    /// TCP only.
    Challenge { uptime: Duration },
    /// Answers a challenge, and says which process keeps the name.
    ChallengeReply { challenger_stays: bool },
    /// Asks whether the recipient's own flap score for `subject` has reached the limit. The recipient replies only
    /// if the score has.
    FlapPoll { subject: Contact },
    /// A vote to damp `subject`.
    FlapVote { subject: Contact },
    /// An operator's request to drain or undrain the recipient. TCP only.
    Drain { is_drained: bool },
}

/// A membership update: the sender's current record of one member.
#[derive(Clone, Debug, PartialEq)]
pub struct Update {
    pub member: Arc<Member>,
    /// For a suspect member, the nodes whose own probes of that member failed. These are Lifeguard's independent
    /// suspicions.
    pub suspected_by: Vec<Name>,
    /// For a dead member, how much longer the member stays listed. Sending the remaining time keeps each hop from
    /// renewing the listing.
    pub listed_for: Duration,
    pub damping: Damping,
}

/// The cluster's latest decision on whether a member is damped. The decision is separate from the member's record,
/// so the member cannot refute it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Damping {
    /// The number of decisions about this member so far.
    pub epoch: u64,
    pub is_damped: bool,
    /// The member's flap score. The score is sent to other nodes only while the member is damped.
    pub score: f64,
}

impl Damping {
    /// Orders decisions. The higher epoch wins, and within one epoch a decision to damp wins.
    pub(super) fn rank(self) -> (u64, bool) {
        (self.epoch, self.is_damped)
    }
}

impl From<Arc<Member>> for Update {
    fn from(member: Arc<Member>) -> Self {
        Self { member, suspected_by: Vec::new(), listed_for: Duration::ZERO, damping: Damping::default() }
    }
}
