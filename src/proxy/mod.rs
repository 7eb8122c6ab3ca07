//! Moves HTTP between a caller and an upstream: the local app, a peer or an outside service.
//!
//! - The upstream sees the request as sent, and the caller the reply as given, apart from hop-by-hop
//!   headers.
//! - Bodies stream with backpressure, and one that is cut off never looks complete.
//! - A connection to an upstream carries one request at a time, even over HTTP/2, so that a slow reader
//!   holds up nobody else.
//! - Every [`Failure`] says whether the request was sent.

mod caller;
mod connect;
mod descriptors;
mod dial;
mod exchange;
mod failure;
pub mod grpc;
mod hang;
pub mod headers;
mod health;
mod pool;
mod reply;
mod request;
mod server;
mod socket;
mod tls;
mod tunnel;
mod upload;
mod upload_memory;
mod upstream;

pub use connect::Connector;
pub use descriptors::Descriptors;
pub use exchange::CallerBody;
pub use failure::Failure;
pub use hang::watch_for_hang;
pub use health::{describe_refusal, may_refuse_host, watch_health};
pub use reply::{Read, Reply};
pub use request::Outbound;
pub use server::{Server, Slot};
pub use tls::{authorities_of, load_certificate, trusting_the_system};
pub use upload::Upload;
pub use upstream::Upstream;
