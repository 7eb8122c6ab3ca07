//! The replicated part of a queue: its rows, and the commands that change them on every replica.

pub mod batches;
pub mod dead_letters;
pub mod edit;
pub mod index;
pub mod lifecycle;
pub mod maintenance;
pub mod migrate;
pub mod publish;
pub mod records;
#[cfg(test)]
pub mod rig;
pub mod settings;
#[cfg(test)]
mod tests;
