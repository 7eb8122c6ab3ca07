//! The epochs of keys on sticky routes. A key's epoch on its owner changes when another node may have served the key.
//!
//! - The key has been away: another member owned it in this node's ring, or this node was suspected and may have been
//!   out of the others' rings.
//! - A stand-in has served the key. A node knows from its own ring that it is standing in, and sends the owner a notice.
//!
//! An epoch comes from a counter that starts at a random number, so a node never repeats the epoch of another.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use http::{HeaderMap, HeaderName, HeaderValue, Response};

use super::directory::Directory;
use super::notices::Notice;
use super::{Admission, Destination, subject};
use crate::mailbox::{Activation, InUse};
use crate::proxy::headers::{RINGWAY_EPOCH, RINGWAY_STAND_IN};
use crate::proxy::{Failure, Outbound, Reply, SendOptions};
use crate::ring::Position;
use crate::runtime;

/// The header that tells another node the ring position of a saga's call, whose key is not in the request itself.
pub const RINGWAY_POSITION: HeaderName = HeaderName::from_static("ringway-position");
/// The ring is divided into 2 to this power of equal *arcs*. A notice changes the epochs of all the keys in an arc, so
/// that a node needs no memory for each key.
const ARC_BITS: u32 = 15;

pub struct Epochs {
    counter: AtomicU64,
    /// For each arc, the epoch that the latest notice began, or 0.
    after_stand_in: Box<[AtomicU64]>,
}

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
    pub fn note_stand_in(&self, arcs: impl Iterator<Item = u32>) {
        let epoch = self.next();
        for arc in arcs.filter_map(|number| self.after_stand_in.get(number as usize)) {
            arc.fetch_max(epoch, Relaxed);
        }
    }
}

fn arc_of(key: Position) -> u32 {
    key.0 >> (u32::BITS - ARC_BITS)
}

/// Keeps a sticky key from being released as idle. It travels in a reply's extensions, so that a stream can keep it.
pub type KeyInUse = Arc<InUse>;

impl Directory {
    /// Sends a request with a sticky key to `app`, which is the local app.
    pub async fn send_sticky(
        self: &Arc<Self>,
        app: &Destination,
        request: &mut Outbound,
        key: Position,
        activation: Option<&Activation>,
        options: &SendOptions,
    ) -> Result<Response<Reply>, Failure> {
        let own_epoch = self.add_epoch(&mut request.headers, key);
        let in_use = activation.zip(own_epoch).map(|(key, epoch)| self.sticky_keys.use_at_once(key, epoch));
        let mut reply =
            app.send(request, Admission::Ordinary, || subject::of(request, Some(key)), options).await?;
        if let Some(in_use) = in_use {
            reply.extensions_mut().insert(KeyInUse::new(in_use));
        }
        Ok(reply)
    }

    /// Adds a key's epoch to a request, and says whether this node is a stand-in. Returns the epoch if it is not.
    fn add_epoch(self: &Arc<Self>, headers: &mut HeaderMap, key: Position) -> Option<u64> {
        headers.remove(RINGWAY_POSITION);
        let topology = self.topology();
        let is_owner = topology.ring.owners(key).next() == Some(&self.me);
        if let Some(last_move) = topology.moves.last_move(key, &self.me).filter(|_| is_owner) {
            let after_stand_in = self.epochs.after_stand_in[arc_of(key) as usize].load(Relaxed);
            let epoch = last_move.max(topology.moves.horizon).max(after_stand_in);
            headers.insert(RINGWAY_EPOCH, epoch.into());
            headers.remove(RINGWAY_STAND_IN);
            return Some(epoch);
        }
        headers.insert(RINGWAY_EPOCH, self.epochs.next().into());
        headers.insert(RINGWAY_STAND_IN, HeaderValue::from_static("true"));
        // If the owner goes before it hears of this, its keys get new epochs anyway.
        self.notify(topology.preference(key).next()?, Notice::StoodIn, arc_of(key));
        None
    }
}
