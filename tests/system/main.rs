//! Tests that start the real binary, on free loopback ports.

#![allow(clippy::unwrap_used, reason = "a failed unwrap is a failed test")]

mod api;
mod commands;
mod fidelity;
mod limits;
mod membership;
mod routing;
mod security;
mod streams;
mod support;
