//! The parts of the OpenAPI document that no single handler owns.

use serde_json::{Map, Value, json};
use utoipa::openapi::path::ParameterIn;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{self, Content, Ref, RefOr, Response};
use utoipa::{IntoResponses, OpenApi};

use crate::problem::Problem;

/// The 503 response, which every call that needs the store lists among its responses.
#[derive(IntoResponses)]
#[response(status = SERVICE_UNAVAILABLE, description = "The store is unavailable. If the call asked for a change, the change may still take effect")]
pub struct NeedsStore;

#[derive(OpenApi)]
#[openapi(
    info(title = "Ringway", description = "This API controls a Ringway cluster. Any node answers for the whole cluster."),
    components(schemas(Problem)),
    tags(
        (name = "cluster", description = "Describe the cluster and its ring, find a key's owners, and take backups"),
        (name = "members", description = "List, drain, undamp and retire members, and broadcast to their apps"),
        (name = "roles", description = "Create roles, transfer them between members, and set their standbys' gates"),
        (name = "queues", description = "Create, pause and resume queues, publish events, and retry or discard dead letters"),
        (name = "actors", description = "Read, save and delete the state of actors"),
        (name = "sagas", description = "Start, cancel and resume sagas. A saga either completes all its steps or compensates them"),
        (name = "idempotency", description = "Count, look up and clear idempotency keys"),
        (name = "observe", description = "Follow the control stream, and read a node's circuit breakers and metrics"),
        (name = "services", description = "Call the outside services that the config names"),
    ),
)]
pub struct BaseDocument;

/// Completes the document that the handlers produced. Adds the services' operations, the token, the error responses
/// that many calls share, the body that every error has, and examples.
pub fn complete(mut document: openapi::OpenApi) -> Value {
    super::services::document(&mut document.paths);
    let token = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", token);
    let paths = document.paths.paths.values_mut();
    let operations = paths
        .flat_map(|path| [&mut path.get, &mut path.post, &mut path.put, &mut path.patch, &mut path.delete]);
    for operation in operations.flatten() {
        operation.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
        let replies = &mut operation.responses.responses;
        let mut may_get = |status: &str, meaning: &str| {
            replies.entry(status.into()).or_insert_with(|| Response::new(meaning).into());
        };
        let parameters = operation.parameters.as_deref().unwrap_or_default();
        if !parameters.is_empty() || operation.request_body.is_some() {
            may_get("400", "A name, parameter or body is not valid");
        }
        if parameters.iter().any(|it| matches!(it, RefOr::T(it) if it.parameter_in == ParameterIn::Path)) {
            may_get("404", "The resource that the path names does not exist");
        }
        if operation.request_body.is_some() {
            may_get("408", "The body took too long to arrive");
            may_get("413", "The body, or a part of it, is too large");
        }
        may_get("429", "The node or the store is too busy. Nothing was stored");
        replies.insert(
            "401".into(),
            Response::new("The node requires an API token, and the request's token is missing or wrong")
                .into(),
        );
        replies.insert(
            "403".into(),
            Response::new("The request came from another site's page, or the token is read-only").into(),
        );
        for (status, reply) in replies {
            if let (RefOr::T(reply), true) = (reply, status.starts_with(['4', '5'])) {
                let problem = Content::new(Some(Ref::from_schema_name("Problem")));
                reply.content.insert("application/problem+json".into(), problem.into());
            }
        }
    }
    let mut document = json!(document);
    name_enum_values(&mut document["components"]["schemas"]);
    let schemas = document["components"]["schemas"].clone();
    each_object(&mut document["paths"], &mut |object| {
        for (kind, media) in object.get_mut("content").and_then(Value::as_object_mut).into_iter().flatten() {
            if kind == "application/json" {
                media["example"] = example_of(&media["schema"], &schemas);
            }
        }
    });
    document
}

/// Gives some enums' values explicit names, so that a generated Go client compiles.
///
/// A Go client puts the values of all enums in one namespace, in upper case, where equal values would collide. An
/// enum that shares values with another enum therefore gets names in mixed case, which TypeScript clients use anyway.
/// Four enums have the value `running`, so each needs a different name for it.
fn name_enum_values(schemas: &mut Value) {
    for (schema, name_of_running) in
        [("QueueState", "Running"), ("SagaStepState", "StepRunning"), ("IdempotencyState", "RequestRunning")]
    {
        let values = schemas[schema]["enum"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let name_of = |value: &str| match value {
            "running" => name_of_running.into(),
            _ => value[..1].to_uppercase() + &value[1..],
        };
        schemas[schema]["x-enum-varnames"] = values.map(name_of).collect();
    }
}

/// Converts the document to OpenAPI 3.0, for tools that cannot read a later version.
pub fn as_3_0(document: &Value) -> Value {
    let mut document = document.clone();
    document["openapi"] = "3.0.3".into();
    each_object(&mut document, &mut |object| {
        if let Some([kind, null]) = object.get("type").and_then(Value::as_array).map(|kinds| &kinds[..])
            && null == "null"
        {
            object.extend([("type".into(), kind.clone()), ("nullable".into(), true.into())]);
        }
        // OpenAPI 3.0 ignores the siblings of a `$ref`.
        if object.contains_key("$ref") {
            object.retain(|key, _| key == "$ref");
        }
        object.retain(|key, _| !matches!(key.as_str(), "propertyNames" | "identifier"));
    });
    document
}

fn each_object(value: &mut Value, visit: &mut impl FnMut(&mut Map<String, Value>)) {
    match value {
        Value::Object(object) => {
            visit(object);
            object.values_mut().for_each(|value| each_object(value, visit));
        }
        Value::Array(items) => items.iter_mut().for_each(|item| each_object(item, visit)),
        _ => {}
    }
}

/// Returns the schema's own example, or builds an example from the examples of the schema's required parts.
fn example_of(schema: &Value, schemas: &Value) -> Value {
    if let Some(example) = schema.get("example").or(schema["enum"].get(0)) {
        return example.clone();
    }
    if let Some(name) = schema["$ref"].as_str().and_then(|target| target.rsplit('/').next()) {
        return example_of(&schemas[name], schemas);
    }
    let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    match schema["type"].as_str() {
        Some("object") => {
            required.map(|name| (name, example_of(&schema["properties"][name], schemas))).collect()
        }
        Some("array") => json!([example_of(&schema["items"], schemas)]),
        Some("string") => "text".into(),
        Some("boolean") => false.into(),
        Some(_) => 0.into(),
        None if schema["type"].is_array() => Value::Null,
        None => json!({ "any": "JSON" }),
    }
}
