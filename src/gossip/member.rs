//! The record that gossip keeps for each member.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::config::Name;

/// The most bytes in [`Profile::app_error`]. The limit keeps a member's record well within one datagram.
pub(super) const MAX_APP_ERROR_SIZE: usize = 360;

/// One node's record of a member.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub name: Name,
    /// A random id for the member's process. The id tells apart two processes with the same name, as after a
    /// restart.
    pub instance: u64,
    /// SWIM's incarnation number. A member raises its own number to override earlier records of itself, for example
    /// to refute a suspicion. The number is a counter, and does not depend on any clock.
    pub incarnation: u64,
    pub state: State,
    pub profile: Profile,
}

/// A member's state in gossip. At the same incarnation, a state that is later in this list overrides an earlier
/// state.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    ToSchema,
    prost::Enumeration,
    strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[schema(as = MemberState)]
pub enum State {
    Alive = 0,
    /// The member failed a probe. It keeps its keys while it has time to refute the suspicion.
    Suspect = 1,
    /// The member did not refute a suspicion in time.
    Faulty = 2,
    /// The member announced that it was leaving, or an operator retired it after it died.
    Left = 3,
}

/// The part of a member's record that only the member itself sets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    /// The advertised address for gossip and peer links.
    pub peer: SocketAddr,
    pub gateway: SocketAddr,
    pub api: SocketAddr,
    /// The member's share of the keys, relative to the other members.
    pub weight: u32,
    /// The release of Ringway that the member runs.
    pub version: String,
    pub app: AppHealth,
    /// The app accepts connections but answers nothing. A [`View`](super::View) shows such an app as unhealthy,
    /// unless no other member is ready.
    pub is_app_hung: bool,
    /// Why the app fails its health check, or how the app refuses Ringway's other calls. Empty if there is no such
    /// error.
    pub app_error: String,
    /// A caller that keeps sending forwarding headers, but is not among the `trusted_proxies`.
    pub untrusted_proxy: Option<IpAddr>,
    /// An operator has drained the member. The drain lasts until the member is undrained or restarts.
    pub is_drained: bool,
    /// The member is drained, and stays drained after a restart.
    pub is_retired: bool,
    /// One of the member's threads makes no progress.
    pub is_stuck: bool,
    /// The member has begun a graceful shutdown.
    pub is_stopping: bool,
    /// A checksum of the member's routes, which reveals members whose routes differ.
    pub routes_checksum: u32,
    pub store: StoreProfile,
}

/// A member's part in the store. These fields only help nodes find each other. The store's own log decides who
/// votes.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct StoreProfile {
    /// The id of the store that the member knows, or 0 if it knows no store.
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// The id of the member's replica, or 0 if the member cannot hold a replica.
    #[prost(fixed64, tag = "2")]
    pub replica: u64,
    /// The member's `--expect`, or 0 if the flag is not set.
    #[prost(uint32, tag = "3")]
    pub expect: u32,
    #[prost(bool, tag = "4")]
    pub is_voter: bool,
    #[prost(bool, tag = "5")]
    pub is_disk_low: bool,
    #[prost(bool, tag = "6")]
    pub is_disk_slow: bool,
    /// The member has recently met a node that has the same cluster name but belongs to another store.
    #[prost(bool, tag = "7")]
    pub meets_other_store: bool,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, prost::Enumeration, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum AppHealth {
    /// The node has no app, and only routes requests.
    None = 0,
    Healthy = 1,
    Unhealthy = 2,
}

/// The identity and peer address of one process of a member.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Contact {
    pub name: Name,
    pub instance: u64,
    pub address: SocketAddr,
}

impl State {
    pub const ALL: [Self; 4] = [Self::Alive, Self::Suspect, Self::Faulty, Self::Left];

    /// Whether the state is alive or suspect. A member in either of the other states is called dead.
    pub fn is_live(self) -> bool {
        self <= Self::Suspect
    }
}

impl Profile {
    pub fn new(peer: SocketAddr, gateway: SocketAddr, api: SocketAddr, weight: u32, app: AppHealth) -> Self {
        Self {
            peer,
            gateway,
            api,
            weight,
            version: crate::VERSION.into(),
            app,
            is_app_hung: false,
            app_error: String::new(),
            untrusted_proxy: None,
            is_drained: false,
            is_retired: false,
            is_stuck: false,
            is_stopping: false,
            routes_checksum: 0,
            store: StoreProfile::default(),
        }
    }

    /// Sets or clears `app_error`. A long error is truncated.
    pub fn set_app_error(&mut self, error: Option<&str>) {
        let error = error.unwrap_or_default();
        self.app_error = error[..error.floor_char_boundary(MAX_APP_ERROR_SIZE)].into();
    }

    pub fn is_draining(&self) -> bool {
        self.is_drained || self.is_stopping
    }
}

impl Member {
    pub fn new(name: Name, instance: u64, profile: Profile) -> Self {
        Self { name, instance, incarnation: 0, state: State::Alive, profile }
    }

    pub fn contact(&self) -> Contact {
        Contact { name: self.name.clone(), instance: self.instance, address: self.profile.peer }
    }

    /// Whether the member can own keys.
    pub fn is_ready(&self) -> bool {
        self.state.is_live()
            && self.profile.app == AppHealth::Healthy
            && !self.profile.is_drained
            && !self.profile.is_stuck
    }

    /// The incarnation and the process that this record describes. Two records with the same revision differ only
    /// in their state.
    pub(super) fn revision(&self) -> (u64, u64) {
        (self.incarnation, self.instance)
    }

    /// Whether this record replaces `other`. The order is total, so all nodes settle on the same record, in
    /// whatever order they receive the updates.
    pub(super) fn overrides(&self, other: &Self) -> bool {
        (self.revision(), self.state) > (other.revision(), other.state)
    }

    pub(super) fn in_state(&self, state: State) -> Self {
        Self { state, ..self.clone() }
    }
}
