//! Ringway turns the instances of an ordinary HTTP app into a sharded, highly available cluster.
//!
//! The modules are listed from the top down: each imports only from those after it.
//! `docs/architecture.md` follows a request through them.

#[cfg(any(test, fuzzing))]
pub mod fuzz;

// Commands, and the wiring of one node.
pub mod cli;

mod node;

// HTTP in.
mod gateway;

mod console;

mod api;

// Each has commands, a pure `apply`, and the work that falls due.
mod actor;

mod saga;

mod queue;

// The one way to call an app.
mod dispatch;

// Who may act on a request now.
mod idempotency;

mod mailbox;

mod roster;

mod role;

// Moving bytes, sessions, replication and membership.
mod proxy;

mod session;

mod store;

pub mod gossip;

// These know no feature.
mod peer;

mod resilience;

mod ring;

mod process;

mod events;

mod telemetry;

pub mod config;

mod units;

mod path;

mod json;

mod problem;

const VERSION: &str = env!("CARGO_PKG_VERSION");
