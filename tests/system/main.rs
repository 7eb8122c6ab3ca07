//! Tests that start the real binary, on free loopback ports.

#![allow(clippy::unwrap_used, reason = "a failed unwrap is a failed test")]

mod actors;
mod api;
mod backups;
mod breakers;
mod commands;
mod draining;
mod fidelity;
mod holds;
mod idempotency;
mod layout;
mod limits;
mod membership;
mod operating;
mod queues;
mod reload;
mod retries;
mod roles;
mod routing;
mod sagas;
mod security;
mod services;
mod standbys;
mod store;
mod streams;
mod support;
