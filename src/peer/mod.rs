//! Connects nodes to each other, and keeps out everything that is not a node of this cluster.
//!
//! Every key is derived from the cluster's name and secret, so nodes that differ in either cannot communicate. Each
//! link and packet is also bound to its intended recipient. A process that inherits a dead member's address is
//! therefore never mistaken for that member.

mod frame;
mod keys;
mod link;
mod seal;
mod stream;

pub use frame::{encode_frame, framed, read_frame, write_frame};
pub use keys::{Keys, tls_provider};
pub use link::{LinkError, Links, Purpose};
pub use seal::{Rejection, SEAL_OVERHEAD, Sealer};
pub use stream::{Stream, accept, tune};
