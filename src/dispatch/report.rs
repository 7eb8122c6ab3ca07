//! Tells users about members: in the API, the log, the control stream and the metrics.

use std::net::SocketAddr;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::{info, warn};
use utoipa::ToSchema;

use super::Topology;
use crate::events::Events;
use crate::gossip::{AppHealth, Member, State};
use crate::telemetry::{Gauges, Metrics};

/// A member, as the answering node sees it.
#[derive(Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Member)]
pub struct MemberStatus {
    #[schema(example = "n1")]
    pub name: String,
    pub state: State,
    pub app: AppHealth,
    /// Whether it owns keys.
    pub in_ring: bool,
    /// Whether it is kept out of the ring for flapping.
    pub damped: bool,
    #[schema(example = 1)]
    pub weight: u32,
    #[schema(value_type = String, example = "10.0.0.1:7946")]
    pub peer_address: SocketAddr,
    #[schema(value_type = String, example = "10.0.0.1:8080")]
    pub gateway_address: SocketAddr,
    #[schema(value_type = String, example = "10.0.0.1:8081")]
    pub api_address: SocketAddr,
    /// Of Ringway.
    #[schema(example = "0.1.0")]
    pub version: String,
    /// Rises when the member changes, restarts or refutes a suspicion.
    pub incarnation: u64,
}

impl Topology {
    pub fn status_of(&self, member: &Member) -> MemberStatus {
        let profile = &member.profile;
        MemberStatus {
            name: member.name.to_string(),
            state: member.state,
            app: profile.app,
            in_ring: self.is_in_ring(&member.name),
            damped: false,
            weight: profile.weight,
            peer_address: profile.peer,
            gateway_address: profile.gateway,
            api_address: profile.api,
            version: profile.version.clone(),
            incarnation: member.incarnation,
        }
    }

    pub fn ring_checksum(&self) -> String {
        format!("{:08x}", self.ring.checksum())
    }
}

pub struct Reporter {
    events: Events,
    members: Gauges,
    ring_members: Gauge,
    ring_checksum: Gauge,
    ring_changes: Counter,
}

impl Reporter {
    pub fn new(events: Events, metrics: &Metrics) -> Self {
        Self {
            events,
            members: metrics.register("members", "Members by state", Gauges::default()),
            ring_members: metrics.register("ring_members", "Members that own keys", Gauge::default()),
            ring_checksum: metrics.register(
                "ring_checksum",
                "Equal on nodes that agree on owners",
                Gauge::default(),
            ),
            ring_changes: metrics.register("ring_changes", "Times that keys have moved", Counter::default()),
        }
    }

    pub fn report(&self, old: &Topology, new: &Topology) {
        for member in &new.members {
            let (was, is) =
                (old.member(member.name.as_str()).map(|member| old.status_of(member)), new.status_of(member));
            if was.as_ref() != Some(&is) {
                self.events.announce("member", &is);
            }
            if was.is_none_or(|was| (was.state, was.app, was.in_ring) != (is.state, is.app, is.in_ring)) {
                match is.state {
                    State::Faulty => warn!(peer = %is.peer_address, "{} is faulty", is.name),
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
        self.ring_members.set(new.ring.members().len() as i64);
        self.ring_checksum.set(new.ring.checksum().into());
    }
}
