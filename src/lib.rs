//! Ringway turns the instances of an ordinary HTTP app into a sharded, highly available cluster.
//!
//! The modules are listed from the top layer down. Each module imports only from the modules listed after it.
//! `docs/architecture.md` follows a request through the layers.

#[cfg(any(test, fuzzing))]
pub mod fuzz;

// Commands, and the wiring of one node.
pub mod cli;

mod node;

// The HTTP servers.
mod gateway;

mod console;

mod api;

// The actions of operators on members.
mod members;

// Tells the app which keys to let go of.
mod release;

// The stored features. Each has commands, a pure `apply`, and background work.
mod actor;

mod saga;

mod queue;

// Routing and retries. Every call to an app goes through this module.
mod dispatch;

// These modules decide who may act on a request now.
mod idempotency;

mod mailbox;

mod roster;

mod role;

// Proxying, sessions, replication and membership.
mod proxy;

mod session;

mod store;

pub mod gossip;

// Shared building blocks, which depend on no feature.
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

pub mod runtime;

const VERSION: &str = env!("CARGO_PKG_VERSION");
