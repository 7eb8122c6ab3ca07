//! Accounts for the memory that one request's body uses: the bytes that are kept for replay, and the buffers that
//! the body streams through.
//!
//! A body with a declared length reserves both before any of it is read, so a refused request was not sent. A body
//! of unknown length reserves memory only as it needs it, so small messages and idle streams cost nothing.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::problem::Outcome;
use crate::proxy::Failure;
use crate::resilience::{Account, FREE_BODY_SIZE, Reservation};

/// The most bytes of one body that can be in the buffers between the caller's socket and the upstream's.
const TRANSIT_SIZE: usize = 256 << 10;
/// How long a body that has begun to stream waits for memory. Nothing is read from the caller meanwhile.
const TRANSIT_WAIT: Duration = Duration::from_secs(10);

pub struct UploadMemory {
    account: Account,
    has_length: bool,
    kept: Option<Reservation>,
    transit: Transit,
}

/// The state of the reservation for the buffers that the body streams through.
enum Transit {
    /// The body has ended, or has no declared length and is idle or arriving in small pieces.
    Unneeded,
    /// Reading is paused until the reservation is granted.
    Awaited(BoxFuture<'static, Option<Reservation>>),
    Held(#[expect(dead_code, reason = "it acts when dropped")] Reservation),
    /// No memory became free within [`TRANSIT_WAIT`], so the request fails.
    Refused,
}

pub fn needs_memory(length: Option<u64>) -> bool {
    length.is_none_or(|length| length > FREE_BODY_SIZE as u64)
}

impl UploadMemory {
    pub async fn reserve(
        account: Account,
        length: Option<u64>,
        keep_limit: usize,
        wait: Duration,
    ) -> Result<Self, Failure> {
        let mut memory =
            Self { account, has_length: length.is_some(), kept: None, transit: Transit::Unneeded };
        if let Some(length) = length {
            let kept = if length <= keep_limit as u64 { length as usize } else { 0 };
            let transit = length.min(TRANSIT_SIZE as u64) as usize;
            let mut both =
                memory.account.reserve(kept + transit, wait).await.ok_or_else(Failure::no_memory)?;
            memory.kept = Some(both.split_off(kept));
            memory.transit = Transit::Held(both);
        }
        Ok(memory)
    }

    /// Reserves memory for `size` kept bytes, and returns `size` if that succeeds. Passing `None` releases the
    /// memory.
    pub fn cover_kept(&mut self, size: Option<usize>) -> Option<usize> {
        let reserved = self.kept.as_ref().map_or(0, Reservation::size).max(FREE_BODY_SIZE);
        if size.is_some_and(|size| size <= reserved) {
            return size;
        }
        self.kept = None;
        self.kept = Some(self.account.try_reserve(size?.next_power_of_two())?);
        size
    }

    /// Returns `Ready` once more of the body may be read.
    pub fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        if let Transit::Awaited(wait) = &mut self.transit {
            self.transit = ready!(wait.poll_unpin(cx)).map_or(Transit::Refused, Transit::Held);
        }
        Poll::Ready(match self.transit {
            Transit::Refused => Err(Failure { outcome: Outcome::Unknown, ..Failure::no_memory() }),
            _ => Ok(()),
        })
    }

    /// Records a read of `size` bytes. A large read starts to reserve the buffers, and the body's end releases
    /// them.
    pub fn note_read(&mut self, size: usize, is_end: bool) {
        if is_end {
            self.transit = Transit::Unneeded;
        } else if size > FREE_BODY_SIZE && matches!(self.transit, Transit::Unneeded) {
            let account = self.account.clone();
            self.transit =
                Transit::Awaited(async move { account.reserve(TRANSIT_SIZE, TRANSIT_WAIT).await }.boxed());
        }
    }

    /// Records that the caller has nothing to send now. A body of unknown length releases its buffers, because a
    /// stream of messages may stay idle for hours.
    pub fn note_pause(&mut self) {
        if !self.has_length {
            self.transit = Transit::Unneeded;
        }
    }
}
