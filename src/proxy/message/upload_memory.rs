//! What one request's body takes of the node's memory for bodies: the bytes that are kept, and the buffers that it
//! streams through.
//!
//! A body with a declared length reserves both before any of it is read, so a refusal means that it was not sent. A
//! body with none reserves them as it turns out to need them, so small messages and idle streams cost nothing.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::problem::Outcome;
use crate::proxy::Failure;
use crate::resilience::{Account, FREE_BODY_SIZE, Reservation};

/// The most of one body that lies in the buffers between the caller's socket and the upstream's.
const TRANSIT_SIZE: usize = 256 << 10;
/// How long a body that has begun to stream waits for memory, with its caller held back.
const TRANSIT_WAIT: Duration = Duration::from_secs(10);

pub struct UploadMemory {
    account: Account,
    has_length: bool,
    kept: Option<Reservation>,
    transit: Transit,
}

enum Transit {
    Unneeded,
    Awaited(BoxFuture<'static, Option<Reservation>>),
    Held(#[expect(dead_code, reason = "it acts when dropped")] Reservation),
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

    /// Is given the size that the kept bytes would have, or `None` once they are dropped. Returns the size if there is
    /// memory for it.
    pub fn cover_kept(&mut self, size: Option<usize>) -> Option<usize> {
        let reserved = self.kept.as_ref().map_or(0, Reservation::size).max(FREE_BODY_SIZE);
        if size.is_some_and(|size| size <= reserved) {
            return size;
        }
        self.kept = None;
        self.kept = Some(self.account.try_reserve(size?.next_power_of_two())?);
        size
    }

    /// Ready once more of the body may be read.
    pub fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        if let Transit::Awaited(wait) = &mut self.transit {
            self.transit = ready!(wait.poll_unpin(cx)).map_or(Transit::Refused, Transit::Held);
        }
        Poll::Ready(match self.transit {
            Transit::Refused => Err(Failure { outcome: Outcome::Unknown, ..Failure::no_memory() }),
            _ => Ok(()),
        })
    }

    pub fn note_read(&mut self, size: usize, is_end: bool) {
        if is_end {
            self.transit = Transit::Unneeded;
        } else if size > FREE_BODY_SIZE && matches!(self.transit, Transit::Unneeded) {
            let account = self.account.clone();
            self.transit =
                Transit::Awaited(async move { account.reserve(TRANSIT_SIZE, TRANSIT_WAIT).await }.boxed());
        }
    }

    /// The caller has nothing more to send just now. A stream of messages may stay like that for hours.
    pub fn note_pause(&mut self) {
        if !self.has_length {
            self.transit = Transit::Unneeded;
        }
    }
}
