//! Actors' state in the store. Mailboxes and turns are in [`crate::mailbox`] and [`crate::dispatch`].

mod machine;
#[cfg(test)]
mod tests;

pub use machine::*;
