//! The budget for all the bodies that a node holds in memory.
//!
//! Each route has two shares of the budget, one for small bodies and one for large bodies. The API has two as well.
//! A share may grow only while it holds at most three times what would stay free. So a flood on one route takes
//! about three quarters of the budget, a second flood takes three quarters of the rest, and the other shares still
//! have room. Network switches share a buffer between their ports by the same rule, which is called a dynamic
//! threshold.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{Mutex, Notify};

use crate::runtime::timeout;

/// A body up to this size costs no more than its connection does, and is not counted.
pub const FREE_BODY_SIZE: usize = 8 << 10;
/// A reservation of this size or more is taken from the share for large bodies.
const LARGE: usize = 256 << 10;
/// How many bytes a share may hold for each byte of the budget that stays free.
const SHARE_PER_FREE_BYTE: usize = 3;

pub struct BodyMemory {
    limit: usize,
    used: AtomicUsize,
    freed: Notify,
}

/// The two shares of one route, or of the API: first for small bodies, then for large bodies.
#[derive(Default)]
pub struct Shares([Share; 2]);

#[derive(Default)]
struct Share {
    used: AtomicUsize,
    /// A fair lock that the first waiter holds, so that waiters are served in order.
    waiters: Mutex<()>,
}

/// A handle for reserving memory from the node's budget, charged to one route's shares.
#[derive(Clone)]
pub struct Account {
    memory: Arc<BodyMemory>,
    shares: Arc<Shares>,
}

/// Reserved memory, which returns to the budget when this is dropped.
pub struct Reservation {
    account: Account,
    is_large: bool,
    size: usize,
}

impl BodyMemory {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0), freed: Notify::new() })
    }

    pub fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    /// Returns how much one share can take while the other shares hold nothing.
    pub fn largest_share(&self) -> usize {
        self.limit / (SHARE_PER_FREE_BYTE + 1) * SHARE_PER_FREE_BYTE
    }

    pub fn account(self: &Arc<Self>, shares: &Arc<Shares>) -> Account {
        Account { memory: self.clone(), shares: shares.clone() }
    }
}

impl Account {
    pub fn try_reserve(&self, size: usize) -> Option<Reservation> {
        let is_large = size >= LARGE;
        let BodyMemory { limit, used, .. } = &*self.memory;
        let share = self.share(is_large);
        let fits = |total: &usize| {
            limit
                .checked_sub(*total)
                .is_some_and(|free| share.used.load(SeqCst) <= SHARE_PER_FREE_BYTE * free)
        };
        used.fetch_update(SeqCst, SeqCst, |used| Some(used + size).filter(fits)).ok()?;
        share.used.fetch_add(size, SeqCst);
        Some(Reservation { account: self.clone(), is_large, size })
    }

    /// Reserves `size` bytes. It waits behind earlier calls, for at most `limit`.
    pub async fn reserve(&self, size: usize, limit: Duration) -> Option<Reservation> {
        let wait = async {
            let _first_waiter = self.share(size >= LARGE).waiters.lock().await;
            loop {
                let freed = pin!(self.memory.freed.notified());
                match self.try_reserve(size) {
                    Some(reservation) => return reservation,
                    None => freed.await,
                }
            }
        };
        if limit.is_zero() { self.try_reserve(size) } else { timeout(limit, wait).await.ok() }
    }

    fn share(&self, is_large: bool) -> &Share {
        &self.shares.0[usize::from(is_large)]
    }
}

impl Reservation {
    pub fn size(&self) -> usize {
        self.size
    }

    /// Moves up to `size` bytes into a new reservation.
    pub fn split_off(&mut self, size: usize) -> Self {
        let size = size.min(self.size);
        self.size -= size;
        Self { account: self.account.clone(), is_large: self.is_large, size }
    }

    /// Ties the reservation to `bytes`. Their length stays reserved until their last clone is dropped, and the rest
    /// of the reservation is released now.
    pub fn attach_to(mut self, bytes: Bytes) -> Bytes {
        struct Counted(Bytes, #[expect(dead_code, reason = "it acts when dropped")] Reservation);
        impl AsRef<[u8]> for Counted {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        let needed = self.split_off(bytes.len());
        Bytes::from_owner(Counted(bytes, needed))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.account.share(self.is_large).used.fetch_sub(self.size, SeqCst);
        self.account.memory.used.fetch_sub(self.size, SeqCst);
        self.account.memory.freed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn each_flood_leaves_a_quarter_of_what_was_free() {
        let memory = BodyMemory::new(64 * MIB);
        let [first, second] = [(); 2].map(|()| memory.account(&Arc::default()));
        let flood = |account: &Account| Vec::from_iter(std::iter::from_fn(|| account.try_reserve(MIB)));
        let floods = [flood(&first), flood(&second)];
        assert_eq!([floods[0].len(), floods[1].len()], [48, 12]);
        let small = first.try_reserve(100_000).unwrap().attach_to(Bytes::from_static(b"four"));
        drop(floods);
        assert_eq!(memory.used(), small.len());
        drop(small);
        assert_eq!(memory.used(), 0);
    }

    #[tokio::test]
    async fn a_wait_ends_when_memory_is_freed() {
        let account = BodyMemory::new(4 * MIB).account(&Arc::default());
        let held = account.try_reserve(3 * MIB).unwrap();
        assert!(account.reserve(2 * MIB, Duration::from_millis(1)).await.is_none());
        let (granted, ()) = tokio::join!(account.reserve(2 * MIB, Duration::MAX), async { drop(held) });
        assert!(granted.is_some());
    }
}
