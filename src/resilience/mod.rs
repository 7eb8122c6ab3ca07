//! Retries, circuit breakers and caps on load, for anything that calls an upstream.
//!
//! One rule governs retries: a request that may have been acted on is sent again only if repeating it is harmless.

mod backoff;
mod breaker;
#[cfg(test)]
mod breaker_tests;
mod guard;
mod memory;
mod retry;

pub use backoff::Backoff;
pub use breaker::{BreakerState, Cause, IfUnreachable, Reading, Subject, Verdict};
pub use guard::{Guard, Refusal};
pub use memory::{Account, BodyMemory, FREE_BODY_SIZE, Reservation, Shares};
pub use retry::{AttemptOutcome, Budget, Retries};
