//! Tracks the space that each route's idempotency records use in the store, and enforces the route's budget.
//!
//! Each route has two limits. Above `max_bytes`, a key keeps its outcome but not its reply. At `max_keys`, new keys
//! are refused. Both happen sooner on a small disk, so that the records of all routes together leave space for the
//! rest of the store. No record is ever dropped to make room.

use std::io;

use serde::{Deserialize, Serialize};

use crate::store::{Rows, RowsMut, Table};

/// The usage of each route that has records, keyed by route.
pub const USAGES: Table<Usage> = Table::new("idempotency-usage/");
/// A single row with the sums over all routes. The row exists only while some route has records.
const TOTALS: Table<Totals> = Table::new("idempotency-totals/");

/// A route's limits, taken from the config of the node that claims a key.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Budget {
    pub max_bytes: u64,
    pub max_keys: u64,
}

/// The space that a set of records uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub keys: u64,
    /// The size of the records, including their replies.
    pub bytes: u64,
    pub reply_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub size: Size,
    /// The limits that came with the route's latest new key.
    pub budget: Option<Budget>,
    pub replies_not_kept: u64,
    pub keys_refused: u64,
    /// The log time at which a reply was last not kept.
    pub last_not_kept: Option<u64>,
    /// The log time at which a key was last refused.
    pub last_refused: Option<u64>,
}

/// The sums over all routes that have records.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Totals {
    routes: u64,
    bytes: u64,
}

/// One route's usage, loaded so that a command can change and save it.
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

    /// Returns whether the route may have one more key, and counts a refusal. `disk_room` is the store's free disk
    /// space, in bytes.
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

    /// Returns the size of the largest reply that the route can keep now.
    pub fn reply_room(&self, budget: Budget, disk_room: u64) -> u64 {
        let in_budget = budget.max_bytes.saturating_sub(self.usage.size.reply_bytes);
        let on_disk = self.share_of(disk_room / 2).saturating_sub(self.usage.size.bytes);
        in_budget.min(on_disk)
    }

    /// Returns how many bytes the route's records may use of a pool that all routes share.
    ///
    /// A route may use half of what the other routes have left free, so the largest route is stopped first. However,
    /// the pool shrinks whenever anything fills the disk, and the other routes may then hold the whole pool. So each
    /// route is also guaranteed an equal share of a quarter of the pool.
    ///
    /// For example, take a pool of 800 MB and one other route. This route may use 300 MB if the other route uses 200
    /// MB, and 100 MB if the other route uses all 800 MB.
    fn share_of(&self, pool: u64) -> u64 {
        let half_of_the_rest = pool.saturating_sub(self.others.bytes) / 2;
        let guaranteed = pool / 4 / (self.others.routes + 1);
        half_of_the_rest.max(guaranteed)
    }

    pub fn count_reply_not_kept(&mut self, now: u64) {
        self.usage.replies_not_kept += 1;
        self.usage.last_not_kept = Some(now);
    }

    /// Updates the usage for records whose size has changed from `from` to `to`.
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

/// Deletes all usage rows, so that usage can be recomputed from the records.
pub fn reset(rows: &mut dyn RowsMut) -> io::Result<()> {
    USAGES.keys(rows, "", usize::MAX)?.iter().for_each(|route| USAGES.remove(rows, route));
    TOTALS.remove(rows, "");
    Ok(())
}
