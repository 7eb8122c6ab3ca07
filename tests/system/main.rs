//! Tests that start the real binary, on free loopback ports.

#![allow(clippy::unwrap_used, reason = "a failed unwrap is a failed test")]

mod actors;
mod api;
mod backups;
mod breakers;
mod browsers;
mod commands;
#[cfg(target_os = "linux")]
mod disks;
mod draining;
mod fidelity;
#[cfg(target_os = "linux")]
mod floods;
mod grpc;
mod holds;
mod idempotency;
mod layout;
mod limits;
mod membership;
mod memory;
mod operating;
mod own_calls;
mod queues;
mod release;
mod reload;
mod retries;
mod roles;
mod routing;
mod sagas;
mod security;
mod services;
#[cfg(target_os = "linux")]
mod sickness;
mod standbys;
mod store;
mod streams;
mod support;
mod turns;
mod voters;
