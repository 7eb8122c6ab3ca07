//! Tests that start the real binary, on free loopback ports.

#![allow(clippy::unwrap_used, reason = "a failed unwrap is a failed test")]

mod api;
mod breakers;
mod commands;
mod draining;
mod fidelity;
mod limits;
mod membership;
mod reload;
mod retries;
mod roles;
mod routing;
mod security;
mod services;
mod standbys;
mod store;
mod streams;
mod support;
