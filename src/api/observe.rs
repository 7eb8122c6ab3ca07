//! The control stream and the metrics.

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::State;
use axum::response::IntoResponse;
use axum::response::sse::{self, KeepAlive, Sse};
use futures_util::{StreamExt, stream};
use http::header::CONTENT_TYPE;
use serde_json::json;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;

use super::Api;
use crate::events::Event;

/// Follow the control stream
///
/// Server-sent events with JSON data. The first is `state`, with the cluster and all its members. Then
/// come `member`, `member_forgotten` and `ring` as things change. A reader that falls behind gets
/// `lagged`, and then `state` again.
#[utoipa::path(get, path = "/v1/events", tag = "observe", responses(
    (status = OK, description = "A stream that lasts until the node stops", content_type = "text/event-stream", body = String),
))]
pub async fn follow_events(State(api): State<Arc<Api>>) -> impl IntoResponse {
    // Subscribed first, so that nothing can happen unseen between the state and the changes.
    let changes = api.events.subscribe();
    let (opening, closing) = (stream::iter([state(&api)]), api.server.closing());
    let batches = stream::unfold((api, changes), |(api, mut changes)| async {
        let batch = next_batch(&api, &mut changes).await?;
        Some((stream::iter(batch), (api, changes)))
    });
    let frame =
        |event: Event| Ok::<_, Infallible>(sse::Event::default().event(event.kind).data(&*event.data));
    Sse::new(opening.chain(batches.flatten()).map(frame).take_until(closing)).keep_alive(KeepAlive::default())
}

async fn next_batch(api: &Api, changes: &mut Receiver<Event>) -> Option<Vec<Event>> {
    match changes.recv().await {
        Ok(event) => Some(vec![event]),
        Err(RecvError::Lagged(overwritten)) => {
            let missed = overwritten + changes.len() as u64;
            *changes = changes.resubscribe();
            Some(vec![Event::new("lagged", &json!({ "missed": missed })), state(api)])
        }
        Err(RecvError::Closed) => None,
    }
}

fn state(api: &Api) -> Event {
    let topology = api.dispatcher.directory.topology();
    let members: Vec<_> = topology.members.iter().map(|member| topology.status_of(member)).collect();
    Event::new("state", &json!({ "cluster": api.cluster(&topology), "members": members }))
}

/// Read this node's metrics
#[utoipa::path(get, path = "/metrics", tag = "observe", responses(
    (status = OK, description = "For Prometheus", content_type = "application/openmetrics-text", body = String),
))]
pub async fn get_metrics(State(api): State<Arc<Api>>) -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], api.metrics.render())
}
