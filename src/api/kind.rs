//! The kinds of call, which differ in who may make them and in how they are logged.
//!
//! By default a call's kind follows from its method: a safe method is `Read`, and any other method is `Admin`. An
//! operation can override the default with the extension `x-ringway-kind` in its OpenAPI declaration.

use axum::extract::{MatchedPath, Request};
use http::Method;
use serde::Deserialize;
use serde_json::Value;

use crate::runtime::HashMap;

const EXTENSION: &str = "x-ringway-kind";

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// A page of the console or the docs. A page holds no data about the cluster, so it needs no token.
    Page,
    /// A call that changes nothing. A read-only token may make it.
    Read,
    /// A change that an app makes at the rate of its own requests, such as publishing an event.
    Traffic,
    /// Any other change. Taking a backup is also of this kind.
    Admin,
    /// A call that is passed on to an outside service.
    Service,
}

impl Kind {
    pub fn of_method(method: &Method) -> Self {
        if method.is_safe() { Self::Read } else { Self::Admin }
    }
}

/// The kinds that operations have declared, by path template and method.
pub struct DeclaredKinds(HashMap<String, HashMap<Method, Kind>>);

impl DeclaredKinds {
    pub fn in_document(document: &Value) -> Self {
        let declared = |(method, operation): (&String, &Value)| {
            let kind = Kind::deserialize(operation.get(EXTENSION)?).expect("the extension names a kind");
            Some((method.to_uppercase().parse().expect("a path's fields are methods"), kind))
        };
        let paths = document["paths"].as_object().into_iter().flatten();
        let kinds_in =
            |operations: &Value| operations.as_object().into_iter().flatten().filter_map(declared).collect();
        Self(paths.map(|(path, operations)| (path.clone(), kinds_in(operations))).collect())
    }

    /// Returns the request's kind. Call this after routing, because it reads the matched path template.
    pub fn kind_of(&self, request: &Request) -> Kind {
        // The handler of a GET also answers a HEAD.
        let method = if request.method() == Method::HEAD { &Method::GET } else { request.method() };
        let template = request.extensions().get::<MatchedPath>();
        let declared = template.and_then(|template| self.0.get(template.as_str())?.get(method));
        declared.copied().unwrap_or_else(|| Kind::of_method(method))
    }
}
