//! Actors' state in the store. Their mailboxes and turns are part of dispatching a request.

mod machine;

pub use machine::*;
