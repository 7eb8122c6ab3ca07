//! Reads which events an app's 2xx reply names as failed.
//!
//! Whatever is not named is acknowledged and gone. So a reply that seems to name failures, but not in a form that can
//! be read, is an error and fails its whole batch.

use serde_json::Value;
use serde_json::value::RawValue;

use crate::json::{Fields, excerpt};
use crate::runtime::HashMap;

const EXPECTED_FORM: &str = r#"write {"failed": [{"id": "…", "error": "…"}]}"#;
/// The text after each "failed" is searched to its end, so this bounds the work for one reply.
const MAX_MENTIONS: usize = 16;

/// The app's errors, by event id. `is_in_batch` says whether an id is that of an event in the batch.
pub fn read_failures(
    body: &[u8],
    is_in_batch: &impl Fn(&str) -> bool,
) -> Result<HashMap<String, String>, String> {
    let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii();
    // JSON that was encoded twice is a string.
    if json.starts_with(b"\"")
        && let Ok(inner) = serde_json::from_slice::<String>(json)
    {
        return read_failures(inner.as_bytes(), is_in_batch);
    }
    let mut failures = HashMap::default();
    if json.starts_with(b"{") && !json.contains(&0) {
        // There may be several objects, one on each line.
        for object in serde_json::Deserializer::from_slice(json).into_iter() {
            let Fields(fields) = object.map_err(|error| format!("it is not JSON: {error}"))?;
            for (_, list) in fields.iter().filter(|(name, _)| name.eq_ignore_ascii_case("failed")) {
                failures.extend(read_list(list, is_in_batch)?);
            }
        }
    }
    if failures.is_empty() && seems_to_name_failures(json, is_in_batch) {
        return Err(format!("it seems to name failed events in another form; {EXPECTED_FORM}"));
    }
    Ok(failures)
}

fn read_list(list: &RawValue, is_in_batch: &impl Fn(&str) -> bool) -> Result<Vec<(String, String)>, String> {
    let entries = match serde_json::from_str(list.get()) {
        Ok(Value::Array(entries)) => entries,
        Ok(count_or_flag) if !is_set(&count_or_flag) => Vec::new(),
        _ => return Err(format!("`failed` is not a list; {EXPECTED_FORM}")),
    };
    let read_entry = |entry: &Value| {
        let id =
            field(entry, "id").and_then(as_id).ok_or(format!("an entry has no `id`; {EXPECTED_FORM}"))?;
        if !is_in_batch(&id) {
            return Err(format!("{id:?} is not in the batch"));
        }
        let error = match field(entry, "error") {
            None | Some(Value::Null) => "the app named it in `failed`".into(),
            Some(Value::String(text)) => excerpt(text),
            Some(other) => excerpt(&other.to_string()),
        };
        Ok((id, error))
    };
    entries.iter().map(read_entry).collect()
}

fn field<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    object.as_object()?.iter().find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

fn as_id(value: &Value) -> Option<String> {
    value.as_str().map(String::from).or_else(|| value.as_number().map(ToString::to_string))
}

/// Whether a value is anything but the empty value of its type, which many languages write for "no error".
fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        // An empty error is one such as `{"code": 0, "message": ""}`. Any other field may be an event's id.
        Value::Object(fields) => fields.iter().any(|(name, inner)| {
            is_set(inner) || !["code", "message"].iter().any(|usual| name.eq_ignore_ascii_case(usual))
        }),
    }
}

fn seems_to_name_failures(body: &[u8], is_in_batch: &impl Fn(&str) -> bool) -> bool {
    // Without its zero bytes, UTF-16 reads as ASCII.
    let text = String::from_utf8_lossy(body).replace('\0', "");
    if !speaks_of_failure(&text) && !text.contains("false") {
        return false;
    }
    match serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<Vec<Value>, _>>() {
        Ok(values) => values.iter().any(|value| names_failed_event(value, false, is_in_batch)),
        Err(_) => text_names_failed_event(&text, is_in_batch),
    }
}

/// Whether an event's id stands after the word "failed" or just before it, in text such as XML or a log line. A count
/// of zero, as in "0 failed" or "failed=0", reports no failure.
fn text_names_failed_event(text: &str, is_in_batch: &impl Fn(&str) -> bool) -> bool {
    let lowercase = text.to_ascii_lowercase();
    lowercase.match_indices("failed").take(MAX_MENTIONS).any(|(start, word)| {
        let (before, after) = (words(&text[..start]).next_back(), &text[start + word.len()..]);
        if before == Some("0") || words(after).next() == Some("0") && !is_in_batch("0") {
            return false;
        }
        before.is_some_and(is_in_batch) || mentions_event(after, is_in_batch)
    })
}

fn words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|c: char| c.is_whitespace() || ",;:=&[]{}()".contains(c)).filter(|word| !word.is_empty())
}

fn mentions_event(text: &str, is_in_batch: &impl Fn(&str) -> bool) -> bool {
    text.split(['"', '\'', '\\', '<', '>']).any(is_in_batch) || words(text).any(is_in_batch)
}

fn speaks_of_failure(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    ["fail", "error", "reject", "retry"].iter().any(|word| text.contains(word))
}

/// Whether this field of an event's result says that the event failed.
fn reports_failure(name: &str, value: &Value) -> bool {
    match name.to_ascii_lowercase().as_str() {
        "error" | "errors" => is_set(value),
        "ok" | "success" | "succeeded" => value == false,
        "status" | "state" | "result" => value.as_str().is_some_and(speaks_of_failure),
        _ => false,
    }
}

/// Whether an event is named below a field such as `failures` or `errors`, or beside a field that reports a failure.
fn names_failed_event(value: &Value, is_below_failure: bool, is_in_batch: &impl Fn(&str) -> bool) -> bool {
    match value {
        Value::Array(items) => {
            items.iter().any(|item| names_failed_event(item, is_below_failure, is_in_batch))
        }
        Value::Object(fields) => {
            let is_event = field(value, "id").and_then(as_id).is_some_and(|id| is_in_batch(&id))
                || field(value, "seq").is_some();
            fields.iter().any(|(name, inner)| {
                (is_event && (is_below_failure || reports_failure(name, inner)))
                    || (is_in_batch(name) && (is_below_failure || reports_failure("status", inner)))
                    || names_failed_event(inner, is_below_failure || speaks_of_failure(name), is_in_batch)
            })
        }
        Value::String(text) if text.starts_with(['{', '[']) => {
            seems_to_name_failures(text.as_bytes(), is_in_batch)
        }
        Value::String(text) => is_below_failure && mentions_event(text, is_in_batch),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(body: impl AsRef<[u8]>) -> Result<Vec<(String, String)>, String> {
        read_failures(body.as_ref(), &|id| ["e1", "e2", "7"].contains(&id)).map(Vec::from_iter)
    }

    #[test]
    fn failures_are_read_in_any_letter_case_and_when_encoded_twice() {
        let plain = r#"{"failed": [{"id": "e1", "error": "x"}]}"#;
        for body in [
            plain,
            r#"{"Failed":[{"Id":"e1","Error":"x"}]}"#,
            r#"{"FAILED":[{"ID":"e1","ERROR":"x"}], "failed": null}"#,
            &serde_json::to_string(plain).unwrap(),
            &format!("\u{feff}{plain}\r\n"),
        ] {
            assert_eq!(read(body), Ok(vec![("e1".into(), "x".into())]), "{body}");
        }
        assert_eq!(read(r#"{"failed": [{"id": 7, "error": {"code": 1}}]}"#).unwrap()[0].0, "7");
    }

    #[test]
    fn a_reply_that_names_failures_in_another_form_fails_the_batch() {
        for body in [
            r#"{"failed": ["e1"]}"#,
            r#"{"failed": {"e1": "x"}}"#,
            r#"{"failed": [{"event_id": "e1"}]}"#,
            r#"{"failed": [{"id": "e9"}]}"#,
            r#"{'failed': [{'id': 'e1'}]}"#,
            r#"[{"id": "e1", "error": "x"}]"#,
            r#"[{"failed": [{"id": "e1"}]}, 200]"#,
            r#"{"data": {"failed": [{"id": 7}]}}"#,
            r#"{"failed_ids": ["e2"]}"#,
            r#"{"errors": {"e2": "x"}}"#,
            r#"{"batchItemFailures": [{"itemIdentifier": "e1"}]}"#,
            r#"{"statusCode": 200, "body": "{\"failed\": [{\"id\": \"e1\"}]}"}"#,
            "Warning: deprecated\n{\"failed\": [{\"id\": \"e1\"}]}",
            "<failed><id>e1</id></failed>",
            "failed:\n- id: e1\n",
            "e1 failed",
            r#"{"failed": 1}"#,
            r#"{"failed": {"e1": ""}}"#,
            r#"{"results": [{"id": "e1", "status": "FAILED"}]}"#,
            r#"{"results": [{"id": "e1", "ok": false}]}"#,
            r#"{"errors": ["event e1: declined"]}"#,
            r#"{"error": "could not handle e1"}"#,
            r#"{"e1": "failed"}"#,
            r#"{"rejected": ["e1"]}"#,
            r#"{"retry": ["e1"]}"#,
            r#"{"data": {"failed": [{"seq": 1}]}}"#,
            "{\"id\": \"e2\"}\n{\"id\": \"e1\", \"success\": false}",
        ] {
            assert!(read(body).is_err(), "{body}");
        }
        let utf16 = r#"{"failed":[{"id":"e1"}]}"#.encode_utf16().flat_map(u16::to_le_bytes);
        assert!(read(Vec::from_iter(utf16)).is_err());
    }

    #[test]
    fn any_other_reply_acknowledges_the_batch() {
        for body in [
            "",
            "OK",
            "\"ok\"",
            "null",
            "[]",
            "7 done, 0 failed",
            "0 failed, processed: e1",
            "failed=0 ok=7",
            r#"{"processed": 7, "failed": 0}"#,
            r#"{"failed": false}"#,
            r#"{"failed": {}}"#,
            r#"[{"id": "e1", "error": 0}, {"id": "e2", "error": {"code": 0, "message": ""}}]"#,
            "{\"id\": \"e1\", \"ok\": true}\n{\"id\": \"e2\", \"status\": \"done\"}",
            r#"{"Failed": null}"#,
            r#""{\"failed\": []}""#,
            r#"{"done": ["e1", "e2"], "errors": [], "failures": 0}"#,
            r#"[{"id": "e1", "error": null}, {"id": "e2", "error": ""}]"#,
            r#"{"events": [{"id": "e1", "data": {"failed": [1], "error": "card declined"}}, {"id": "e2"}]}"#,
        ] {
            assert_eq!(read(body), Ok(vec![]), "{body}");
        }
    }
}
