//! Raft itself: this node's replica, its work as the leader, and its RPCs to other replicas.

pub mod chunks;
pub mod current;
pub mod followers;
pub mod leader;
pub mod log;
pub mod maintenance;
pub mod network;
pub mod proposals;
pub mod records;
pub mod replica;
pub mod server;
pub mod state;
pub mod supervisor;
pub mod wire;
