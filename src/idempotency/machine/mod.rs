//! The replicated state of idempotency keys.
//!
//! A node claims a key before it sends the request, and *settles* the claim afterwards by storing the outcome or
//! freeing the key. A claim names the node's session. If the session closes before the claim is settled, the outcome
//! is unknown.

pub mod admin;
#[cfg(test)]
mod tests;
pub mod usage;

use std::collections::BTreeMap;
use std::io;

use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::config::Name;
use crate::problem::Code;
use crate::session;
use crate::store::{
    ApplyContext, ApplyError, Command, Machines, Query, Rows, RowsMut, Table, cancel_timer, decode,
    register_commands, set_timer,
};
use crate::units::{Span, Timestamp};
use admin::{Clear, ClearRoute};
use usage::{Budget, RouteUsage, Size};

/// The record of each claimed key. [`row`] builds the table's keys.
pub const RECORDS: Table<Record> = Table::new("idempotency/");
/// The suffix for following a redirect. If the request in the row `r` was redirected, the request that follows the
/// redirect uses the row `r>`.
pub const REDIRECT_MARK: char = '>';
/// The approximate size in bytes of a record and its timer, without the routing key and the reply.
const OVERHEAD: usize = 640;

/// The stored state of one use of an idempotency key.
#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    pub claim: Claim,
    /// The request's outcome, or `None` until the claim is settled.
    ending: Option<Ending>,
    /// The request that the reply redirects to, if the reply was a 307 or 308.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    redirect: Option<Redirect>,
    /// Whether this attempt replaced an attempt whose outcome is unknown. The key can then no longer be freed,
    /// because the app may have acted on the earlier attempt.
    is_second_try: bool,
    /// Whether an actor's turn stored the outcome, in one step with its save.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_committed: bool,
    pub started: Timestamp,
    /// The log time at which the record's expiry timer fires.
    pub expires_at: u64,
}

/// Claims a key for one attempt of a request. The claim is also stored in the key's record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    /// The record's key in [`RECORDS`].
    pub row: String,
    /// The routing key as text, which is kept only to show to operators.
    pub routing_key: String,
    /// A hash of the request, which tells a true repeat from another request with the same key.
    pub fingerprint: Bytes,
    pub session: u64,
    /// A random number that identifies this attempt. Only a [`Settle`] with the same token can settle the claim.
    pub token: u64,
    /// How long the record is kept after the claim is settled.
    pub expiry: Span,
    /// Whether the app deduplicates requests. If so, this claim may replace an attempt whose outcome is unknown.
    pub dedupes: bool,
    /// The route's storage limits. A claim that was written before format 4 has no limits.
    #[serde(default)]
    pub budget: Option<Budget>,
}

/// The stored outcome of a request.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// The app answered, and the whole reply is stored.
    Replied { status: u16, headers: Vec<(String, Bytes)>, body: Bytes },
    /// The app answered, but the reply was a stream, had trailers or was too large to store.
    TooLarge { status: u16 },
    /// The app answered, but the route's budget, the disk or the node's memory had no room for the reply.
    OverBudget { status: u16 },
    /// The app may or may not have acted on the request.
    Unknown,
}

/// The request that a stored 307 or 308 asks for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Redirect {
    pub fingerprint: Bytes,
    /// The scheme and host that the next request must have. The field is set only if the redirect keeps the same
    /// target, because a fingerprint covers neither the scheme nor the host.
    pub origin: Option<String>,
}

/// The store's reply to a [`Claim`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClaimResult {
    /// The request may run. A reply larger than `reply_room` bytes would not be kept, so the node need not send such
    /// a reply to the store.
    Granted { reply_room: u64 },
    /// Another request holds the key. The node reads the details with [`Recall`], so that a stored reply is never
    /// part of a command's reply.
    Taken,
    /// The route has no room for another key.
    OverBudget,
    /// The claim's session has closed.
    NoSession,
}

/// Asks which earlier use of the key would keep this claim from being granted. A repeated request needs only this
/// read.
#[derive(Serialize, Deserialize)]
pub struct Recall(pub Claim);

/// An earlier use of a key, which keeps a new request from running.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EarlierUse {
    /// The same request is still running.
    Running,
    /// The key was used by a request with another fingerprint.
    Different,
    /// The same request has already ended with this outcome.
    Ended(Ending),
    /// The earlier request got a 307 or 308. `own_ending` is that reply, if the claim has the same fingerprint.
    Redirected { redirect: Redirect, own_ending: Option<Ending> },
}

/// Stores the outcome of a claimed request, or frees the key. The command is ignored unless `token` matches the
/// record's claim.
#[derive(Debug, Serialize, Deserialize)]
pub struct Settle {
    pub row: String,
    pub token: u64,
    /// The outcome to store. `None` means that the app did nothing, and frees the key.
    pub ending: Option<Ending>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub redirect: Option<Redirect>,
}

/// The outcome of a request, which an actor's turn stores in one step with its save.
///
/// The attempt that commits first wins, whichever claim it ran under. It may replace an unknown outcome.
#[derive(Debug, Serialize, Deserialize)]
pub struct TurnOutcome {
    pub row: String,
    pub fingerprint: Bytes,
    pub ending: Ending,
}

/// Deletes the record in this row when its timer fires. If the request is still running, the timer is set again
/// instead.
#[derive(Serialize, Deserialize)]
struct Expire(String);

pub fn register(machines: &mut Machines) {
    register_commands!(machines, Claim, Settle, Expire, Clear, ClearRoute);
    machines
        .query(|Recall(claim), rows, _| claim.conflict(rows, RECORDS.get(rows, &claim.row)?.as_ref()))
        .on_upgrade(count_usage);
}

/// Returns a record's key in [`RECORDS`]. Without a `routing_key`, the result is the prefix of all the records of
/// `key`.
///
/// Both keys are hashed, so that the result is short and a `/` within a key cannot be mistaken for a separator.
pub fn row(route: &Name, key: &str, routing_key: Option<&[u8]>) -> String {
    let hash = |bytes| {
        digest(&SHA256, bytes)
            .as_ref()
            .first_chunk()
            .map(|half| format!("{:032x}", u128::from_be_bytes(*half)))
    };
    format!(
        "{route}/{}/{}",
        hash(key.as_bytes()).unwrap_or_default(),
        routing_key.and_then(hash).unwrap_or_default()
    )
}

fn route_of(row: &str) -> &str {
    row.split('/').next().unwrap_or_default()
}

/// Recomputes every route's usage from its records. An upgrade needs this, because formats before 4 stored no usage.
pub fn count_usage(rows: &mut dyn RowsMut) -> io::Result<()> {
    let mut sizes = BTreeMap::<String, Size>::new();
    RECORDS.scan(rows, "", |row, record| {
        let size = decode::<Record>(record)?.size();
        let sum = sizes.entry(route_of(row).into()).or_default();
        sum.keys += size.keys;
        sum.bytes += size.bytes;
        sum.reply_bytes += size.reply_bytes;
        Ok(true)
    })?;
    usage::reset(rows)?;
    for (route, size) in sizes {
        let mut usage = RouteUsage::load(rows, &route)?;
        usage.resize(Size::default(), size);
        usage.save(rows);
    }
    Ok(())
}

impl Ending {
    fn reply_size(&self) -> usize {
        let Self::Replied { headers, body, .. } = self else { return 0 };
        body.len() + headers.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>()
    }
}

impl Record {
    /// Returns the request's outcome, or `None` while the request is running. An unsettled claim whose session has
    /// closed has the outcome `Unknown`.
    pub fn ending(&self, rows: &dyn Rows) -> io::Result<Option<Ending>> {
        let is_orphan = self.ending.is_none() && !session::is_open(rows, self.claim.session)?;
        Ok(if is_orphan { Some(Ending::Unknown) } else { self.ending.clone() })
    }

    fn size(&self) -> Size {
        let reply_bytes = self.ending.as_ref().map_or(0, Ending::reply_size) as u64;
        Size { keys: 1, bytes: (OVERHEAD + self.claim.routing_key.len()) as u64 + reply_bytes, reply_bytes }
    }

    fn is_redirect(&self) -> bool {
        matches!(
            self.ending,
            Some(
                Ending::Replied { status: 307 | 308, .. }
                    | Ending::TooLarge { status: 307 | 308 }
                    | Ending::OverBudget { status: 307 | 308 }
            )
        )
    }

    /// Stores the request's outcome. A reply that the route has no room for is stored as its status alone.
    fn end(self, rows: &mut dyn RowsMut, context: ApplyContext, mut ending: Ending) -> io::Result<()> {
        let row = self.claim.row.clone();
        let mut usage = RouteUsage::load(rows, route_of(&row))?;
        if let (Ending::Replied { status, .. }, Some((budget, disk_room))) =
            (&ending, self.claim.budget.zip(context.disk_room))
            && ending.reply_size() as u64 > usage.reply_room(budget, disk_room)
        {
            ending = Ending::OverBudget { status: *status };
        }
        if matches!(ending, Ending::OverBudget { .. }) {
            usage.count_reply_not_kept(context.now);
        }
        let size_before = self.size();
        let record = Self { ending: Some(ending), ..self };
        usage.resize(size_before, record.size());
        usage.save(rows);
        record.save(rows, context.now);
        renew_redirects(rows, &row, context.now)
    }

    /// Writes the record, and restarts its expiry timer from `now`.
    fn save(mut self, rows: &mut dyn RowsMut, now: u64) {
        cancel_timer::<Expire>(rows, self.expires_at, &self.claim.row);
        self.expires_at = now + self.claim.expiry.0;
        set_timer(rows, self.expires_at, &self.claim.row, &Expire(self.claim.row.clone()));
        RECORDS.put(rows, &self.claim.row, &self);
    }

    pub fn remove(&self, rows: &mut dyn RowsMut) -> io::Result<()> {
        cancel_timer::<Expire>(rows, self.expires_at, &self.claim.row);
        self.remove_row(rows)
    }

    fn remove_row(&self, rows: &mut dyn RowsMut) -> io::Result<()> {
        let mut usage = RouteUsage::load(rows, route_of(&self.claim.row))?;
        usage.resize(self.size(), Size::default());
        usage.save(rows);
        RECORDS.remove(rows, &self.claim.row);
        Ok(())
    }
}

impl Claim {
    /// Returns the earlier use of the key that keeps this claim from being granted. `earlier` is the key's record, if
    /// there is one.
    fn conflict(&self, rows: &dyn Rows, earlier: Option<&Record>) -> io::Result<Option<EarlierUse>> {
        let Some(earlier) = earlier else { return Ok(None) };
        let is_same = earlier.claim.fingerprint == self.fingerprint;
        Ok(match earlier.ending(rows)? {
            ending if let Some(redirect) = earlier.redirect.clone() => {
                Some(EarlierUse::Redirected { redirect, own_ending: ending.filter(|_| is_same) })
            }
            _ if !is_same => Some(EarlierUse::Different),
            None => Some(EarlierUse::Running),
            Some(Ending::Unknown) if self.dedupes => None,
            Some(ending) => Some(EarlierUse::Ended(ending)),
        })
    }
}

impl Query for Recall {
    const NAME: &'static str = "recall_key";
    type Answer = Option<EarlierUse>;

    /// An answer that finds no record may be stale. If a deposed leader has missed a record, the claim that follows
    /// finds it.
    fn may_be_stale(&self, rows: &dyn Rows) -> io::Result<bool> {
        Ok(!RECORDS.has(rows, &self.0.row)?)
    }
}

impl Command for Claim {
    const NAME: &'static str = "claim_key";
    type Reply = ClaimResult;

    fn adds_data(&self) -> bool {
        true
    }

    fn flow(&self) -> &str {
        route_of(&self.row)
    }

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<ClaimResult> {
        let earlier = RECORDS.get(rows, &self.row)?;
        if self.conflict(rows, earlier.as_ref())?.is_some() {
            return Ok(ClaimResult::Taken);
        }
        if !session::is_open(rows, self.session)? {
            return Ok(ClaimResult::NoSession);
        }
        let mut usage = RouteUsage::load(rows, route_of(&self.row))?;
        let limits = self.budget.zip(context.disk_room);
        if let Some((budget, disk_room)) = limits.filter(|_| earlier.is_none())
            && !usage.admit_key(budget, disk_room, context.now)
        {
            usage.save(rows);
            return Ok(ClaimResult::OverBudget);
        }
        let record = Record {
            claim: self,
            ending: None,
            redirect: None,
            is_second_try: earlier.is_some(),
            is_committed: false,
            started: Timestamp(context.wall),
            expires_at: earlier.as_ref().map_or(0, |earlier| earlier.expires_at),
        };
        usage.resize(earlier.map(|earlier| earlier.size()).unwrap_or_default(), record.size());
        let reply_room = limits.map_or(u64::MAX, |(budget, disk_room)| usage.reply_room(budget, disk_room));
        usage.save(rows);
        record.save(rows, context.now);
        Ok(ClaimResult::Granted { reply_room })
    }
}

impl Command for Settle {
    const NAME: &'static str = "settle_key";
    /// Whether an actor's turn had already stored the outcome, which then stands.
    type Reply = bool;

    fn flow(&self) -> &str {
        route_of(&self.row)
    }

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<bool> {
        let Some(record) = RECORDS.get(rows, &self.row)? else { return Ok(false) };
        let is_committed = record.is_committed;
        match self.ending {
            _ if record.claim.token != self.token => {}
            // Only the entry node can tell which request a redirect asks for, so it adds that afterwards.
            _ if is_committed && self.redirect.is_some() && record.is_redirect() => {
                RECORDS.put(rows, &self.row, &Record { redirect: self.redirect, ..record });
            }
            _ if is_committed => {}
            None if !record.is_second_try => record.remove(rows)?,
            // A repeated `Settle` must not replace the stored reply, or be counted twice. Entries from before format 4
            // have no `disk_room`, and are applied without this check.
            _ if context.disk_room.is_some() && record.ending.is_some() => {}
            ending => {
                Record { redirect: self.redirect, ..record }.end(
                    rows,
                    context,
                    ending.unwrap_or(Ending::Unknown),
                )?;
            }
        }
        Ok(is_committed)
    }
}

impl TurnOutcome {
    /// Returns the record that this outcome may end, or a refusal. It changes nothing.
    pub fn validate(&self, rows: &dyn Rows) -> Result<Record, ApplyError> {
        let is_open = |record: &Record| {
            record.claim.fingerprint == self.fingerprint
                && matches!(record.ending, None | Some(Ending::Unknown))
        };
        let refusal =
            || Code::Conflict.because("its `Idempotency-Key` already has an outcome, or was cleared").into();
        RECORDS.get(rows, &self.row)?.filter(is_open).ok_or_else(refusal)
    }

    /// Stores the outcome in the record that [`Self::validate`] returned.
    pub fn store(self, record: Record, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<()> {
        Record { is_committed: true, ..record }.end(rows, context, self.ending)
    }
}

/// Restarts the expiry timers of the redirects that lead to this row. A record can be found only through those
/// redirects, so they must be kept for as long as the record is.
fn renew_redirects(rows: &mut dyn RowsMut, mut row: &str, now: u64) -> io::Result<()> {
    while let Some(earlier_row) = row.strip_suffix(REDIRECT_MARK) {
        row = earlier_row;
        if let Some(redirect) = RECORDS.get(rows, row)? {
            redirect.save(rows, now);
        }
    }
    Ok(())
}

impl Command for Expire {
    const NAME: &'static str = "expire_key";
    type Reply = ();

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<()> {
        match RECORDS.get(rows, &self.0)? {
            Some(record) if record.ending(rows)?.is_none() => record.save(rows, context.now + 1000),
            Some(record) => record.remove_row(rows)?,
            None => {}
        }
        Ok(())
    }
}
