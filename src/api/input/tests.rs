use serde::de::DeserializeOwned;
use serde_json::json;

use super::{parse_body, parse_query};
use crate::api::actors::ActorSave;
use crate::api::events::EventBatch;
use crate::api::extract::Paging;
use crate::api::queues::Force;
use crate::queue::{NewEvent, QueueSettings};
use crate::saga::SagaPlan;

fn read<T: DeserializeOwned>(body: &str) -> T {
    parse_body(body.as_bytes()).unwrap()
}

fn complaint<T: DeserializeOwned>(body: &str) -> String {
    let detail = parse_body::<T>(body.as_bytes()).err().expect("it is refused").detail;
    detail.trim_start_matches("the body is not valid: ").into()
}

#[test]
fn null_in_any_optional_setting_means_that_it_is_absent() {
    let defaults: QueueSettings = read(r#"{"path": "/internal"}"#);
    let optional = ["role", "actor", "ready_path", "ttl", "retain"].map(String::from);
    let mut body = json!(crate::queue::Settings::from(defaults.clone()));
    for name in body.as_object().unwrap().keys().cloned().chain(optional).collect::<Vec<_>>() {
        body[name] = json!(null);
    }
    body["path"] = "/internal".into();
    assert_eq!(read::<QueueSettings>(&body.to_string()), defaults);

    let step = r#"{"steps": [{"name": "a", "action": {"path": "/a"}"#;
    assert_eq!(
        read::<SagaPlan>(&format!(r#"{step}, "timeout": null, "retry": null}}]}}"#)),
        read(&format!("{step}}}]}}"))
    );
    read::<ActorSave>(r#"{"state": null, "version": 0, "fence": 1, "send": null}"#);
}

#[test]
fn users_own_json_stays_as_it_was_written() {
    for data in ["null", r#"{ "a": null, "b": 1.50e999 }"#] {
        let plan: SagaPlan = read(&format!(
            r#"{{"steps": [{{"name": "a", "action": {{"path": "/"}}, "retry": null, "input": {data}}}]}}"#
        ));
        assert_eq!(plan.steps[0].input.to_string(), data);
        assert_eq!(
            read::<NewEvent>(&format!(r#"{{"key": "k", "data": {data}, "id": null}}"#)).data.to_string(),
            data
        );
    }
}

#[test]
fn sizes_may_be_strings_and_keys_may_be_integers() {
    let settings: QueueSettings = read(r#"{"path": "/", "max_bytes": "1GiB", "batch_size": 5.0}"#);
    assert_eq!((settings.max_bytes, settings.batch_size), (1 << 30, 5));
    let event: NewEvent = read(r#"{"key": 42, "id": -7, "data": 1}"#);
    assert_eq!((event.key.as_str(), event.id.as_deref()), ("42", Some("-7")));
}

#[test]
fn every_error_names_its_field() {
    for (setting, expected) in [
        (r#""batch_size": "5""#, r#"`batch_size` must be a whole number, and is "5""#),
        (r#""batch_size": -1"#, "`batch_size` must be at least 0, and is -1"),
        (r#""conflate": 1"#, "`conflate` must be true or false, and is 1"),
        (r#""order": "fifo""#, r#"`order` must be one of `key`, `serial`, and is "fifo""#),
        (
            r#""timeout": 30"#,
            r#"`timeout`: "30" is not a duration; write a number and its unit, as in "250ms" or "5s""#,
        ),
        (r#""ttl": "10M""#, r#"`ttl`: "10M" could mean minutes or months; write "10m" or "10months""#),
        (
            r#""max_bytes": "lots""#,
            r#"`max_bytes` must be a whole number of bytes, or a size such as "1GiB", and is "lots""#,
        ),
        (r#""path": "/b""#, "`path` is given twice"),
    ] {
        assert_eq!(complaint::<QueueSettings>(&format!(r#"{{"path": "/a", {setting}}}"#)), expected);
    }
    for (events, expected) in [
        ("null", "`events` is missing"),
        ("{}", "`events` must be a list, and is an object"),
        ("[1]", "`events[0]` must be an object, and is 1"),
        (r#"[{"key": "k", "data": 1}, {"key": "k"}]"#, "`events[1].data` is missing"),
        (r#"[{"key": 1.5}]"#, "`events[0].key` must be a string or a whole number, and is 1.5"),
        (r#"[{"kye": null}]"#, "`events[0].kye` is not known; choose from `key`, `data`, `id`, `delay`"),
        ("[,]", "the body is not valid JSON, at line 1, column 13"),
    ] {
        assert_eq!(complaint::<EventBatch>(&format!(r#"{{"events": {events}}}"#)), expected);
    }
    for (refusal, expected) in [
        (parse_query::<Paging>("limit=ten").err(), r#"`limit` must be a whole number, and is "ten""#),
        (parse_query::<Force>("force=yes").err(), r#"`force` must be true or false, and is "yes""#),
        (parse_query::<Force>("forse=true").err(), "`forse` is not known; choose from `force`"),
    ] {
        assert_eq!(refusal.unwrap().detail, format!("the query is not valid: {expected}"));
    }
}
