//! Actors' state. Mailboxes and turns are in [`crate::mailbox`] and [`crate::dispatch`].

mod cache;
mod machine;
mod states;
#[cfg(test)]
mod tests;

pub use machine::*;
pub use states::{States, TurnSave, by_queue};
