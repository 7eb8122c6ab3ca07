//! Lets an app call an outside service, under that service's policy and breaker.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use http::header::{AUTHORIZATION, CONTENT_SECURITY_POLICY, LOCATION};
use http::{HeaderName, HeaderValue, StatusCode};
use url::Url;
use utoipa::PartialSchema;
use utoipa::openapi::path::{OperationBuilder, ParameterBuilder, ParameterIn};
use utoipa::openapi::request_body::RequestBodyBuilder;
use utoipa::openapi::{self, Content, HttpMethod, Paths};

use super::Api;
use crate::config::ServiceUrl;
use crate::path::parse_path;
use crate::problem::{Code, Problem};
use crate::proxy::{Outbound, headers};
use crate::runtime::Instant;

pub const PREFIX: &str = "/v1/services/";
/// The header that the service receives as `Authorization`. The request's own `Authorization` holds the API token.
const RINGWAY_AUTHORIZATION: HeaderName = HeaderName::from_static("ringway-authorization");
/// The header with the path and query to append to the service's URL, for clients that cannot put them in the target.
const RINGWAY_PATH: HeaderName = HeaderName::from_static("ringway-path");

/// Passes a call on to a service. The handler parses the raw target, because an extractor would percent-decode it.
pub async fn call_service(State(api): State<Arc<Api>>, request: Request) -> Result<Response, Problem> {
    let mut request = Outbound::new(request, api.server.limits(), Instant::now())?;
    let target = request.target.to_string();
    let rest = target.strip_prefix(PREFIX).unwrap_or_default();
    let (name, subpath) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let in_header = request.headers.remove(RINGWAY_PATH);
    let subpath = in_header.as_ref().map_or(Ok(subpath), |header| read_path_header(header, subpath))?;
    let unknown = || Code::NotFound.because(format!("the config names no service {name:?}"));
    let service = api.plan.service(name).ok_or_else(unknown)?;

    if let Some(dropped_headers) = api.apply_output_gate(&request.headers)? {
        return Ok((StatusCode::ACCEPTED, dropped_headers).into_response());
    }
    if !api.tokens.load().full.is_empty() {
        request.headers.remove(AUTHORIZATION);
    }
    if let Some(credentials) = request.headers.remove(RINGWAY_AUTHORIZATION) {
        request.headers.insert(AUTHORIZATION, credentials);
    }
    headers::remove_where(&mut request.headers, headers::is_reserved);

    let mut reply = api.dispatcher.call_service(&service, subpath, &mut request).await?;
    // A service's page must not run with the API's origin.
    reply.headers_mut().append(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    if let Some(location) = reply.headers_mut().remove(LOCATION) {
        let location = rewrite_location(&location, service.url(), subpath, name);
        reply.headers_mut().extend(location.map(|location| (LOCATION, location)));
    }
    Ok(reply.map(Body::new))
}

fn read_path_header<'a>(header: &'a HeaderValue, in_target: &str) -> Result<&'a str, Problem> {
    if !in_target.is_empty() {
        return Err(Code::BadRequest
            .because("give the service's path and query in the target or in `Ringway-Path`, not both"));
    }
    let path = header.to_str().unwrap_or_default();
    parse_path("Ringway-Path", path).map(|_| path)
}

/// Rewrites the `Location` of a service's reply.
///
/// The app's client would resolve a relative `Location` against this API, and follow it with the API token. So a
/// location within the service is rewritten to start with `/v1/services/{name}`, and any other location is made
/// absolute.
fn rewrite_location(
    location: &HeaderValue,
    service: &ServiceUrl,
    subpath: &str,
    name: &str,
) -> Option<HeaderValue> {
    let called = Url::parse(&format!("{service}{subpath}")).ok()?;
    let next = called.join(&String::from_utf8_lossy(location.as_bytes())).ok()?;
    let within = next[url::Position::BeforePath..]
        .strip_prefix(&service.path)
        .filter(|_| next.origin() == called.origin());
    match within.filter(|subpath| subpath.is_empty() || subpath.starts_with(['/', '?', '#'])) {
        Some(subpath) => format!("{PREFIX}{name}{subpath}").try_into().ok(),
        None => next.as_str().try_into().ok(),
    }
}

/// Adds the services' operations to the OpenAPI document. They are built by hand, because one handler serves every
/// method and the macros cannot give each method its own operation id.
pub fn document(paths: &mut Paths) {
    let parameter = |place, name, description, example: &str| {
        let parameter = ParameterBuilder::new().name(name).description(Some(description)).parameter_in(place);
        parameter
            .example(Some(example.into()))
            .required(openapi::Required::True)
            .schema(Some(String::schema()))
            .build()
    };
    for (method, verb, has_body) in [
        (HttpMethod::Get, "get", false),
        (HttpMethod::Post, "post", true),
        (HttpMethod::Put, "put", true),
        (HttpMethod::Patch, "patch", true),
        (HttpMethod::Delete, "delete", false),
    ] {
        let operation = || {
            let any_json = || Content::new(Some(serde_json::Value::schema()));
            let body = RequestBodyBuilder::new().content("application/json", any_json());
            // Without a body here, a generated client would discard the service's reply.
            let success = openapi::ResponseBuilder::new()
                .description("The service's own reply, which has the service's own media type")
                .content("application/json", any_json());
            OperationBuilder::new()
                .tag("services")
                .parameter(parameter(
                    ParameterIn::Path,
                    "name",
                    "The service's name in the config",
                    "payments",
                ))
                .request_body(has_body.then(|| body.build()))
                .response("200", success)
                .response("400", openapi::Response::new("The path is not valid, or has a `..` segment"))
                .response("404", openapi::Response::new("The config has no service with this name"))
                .response("502", openapi::Response::new("The connection broke, and the outcome is unknown"))
                .response("503", openapi::Response::new("The request was not sent to the service"))
                .response(
                    "504",
                    openapi::Response::new("The service did not reply in time, and the outcome is unknown"),
                )
                .response(
                    "default",
                    openapi::Response::new("The service's own reply is passed back, whatever its status"),
                )
        };
        let in_target = operation()
            .operation_id(Some(format!("{verb}_service")))
            .summary(Some("Call an outside service"))
            .description(Some(format!(
                "Ringway passes on any method, query and body, under the service's policy and breaker. Generated \
                 clients encode a slash in `path` as `%2F`, and the service receives it encoded. To send a query or \
                 a path of several segments from a generated client, use `{verb}_service_at`."
            )))
            .parameter(parameter(ParameterIn::Path, "path", "The path to append to the service's URL. Ringway does not decode it", "charges"));
        paths.add_path_operation(format!("{PREFIX}{{name}}/{{path}}"), vec![method.clone()], in_target);
        let in_header = operation()
            .operation_id(Some(format!("{verb}_service_at")))
            .summary(Some("Call an outside service at any path"))
            .description(Some("The path and query are sent in the `Ringway-Path` header, so a client does not encode their slashes."))
            .parameter(parameter(
                ParameterIn::Header,
                "Ringway-Path",
                "The path to append to the service's URL. The path starts with `/`, is percent-encoded, and may end in a query",
                "/charges/17/refunds?limit=5",
            ));
        paths.add_path_operation(format!("{PREFIX}{{name}}"), vec![method], in_header);
    }
}
