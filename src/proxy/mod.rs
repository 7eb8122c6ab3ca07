//! Moves HTTP between a caller and an upstream: the local app, a peer or an outside service.
//!
//! - The upstream sees the request as sent, and the caller the reply as given, apart from hop-by-hop
//!   headers.
//! - Bodies stream with backpressure, and one that is cut off never looks complete.
//! - A connection to an upstream carries one request at a time, even over HTTP/2, so that a slow reader
//!   holds up nobody else.
//! - Every [`Failure`] says whether the request was sent.

mod client;
mod descriptors;
mod message;
mod server;
mod tls;

pub use client::connect::Connector;
pub use client::hang::watch_for_hang;
pub use client::health::{describe_refusal, may_refuse_host, watch_health};
pub use client::{SendOptions, Upstream};
pub use descriptors::Descriptors;
pub use message::failure::Failure;
pub use message::reply::{Read, Reply};
pub use message::request::Outbound;
pub use message::upload::Upload;
pub use message::{grpc, headers};
pub use server::exchange::CallerBody;
pub use server::{Server, Slot};
pub use tls::{authorities_of, load_certificate, system_client_config};
