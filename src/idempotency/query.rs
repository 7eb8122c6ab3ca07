//! Queries that show idempotency keys to operators: one key's records, and each route's usage.

use std::io;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::machine::admin::Lookup;
use super::machine::usage::{USAGES, Usage};
use super::machine::{Ending, Record};
use crate::store::{Machines, Query, Rows};
use crate::telemetry::Series;
use crate::units::{Span, Timestamp};

pub fn register(machines: &mut Machines) {
    machines
        .query(|lookup: Lookup, rows, term| lookup.answer(rows, term.context.now))
        .query(|AllUsage, rows, term| AllUsage::answer(rows, term.context.now));
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = IdempotencyRecord)]
pub struct Status {
    /// The key by which the request was routed. The value is empty on a route that has no key.
    #[schema(example = "alice")]
    pub routing_key: String,
    pub state: State,
    /// The HTTP status of the app's reply. The reply itself is shown only to the caller that sent the request.
    #[schema(required, example = 201)]
    pub status: Option<u16>,
    pub started: Timestamp,
    pub expires_in: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[schema(as = IdempotencyState)]
pub enum State {
    Running,
    Done,
    Unknown,
}

impl Query for Lookup {
    const NAME: &'static str = "look_up_key";
    type Answer = Vec<Status>;
}

impl Lookup {
    pub fn answer(&self, rows: &dyn Rows, now: u64) -> io::Result<Vec<Status>> {
        let status = |record: Record| {
            let (state, status) = match record.ending(rows)? {
                None => (State::Running, None),
                Some(Ending::Unknown) => (State::Unknown, None),
                Some(
                    Ending::Replied { status, .. }
                    | Ending::TooLarge { status }
                    | Ending::OverBudget { status },
                ) => (State::Done, Some(status)),
            };
            let expires_in = Span(record.expires_at.saturating_sub(now));
            Ok(Status {
                routing_key: record.claim.routing_key,
                state,
                status,
                started: record.started,
                expires_in,
            })
        };
        self.find(rows)?.into_iter().map(status).collect()
    }
}

/// Asks for the usage of every route that has records, sorted by route.
#[derive(Serialize, Deserialize)]
pub struct AllUsage;

/// What one route's idempotency keys take in the store.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = IdempotencyUsage)]
pub struct UsageStatus {
    #[schema(example = "checkout")]
    pub route: String,
    #[schema(example = 1200)]
    pub keys: u64,
    /// The size of all the route's records in bytes, including their replies.
    pub bytes: u64,
    /// The size of the replies alone, which `max_bytes` limits.
    pub reply_bytes: u64,
    /// The route's limit on `reply_bytes`. The value is null until the route has had a new key under a version of
    /// Ringway that has this limit.
    #[schema(required)]
    pub max_bytes: Option<u64>,
    #[schema(required)]
    pub max_keys: Option<u64>,
    /// The number of replies that were not kept for lack of room, since the route last had no keys.
    pub replies_not_kept: u64,
    /// The number of new keys that were refused, since the route last had no keys.
    pub keys_refused: u64,
    /// Whether a reply was not kept within the last minute.
    pub is_dropping_replies: bool,
    /// Whether a new key was refused within the last minute.
    pub is_refusing_keys: bool,
}

impl Query for AllUsage {
    const NAME: &'static str = "idempotency_usage";
    type Answer = Vec<UsageStatus>;
}

impl AllUsage {
    pub fn answer(rows: &dyn Rows, now: u64) -> io::Result<Vec<UsageStatus>> {
        let is_recent = |time: Option<u64>| time.is_some_and(|time| now < time + 60_000);
        let status = |(route, usage): (String, Usage)| UsageStatus {
            route,
            keys: usage.size.keys,
            bytes: usage.size.bytes,
            reply_bytes: usage.size.reply_bytes,
            max_bytes: usage.budget.map(|budget| budget.max_bytes),
            max_keys: usage.budget.map(|budget| budget.max_keys),
            replies_not_kept: usage.replies_not_kept,
            keys_refused: usage.keys_refused,
            is_dropping_replies: is_recent(usage.last_not_kept),
            is_refusing_keys: is_recent(usage.last_refused),
        };
        Ok(USAGES.all(rows)?.into_iter().map(status).collect())
    }
}

pub fn metrics(routes: &[UsageStatus]) -> Vec<Series> {
    let samples = |read: fn(&UsageStatus) -> Option<u64>| {
        let sample =
            |usage: &UsageStatus| Some((vec![("route", usage.route.clone())], read(usage)?.cast_signed()));
        routes.iter().filter_map(sample).collect()
    };
    vec![
        Series::gauge(
            "idempotency_keys",
            "Idempotency keys that are kept",
            samples(|usage| Some(usage.keys)),
        ),
        Series::gauge("idempotency_keys_limit", "The route's `max_keys`", samples(|usage| usage.max_keys)),
        Series::gauge(
            "idempotency_reply_bytes",
            "Replies that are kept",
            samples(|usage| Some(usage.reply_bytes)),
        ),
        Series::gauge(
            "idempotency_reply_limit_bytes",
            "The route's `max_bytes`",
            samples(|usage| usage.max_bytes),
        ),
        Series::counter(
            "idempotency_replies_not_kept",
            "Replies that were not kept for lack of room",
            samples(|usage| Some(usage.replies_not_kept)),
        ),
        Series::counter(
            "idempotency_keys_refused",
            "New keys that were refused",
            samples(|usage| Some(usage.keys_refused)),
        ),
    ]
}
