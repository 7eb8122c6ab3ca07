//! The parts of the OpenAPI document that no single handler owns.

use serde_json::{Map, Value, json};
use utoipa::openapi::path::ParameterIn;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{self, Content, Ref, RefOr, Response};
use utoipa::{IntoResponses, OpenApi};

use crate::problem::Problem;

/// A call that needs the store lists this among its responses.
#[derive(IntoResponses)]
#[response(status = SERVICE_UNAVAILABLE, description = "The store is unavailable. A change may still take effect")]
pub struct NeedsStore;

#[derive(OpenApi)]
#[openapi(
    info(title = "Ringway", description = "The API of a Ringway cluster. Any node answers for the whole cluster."),
    components(schemas(Problem)),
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

/// Adds the token, the refusals that many calls share, the one body that every error has, and examples.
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
        may_get("429", "The node or the store is too busy. Nothing was stored");
        replies.insert("401".into(), Response::new("The node has a token, and it was not sent").into());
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

/// A generated Go client has the values of all enums in one namespace, in upper case. So an enum that shares values
/// with another spells its names in mixed case, as TypeScript clients do anyway. Four enums have `running`.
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

/// The same document in OpenAPI 3.0, for the tools that read no later one.
pub fn as_3_0(document: &Value) -> Value {
    let mut document = document.clone();
    document["openapi"] = "3.0.3".into();
    each_object(&mut document, &mut |object| {
        if let Some([kind, null]) = object.get("type").and_then(Value::as_array).map(|kinds| &kinds[..])
            && null == "null"
        {
            object.extend([("type".into(), kind.clone()), ("nullable".into(), true.into())]);
        }
        // 3.0 ignores whatever stands beside a reference.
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

/// Put together from the examples of its parts.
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
