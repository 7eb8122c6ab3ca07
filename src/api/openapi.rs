//! The parts of the OpenAPI document that no single handler owns.

use utoipa::OpenApi;
use utoipa::openapi::path::ParameterIn;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{self, Content, Ref, RefOr, Response};

use crate::problem::Problem;

/// The tags of the calls that need the store.
const STORED: [&str; 5] = ["roles", "queues", "actors", "sagas", "idempotency"];

#[derive(OpenApi)]
#[openapi(
    info(title = "Ringway", description = "The API of a Ringway cluster. Any node answers for the whole cluster."),
    components(schemas(Problem)),
    security(("token" = []), ()),
    tags(
        (name = "cluster", description = "The ring and its keys"),
        (name = "members", description = "The nodes"),
        (name = "roles", description = "Leaders, standbys and their gates"),
        (name = "queues", description = "Event queues, their holds and their dead letters"),
        (name = "actors", description = "The state of actors"),
        (name = "sagas", description = "Steps that all complete, or are undone"),
        (name = "idempotency", description = "Idempotency keys"),
        (name = "observe", description = "Events, breakers and metrics"),
        (name = "services", description = "Calls to outside services"),
    ),
)]
pub struct Outline;

/// Adds the token, the guard's refusals, and the one body that every error has.
pub fn complete(mut document: openapi::OpenApi) -> openapi::OpenApi {
    super::services::document(&mut document.paths);
    let token = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", token);
    let paths = document.paths.paths.values_mut();
    let operations = paths
        .flat_map(|path| [&mut path.get, &mut path.post, &mut path.put, &mut path.patch, &mut path.delete]);
    for operation in operations.flatten() {
        let replies = &mut operation.responses.responses;
        let mut may_get = |status: &str, meaning: &str| {
            replies.entry(status.into()).or_insert_with(|| Response::new(meaning).into());
        };
        let parameters = operation.parameters.as_deref().unwrap_or_default();
        if !parameters.is_empty() {
            may_get("400", "A name, parameter or body is not valid");
        }
        if parameters.iter().any(|it| matches!(it, RefOr::T(it) if it.parameter_in == ParameterIn::Path)) {
            may_get("404", "There is no such thing");
        }
        if operation.request_body.is_some() {
            may_get("408", "The body took too long to arrive");
            may_get("413", "The body, or a part of it, is too large");
        }
        if operation.tags.iter().flatten().any(|tag| STORED.contains(&tag.as_str())) {
            may_get("503", "The store is unavailable. A change may still take effect");
        }
        replies.insert("401".into(), Response::new("The node has a token, and it was not sent").into());
        replies.insert("403".into(), Response::new("The request came from another site's page").into());
        for (status, reply) in replies {
            if let (RefOr::T(reply), true) = (reply, status.starts_with(['4', '5'])) {
                let problem = Content::new(Some(Ref::from_schema_name("Problem")));
                reply.content.insert("application/problem+json".into(), problem.into());
            }
        }
    }
    document
}
