//! The kinds of call, which differ in who may make them and in how they are logged.

use http::{Method, Request};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The console and the docs, which say nothing of the cluster.
    Page,
    Read,
    /// A change that an app makes at the rate of its own requests.
    Traffic,
    /// Any other change, and a backup.
    Admin,
    /// Passed on to an outside service.
    Service,
}

impl Kind {
    pub fn of<B>(request: &Request<B>) -> Self {
        let mut segments = request.uri().path().split('/').skip(1);
        match (request.method(), std::array::from_fn::<_, 4, _>(|_| segments.next().unwrap_or_default())) {
            (_, ["v1", "services", ..]) => Self::Service,
            (_, ["v1", "backup", ..]) => Self::Admin,
            (&Method::POST, ["v1", "queues", _, "events" | "batch"]) => Self::Traffic,
            (&Method::PUT, ["v1", "actors" | "sagas", ..]) => Self::Traffic,
            (method, _) if !method.is_safe() => Self::Admin,
            (_, ["" | "console" | "docs" | "openapi.json" | "openapi-3.0.json", ..]) => Self::Page,
            _ => Self::Read,
        }
    }
}
