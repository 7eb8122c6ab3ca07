//! The calls that create, describe, pause, resume, purge, replay and delete queues.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::extract::{Body, JsonResult, NoFields, Paging, Path, Query};
use super::openapi::NeedsStore;
use crate::config::Name;
use crate::json::optional_text_or_integer;
use crate::problem::{Code, Problem};
use crate::queue::{
    self, CreateQueue, Delete, HasEnded, Hold, HoldChange, HoldKind, HoldStatus, InspectQueues, Purge,
    QueueActivity, QueueSettings, QueueStatus, Replay, ReplaySelection, Settings,
};
use crate::runtime::{self, Instant};
use crate::units::Timestamp;

/// How long a call waits for a pause or a replay to finish, before it answers 202.
const WAIT_LIMIT: Duration = Duration::from_secs(5);

type JsonWithStatus<T> = Result<(StatusCode, Json<T>), Problem>;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct QueuePath {
    /// The queue's name.
    #[param(value_type = String, example = "receipts", pattern = "^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$")]
    pub queue: Name,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct QueuePage {
    /// The queues, sorted by name.
    pub queues: Vec<QueueStatus>,
    /// The value to pass as `after` to get the next page. The last page has no `next`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub next: Option<String>,
}

/// List the queues
#[utoipa::path(get, path = "/v1/queues", tag = "queues", params(Paging),
    responses(NeedsStore, (status = OK, description = "The response lists one page of queues", body = QueuePage)))]
pub async fn list_queues(State(api): State<Arc<Api>>, Query(paging): Query<Paging>) -> JsonResult<QueuePage> {
    paging.limit()?;
    let all = api.queues(None).await?;
    let (page, next) = paging.page_of(&all, |queue| &queue.name)?;
    Ok(Json(QueuePage { queues: page.to_vec(), next }))
}

/// Describe a queue
#[utoipa::path(get, path = "/v1/queues/{queue}", tag = "queues", params(QueuePath),
    responses(NeedsStore, (status = OK, description = "The response describes the queue", body = QueueStatus)))]
pub async fn get_queue(
    State(api): State<Arc<Api>>,
    Path(QueuePath { queue }): Path<QueuePath>,
) -> JsonResult<QueueStatus> {
    api.queue(&queue).await.map(Json)
}

/// Create a queue, or replace its settings
///
/// This call is safe to repeat. The call never pauses or resumes a queue that already exists.
#[utoipa::path(put, path = "/v1/queues/{queue}", tag = "queues", params(QueuePath), request_body = QueueSettings, responses(
    NeedsStore,
    (status = CREATED, description = "The queue is created", body = QueueStatus),
    (status = OK, description = "The queue already existed, and now has these settings", body = QueueStatus),
    (status = CONFLICT, description = "The queue exists with a different `order`, `role`, `actor` or `conflate`, or the cluster has too many queues"),
))]
pub async fn put_queue(
    State(api): State<Arc<Api>>,
    Path(QueuePath { queue }): Path<QueuePath>,
    Body(settings): Body<QueueSettings>,
) -> JsonWithStatus<QueueStatus> {
    let settings = Settings::from(settings);
    settings.check(|path| api.own_calls.actor_and_role(path))?;
    if let Some(role) = &settings.role {
        api.role(role).await.map_err(|problem| match problem.code {
            Code::NotFound => {
                Code::BadRequest.because(format!("there is no role {role}; create the role first"))
            }
            _ => problem,
        })?;
    }
    let create = CreateQueue {
        queue: queue.clone(),
        settings,
        running: queue::running(&api.directory),
        salt: Some(runtime::random()),
    };
    let is_new = api.store.write(&create).await??;
    Ok((if is_new { StatusCode::CREATED } else { StatusCode::OK }, Json(api.queue(&queue).await?)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Force {
    /// Whether to delete the queue even if it holds events. The events are then lost.
    #[serde(default)]
    force: bool,
}

/// Delete a queue
#[utoipa::path(delete, path = "/v1/queues/{queue}", tag = "queues", params(QueuePath, Force), responses(
    NeedsStore,
    (status = NO_CONTENT, description = "The queue is deleted"),
    (status = CONFLICT, description = "The queue holds events, and `force` is not set"),
))]
pub async fn delete_queue(
    State(api): State<Arc<Api>>,
    Path(QueuePath { queue }): Path<QueuePath>,
    Query(Force { force }): Query<Force>,
) -> Result<StatusCode, Problem> {
    api.store.write(&Delete { queue, is_forced: force }).await??;
    Ok(StatusCode::NO_CONTENT)
}

/// Where a pause or a resume applies. Unknown parameters are refused, because a misspelt `node` would otherwise make
/// the call act on the whole cluster.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Scope {
    /// A member's name, or `self` for the node that answers. Without this parameter, the call applies to the whole
    /// cluster.
    #[param(value_type = Option<String>, example = "self")]
    node: Option<Name>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct HoldChanged {
    /// Whether the call changed the hold. The value is false if the hold was already in the requested state.
    pub changed: bool,
    /// The state of the hold that the call named, which is the cluster's hold or one member's hold.
    pub state: queue::State,
    pub queue: QueueStatus,
}

/// Pause a queue on every member or on one member
#[utoipa::path(post, path = "/v1/queues/{queue}/pause", tag = "queues", params(QueuePath, Scope), responses(
    NeedsStore,
    (status = OK, description = "The queue is paused. No batch is in flight, and no batch will start", body = HoldChanged),
    (status = ACCEPTED, description = "The queue is pausing. No new batch will start, but a batch is still in flight", body = HoldChanged),
    (status = CONFLICT, description = "Another call resumed the queue while this call waited"),
))]
pub async fn pause_queue(
    State(api): State<Arc<Api>>,
    Path(QueuePath { queue }): Path<QueuePath>,
    Query(Scope { node }): Query<Scope>,
    Body(NoFields {}): Body<NoFields>,
) -> JsonWithStatus<HoldChanged> {
    let (node, changed) = api.hold(&queue, node, HoldChange::Pause).await?;
    let is_quiet = api.await_end(HasEnded(queue.clone(), QueueActivity::Flights(node.clone()))).await?;
    let queue = api.queue(&queue).await?;
    let is_held =
        |hold: &HoldStatus| hold.node == node && matches!(hold.kind, HoldKind::Cluster | HoldKind::Node);
    if !queue.holds.iter().any(is_held)
        && node.as_ref().is_none_or(|node| queue::running(&api.directory).contains_key(node))
    {
        return Err(Code::Conflict
            .because("the queue was paused, but another call resumed it while this call waited"));
    }
    let (status, state) = match is_quiet {
        true => (StatusCode::OK, queue::State::Paused),
        false => (StatusCode::ACCEPTED, queue::State::Pausing),
    };
    Ok((status, Json(HoldChanged { changed, state, queue })))
}

/// Resume a queue on every member or on one member
///
/// This call lifts one hold. Resuming the whole cluster leaves each member's hold in place, and resuming a member
/// leaves the cluster's hold in place.
#[utoipa::path(post, path = "/v1/queues/{queue}/resume", tag = "queues", params(QueuePath, Scope),
    responses(NeedsStore, (status = OK, description = "The hold is lifted", body = HoldChanged)))]
pub async fn resume_queue(
    State(api): State<Arc<Api>>,
    Path(QueuePath { queue }): Path<QueuePath>,
    Query(Scope { node }): Query<Scope>,
    Body(NoFields {}): Body<NoFields>,
) -> JsonResult<HoldChanged> {
    let (_, changed) = api.hold(&queue, node, HoldChange::Resume).await?;
    Ok(Json(HoldChanged { changed, state: queue::State::Running, queue: api.queue(&queue).await? }))
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Purged {
    /// The number of events that were purged.
    #[schema(example = 12)]
    pub purged: u64,
}

/// Purge a queue
///
/// This call deletes the waiting and delayed events. The queue keeps its dead letters and retained events.
#[utoipa::path(post, path = "/v1/queues/{queue}/purge", tag = "queues", params(QueuePath),
    responses(NeedsStore, (status = OK, description = "The events are purged, and the response counts them", body = Purged)))]
pub async fn purge_queue(
    State(api): State<Arc<Api>>,
    Path(QueuePath { queue }): Path<QueuePath>,
    Query(NoFields {}): Query<NoFields>,
    Body(NoFields {}): Body<NoFields>,
) -> JsonResult<Purged> {
    Ok(Json(Purged { purged: api.store.write(&Purge(queue)).await?? }))
}

/// The retained events to replay. If no field is set, all retained events are replayed.
#[derive(Debug, Serialize, Deserialize, ToSchema, clap::Args)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"key": "alice"}))]
pub struct ReplayRequest {
    /// Replay only the events with this sequence number or a higher one
    #[arg(long, value_name = "SEQ")]
    #[schema(nullable = false)]
    from_seq: Option<u64>,
    /// Replay only the events that were published at or after this time
    #[arg(long, value_name = "TIME")]
    #[schema(value_type = Timestamp, required = false)]
    from_time: Option<Timestamp>,
    /// Replay only the events with this key
    #[arg(long)]
    #[serde(default, deserialize_with = "optional_text_or_integer")]
    #[schema(nullable = false)]
    key: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Replayed {
    /// The number of events that the replay has put back in the queue so far.
    #[schema(example = 12)]
    pub replayed: u64,
}

/// Replay retained events
///
/// The chosen events return to the queue, and are delivered again.
#[utoipa::path(post, path = "/v1/queues/{queue}/replay", tag = "queues", params(QueuePath), request_body = ReplayRequest, responses(
    NeedsStore,
    (status = OK, description = "All the chosen events are back in the queue", body = Replayed),
    (status = ACCEPTED, description = "The replay is still gathering events, and the queue has a `replay` hold meanwhile", body = Replayed),
    (status = CONFLICT, description = "The queue has no `retain` setting, or another replay is still gathering events"),
))]
pub async fn replay_queue(
    State(api): State<Arc<Api>>,
    Path(QueuePath { queue }): Path<QueuePath>,
    Query(NoFields {}): Query<NoFields>,
    Body(ReplayRequest { from_seq, from_time, key }): Body<ReplayRequest>,
) -> JsonWithStatus<Replayed> {
    let selection =
        ReplaySelection { from_seq: from_seq.unwrap_or(0), from_time: from_time.unwrap_or_default(), key };
    let before = api.store.write(&Replay { queue: queue.clone(), selection }).await??;
    let is_done = api.await_end(HasEnded(queue.clone(), QueueActivity::Replay)).await?;
    let replayed = api.queue(&queue).await?.totals.replayed.saturating_sub(before);
    Ok((if is_done { StatusCode::OK } else { StatusCode::ACCEPTED }, Json(Replayed { replayed })))
}

impl Api {
    pub(super) async fn queues(&self, queue: Option<Name>) -> Result<Vec<QueueStatus>, Problem> {
        self.store.read(&InspectQueues { queue, running: queue::running(&self.directory) }).await?
    }

    pub(super) async fn queue(&self, name: &Name) -> Result<QueueStatus, Problem> {
        let found = self.queues(Some(name.clone())).await?.pop();
        found.ok_or_else(|| Code::NotFound.because("there is no such queue"))
    }

    /// Sets or lifts a hold. Returns `node` with `self` resolved to this node's name, and whether the hold changed.
    async fn hold(
        &self,
        queue: &Name,
        node: Option<Name>,
        change: HoldChange,
    ) -> Result<(Option<Name>, bool), Problem> {
        let node = node.map(|node| if node.as_str() == "self" { self.directory.me.clone() } else { node });
        let member = match node.as_ref().map(|node| (node, self.members.member(node.as_str()))) {
            None => None,
            Some((node, Ok((member, _)))) => Some((node.clone(), member.instance)),
            // A member that is gone may have left a hold behind.
            Some((node, Err(unknown))) => {
                let has_hold =
                    self.queue(queue).await?.holds.iter().any(|hold| hold.node.as_ref() == Some(node));
                Some(has_hold.then(|| (node.clone(), 0)).ok_or(unknown)?)
            }
        };
        Ok((node, self.store.write(&Hold { queue: queue.clone(), node: member, change }).await??))
    }

    /// Waits up to [`WAIT_LIMIT`] for a process to end, and returns whether the process has ended.
    async fn await_end(&self, process: HasEnded) -> Result<bool, Problem> {
        let deadline = Instant::now() + WAIT_LIMIT;
        loop {
            let is_over = self.store.read_or_wait(&process, deadline - Instant::now()).await?;
            if is_over || Instant::now() >= deadline {
                return Ok(is_over);
            }
        }
    }
}
