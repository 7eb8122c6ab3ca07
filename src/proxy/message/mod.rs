//! Requests and replies on their way through this node, and the failures that take the place of a reply.

pub mod failure;
pub mod grpc;
pub mod headers;
pub mod reply;
pub mod request;
pub mod tunnel;
pub mod upload;
pub mod upload_memory;
