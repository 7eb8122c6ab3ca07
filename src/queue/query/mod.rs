//! Queries over a queue's rows. The store's leader answers them, and they change nothing.

pub mod metrics;
pub mod peek;
pub mod scan;
pub mod search;
pub mod status;
#[cfg(test)]
mod tests;
