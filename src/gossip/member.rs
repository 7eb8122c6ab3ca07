//! What the cluster knows of one member.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::config::Name;

/// It keeps a member's record well within one datagram.
pub(super) const MAX_APP_ERROR_SIZE: usize = 360;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub name: Name,
    /// Random for each process, which tells a restart or a namesake from the original.
    pub instance: u64,
    /// Raised only by the member itself, to outrank what was said of it. No clock is involved.
    pub incarnation: u64,
    pub state: State,
    pub profile: Profile,
}

/// At one incarnation, a later state overrules an earlier one.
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
    /// It missed a probe, and keeps its keys while it has time to answer.
    Suspect = 1,
    Faulty = 2,
    /// It said goodbye.
    Left = 3,
}

/// What a member says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    pub peer: SocketAddr,
    pub gateway: SocketAddr,
    pub api: SocketAddr,
    pub weight: u32,
    pub version: String,
    pub app: AppHealth,
    /// Its app accepts connections and answers nothing. A [`View`](super::View) shows that as unhealthy.
    pub is_app_hung: bool,
    /// Why the app fails its health check, or how it refuses Ringway's other calls. Empty if it does neither.
    pub app_error: String,
    /// A caller that keeps sending forwarding headers, and is not among the `trusted_proxies`.
    pub untrusted_proxy: Option<IpAddr>,
    /// By an operator, until it is undrained or restarts.
    pub is_drained: bool,
    /// It is drained, and stays so when it restarts.
    pub is_retired: bool,
    /// One of its threads makes no progress.
    pub is_stuck: bool,
    pub is_stopping: bool,
    pub routes_checksum: u32,
    pub store: StoreProfile,
}

/// A member's part in the store. It only helps nodes find each other; the store itself decides.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct StoreProfile {
    /// The store that it knows of, or 0.
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// 0 if it can hold no replica.
    #[prost(fixed64, tag = "2")]
    pub replica: u64,
    /// Its `--expect`, or 0.
    #[prost(uint32, tag = "3")]
    pub expect: u32,
    #[prost(bool, tag = "4")]
    pub is_voter: bool,
    #[prost(bool, tag = "5")]
    pub is_disk_low: bool,
    #[prost(bool, tag = "6")]
    pub is_disk_slow: bool,
    /// It has lately met a node of the same cluster name that knows another store.
    #[prost(bool, tag = "7")]
    pub meets_other_store: bool,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, prost::Enumeration, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum AppHealth {
    /// The node has no app, and only routes.
    None = 0,
    Healthy = 1,
    Unhealthy = 2,
}

/// One process of one member, and where to reach it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Contact {
    pub name: Name,
    pub instance: u64,
    pub address: SocketAddr,
}

impl State {
    pub const ALL: [Self; 4] = [Self::Alive, Self::Suspect, Self::Faulty, Self::Left];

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

    /// Whether it can own keys.
    pub fn is_ready(&self) -> bool {
        self.state.is_live()
            && self.profile.app == AppHealth::Healthy
            && !self.profile.is_drained
            && !self.profile.is_stuck
    }

    /// Which process spoke, and when. Two records of one edition differ only in their state.
    pub(super) fn edition(&self) -> (u64, u64) {
        (self.incarnation, self.instance)
    }

    /// A total order, so that all nodes settle on one record whatever order they hear them in.
    pub(super) fn outranks(&self, other: &Self) -> bool {
        (self.edition(), self.state) > (other.edition(), other.state)
    }

    pub(super) fn in_state(&self, state: State) -> Self {
        Self { state, ..self.clone() }
    }
}
