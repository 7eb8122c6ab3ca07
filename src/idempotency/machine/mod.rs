//! Idempotency keys as the store keeps them.
//!
//! A claim names its node's session. If that closes before the claim is settled, the outcome is unknown.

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
use crate::session;
use crate::store::{
    ApplyContext, Command, Machines, Query, Rows, RowsMut, Table, cancel_timer, decode, register_commands,
    set_timer,
};
use crate::units::{Moment, Span};
use admin::{Clear, ClearRoute};
use usage::{Budget, RouteUsage, Size};

/// By [`row`].
pub const RECORDS: Table<Record> = Table::new("idempotency/");
/// The row of a request that follows a redirect is the row of that redirect, with this appended.
pub const REDIRECT_MARK: char = '>';
/// About what a record and its timer take, beside the routing key and the reply.
const OVERHEAD: usize = 640;

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    pub claim: Claim,
    /// `None` while the request runs.
    ending: Option<Ending>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    redirect: Option<Redirect>,
    /// It has taken over from an attempt whose outcome is unknown, so it can no longer be freed.
    is_second_try: bool,
    pub started: Moment,
    pub expires_at: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub row: String,
    /// For operators.
    pub routing_key: String,
    pub fingerprint: Bytes,
    pub session: u64,
    /// Tells this attempt from any other.
    pub token: u64,
    pub expiry: Span,
    /// It may take over from an attempt whose outcome is unknown.
    pub dedupes: bool,
    /// A claim from before format 4 has none.
    #[serde(default)]
    pub budget: Option<Budget>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Replied {
        status: u16,
        headers: Vec<(String, Bytes)>,
        body: Bytes,
    },
    TooLarge {
        status: u16,
    },
    /// There was no room for the reply.
    OverBudget {
        status: u16,
    },
    Unknown,
}

/// The request that a stored 307 or 308 asks for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Redirect {
    pub fingerprint: Bytes,
    /// Set if only its scheme or host differs from the first request's, since a fingerprint covers neither.
    pub origin: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Claimed {
    /// A reply with more than `reply_room` bytes would not be kept, so the node need not send it to the store.
    Granted {
        reply_room: u64,
    },
    /// Another request has the key. [`Recall`] says more, so that no stored reply ever passes through the log.
    Taken,
    /// The route has no room for another key.
    OverBudget,
    NoSession,
}

/// Asks what keeps a claim from being granted. A repeat of a key needs only this read.
#[derive(Serialize, Deserialize)]
pub struct Recall(pub Claim);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Earlier {
    Running,
    /// The key was used by a request with another fingerprint.
    Different,
    Ended(Ending),
    /// The earlier request got a 307 or 308. `own_ending` is that reply, if the claim has the same fingerprint.
    Redirected {
        redirect: Redirect,
        own_ending: Option<Ending>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Settle {
    pub row: String,
    pub token: u64,
    /// `None` frees the key.
    pub ending: Option<Ending>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub redirect: Option<Redirect>,
}

#[derive(Serialize, Deserialize)]
struct Expire(String);

pub fn register(machines: &mut Machines) {
    register_commands!(machines, Claim, Settle, Expire, Clear, ClearRoute);
    machines
        .query(|Recall(claim), rows, _| claim.conflict(rows, RECORDS.get(rows, &claim.row)?.as_ref()))
        .on_upgrade(count_usage);
}

/// Hashed, so that a row's key is short and one part cannot pass for another.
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

/// Formats before 4 kept no usage.
pub fn count_usage(rows: &mut dyn RowsMut) -> io::Result<()> {
    let mut sizes = BTreeMap::<String, Size>::new();
    RECORDS.scan(rows, "", |row, record| {
        let (Size { keys, bytes, reply_bytes }, sum) =
            (decode::<Record>(record)?.size(), sizes.entry(route_of(row).into()).or_default());
        *sum = Size {
            keys: sum.keys + keys,
            bytes: sum.bytes + bytes,
            reply_bytes: sum.reply_bytes + reply_bytes,
        };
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
    pub fn ending(&self, rows: &dyn Rows) -> io::Result<Option<Ending>> {
        let is_orphan = self.ending.is_none() && !session::is_open(rows, self.claim.session)?;
        Ok(if is_orphan { Some(Ending::Unknown) } else { self.ending.clone() })
    }

    fn size(&self) -> Size {
        let reply_bytes = self.ending.as_ref().map_or(0, Ending::reply_size) as u64;
        Size { keys: 1, bytes: (OVERHEAD + self.claim.routing_key.len()) as u64 + reply_bytes, reply_bytes }
    }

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
    /// `earlier` is the key's record, if it has one.
    fn conflict(&self, rows: &dyn Rows, earlier: Option<&Record>) -> io::Result<Option<Earlier>> {
        let Some(earlier) = earlier else { return Ok(None) };
        let is_same = earlier.claim.fingerprint == self.fingerprint;
        Ok(match earlier.ending(rows)? {
            ending if let Some(redirect) = earlier.redirect.clone() => {
                Some(Earlier::Redirected { redirect, own_ending: ending.filter(|_| is_same) })
            }
            _ if !is_same => Some(Earlier::Different),
            None => Some(Earlier::Running),
            Some(Ending::Unknown) if self.dedupes => None,
            Some(ending) => Some(Earlier::Ended(ending)),
        })
    }
}

impl Query for Recall {
    const NAME: &'static str = "recall_key";
    type Answer = Option<Earlier>;

    /// The claim that follows finds any record that a deposed leader has missed.
    fn may_be_stale(&self, rows: &dyn Rows) -> io::Result<bool> {
        Ok(!RECORDS.has(rows, &self.0.row)?)
    }
}

impl Command for Claim {
    const NAME: &'static str = "claim_key";
    type Reply = Claimed;

    fn adds_data(&self) -> bool {
        true
    }

    fn flow(&self) -> &str {
        route_of(&self.row)
    }

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<Claimed> {
        let earlier = RECORDS.get(rows, &self.row)?;
        if self.conflict(rows, earlier.as_ref())?.is_some() {
            return Ok(Claimed::Taken);
        }
        if !session::is_open(rows, self.session)? {
            return Ok(Claimed::NoSession);
        }
        let mut usage = RouteUsage::load(rows, route_of(&self.row))?;
        let limits = self.budget.zip(stamp.disk_room);
        if let Some((budget, disk_room)) = limits.filter(|_| earlier.is_none())
            && !usage.admit_key(budget, disk_room, stamp.now)
        {
            usage.save(rows);
            return Ok(Claimed::OverBudget);
        }
        let record = Record {
            claim: self,
            ending: None,
            redirect: None,
            is_second_try: earlier.is_some(),
            started: Moment(stamp.wall),
            expires_at: earlier.as_ref().map_or(0, |earlier| earlier.expires_at),
        };
        usage.resize(earlier.map(|earlier| earlier.size()).unwrap_or_default(), record.size());
        let reply_room = limits.map_or(u64::MAX, |(budget, disk_room)| usage.reply_room(budget, disk_room));
        usage.save(rows);
        record.save(rows, stamp.now);
        Ok(Claimed::Granted { reply_room })
    }
}

impl Command for Settle {
    const NAME: &'static str = "settle_key";
    type Reply = ();

    fn flow(&self) -> &str {
        route_of(&self.row)
    }

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<()> {
        let Some(record) = RECORDS.get(rows, &self.row)?.filter(|record| record.claim.token == self.token)
        else {
            return Ok(());
        };
        if self.ending.is_none() && !record.is_second_try {
            return record.remove(rows);
        }
        // A settlement that is sent again must not replace the reply that it has stored, nor be counted twice.
        if stamp.disk_room.is_some() && record.ending.is_some() {
            return Ok(());
        }
        let (mut usage, mut ending) =
            (RouteUsage::load(rows, route_of(&self.row))?, self.ending.unwrap_or(Ending::Unknown));
        if let (Ending::Replied { status, .. }, Some((budget, disk_room))) =
            (&ending, record.claim.budget.zip(stamp.disk_room))
            && ending.reply_size() as u64 > usage.reply_room(budget, disk_room)
        {
            ending = Ending::OverBudget { status: *status };
        }
        if matches!(ending, Ending::OverBudget { .. }) {
            usage.count_reply_not_kept(stamp.now);
        }
        let size_before = record.size();
        let record = Record { ending: Some(ending), redirect: self.redirect, ..record };
        usage.resize(size_before, record.size());
        usage.save(rows);
        record.save(rows, stamp.now);
        renew_redirects(rows, &self.row, stamp.now)
    }
}

/// A record is found only through the redirects that lead to it, so those are kept for as long as it is.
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

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<()> {
        match RECORDS.get(rows, &self.0)? {
            Some(record) if record.ending(rows)?.is_none() => record.save(rows, stamp.now + 1000),
            Some(record) => record.remove_row(rows)?,
            None => {}
        }
        Ok(())
    }
}
