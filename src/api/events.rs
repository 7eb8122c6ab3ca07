//! The calls that publish and peek at a queue's events, and that retry or discard its dead letters.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::IntoResponse;
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::extract::{Body, BulkBody, JsonResult, NoFields, Paging, Path, Query};
use super::gate::{DroppedHeaders, OutputGateHeader};
use super::openapi::NeedsStore;
use super::queues::QueuePath;
use crate::config::Name;
use crate::problem::{Code, Problem};
use crate::queue::{
    AddDeadLetter, DeadLetterSelection, MAX_BATCH_EVENTS, MAX_RESOLVED, NewEvent, Peek, Publish, Receipt,
    ResolveDeadLetters, StoredEvent,
};
use crate::telemetry::traceparent;

/// Publish an event
#[utoipa::path(post, path = "/v1/queues/{queue}/events", extensions(("x-ringway-kind" = json!("traffic"))), tag = "queues", params(QueuePath, OutputGateHeader), request_body = NewEvent, responses(
    NeedsStore,
    (status = ACCEPTED, description = "The event is stored durably", body = Receipt),
    (status = TOO_MANY_REQUESTS, description = "The queue is full, or the store is too busy. Nothing was stored"),
    (status = INSUFFICIENT_STORAGE, description = "A voter is low on disk space"),
))]
pub async fn publish_event(
    State(api): State<Arc<Api>>,
    Path(QueuePath { queue }): Path<QueuePath>,
    headers: HeaderMap,
    BulkBody(event, _reservation): BulkBody<NewEvent>,
) -> Result<impl IntoResponse, Problem> {
    let (dropped_headers, mut receipts) = api.publish(queue, &headers, vec![event]).await?;
    Ok((StatusCode::ACCEPTED, dropped_headers, Json(receipts.pop())))
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"events": [{"key": "alice", "data": 1}, {"key": "bob", "data": 2}]}))]
pub struct EventBatch {
    #[schema(min_items = 1, max_items = 1000)]
    pub events: Vec<NewEvent>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Receipts {
    /// One receipt for each event, in the order of the request.
    pub events: Vec<Receipt>,
}

/// Publish a batch of events
///
/// The batch is atomic: either all its events are stored, or none are.
#[utoipa::path(post, path = "/v1/queues/{queue}/batch", extensions(("x-ringway-kind" = json!("traffic"))), tag = "queues", params(QueuePath, OutputGateHeader), request_body = EventBatch, responses(
    NeedsStore,
    (status = ACCEPTED, description = "The events are stored durably", body = Receipts),
    (status = TOO_MANY_REQUESTS, description = "The queue is full, or the store is too busy. Nothing was stored"),
    (status = INSUFFICIENT_STORAGE, description = "A voter is low on disk space"),
))]
pub async fn publish_batch(
    State(api): State<Arc<Api>>,
    Path(QueuePath { queue }): Path<QueuePath>,
    headers: HeaderMap,
    BulkBody(EventBatch { events }, _reservation): BulkBody<EventBatch>,
) -> Result<impl IntoResponse, Problem> {
    if events.is_empty() {
        return Err(Code::BadRequest.because("`events` is empty"));
    }
    let (dropped_headers, events) = api.publish(queue, &headers, events).await?;
    Ok((StatusCode::ACCEPTED, dropped_headers, Json(Receipts { events })))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct KeyFilter {
    /// List only the events with this key.
    key: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct EventPage {
    /// The events, sorted by `seq`. A page may be short, or even empty, and still have a `next`.
    pub events: Vec<StoredEvent>,
    /// The value to pass as `after` to get the next page. The last page has no `next`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub next: Option<String>,
}

/// Peek at the waiting events
#[utoipa::path(get, path = "/v1/queues/{queue}/events", tag = "queues", params(QueuePath, KeyFilter, Paging),
    responses(NeedsStore, (status = OK, description = "The response lists one page of waiting events", body = EventPage)))]
pub async fn peek_events(
    State(api): State<Arc<Api>>,
    Path(QueuePath { queue }): Path<QueuePath>,
    Query(KeyFilter { key }): Query<KeyFilter>,
    Query(paging): Query<Paging>,
) -> JsonResult<EventPage> {
    api.peek(queue, false, key, paging).await
}

/// List the dead letters
#[utoipa::path(get, path = "/v1/queues/{queue}/dead-letters", tag = "queues", params(QueuePath, KeyFilter, Paging),
    responses(NeedsStore, (status = OK, description = "The response lists one page of dead letters, each with its last error", body = EventPage)))]
pub async fn list_dead_letters(
    State(api): State<Arc<Api>>,
    Path(QueuePath { queue }): Path<QueuePath>,
    Query(KeyFilter { key }): Query<KeyFilter>,
    Query(paging): Query<Paging>,
) -> JsonResult<EventPage> {
    api.peek(queue, true, key, paging).await
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Burial {
    /// The sequence number of a waiting event, such as the event at the queue's `head`.
    #[schema(example = 42)]
    pub seq: u64,
}

/// Make a waiting event a dead letter
#[utoipa::path(post, path = "/v1/queues/{queue}/dead-letters", tag = "queues", params(QueuePath), request_body = Burial,
    responses(NeedsStore, (status = OK, description = "The event is now a dead letter", body = DeadLetterCount)))]
pub async fn bury_event(
    State(api): State<Arc<Api>>,
    Path(QueuePath { queue }): Path<QueuePath>,
    Body(Burial { seq }): Body<Burial>,
) -> JsonResult<DeadLetterCount> {
    api.store.write(&AddDeadLetter { queue, seq }).await??;
    Ok(Json(DeadLetterCount { count: 1 }))
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"seqs": [42]}))]
pub struct DeadLetterChoice {
    /// The sequence numbers of the dead letters. To choose all the queue's dead letters, leave this field out or set
    /// it to null. An empty list is refused.
    // The field is nullable, because some generated clients would otherwise send an empty list by default.
    #[schema(min_items = 1, max_items = 1000)]
    pub seqs: Option<Vec<u64>>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct DeadLetterCount {
    /// The number of dead letters that the call affected.
    #[schema(example = 1)]
    pub count: usize,
}

/// Retry dead letters
///
/// Each dead letter returns to its original place in the queue, with its count of attempts reset.
#[utoipa::path(post, path = "/v1/queues/{queue}/dead-letters/retry", tag = "queues", params(QueuePath), request_body = DeadLetterChoice,
    responses(NeedsStore, (status = OK, description = "The dead letters are back in the queue, and the response counts them", body = DeadLetterCount)))]
pub async fn retry_dead_letters(
    State(api): State<Arc<Api>>,
    Path(QueuePath { queue }): Path<QueuePath>,
    Query(NoFields {}): Query<NoFields>,
    Body(choice): Body<DeadLetterChoice>,
) -> JsonResult<DeadLetterCount> {
    api.settle(queue, true, choice).await
}

/// Discard dead letters
#[utoipa::path(post, path = "/v1/queues/{queue}/dead-letters/discard", tag = "queues", params(QueuePath), request_body = DeadLetterChoice,
    responses(NeedsStore, (status = OK, description = "The dead letters are discarded, and the response counts them", body = DeadLetterCount)))]
pub async fn discard_dead_letters(
    State(api): State<Arc<Api>>,
    Path(QueuePath { queue }): Path<QueuePath>,
    Query(NoFields {}): Query<NoFields>,
    Body(choice): Body<DeadLetterChoice>,
) -> JsonResult<DeadLetterCount> {
    api.settle(queue, false, choice).await
}

impl Api {
    /// Validates the number of events in one call, and then each event.
    pub(super) fn check_events<'a>(
        &self,
        events: impl ExactSizeIterator<Item = &'a NewEvent>,
    ) -> Result<(), Problem> {
        let count = events.len();
        let key_size = self.server.limits().key_size;
        if count > MAX_BATCH_EVENTS {
            return Err(
                Code::BodyTooLarge.because(format!("one call may publish at most {MAX_BATCH_EVENTS} events"))
            );
        }
        events.enumerate().try_for_each(|(index, event)| {
            event.check(key_size).map_err(|problem| {
                if count > 1 { problem.within(format_args!("event {index}")) } else { problem }
            })
        })
    }

    /// Stores the events, and returns their receipts. If the output gate drops the call, stores nothing, and returns
    /// the reply's headers with receipts that have no `seq`.
    async fn publish(
        &self,
        queue: Name,
        headers: &HeaderMap,
        events: Vec<NewEvent>,
    ) -> Result<(Option<DroppedHeaders>, Vec<Receipt>), Problem> {
        self.check_events(events.iter())?;
        if let Some(dropped_headers) = self.apply_output_gate(headers)? {
            let receipt =
                |event: NewEvent| Receipt { id: event.id.unwrap_or_default(), seq: None, duplicate: false };
            return Ok((Some(dropped_headers), events.into_iter().map(receipt).collect()));
        }
        let events = events.into_iter().map(Into::into).collect();
        let written = self.store.write(&Publish { queue, events, trace: traceparent(headers) });
        Ok((None, written.await??.into_iter().map(Into::into).collect()))
    }

    async fn peek(
        &self,
        queue: Name,
        is_dead: bool,
        key: Option<String>,
        paging: Paging,
    ) -> JsonResult<EventPage> {
        let peek = Peek { queue, is_dead, key, after: paging.after_number()?, limit: paging.limit()? };
        let (events, next) = self.store.read(&peek).await??;
        Ok(Json(EventPage { events, next: next.map(|seq| seq.to_string()) }))
    }

    /// Retries the chosen dead letters if `is_retry`, and otherwise discards them.
    async fn settle(
        &self,
        queue: Name,
        is_retry: bool,
        choice: DeadLetterChoice,
    ) -> JsonResult<DeadLetterCount> {
        let settle = async |which| {
            self.store.write(&ResolveDeadLetters { queue: queue.clone(), is_retry, which }).await?
        };
        if let Some(seqs) = choice.seqs {
            if seqs.is_empty() {
                return Err(Code::BadRequest.because(
                    "`seqs` is empty; name some dead letters, or leave `seqs` out to choose them all",
                ));
            }
            if seqs.len() > MAX_RESOLVED {
                return Err(Code::BadRequest.because(format!("`seqs` may have at most {MAX_RESOLVED} items")));
            }
            self.queue(&queue).await?;
            let mut count = 0;
            // A dead letter may be large, so each command handles only a few.
            for chunk in seqs.chunks(8) {
                count += settle(DeadLetterSelection::These(chunk.into())).await?.len();
            }
            return Ok(Json(DeadLetterCount { count }));
        }
        let mut count = 0;
        let mut from = 0;
        while let settled @ [.., last] = &settle(DeadLetterSelection::From(from)).await?[..] {
            count += settled.len();
            from = last + 1;
        }
        Ok(Json(DeadLetterCount { count }))
    }
}
