//! Which nodes hold replicas: founding the store, choosing its voters, and letting nodes leave.

pub mod departure;
pub mod founder;
pub mod founding;
pub mod problems;
pub mod seats;
pub mod voters;
