//! Idempotency keys as the store keeps them.
//!
//! A claim names its node's session. If that closes before the claim is settled, the outcome is unknown.

use std::io;

use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::config::Name;
use crate::lease;
use crate::store::{Command, Machines, Query, Rows, RowsMut, Stamp, Table, cancel_timer, set_timer};
use crate::units::{Moment, Span};

/// By [`row`].
const RECORDS: Table<Record> = Table::new("idempotency/");
/// For an operator's calls, which may find one key under many routing keys.
const MAX_LISTED: usize = 100;

#[derive(Debug, Serialize, Deserialize)]
struct Record {
    claim: Claim,
    /// `None` while the request runs.
    ending: Option<Ending>,
    /// It has taken over from an attempt whose outcome is unknown, so it can no longer be freed.
    is_second_try: bool,
    started: Moment,
    expires_at: u64,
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
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Replied { status: u16, headers: Vec<(String, Bytes)>, body: Bytes },
    TooLarge { status: u16 },
    Unknown,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Claimed {
    Granted,
    Running,
    /// By a request with another fingerprint.
    Used,
    Ended(Ending),
    NoSession,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Settle {
    pub row: String,
    pub token: u64,
    /// `None` frees the key.
    pub ending: Option<Ending>,
}

#[derive(Serialize, Deserialize)]
struct Expire(String);

/// An operator's name for a key.
#[derive(Debug, Serialize, Deserialize)]
pub struct Lookup {
    pub route: Name,
    pub key: String,
    pub routing_key: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Clear(pub Lookup);

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = IdempotencyRecord)]
pub struct Status {
    /// Empty on a route with none.
    #[schema(example = "alice")]
    pub routing_key: String,
    pub state: State,
    /// Of the app's reply. The reply itself is shown only to its caller.
    #[schema(required, example = 201)]
    pub status: Option<u16>,
    pub started: Moment,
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

pub fn register(machines: &mut Machines) {
    machines.command::<Claim>().command::<Settle>().command::<Expire>().command::<Clear>().query(
        |lookup: Lookup, rows, reign| {
            let status = |record: Record| {
                let (state, status) = match record.ending(rows)? {
                    None => (State::Running, None),
                    Some(Ending::Unknown) => (State::Unknown, None),
                    Some(Ending::Replied { status, .. } | Ending::TooLarge { status }) => {
                        (State::Done, Some(status))
                    }
                };
                let expires_in = Span(record.expires_at.saturating_sub(reign.stamp.now));
                Ok(Status {
                    routing_key: record.claim.routing_key,
                    state,
                    status,
                    started: record.started,
                    expires_in,
                })
            };
            lookup.find(rows)?.into_iter().map(status).collect()
        },
    );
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

impl Record {
    fn ending(&self, rows: &dyn Rows) -> io::Result<Option<Ending>> {
        let is_orphan = self.ending.is_none() && !lease::is_open(rows, self.claim.session)?;
        Ok(if is_orphan { Some(Ending::Unknown) } else { self.ending.clone() })
    }

    fn save(mut self, rows: &mut dyn RowsMut, now: u64) {
        cancel_timer::<Expire>(rows, self.expires_at, &self.claim.row);
        self.expires_at = now + self.claim.expiry.0;
        set_timer(rows, self.expires_at, &self.claim.row, &Expire(self.claim.row.clone()));
        RECORDS.put(rows, &self.claim.row, &self);
    }

    fn remove(&self, rows: &mut dyn RowsMut) {
        cancel_timer::<Expire>(rows, self.expires_at, &self.claim.row);
        RECORDS.remove(rows, &self.claim.row);
    }
}

impl Command for Claim {
    const NAME: &'static str = "claim_key";
    type Reply = Claimed;

    fn adds_data(&self) -> bool {
        true
    }

    fn apply(self, rows: &mut dyn RowsMut, stamp: Stamp) -> io::Result<Claimed> {
        let earlier = RECORDS.get(rows, &self.row)?;
        if let Some(earlier) = &earlier {
            match earlier.ending(rows)? {
                _ if earlier.claim.fingerprint != self.fingerprint => return Ok(Claimed::Used),
                None => return Ok(Claimed::Running),
                Some(Ending::Unknown) if self.dedupes => {}
                Some(ending) => return Ok(Claimed::Ended(ending)),
            }
        }
        if !lease::is_open(rows, self.session)? {
            return Ok(Claimed::NoSession);
        }
        let is_second_try = earlier.is_some();
        let expires_at = earlier.map_or(0, |earlier| earlier.expires_at);
        Record { claim: self, ending: None, is_second_try, started: Moment(stamp.wall), expires_at }
            .save(rows, stamp.now);
        Ok(Claimed::Granted)
    }
}

impl Command for Settle {
    const NAME: &'static str = "settle_key";
    type Reply = ();

    fn apply(self, rows: &mut dyn RowsMut, stamp: Stamp) -> io::Result<()> {
        match RECORDS.get(rows, &self.row)?.filter(|record| record.claim.token == self.token) {
            Some(record) if self.ending.is_some() || record.is_second_try => {
                Record { ending: self.ending.or(Some(Ending::Unknown)), ..record }.save(rows, stamp.now)
            }
            Some(record) => record.remove(rows),
            None => {}
        }
        Ok(())
    }
}

impl Command for Expire {
    const NAME: &'static str = "expire_key";
    type Reply = ();

    fn apply(self, rows: &mut dyn RowsMut, stamp: Stamp) -> io::Result<()> {
        match RECORDS.get(rows, &self.0)? {
            Some(record) if record.ending(rows)?.is_none() => record.save(rows, stamp.now + 1000),
            Some(record) => record.remove(rows),
            None => {}
        }
        Ok(())
    }
}

impl Query for Lookup {
    const NAME: &'static str = "look_up_key";
    type Answer = Vec<Status>;
}

impl Lookup {
    fn find(&self, rows: &dyn Rows) -> io::Result<Vec<Record>> {
        let prefix = row(&self.route, &self.key, self.routing_key.as_deref().map(str::as_bytes));
        let keys = RECORDS.keys(rows, &prefix, MAX_LISTED)?;
        keys.iter()
            .filter(|key| key.starts_with(&prefix))
            .filter_map(|key| RECORDS.get(rows, key).transpose())
            .collect()
    }
}

impl Command for Clear {
    const NAME: &'static str = "clear_key";
    /// How many records.
    type Reply = usize;

    fn apply(self, rows: &mut dyn RowsMut, _: Stamp) -> io::Result<usize> {
        let records = self.0.find(rows)?;
        records.iter().for_each(|record| record.remove(rows));
        Ok(records.len())
    }
}
