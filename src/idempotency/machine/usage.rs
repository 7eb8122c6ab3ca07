//! What each route's idempotency records take in the store, and the budgets that they must stay within.
//!
//! A route has two limits of its own. Past `max_bytes` a key keeps its outcome but not its reply, and past `max_keys`
//! a new key is refused. Both happen sooner on a small disk, so that the records of all routes together leave the
//! rest of the store its space. No record is ever dropped to make room.

use std::io;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::store::{Query, Rows, RowsMut, Table};
use crate::telemetry::Series;

/// By route, for each that has records.
const USAGES: Table<Usage> = Table::new("idempotency-usage/");
/// One row, with the empty key. It exists while any route has records.
const TOTALS: Table<Totals> = Table::new("idempotency-totals/");

/// A route's limits, as the config of the node that claims a key gives them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Budget {
    pub max_bytes: u64,
    pub max_keys: u64,
}

/// What some records take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub keys: u64,
    /// Replies included.
    pub bytes: u64,
    pub reply_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    size: Size,
    /// The limits that came with the route's latest new key.
    budget: Option<Budget>,
    replies_not_kept: u64,
    keys_refused: u64,
    /// The log time at which each of those last happened.
    last_not_kept: Option<u64>,
    last_refused: Option<u64>,
}

/// The sums over all routes that have records.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Totals {
    routes: u64,
    bytes: u64,
}

/// One route's usage, loaded so that a command can change it.
pub struct RouteUsage {
    route: String,
    usage: Usage,
    /// The sums over all other routes.
    others: Totals,
}

impl RouteUsage {
    pub fn load(rows: &dyn Rows, route: &str) -> io::Result<Self> {
        let totals = TOTALS.get(rows, "")?.unwrap_or_default();
        let usage = USAGES.get(rows, route)?.unwrap_or_default();
        let others = Totals {
            routes: totals.routes.saturating_sub((usage.size.keys > 0).into()),
            bytes: totals.bytes.saturating_sub(usage.size.bytes),
        };
        Ok(Self { route: route.into(), usage, others })
    }

    /// Whether the route may have one more key. A refusal is counted. `disk_room` is the free space that is left.
    pub fn admit_key(&mut self, budget: Budget, disk_room: u64, now: u64) -> bool {
        self.usage.budget = Some(budget);
        let is_admitted =
            self.usage.size.keys < budget.max_keys && self.usage.size.bytes <= self.share_of(disk_room);
        if !is_admitted {
            self.usage.keys_refused += 1;
            self.usage.last_refused = Some(now);
        }
        is_admitted
    }

    /// The size of the largest reply that the route can keep now.
    pub fn reply_room(&self, budget: Budget, disk_room: u64) -> u64 {
        let in_budget = budget.max_bytes.saturating_sub(self.usage.size.reply_bytes);
        let on_disk = self.share_of(disk_room / 2).saturating_sub(self.usage.size.bytes);
        in_budget.min(on_disk)
    }

    /// How many bytes the route's records may take of a pool that all routes share.
    ///
    /// A route may take half of what the other routes have left, so the largest route is stopped first. The pool
    /// shrinks whenever anything fills the disk, and the other routes may then hold all of it. So a quarter of the pool
    /// is also divided evenly, and no route can take another's part of that.
    fn share_of(&self, pool: u64) -> u64 {
        let half_of_the_rest = pool.saturating_sub(self.others.bytes) / 2;
        let guaranteed = pool / 4 / (self.others.routes + 1);
        half_of_the_rest.max(guaranteed)
    }

    pub fn count_reply_not_kept(&mut self, now: u64) {
        self.usage.replies_not_kept += 1;
        self.usage.last_not_kept = Some(now);
    }

    /// Takes account of records that have changed from one size to another.
    pub fn resize(&mut self, from: Size, to: Size) {
        let size = &mut self.usage.size;
        size.keys = (size.keys + to.keys).saturating_sub(from.keys);
        size.bytes = (size.bytes + to.bytes).saturating_sub(from.bytes);
        size.reply_bytes = (size.reply_bytes + to.reply_bytes).saturating_sub(from.reply_bytes);
    }

    pub fn save(self, rows: &mut dyn RowsMut) {
        let mut totals = self.others;
        if self.usage.size.keys == 0 {
            USAGES.remove(rows, self.route);
        } else {
            USAGES.put(rows, self.route, &self.usage);
            totals.routes += 1;
            totals.bytes += self.usage.size.bytes;
        }
        match totals.routes {
            0 => TOTALS.remove(rows, ""),
            _ => TOTALS.put(rows, "", &totals),
        }
    }
}

/// Forgets all usage, so that it can be counted afresh.
pub fn reset(rows: &mut dyn RowsMut) -> io::Result<()> {
    USAGES.keys(rows, "", usize::MAX)?.iter().for_each(|route| USAGES.remove(rows, route));
    TOTALS.remove(rows, "");
    Ok(())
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
    /// The size of all its records, with their replies.
    pub bytes: u64,
    /// The size of the replies alone, which `max_bytes` limits.
    pub reply_bytes: u64,
    /// Null until the route has had a new key under this version.
    #[schema(required)]
    pub max_bytes: Option<u64>,
    #[schema(required)]
    pub max_keys: Option<u64>,
    /// Replies that were not kept for lack of room, since the route last had no keys.
    pub replies_not_kept: u64,
    /// New keys that were refused, since the route last had no keys.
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
