//! The types that users write and read through the API. They are kept apart from the stored types, so that the API
//! can gain a field or a rule without changing what replicas must be able to read.

pub mod events;
pub mod settings;
