//! How nodes reach each other, and how strangers are kept out.
//!
//! Every key is derived from the cluster's name and secret, so nodes that differ in either cannot read
//! each other. A link or packet also names the member it is meant for, so whoever has inherited a dead
//! member's address is never taken for that member.

mod keys;
mod link;
mod seal;
mod stream;

pub use keys::{Keys, tls_provider};
pub use link::{LinkError, Links, Purpose, read_frame, write_frame};
pub use seal::{Rejection, SEAL_OVERHEAD, Sealer};
pub use stream::{Stream, accept};
