//! Reads JSON bodies and queries into the API's types, as people and generated clients write them.
//!
//! - `null` in a field means that the field is absent, except in those that hold users' own JSON.
//! - Every error names its field.

mod error;
#[cfg(test)]
mod tests;
mod value;

use error::InputError;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use value::Value;

use crate::json::excerpt;
use crate::problem::{Code, Problem};

/// No body is an empty object.
pub fn parse_body<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Problem> {
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii_end();
    let json = match json.trim_ascii_start().first() {
        None => b"{}",
        Some(b'{') => json,
        Some(_) => return Err(Code::BadRequest.because("the body must be a JSON object")),
    };
    // Nearly every body is exact, and is read here in one pass. `Value` takes a pass for each level of nesting.
    if let Ok(parsed) = serde_json::from_slice(json) {
        return Ok(parsed);
    }
    let raw: &RawValue = serde_json::from_slice(json).map_err(|error| {
        let fault = if error.is_eof() { "ends before its JSON is complete" } else { "is not valid JSON" };
        Code::BadRequest.because(format!(
            "the body {fault}, at line {}, column {}",
            error.line(),
            error.column()
        ))
    })?;
    T::deserialize(Value::Json(raw)).map_err(|error| refuse("body", &error))
}

pub fn parse_query<T: DeserializeOwned>(query: &str) -> Result<T, Problem> {
    T::deserialize(Value::Query(query)).map_err(|error| refuse("query", &error))
}

fn refuse(part: &str, error: &InputError) -> Problem {
    Code::BadRequest.because(excerpt(&format!("the {part} is not valid: {error}")))
}
