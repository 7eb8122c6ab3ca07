//! The API's part of the node's memory for bodies.
//!
//! All request bodies are charged to one account with the node, as the bodies of one route are. That account is
//! divided again by subject, which is a queue, an actor or a feature. A flood of calls to one subject therefore
//! leaves room for the other subjects. Replies are charged to a second account.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::problem::{Code, Problem};
use crate::resilience::{Account, BodyMemory, Reservation, Shares};
use crate::runtime::{HashMap, Instant};

pub struct ApiMemory {
    /// The account for all request bodies.
    bodies: Account,
    /// The account for large replies.
    answers: Account,
    /// The pool that the subjects divide among themselves. Its size is the most that `bodies` can get from a node
    /// that holds nothing else.
    divided: Arc<BodyMemory>,
    /// Each subject's shares of `divided`. An entry is live only while a call uses the shares.
    shares_by_subject: Mutex<HashMap<String, Weak<Shares>>>,
}

/// The memory that is reserved for one body, in its subject's account and in the API's account. Dropping this value
/// releases both reservations.
pub struct BodyReservation(
    #[expect(dead_code, reason = "the reservations are released when dropped")] [Reservation; 2],
);

impl ApiMemory {
    pub fn new(node: &Arc<BodyMemory>) -> Self {
        Self {
            bodies: node.account(&Arc::default()),
            answers: node.account(&Arc::default()),
            divided: BodyMemory::new(node.largest_share()),
            shares_by_subject: Mutex::default(),
        }
    }

    /// Reserves `size` bytes for the body of a call to `path`. Waits for memory for at most `limit`.
    pub async fn for_body(
        &self,
        path: &str,
        size: usize,
        limit: Duration,
    ) -> Result<BodyReservation, Problem> {
        let started = Instant::now();
        let for_subject =
            self.account_of(subject_of(path)).reserve(size, limit).await.ok_or_else(no_memory)?;
        let time_left = limit.saturating_sub(started.elapsed());
        let for_api = self.bodies.reserve(size, time_left).await.ok_or_else(no_memory)?;
        Ok(BodyReservation([for_subject, for_api]))
    }

    pub fn for_answer(&self, size: usize) -> Result<Reservation, Problem> {
        self.answers.try_reserve(size).ok_or_else(no_memory)
    }

    fn account_of(&self, subject: &str) -> Account {
        let mut by_subject = self.shares_by_subject.lock().expect("no holder panics");
        let shares = by_subject.get(subject).and_then(Weak::upgrade).unwrap_or_else(|| {
            let shares = Arc::default();
            by_subject.retain(|_, shares| shares.strong_count() > 0);
            by_subject.insert(subject.into(), Arc::downgrade(&shares));
            shares
        });
        self.divided.account(&shares)
    }
}

/// Returns the prefix of `path` that names its queue or actor, or else its feature. For example, the subject of
/// `/v1/queues/mail/batch` is `/v1/queues/mail`, and the subject of `/v1/sagas/17` is `/v1/sagas`.
fn subject_of(path: &str) -> &str {
    let segments = if path.starts_with("/v1/queues/") || path.starts_with("/v1/actors/") { 3 } else { 2 };
    path.match_indices('/').nth(segments).map_or(path, |(end, _)| &path[..end])
}

fn no_memory() -> Problem {
    Code::Busy.because(
        "calls like this one have used up their share of `limits.body_memory` on this node; nothing was stored, so try again",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[tokio::test]
    async fn a_flood_of_one_queue_leaves_room_for_other_calls_and_a_flood_of_many_for_routes() {
        let node = BodyMemory::new(256 * MIB);
        let memory = ApiMemory::new(&node);
        let mut held = Vec::new();
        let reserve = async |path: &str| memory.for_body(path, 12 * MIB, Duration::ZERO).await;
        while let Ok(body) = reserve("/v1/queues/bulk/batch").await {
            held.push(body);
        }
        assert!(reserve("/v1/queues/bulk/events").await.is_err());
        for path in ["/v1/queues/other/batch", "/v1/actors/carts/a", "/v1/sagas/a"] {
            assert!(reserve(path).await.is_ok(), "{path}");
        }
        for queue in 0..100 {
            held.extend(reserve(&format!("/v1/queues/{queue}/batch")).await);
        }
        assert_eq!(node.used(), 192 * MIB);
        assert!(memory.for_answer(4 * MIB).is_ok());
    }
}
