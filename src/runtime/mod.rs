//! The only source of time, randomness, tasks, sockets and files for the cluster's logic.
//!
//! Everything that differs from one run to the next enters through this module. The simulator in `tests/simulator`
//! compiles the rest of the source against a module of its own with the same items, and so controls a whole run. A
//! test checks that no other module reaches around this one. The exceptions are the command line, the reading of
//! settings, restoring a backup, and child processes.

pub mod fs;
pub mod net;
pub mod process;
mod task;
mod time;

pub use openraft::impls::TokioRuntime as RaftRuntime;
pub use rand::{random, random_range, rng};
pub use task::*;
pub use time::*;
// This macro polls its branches in a random order.
pub use tokio::select;

/// A map that iterates in a random order.
pub type HashMap<K, V> = std::collections::HashMap<K, V>;
/// A set that iterates in a random order.
pub type HashSet<T> = std::collections::HashSet<T>;

/// Returns `size`, which is one of the store's limits in bytes. The simulator divides all these limits by one number,
/// so that a short run fills the journal's files, trims the log and waits for saves.
#[inline]
pub const fn scaled(size: usize) -> usize {
    size
}
