//! What nodes say to each other.

use std::sync::Arc;
use std::time::Duration;

use super::{Contact, Member};
use crate::config::Name;

#[derive(Clone, Debug, PartialEq)]
pub struct Packet {
    pub from: Contact,
    /// Of the sender's live members. A difference that outlasts the rumors prompts a sync.
    pub checksum: u64,
    /// The store that the sender knows of, or 0. Nodes that know different ones ignore each other.
    pub store: u64,
    pub body: Body,
    pub rumors: Vec<Rumor>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    /// Nothing but the rumors.
    Gossip,
    Ping {
        probe: u64,
    },
    Ack {
        probe: u64,
    },
    /// "Ping this member for me."
    PingFor {
        probe: u64,
        target: Contact,
    },
    /// "I tried, and heard nothing either." It shows the prober that its own network works.
    Nack {
        probe: u64,
    },
    /// The rumors are the sender's whole table. TCP only.
    Sync,
    SyncReply,
    /// "We have one name, and I have run for this long." TCP only.
    Challenge {
        uptime: Duration,
    },
    Ruling {
        challenger_stays: bool,
    },
    /// "Has this member's flap score passed the limit for you too?" Only a yes is answered.
    DoesItFlap {
        subject: Contact,
    },
    ItFlaps {
        subject: Contact,
    },
    /// An operator's order, for the recipient itself. TCP only.
    Drain {
        is_drained: bool,
    },
}

/// One node's record of a member.
#[derive(Clone, Debug, PartialEq)]
pub struct Rumor {
    pub member: Arc<Member>,
    /// For a suspect: the members whose own probes of it failed.
    pub accusers: Vec<Name>,
    /// For a dead member: how much longer it stays listed, so that passing it on does not renew it.
    pub listed_for: Duration,
    pub damping: Damping,
}

/// The cluster's latest decision on whether a member flaps. Unlike the rest, the member has no say in it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Damping {
    /// Counts the decisions.
    pub epoch: u64,
    pub is_damped: bool,
    /// Passed on only while it is damped.
    pub score: f64,
}

impl Damping {
    pub(super) fn rank(self) -> (u64, bool) {
        (self.epoch, self.is_damped)
    }
}

impl From<Arc<Member>> for Rumor {
    fn from(member: Arc<Member>) -> Self {
        Self { member, accusers: Vec::new(), listed_for: Duration::ZERO, damping: Damping::default() }
    }
}
