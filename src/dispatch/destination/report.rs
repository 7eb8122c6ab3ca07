//! Reports the members' states to users, through the API, the log, the control stream and the metrics.

use std::net::{IpAddr, SocketAddr};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::{info, warn};
use utoipa::ToSchema;

use super::topology::Topology;
use crate::config::Name;
use crate::events::Events;
use crate::gossip::{AppHealth, Member, State};
use crate::telemetry::{Gauges, Metrics, Seconds};

/// A member, as the answering node sees it.
#[derive(Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Member)]
pub struct MemberStatus {
    #[schema(example = "n1")]
    pub name: String,
    pub state: State,
    pub app: AppHealth,
    /// Why the app fails its health check, or how it refuses the batches and saga calls that Ringway sends it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub app_error: Option<String>,
    /// An address that keeps sending the member forwarding headers, and is not among its `trusted_proxies`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = String, required = false)]
    pub untrusted_proxy: Option<IpAddr>,
    /// Whether the member owns keys.
    pub in_ring: bool,
    /// Whether the member is kept out of the ring for flapping.
    pub damped: bool,
    /// Whether the member was drained, or is stopping.
    pub draining: bool,
    /// Whether the member was retired. A retired member stays drained, even after a restart, until it is undrained.
    pub retired: bool,
    /// Whether one of the member's threads makes no progress. A stuck member owns no keys and holds no role.
    pub stuck: bool,
    /// A checksum of the member's routes. Members whose routes agree have the same checksum.
    #[schema(example = "7d793037")]
    pub routes_checksum: String,
    #[schema(example = 1)]
    pub weight: u32,
    #[schema(value_type = String, example = "10.0.0.1:7946")]
    pub peer_address: SocketAddr,
    #[schema(value_type = String, example = "10.0.0.1:8080")]
    pub gateway_address: SocketAddr,
    #[schema(value_type = String, example = "10.0.0.1:8081")]
    pub api_address: SocketAddr,
    /// The version of Ringway that the member runs.
    #[schema(example = "0.1.0")]
    pub version: String,
    /// A number that rises when the member changes, restarts or refutes a suspicion.
    pub incarnation: u64,
    /// The work that the member has yet to finish. Only the 202 reply to a drain has this field.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub unfinished: Option<Unfinished>,
    /// How many keys the member's app has failed to release in this drain. Only the reply to a drain has this field, and
    /// only if there are such keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub keys_not_released: Option<u64>,
}

/// The work that a drained member has yet to finish.
#[derive(Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Unfinished {
    /// The keys of actors that its app has yet to release.
    pub keys: u64,
    /// The keys of actors for which a request is still running.
    pub requests: u64,
    /// The batches of events that it is still delivering.
    pub batches: u64,
}

impl Topology {
    pub fn status_of(&self, member: &Member) -> MemberStatus {
        let profile = &member.profile;
        MemberStatus {
            name: member.name.to_string(),
            state: member.state,
            app: profile.app,
            app_error: Some(profile.app_error.clone()).filter(|error| !error.is_empty()),
            untrusted_proxy: profile.untrusted_proxy,
            in_ring: self.is_in_ring(&member.name),
            damped: self.damped.contains(&member.name) && !self.is_in_ring(&member.name),
            draining: member.state.is_live() && profile.is_draining(),
            retired: profile.is_retired,
            stuck: member.state.is_live() && profile.is_stuck,
            routes_checksum: format!("{:08x}", profile.routes_checksum),
            weight: profile.weight,
            peer_address: profile.peer,
            gateway_address: profile.gateway,
            api_address: profile.api,
            version: profile.version.clone(),
            incarnation: member.incarnation,
            unfinished: None,
            keys_not_released: None,
        }
    }

    pub fn ring_checksum(&self) -> String {
        format!("{:08x}", self.ring.checksum())
    }
}

pub struct Reporter {
    events: Events,
    members: Gauges,
    damped: Gauge,
    other_routes: Gauge,
    ring_members: Gauge,
    ring_checksum: Gauge,
    ring_changes: Counter,
    pub build_time: Seconds,
}

impl Reporter {
    pub fn new(events: Events, metrics: &Metrics) -> Self {
        Self {
            events,
            members: metrics.register("members", "Members by state", Gauges::default()),
            damped: metrics.register(
                "members_damped",
                "Members kept out of the ring for flapping",
                Gauge::default(),
            ),
            other_routes: metrics.register(
                "members_with_other_routes",
                "Live members whose routes differ from this node's",
                Gauge::default(),
            ),
            ring_members: metrics.register("ring_members", "Members that own keys", Gauge::default()),
            ring_checksum: metrics.register(
                "ring_checksum",
                "Equal on nodes that agree on owners",
                Gauge::default(),
            ),
            build_time: metrics.register(
                "ring_build_seconds",
                "How long the latest ring took to build",
                Seconds::default(),
            ),
            ring_changes: metrics.register("ring_changes", "Times that keys have moved", Counter::default()),
        }
    }

    /// Announces and logs what changed between two topologies, and updates the metrics.
    pub fn report(&self, me: &Name, old: &Topology, new: &Topology) {
        for member in &new.members {
            let was = old.member(member.name.as_str()).map(|member| old.status_of(member));
            let is = new.status_of(member);
            if member.state.is_live()
                && old.member(member.name.as_str()).is_none_or(|known| known.instance != member.instance)
            {
                self.events.announce("node_started", &json!({ "name": member.name }));
            }
            if was.as_ref() != Some(&is) {
                self.events.announce("member", &is);
            }
            let summary = |status: &MemberStatus| (status.state, status.app, status.in_ring, status.damped);
            if was.is_none_or(|was| summary(&was) != summary(&is)) {
                match is.state {
                    State::Faulty => warn!(peer = %is.peer_address, "{} is faulty", is.name),
                    State::Alive if is.damped => warn!(app = %is.app, "{} is damped for flapping", is.name),
                    _ => {
                        info!(peer = %is.peer_address, app = %is.app, in_ring = is.in_ring, state = %is.state, "member {}", is.name)
                    }
                }
            }
        }
        for member in old.members.iter().filter(|member| new.member(member.name.as_str()).is_none()) {
            self.events.announce("member_forgotten", &json!({ "name": member.name }));
        }
        if old.ring.members() != new.ring.members() {
            let names: Vec<_> = new.ring.members().iter().map(|(name, _)| name).collect();
            self.events.announce("ring", &json!({ "ring_checksum": new.ring_checksum(), "members": names }));
            self.ring_changes.inc();
        }
        for state in State::ALL {
            let count = new.members.iter().filter(|member| member.state == state).count();
            self.members.get_or_create(&vec![("state", state.to_string())]).set(count as i64);
        }
        let my_routes = new.member(me.as_str()).map(|me| me.profile.routes_checksum);
        let differing = new
            .members
            .iter()
            .filter(|member| member.state.is_live() && Some(member.profile.routes_checksum) != my_routes);
        self.other_routes.set(differing.count() as i64);
        self.damped.set(new.damped.iter().filter(|name| !new.is_in_ring(name)).count() as i64);
        self.ring_members.set(new.ring.members().len() as i64);
        self.ring_checksum.set(new.ring.checksum().into());
    }
}
