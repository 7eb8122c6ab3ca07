//! The replicated part of a saga: its rows, and the commands that change them on every replica.

pub mod commands;
pub mod plan;
pub mod progress;
pub mod records;
