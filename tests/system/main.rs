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
mod routing;
mod security;
mod services;
mod streams;
mod support;
