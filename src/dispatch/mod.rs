//! Makes every call to an app or a service. It finds the route, the key and the key's owner, and retries for as
//! long as that is safe.
//!
//! Requests come in three ways:
//!
//! - [`Dispatcher`] takes callers' requests, and the app's calls to outside services.
//! - [`PeerRequests`] takes the requests that another node has forwarded.
//! - [`OwnCalls`] makes Ringway's own calls, for queues, sagas and broadcasts.
//!
//! Only the node that a request first reaches, its *entry node*, chooses a destination and retries. A node that
//! receives a forwarded request gives it to its own app once, whatever its own ring says. So attempts never
//! multiply, and no request can loop. The exception is an actor's request, which may follow its key to a new owner.
//! That owner never forwards it again.

mod app_errors;
mod attempts;
mod breakers;
mod broadcast;
mod destination;
mod dispatcher;
mod holder;
mod own_calls;
mod peer_requests;
mod plan;
mod route_policy;
mod routing;

pub use app_errors::AppErrors;
pub use attempts::Sender;
pub use breakers::Breakers;
pub use destination::directory::Directory;
pub use destination::report::{MemberStatus, Unfinished};
pub use destination::topology::Topology;
pub use destination::{BreakerStatus, DestinationFactory};
pub use dispatcher::Dispatcher;
pub use holder::Holders;
pub use holder::leader::Leaders;
pub use holder::running::TurnContext;
pub use holder::transaction::{CommitError, Companion, HeldSave, MailboxBatch, SaveOutcome, Transactions};
pub use holder::turns::Actors;
pub use own_calls::{CallTarget, OwnCalls, describe_reply};
pub use peer_requests::PeerRequests;
pub use plan::{CurrentPlan, Plan};
#[cfg(any(test, fuzzing))]
pub use routing::fuzz;
pub use routing::key;
