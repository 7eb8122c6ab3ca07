//! Sagas: steps that all complete, or are undone in reverse order.
//!
//! - Every call is claimed in the store before it is made, and its outcome recorded before the next.
//! - A step is compensated if any attempt may have been acted on, and only once that attempt's timeout
//!   has passed.
//! - A saga whose compensation has failed is `stuck` until an operator decides.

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
        machine::commands::Record,
        machine::commands::Alarm,
        OperatorCommand
    );
    machines.due(|rows, _| machine::commands::orphans(rows)).on_restore(machine::commands::after_restore);
    query::register(machines);
}
