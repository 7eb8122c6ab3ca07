//! The control stream, the breakers and the metrics.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::response::sse::{self, KeepAlive, Sse};
use futures_util::future::join3;
use futures_util::{StreamExt, stream};
use http::header::CONTENT_TYPE;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::Api;
use super::extract::{Paging, Query};
use crate::dispatch::BreakerStatus;
use crate::events::Event;
use crate::problem::Problem;
use crate::runtime::timeout;
use crate::telemetry::{Series, lost_log_lines};
use crate::{idempotency, queue, saga};

/// How long `/metrics` waits for the store, before it leaves out the metrics that are read from the store.
const STORE_WAIT: Duration = Duration::from_secs(1);

/// Follow the control stream
///
/// The stream consists of server-sent events with JSON data. The first event is `state`, which describes the cluster,
/// members, breakers and roles. Later events report changes, and include `node_started`, `member`, `ring`, `role`,
/// `queue`, `dead_letter` and `saga_stuck`. A reader that falls behind gets a `lagged` event, and then a new `state`
/// event.
#[utoipa::path(get, path = "/v1/events", tag = "observe", responses(
    (status = OK, description = "The stream stays open until the node stops", content_type = "text/event-stream", body = String,
        example = "event: node_started\ndata: {\"name\":\"n2\"}\n\n"),
))]
pub async fn follow_events(State(api): State<Arc<Api>>) -> impl IntoResponse {
    // Subscribe before reading the state, so that no change between the two steps is missed.
    let changes = api.events.follow();
    let opening = stream::iter([state_event(&api)]);
    let closing = api.server.closing();
    let batches = stream::unfold((api, changes), |(api, mut changes)| async {
        let batch = match changes.next().await {
            Ok(event) => vec![event],
            Err(missed) => vec![Event::new("lagged", &json!({ "missed": missed })), state_event(&api)],
        };
        Some((stream::iter(batch), (api, changes)))
    });
    let frame =
        |event: Event| Ok::<_, Infallible>(sse::Event::default().event(event.kind).data(&*event.data));
    Sse::new(opening.chain(batches.flatten()).map(frame).take_until(closing)).keep_alive(KeepAlive::default())
}

fn state_event(api: &Api) -> Event {
    let topology = api.directory.topology();
    let members: Vec<_> = topology.members.iter().map(|member| topology.status_of(member)).collect();
    Event::new(
        "state",
        &json!({ "cluster": api.cluster(&topology), "members": members, "breakers": api.breakers.statuses(), "roles": api.roles.statuses() }),
    )
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct BreakerPage {
    /// The breakers, sorted by id.
    pub breakers: Vec<BreakerStatus>,
    /// The value to pass as `after` to get the next page. The last page has no `next`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub next: Option<String>,
}

/// List this node's circuit breakers
#[utoipa::path(get, path = "/v1/breakers", tag = "observe", params(Paging), responses(
    (status = OK, description = "The response lists one page of the node's breakers, which guard its app, its peers and the outside services", body = BreakerPage),
    (status = BAD_REQUEST, description = "`limit` is out of range"),
))]
pub async fn list_breakers(
    State(api): State<Arc<Api>>,
    Query(paging): Query<Paging>,
) -> Result<Json<BreakerPage>, Problem> {
    let breakers = api.breakers.statuses();
    let (page, next) = paging.page_of(&breakers, |breaker| &breaker.id)?;
    Ok(Json(BreakerPage { breakers: page.to_vec(), next }))
}

/// Read this node's metrics
#[utoipa::path(get, path = "/metrics", tag = "observe", responses(
    (status = OK, description = "The response holds the metrics in Prometheus's text format", content_type = "text/plain", body = String, example = "ringway_ring_members 3\n"),
))]
pub async fn get_metrics(State(api): State<Arc<Api>>) -> impl IntoResponse {
    let Api { store, lease, .. } = &*api;
    let gauge = |name, help, value: Option<u64>| {
        Series::gauge(name, help, value.map(|value| (Vec::new(), value.cast_signed())).into_iter().collect())
    };
    let is_available = lease.live_session().is_some();
    let shape = store.shape();
    let mut series = vec![
        gauge(
            "store_available",
            "1 while this node's session with the store is live",
            Some(is_available.into()),
        ),
        gauge(
            "store_expected",
            "1 if the cluster has a store, or a member is configured to found a store",
            Some(store.is_expected().into()),
        ),
        gauge(
            "store_degraded",
            "1 if the store has fewer working voters than it should, or `ringway status` shows another warning about the store",
            shape.map(|shape| (shape.warning.is_some() || !store.warnings().is_empty()).into()),
        ),
        gauge(
            "store_conflict",
            "1 while this node sees nodes that have the same cluster name but belong to another store",
            Some(store.has_conflict().into()),
        ),
        Series::counter(
            "log_lines_lost",
            "Log lines that were dropped because standard error did not accept them",
            vec![(Vec::new(), lost_log_lines().cast_signed())],
        ),
        gauge(
            "store_disk_free_bytes",
            "Free space on the disk that holds this node's data directory",
            store.free_bytes(),
        ),
    ];
    // A node's own metrics matter most when the store is down, so an unavailable store is not queried.
    if is_available
        && let Ok((Ok(queues), Ok(sagas), Ok(keys))) = timeout(
            STORE_WAIT,
            join3(api.queues(None), store.read(&saga::Counts), store.read(&idempotency::AllUsage)),
        )
        .await
    {
        series.extend(
            queue::metrics(&queues)
                .into_iter()
                .chain([saga::metrics(sagas)])
                .chain(idempotency::metrics(&keys)),
        );
    }
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], api.metrics.render(series))
}
