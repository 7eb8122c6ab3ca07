//! Queues as wholes: declaring, showing, pausing, purging, replaying and deleting them.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::extract::{Answer, Body, Nothing, Paging, Path, Query};
use super::openapi::NeedsStore;
use crate::config::Name;
use crate::json::optional_text_or_integer;
use crate::problem::{Code, Problem};
use crate::queue;
use crate::queue::{
    Declare, Delete, Hold, HoldChange, HoldKind, HoldStatus, Inspect, IsOver, Process, Purge, QueueSettings,
    QueueStatus, Replay, Selection, Settings,
};
use crate::units::Moment;

/// How long a call waits for what it began, before it answers 202.
const WAIT_LIMIT: Duration = Duration::from_secs(5);

type Outcome<T> = Result<(StatusCode, Json<T>), Problem>;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Named {
    #[param(value_type = String, example = "receipts", pattern = "^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$")]
    pub queue: Name,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct QueuePage {
    /// Sorted by name.
    pub queues: Vec<QueueStatus>,
    /// Pass this as `after` for the next page. Absent on the last one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub next: Option<String>,
}

/// List the queues
#[utoipa::path(get, path = "/v1/queues", tag = "queues", params(Paging),
    responses(NeedsStore, (status = OK, description = "One page of queues", body = QueuePage)))]
pub async fn list_queues(State(api): State<Arc<Api>>, Query(paging): Query<Paging>) -> Answer<QueuePage> {
    paging.limit()?;
    let all = api.queues(None).await?;
    let (page, next) = paging.cut(&all, |queue| &queue.name)?;
    Ok(Json(QueuePage { queues: page.to_vec(), next }))
}

/// Describe a queue
#[utoipa::path(get, path = "/v1/queues/{queue}", tag = "queues", params(Named),
    responses(NeedsStore, (status = OK, description = "The queue", body = QueueStatus)))]
pub async fn get_queue(
    State(api): State<Arc<Api>>,
    Path(Named { queue }): Path<Named>,
) -> Answer<QueueStatus> {
    api.queue(&queue).await.map(Json)
}

/// Declare a queue
///
/// It may be repeated, and never changes whether the queue is paused.
#[utoipa::path(put, path = "/v1/queues/{queue}", tag = "queues", params(Named), request_body = QueueSettings, responses(
    NeedsStore,
    (status = CREATED, description = "The new queue", body = QueueStatus),
    (status = OK, description = "The queue, with these settings", body = QueueStatus),
    (status = CONFLICT, description = "`order`, `role`, `actor` or `conflate` differs, or there are too many queues"),
))]
pub async fn put_queue(
    State(api): State<Arc<Api>>,
    Path(Named { queue }): Path<Named>,
    Body(settings): Body<QueueSettings>,
) -> Outcome<QueueStatus> {
    let settings = Settings::from(settings);
    settings.check(|path| api.own_calls.actor_and_role(path))?;
    if let Some(role) = &settings.role {
        api.role(role).await.map_err(|problem| match problem.code {
            Code::NotFound => Code::BadRequest.because(format!("there is no role {role}; declare it first")),
            _ => problem,
        })?;
    }
    let declare = Declare {
        queue: queue.clone(),
        settings,
        running: queue::running(&api.directory),
        salt: Some(rand::random()),
    };
    let is_new = api.store.write(&declare).await??;
    Ok((if is_new { StatusCode::CREATED } else { StatusCode::OK }, Json(api.queue(&queue).await?)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Force {
    /// Drops the events that it holds.
    #[serde(default)]
    force: bool,
}

/// Delete a queue
#[utoipa::path(delete, path = "/v1/queues/{queue}", tag = "queues", params(Named, Force), responses(
    NeedsStore,
    (status = NO_CONTENT, description = "It is gone"),
    (status = CONFLICT, description = "It holds events, and `force` is not set"),
))]
pub async fn delete_queue(
    State(api): State<Arc<Api>>,
    Path(Named { queue }): Path<Named>,
    Query(Force { force }): Query<Force>,
) -> Result<StatusCode, Problem> {
    api.store.write(&Delete { queue, is_forced: force }).await??;
    Ok(StatusCode::NO_CONTENT)
}

/// A misspelt parameter is refused, since it would act on the whole cluster.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Scope {
    /// A member's name, or `self`. Without one, the whole cluster.
    #[param(value_type = Option<String>, example = "self")]
    node: Option<Name>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct HoldChanged {
    /// False if the hold was already as asked.
    pub changed: bool,
    /// Of the hold that was named: the cluster's, or that member's.
    pub state: queue::State,
    pub queue: QueueStatus,
}

/// Pause a queue, everywhere or on one member
#[utoipa::path(post, path = "/v1/queues/{queue}/pause", tag = "queues", params(Named, Scope), responses(
    NeedsStore,
    (status = OK, description = "No batch is in flight, and none will start", body = HoldChanged),
    (status = ACCEPTED, description = "No batch will start, but one is still in flight", body = HoldChanged),
    (status = CONFLICT, description = "It was resumed while this call waited"),
))]
pub async fn pause_queue(
    State(api): State<Arc<Api>>,
    Path(Named { queue }): Path<Named>,
    Query(Scope { node }): Query<Scope>,
    Body(Nothing {}): Body<Nothing>,
) -> Outcome<HoldChanged> {
    let (node, changed) = api.hold(&queue, node, HoldChange::Pause).await?;
    let is_quiet = api.await_end(IsOver(queue.clone(), Process::Flights(node.clone()))).await?;
    let queue = api.queue(&queue).await?;
    let is_held =
        |hold: &HoldStatus| hold.node == node && matches!(hold.kind, HoldKind::Cluster | HoldKind::Node);
    if !queue.holds.iter().any(is_held)
        && node.as_ref().is_none_or(|node| queue::running(&api.directory).contains_key(node))
    {
        return Err(Code::Conflict.because("the queue was paused, and has been resumed again meanwhile"));
    }
    let (status, state) = match is_quiet {
        true => (StatusCode::OK, queue::State::Paused),
        false => (StatusCode::ACCEPTED, queue::State::Pausing),
    };
    Ok((status, Json(HoldChanged { changed, state, queue })))
}

/// Resume a queue, everywhere or on one member
///
/// Each hold is lifted by itself: resuming the cluster leaves a member's hold, and the reverse.
#[utoipa::path(post, path = "/v1/queues/{queue}/resume", tag = "queues", params(Named, Scope),
    responses(NeedsStore, (status = OK, description = "The hold is lifted", body = HoldChanged)))]
pub async fn resume_queue(
    State(api): State<Arc<Api>>,
    Path(Named { queue }): Path<Named>,
    Query(Scope { node }): Query<Scope>,
    Body(Nothing {}): Body<Nothing>,
) -> Answer<HoldChanged> {
    let (_, changed) = api.hold(&queue, node, HoldChange::Resume).await?;
    Ok(Json(HoldChanged { changed, state: queue::State::Running, queue: api.queue(&queue).await? }))
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Purged {
    #[schema(example = 12)]
    pub purged: u64,
}

/// Drop the events that wait or are delayed
///
/// Dead letters and retained events stay.
#[utoipa::path(post, path = "/v1/queues/{queue}/purge", tag = "queues", params(Named),
    responses(NeedsStore, (status = OK, description = "How many were dropped", body = Purged)))]
pub async fn purge_queue(
    State(api): State<Arc<Api>>,
    Path(Named { queue }): Path<Named>,
    Query(Nothing {}): Query<Nothing>,
    Body(Nothing {}): Body<Nothing>,
) -> Answer<Purged> {
    Ok(Json(Purged { purged: api.store.write(&Purge(queue)).await?? }))
}

/// Which retained events to deliver again. With nothing set, all of them.
#[derive(Debug, Serialize, Deserialize, ToSchema, clap::Args)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"key": "alice"}))]
pub struct ReplayRequest {
    /// Only those from this sequence number on
    #[arg(long, value_name = "SEQ")]
    #[schema(nullable = false)]
    from_seq: Option<u64>,
    /// Only those published at or after this time
    #[arg(long, value_name = "TIME")]
    #[schema(value_type = Moment, required = false)]
    from_time: Option<Moment>,
    /// Only those of this key
    #[arg(long)]
    #[serde(default, deserialize_with = "optional_text_or_integer")]
    #[schema(nullable = false)]
    key: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Replayed {
    /// Events that wait to be delivered again.
    #[schema(example = 12)]
    pub replayed: u64,
}

/// Deliver retained events again
#[utoipa::path(post, path = "/v1/queues/{queue}/replay", tag = "queues", params(Named), request_body = ReplayRequest, responses(
    NeedsStore,
    (status = OK, description = "They are back in the queue", body = Replayed),
    (status = ACCEPTED, description = "More are being gathered, under a `replay` hold", body = Replayed),
    (status = CONFLICT, description = "The queue has no `retain`, or another replay is being gathered"),
))]
pub async fn replay_queue(
    State(api): State<Arc<Api>>,
    Path(Named { queue }): Path<Named>,
    Query(Nothing {}): Query<Nothing>,
    Body(ReplayRequest { from_seq, from_time, key }): Body<ReplayRequest>,
) -> Outcome<Replayed> {
    let selection =
        Selection { from_seq: from_seq.unwrap_or(0), from_time: from_time.unwrap_or_default(), key };
    let before = api.store.write(&Replay { queue: queue.clone(), selection }).await??;
    let is_done = api.await_end(IsOver(queue.clone(), Process::Replay)).await?;
    let replayed = api.queue(&queue).await?.totals.replayed.saturating_sub(before);
    Ok((if is_done { StatusCode::OK } else { StatusCode::ACCEPTED }, Json(Replayed { replayed })))
}

impl Api {
    pub(super) async fn queues(&self, queue: Option<Name>) -> Result<Vec<QueueStatus>, Problem> {
        self.store.read(&Inspect { queue, running: queue::running(&self.directory) }).await?
    }

    pub(super) async fn queue(&self, name: &Name) -> Result<QueueStatus, Problem> {
        let found = self.queues(Some(name.clone())).await?.pop();
        found.ok_or_else(|| Code::NotFound.because("there is no such queue"))
    }

    /// Also gives the member that `node` means.
    async fn hold(
        &self,
        queue: &Name,
        node: Option<Name>,
        change: HoldChange,
    ) -> Result<(Option<Name>, bool), Problem> {
        let node = node.map(|node| if node.as_str() == "self" { self.directory.me.clone() } else { node });
        let member = match node.as_ref().map(|node| (node, self.member(node.as_str()))) {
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

    async fn await_end(&self, process: IsOver) -> Result<bool, Problem> {
        let deadline = Instant::now() + WAIT_LIMIT;
        loop {
            let is_over = self.store.read_or_wait(&process, deadline - Instant::now()).await?;
            if is_over || Instant::now() >= deadline {
                return Ok(is_over);
            }
        }
    }
}
