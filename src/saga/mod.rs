//! Sagas: steps that all complete, or are undone in reverse order.
//!
//! - Every call is claimed in the store before it is made, and its outcome recorded before the next.
//! - A step is compensated if any attempt may have been acted on, and only once that attempt's timeout
//!   has passed.
//! - A saga whose compensation has failed is `stuck` until an operator decides.

mod call;
mod commands;
mod plan;
mod progress;
mod records;
mod runner;
mod status;
#[cfg(test)]
mod tests;

pub use commands::{Order, unknown};
pub use plan::Plan;
pub use progress::State;
pub use runner::Runner;
pub use status::{Counts, List, Load, SagaStatus, metrics};

use crate::store::{Machines, register_commands};

pub fn register(machines: &mut Machines) {
    register_commands!(machines, commands::Start, commands::Claim, commands::Record, commands::Alarm, Order);
    machines.due(|rows, _| commands::orphans(rows)).on_restore(commands::after_restore);
    status::register(machines);
}
