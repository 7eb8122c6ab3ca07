//! The epochs of keys on sticky routes. A key's epoch on its owner changes when another node may have served the key.
//!
//! - The key has been away: another member owned it in this node's ring, or this node was suspected and may have been
//!   out of the others' rings.
//! - A stand-in has served the key. A node knows from its own ring that it is standing in, and sends the owner a notice.
//!
//! An epoch comes from a counter that starts at a random number, so a node never repeats the epoch of another.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::Destination;
use super::directory::Directory;
use crate::proxy::headers::{self, RINGWAY_EPOCH, RINGWAY_STAND_IN};
use crate::proxy::{Outbound, SendOptions};
use crate::ring::Position;
use crate::runtime::{self, sleep};

/// The header of a stand-in's notice. It lists the arcs of the keys that the stand-in has served.
pub const RINGWAY_STOOD_IN: HeaderName = HeaderName::from_static("ringway-stood-in");
/// The header that tells another node the ring position of a saga's call, whose key is not in the request itself.
pub const RINGWAY_POSITION: HeaderName = HeaderName::from_static("ringway-position");
/// The ring is divided into 2 to this power of equal *arcs*. A notice changes the epochs of all the keys in an arc, so
/// that a node needs no memory for each key.
const ARC_BITS: u32 = 15;
const ARCS_PER_NOTICE: usize = 2000;
const NOTICE_TIMEOUT: Duration = Duration::from_secs(1);
/// The pause after each notice, in which the next notice gathers its arcs.
const NOTICE_PAUSE: Duration = Duration::from_millis(20);

pub struct Epochs {
    counter: AtomicU64,
    /// For each arc, the epoch that the latest notice began, or 0.
    after_stand_in: Box<[AtomicU64]>,
}

/// The arcs that this node must tell one member about. It is `None` while no task is sending them.
#[derive(Default)]
pub struct OwedNotices(Mutex<Option<BTreeSet<u32>>>);

impl Default for Epochs {
    fn default() -> Self {
        let after_stand_in = (0..1 << ARC_BITS).map(|_| AtomicU64::new(0)).collect();
        Self { counter: runtime::random_range(1..1 << 62).into(), after_stand_in }
    }
}

impl Epochs {
    /// Returns an epoch that is higher than every earlier one.
    pub fn next(&self) -> u64 {
        self.counter.fetch_add(1, Relaxed)
    }

    /// Handles a stand-in's notice.
    pub fn note_stand_in(&self, notice: &HeaderMap) {
        let epoch = self.next();
        let arc = |text| self.after_stand_in.get(str::from_utf8(text).ok()?.parse::<usize>().ok()?);
        for arc in headers::elements(notice, &RINGWAY_STOOD_IN).filter_map(arc) {
            arc.fetch_max(epoch, Relaxed);
        }
    }
}

fn arc_of(key: Position) -> u32 {
    key.0 >> (u32::BITS - ARC_BITS)
}

impl Directory {
    /// Adds a key's epoch to a request that is about to go to the local app, and says whether this node is a stand-in.
    pub fn add_epoch(self: &Arc<Self>, headers: &mut HeaderMap, key: Position) {
        headers.remove(RINGWAY_POSITION);
        let topology = self.topology();
        let is_owner = topology.ring.owners(key).next() == Some(&self.me);
        if let Some(last_move) = topology.moves.last_move(key, &self.me).filter(|_| is_owner) {
            let after_stand_in = self.epochs.after_stand_in[arc_of(key) as usize].load(Relaxed);
            headers.insert(RINGWAY_EPOCH, last_move.max(topology.moves.horizon).max(after_stand_in).into());
            headers.remove(RINGWAY_STAND_IN);
            return;
        }
        headers.insert(RINGWAY_EPOCH, self.epochs.next().into());
        headers.insert(RINGWAY_STAND_IN, HeaderValue::from_static("true"));
        if let Some(owner) = topology.preference(key).next() {
            let mut owed = owner.owed_notices.lock();
            if owed.is_none() {
                runtime::spawn(self.clone().send_notices(owner.clone()));
            }
            owed.get_or_insert_default().insert(arc_of(key));
        }
    }

    /// Sends notices until none is owed or the member has gone. A member that returns has new epochs anyway.
    async fn send_notices(self: Arc<Self>, owner: Arc<Destination>) {
        let is_known = || {
            self.topology().destination(owner.name.as_str()).is_some_and(|known| Arc::ptr_eq(known, &owner))
        };
        while let Some(arcs) = owner.owed_notices.take_some().filter(|_| is_known()) {
            let mut notice =
                Outbound::get(owner.upstream.connector.host(), PathAndQuery::from_static("/_ringway"));
            let list = Vec::from_iter(arcs.iter().map(u32::to_string)).join(",");
            notice.headers.insert(RINGWAY_STOOD_IN, list.try_into().expect("digits and commas"));
            if owner.upstream.send(&notice, &SendOptions::within(NOTICE_TIMEOUT)).await.is_err() {
                owner.owed_notices.lock().get_or_insert_default().extend(arcs);
            }
            sleep(NOTICE_PAUSE).await;
        }
    }
}

impl OwedNotices {
    /// Takes the arcs for the next notice. If there are none, it records that the sending task has ended.
    fn take_some(&self) -> Option<Vec<u32>> {
        let mut owed = self.lock();
        owed.take_if(|arcs| arcs.is_empty());
        owed.as_mut().map(|arcs| std::iter::from_fn(|| arcs.pop_first()).take(ARCS_PER_NOTICE).collect())
    }

    fn lock(&self) -> MutexGuard<'_, Option<BTreeSet<u32>>> {
        self.0.lock().expect("no holder panics")
    }
}
