//! Sagas: sequences of steps that either all complete, or are undone in reverse order.
//!
//! - A node claims every call in the store before making the call, and records the outcome before making the next
//!   call.
//! - A step is compensated if the app may have acted on any attempt of its action. When an attempt's outcome is
//!   unknown, the compensation waits until that attempt's timeout has passed.
//! - A saga whose compensation has failed is `stuck` until an operator retries or skips the compensation.

mod machine;
mod query;
mod runner;
#[cfg(test)]
mod tests;
mod types;

pub use machine::commands::{OperatorCommand, unknown};
pub use query::{Counts, List, Load, SagaStatus, metrics};
pub use runner::Runner;
pub use types::{SagaPlan, SagaState};

use crate::store::{Machines, register_commands};

pub fn register(machines: &mut Machines) {
    register_commands!(
        machines,
        machine::commands::Start,
        machine::commands::Claim,
        machine::commands::RecordAttempt,
        machine::commands::SagaTimer,
        OperatorCommand
    );
    machines
        .due(|rows, _| machine::commands::orphaned_claims(rows))
        .on_restore(machine::commands::after_restore);
    query::register(machines);
}
