//! The calls that describe the cluster and its ring, find a key's owners, and take a backup.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{RawQuery, State};
use axum::response::IntoResponse;
use http::header::CONTENT_TYPE;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::extract::Query;
use crate::dispatch::{Topology, key};
use crate::problem::{Code, Problem};
use crate::ring::Position;
use crate::store::Shape;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Cluster {
    #[schema(example = "ringway")]
    pub name: String,
    /// The node that answered.
    #[schema(example = "n1")]
    pub node: String,
    /// A checksum of the ring. Nodes that agree on every key's owner have the same checksum.
    #[schema(example = "5d41402a")]
    pub ring_checksum: String,
    /// The number of members that are alive or suspect.
    #[schema(example = 3)]
    pub live_members: usize,
    /// The number of members that own keys.
    #[schema(example = 3)]
    pub ring_members: usize,
    pub store: Store,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Store {
    /// Whether the answering node's session with the store is live.
    pub available: bool,
    /// The member that leads the store. The store's leader need not lead any role.
    #[schema(required)]
    pub leader: Option<String>,
    pub voters: Vec<String>,
    /// The members whose replicas are still catching up, and do not vote yet.
    pub learners: Vec<String>,
    /// What is wrong with the store, and how to fix it. The value is null if nothing is wrong.
    #[schema(required)]
    pub problem: Option<String>,
}

impl Api {
    fn store(&self) -> Store {
        let Self { lease, store, .. } = self;
        let available = lease.live_session().is_some();
        let Shape { leader, voters, learners, warning } = store.shape().unwrap_or_default();
        let warnings = store.warnings().into_iter().chain(if available { warning } else { None });
        let outage = (!available).then(|| store.unavailable_reason());
        let problems: Vec<_> = outage.into_iter().chain(warnings).collect();
        let problem = (!problems.is_empty()).then(|| problems.join(". Also, "));
        Store { available, leader: available.then_some(leader), voters, learners, problem }
    }

    pub(super) fn cluster(&self, topology: &Topology) -> Cluster {
        Cluster {
            name: self.cluster.to_string(),
            node: self.directory.me.to_string(),
            ring_checksum: topology.ring_checksum(),
            live_members: topology.members.iter().filter(|member| member.state.is_live()).count(),
            ring_members: topology.ring.members().len(),
            store: self.store(),
        }
    }
}

/// Describe the cluster
#[utoipa::path(get, path = "/v1/cluster", tag = "cluster", responses(
    (status = OK, description = "The response describes the cluster as this node sees it", body = Cluster),
))]
pub async fn get_cluster(State(api): State<Arc<Api>>) -> Json<Cluster> {
    Json(api.cluster(&api.directory.topology()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct OwnerCount {
    /// The maximum number of members to return.
    #[param(minimum = 1, default = 1)]
    n: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Owners {
    /// The key's owner, followed by the members that would inherit the key, in order. The list is empty while no app
    /// is healthy.
    #[schema(example = json!(["n2", "n3"]))]
    pub owners: Vec<String>,
    /// The key's position on the ring, which is the key's FarmHash `Fingerprint32`.
    #[schema(value_type = u64, example = 603_346_334)]
    pub position: u32,
    #[schema(example = "5d41402a")]
    pub ring_checksum: String,
}

/// Find a key's owners
#[utoipa::path(get, path = "/v1/owners", tag = "cluster",
    params(("key" = String, Query, description = "The key, percent-encoded. A key may hold any bytes", min_length = 1, example = "alice"), OwnerCount),
    responses(
        (status = OK, description = "The response lists the key's owner, and then the members that would inherit the key", body = Owners),
        (status = BAD_REQUEST, description = "The key is missing, empty, repeated or too long, or `n` is not valid"),
    ),
)]
pub async fn get_owners(
    State(api): State<Arc<Api>>,
    Query(OwnerCount { n }): Query<OwnerCount>,
    RawQuery(query): RawQuery,
) -> Result<Json<Owners>, Problem> {
    let count = n.unwrap_or(1) as usize;
    if count == 0 {
        return Err(Code::BadRequest.because("`n` must be at least 1"));
    }
    let keys = key::in_query(query.as_deref(), "key");
    let position =
        Position::of(&key::only(keys, &"the query parameter `key`", api.server.limits().key_size)?);
    let topology = api.directory.topology();
    let owners = topology.ring.owners(position).take(count).map(ToString::to_string).collect();
    Ok(Json(Owners { owners, position: position.0, ring_checksum: topology.ring_checksum() }))
}

#[derive(Serialize, ToSchema)]
pub struct Ring {
    /// The members in the ring, sorted by name.
    members: Vec<RingMember>,
    /// The owners of 128 evenly spaced positions, as indexes into `members`. Use the samples to draw the ring.
    samples: Vec<usize>,
}

#[derive(Serialize, ToSchema)]
pub struct RingMember {
    #[schema(example = "n1")]
    name: String,
    /// The fraction of all keys that this member owns.
    #[schema(example = 0.34)]
    share: f64,
}

/// Describe the ring
#[utoipa::path(get, path = "/v1/ring", tag = "cluster", responses((status = OK, description = "The response describes the ring as this node sees it", body = Ring)))]
pub async fn get_ring(State(api): State<Arc<Api>>) -> Json<Ring> {
    let ring = &api.directory.topology().ring;
    let members = ring.members().iter().zip(ring.shares());
    Json(Ring {
        members: members.map(|((name, _), share)| RingMember { name: name.to_string(), share }).collect(),
        samples: (0..128).filter_map(|step| ring.preference(Position(step << 25)).next()).collect(),
    })
}

/// A backup file, which `ringway restore` reads.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary, example = "Ringway backup\n…")]
#[expect(dead_code, reason = "only for the OpenAPI document")]
struct BackupFile(Vec<u8>);

/// Take a backup of the store
///
/// The backup is a consistent snapshot of the store, and has a checksum. The command `ringway backup` makes this
/// call, and also checks that the whole file has arrived.
#[utoipa::path(get, path = "/v1/backup", extensions(("x-ringway-kind" = json!("admin"))), tag = "cluster", responses(
    (status = OK, description = "The response streams the backup file", content_type = "application/octet-stream", body = inline(BackupFile)),
    (status = SERVICE_UNAVAILABLE, description = "The store is unavailable"),
))]
pub async fn get_backup(State(api): State<Arc<Api>>) -> Result<impl IntoResponse, Problem> {
    Ok(([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(api.store.back_up().await?)))
}
