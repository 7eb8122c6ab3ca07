//! The events in a queue: publishing them, looking at them, and settling dead letters.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::IntoResponse;
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::extract::{Answer, Body, Bulk, Nothing, Paging, Path, Query};
use super::gate::{Gated, Marks};
use super::openapi::NeedsStore;
use super::queues::Named;
use crate::config::Name;
use crate::problem::{Code, Problem};
use crate::queue::{
    Bury, MAX_BATCH_EVENTS, MAX_SETTLED, NewEvent, Peek, Publish, Receipt, Settle, StoredEvent, Which,
};
use crate::telemetry::traceparent;

/// Publish an event
#[utoipa::path(post, path = "/v1/queues/{queue}/events", extensions(("x-ringway-kind" = json!("traffic"))), tag = "queues", params(Named, Gated), request_body = NewEvent, responses(
    NeedsStore,
    (status = ACCEPTED, description = "It is durable", body = Receipt),
    (status = TOO_MANY_REQUESTS, description = "The queue is full, or the store is too busy. Nothing was stored"),
    (status = INSUFFICIENT_STORAGE, description = "A voter is low on disk space"),
))]
pub async fn publish_event(
    State(api): State<Arc<Api>>,
    Path(Named { queue }): Path<Named>,
    headers: HeaderMap,
    Bulk(event, _share): Bulk<NewEvent>,
) -> Result<impl IntoResponse, Problem> {
    let (marks, mut receipts) = api.publish(queue, &headers, vec![event]).await?;
    Ok((StatusCode::ACCEPTED, marks, Json(receipts.pop())))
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
    /// In the order given.
    pub events: Vec<Receipt>,
}

/// Publish events, all or none
#[utoipa::path(post, path = "/v1/queues/{queue}/batch", extensions(("x-ringway-kind" = json!("traffic"))), tag = "queues", params(Named, Gated), request_body = EventBatch, responses(
    NeedsStore,
    (status = ACCEPTED, description = "They are durable", body = Receipts),
    (status = TOO_MANY_REQUESTS, description = "The queue is full, or the store is too busy. Nothing was stored"),
    (status = INSUFFICIENT_STORAGE, description = "A voter is low on disk space"),
))]
pub async fn publish_batch(
    State(api): State<Arc<Api>>,
    Path(Named { queue }): Path<Named>,
    headers: HeaderMap,
    Bulk(EventBatch { events }, _share): Bulk<EventBatch>,
) -> Result<impl IntoResponse, Problem> {
    if events.is_empty() {
        return Err(Code::BadRequest.because("`events` is empty"));
    }
    let (marks, events) = api.publish(queue, &headers, events).await?;
    Ok((StatusCode::ACCEPTED, marks, Json(Receipts { events })))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct OfKey {
    /// Only this key's.
    key: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct EventPage {
    /// Sorted by `seq`. A page may be short, or even empty, and still have a `next`.
    pub events: Vec<StoredEvent>,
    /// Pass this as `after` for the next page. Absent on the last one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub next: Option<String>,
}

/// Look at the waiting events
#[utoipa::path(get, path = "/v1/queues/{queue}/events", tag = "queues", params(Named, OfKey, Paging),
    responses(NeedsStore, (status = OK, description = "One page of events", body = EventPage)))]
pub async fn peek_events(
    State(api): State<Arc<Api>>,
    Path(Named { queue }): Path<Named>,
    Query(OfKey { key }): Query<OfKey>,
    Query(paging): Query<Paging>,
) -> Answer<EventPage> {
    api.peek(queue, false, key, paging).await
}

/// List the dead letters
#[utoipa::path(get, path = "/v1/queues/{queue}/dead-letters", tag = "queues", params(Named, OfKey, Paging),
    responses(NeedsStore, (status = OK, description = "One page of dead letters, each with its last error", body = EventPage)))]
pub async fn list_dead_letters(
    State(api): State<Arc<Api>>,
    Path(Named { queue }): Path<Named>,
    Query(OfKey { key }): Query<OfKey>,
    Query(paging): Query<Paging>,
) -> Answer<EventPage> {
    api.peek(queue, true, key, paging).await
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Burial {
    /// Of a waiting event, such as the queue's `head`.
    #[schema(example = 42)]
    pub seq: u64,
}

/// Make a waiting event a dead letter
#[utoipa::path(post, path = "/v1/queues/{queue}/dead-letters", tag = "queues", params(Named), request_body = Burial,
    responses(NeedsStore, (status = OK, description = "It is a dead letter", body = DeadLetterCount)))]
pub async fn bury_event(
    State(api): State<Arc<Api>>,
    Path(Named { queue }): Path<Named>,
    Body(Burial { seq }): Body<Burial>,
) -> Answer<DeadLetterCount> {
    api.store.write(&Bury { queue, seq }).await??;
    Ok(Json(DeadLetterCount { count: 1 }))
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"seqs": [42]}))]
pub struct DeadLetterChoice {
    /// Leave it out, or give null, for all of the queue's dead letters. An empty list is refused.
    // Nullable, since some generators would otherwise send an empty list by default.
    #[schema(min_items = 1, max_items = 1000)]
    pub seqs: Option<Vec<u64>>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct DeadLetterCount {
    #[schema(example = 1)]
    pub count: usize,
}

/// Deliver dead letters again
#[utoipa::path(post, path = "/v1/queues/{queue}/dead-letters/retry", tag = "queues", params(Named), request_body = DeadLetterChoice,
    responses(NeedsStore, (status = OK, description = "How many are back in their places, with all their attempts", body = DeadLetterCount)))]
pub async fn retry_dead_letters(
    State(api): State<Arc<Api>>,
    Path(Named { queue }): Path<Named>,
    Query(Nothing {}): Query<Nothing>,
    Body(choice): Body<DeadLetterChoice>,
) -> Answer<DeadLetterCount> {
    api.settle(queue, true, choice).await
}

/// Drop dead letters
#[utoipa::path(post, path = "/v1/queues/{queue}/dead-letters/discard", tag = "queues", params(Named), request_body = DeadLetterChoice,
    responses(NeedsStore, (status = OK, description = "How many were dropped", body = DeadLetterCount)))]
pub async fn discard_dead_letters(
    State(api): State<Arc<Api>>,
    Path(Named { queue }): Path<Named>,
    Query(Nothing {}): Query<Nothing>,
    Body(choice): Body<DeadLetterChoice>,
) -> Answer<DeadLetterCount> {
    api.settle(queue, false, choice).await
}

impl Api {
    pub(super) fn check_events<'a>(
        &self,
        events: impl ExactSizeIterator<Item = &'a NewEvent>,
    ) -> Result<(), Problem> {
        let (count, key_size) = (events.len(), self.server.limits().key_size);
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

    async fn publish(
        &self,
        queue: Name,
        headers: &HeaderMap,
        events: Vec<NewEvent>,
    ) -> Result<(Option<Marks>, Vec<Receipt>), Problem> {
        self.check_events(events.iter())?;
        if let Some(marks) = self.dropped(headers)? {
            let receipt =
                |event: NewEvent| Receipt { id: event.id.unwrap_or_default(), seq: None, duplicate: false };
            return Ok((Some(marks), events.into_iter().map(receipt).collect()));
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
    ) -> Answer<EventPage> {
        let peek = Peek { queue, is_dead, key, after: paging.after_number()?, limit: paging.limit()? };
        let (events, next) = self.store.read(&peek).await??;
        Ok(Json(EventPage { events, next: next.map(|seq| seq.to_string()) }))
    }

    async fn settle(&self, queue: Name, is_retry: bool, choice: DeadLetterChoice) -> Answer<DeadLetterCount> {
        let settle =
            async |which| self.store.write(&Settle { queue: queue.clone(), is_retry, which }).await?;
        if let Some(seqs) = choice.seqs {
            if seqs.is_empty() {
                return Err(Code::BadRequest
                    .because("`seqs` is empty; name some dead letters, or leave it out for all"));
            }
            if seqs.len() > MAX_SETTLED {
                return Err(Code::BadRequest.because(format!("`seqs` may have at most {MAX_SETTLED}")));
            }
            self.queue(&queue).await?;
            let mut count = 0;
            for few in seqs.chunks(8) {
                count += settle(Which::These(few.into())).await?.len();
            }
            return Ok(Json(DeadLetterCount { count }));
        }
        let (mut count, mut from) = (0, 0);
        while let settled @ [.., last] = &settle(Which::From(from)).await?[..] {
            (count, from) = (count + settled.len(), last + 1);
        }
        Ok(Json(DeadLetterCount { count }))
    }
}
