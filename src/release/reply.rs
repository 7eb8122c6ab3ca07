//! Reads the states in an app's 2xx reply to a release.
//!
//! A reply with no states is normal, because the app may have saved them itself. But a reply that seems to return states
//! in a form that cannot be read is an error, since accepting it would lose them silently.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::actor::MAX_STATE_SIZE;
use crate::json::{Fields, RawJson};
use crate::mailbox::BATCH_SIZE;
use crate::proxy::{Read, Reply};

/// A reply has room for a state of the largest size for each of its keys.
const MAX_REPLY_SIZE: usize = (BATCH_SIZE + 1) * MAX_STATE_SIZE;
/// Only one reply that is larger than this is in memory at a time.
const LARGE_REPLY_SIZE: usize = 4 << 20;
const OTHER_FORM: &str =
    r#"the app's reply seems to return states in another form; write {"states": {KEY: STATE}}"#;

#[derive(Default)]
pub struct Released {
    pub states: BTreeMap<String, RawJson>,
    _large_reply: Option<OwnedMutexGuard<()>>,
}

/// `large_reply` is locked for as long as a large reply is in memory. `is_released` says whether the release named a key.
pub async fn read(
    reply: &mut Reply,
    large_reply: &Arc<Mutex<()>>,
    is_released: impl Fn(&str) -> bool,
) -> Result<Released, String> {
    let cut_off = || "the app's reply was cut off".into();
    let (body, _large_reply) = match reply.read_up_to(LARGE_REPLY_SIZE).await {
        Read::Whole(body) => (body, None),
        Read::Beginning(beginning) => {
            let guard = large_reply.clone().lock_owned().await;
            match reply.read_up_to(MAX_REPLY_SIZE - beginning.len()).await {
                Read::Whole(rest) => ([beginning, rest].concat().into(), Some(guard)),
                Read::Beginning(_) => {
                    return Err(format!("the app's reply has more than {MAX_REPLY_SIZE} bytes"));
                }
                Read::CutOff => return Err(cut_off()),
            }
        }
        Read::CutOff => return Err(cut_off()),
    };
    Ok(Released { states: read_states(&body, is_released)?, _large_reply })
}

fn read_states(body: &[u8], is_released: impl Fn(&str) -> bool) -> Result<BTreeMap<String, RawJson>, String> {
    let text = str::from_utf8(body).map_err(|_| "the app's reply is not UTF-8, and may be compressed")?;
    let text = text.trim_start_matches('\u{feff}').trim_start();
    let unreadable = |error| format!("the app's `states` cannot be read: {error}");
    if text.starts_with('{') {
        let Fields(fields) = serde_json::from_str(text).map_err(unreadable)?;
        if let Some((_, states)) = fields.iter().find(|(name, _)| name.eq_ignore_ascii_case("states")) {
            return serde_json::from_str(states.get()).map(Option::unwrap_or_default).map_err(unreadable);
        }
        if !fields.is_empty() && fields.iter().all(|(name, _)| is_released(name)) {
            return Err(OTHER_FORM.into());
        }
    }
    let text = text.to_ascii_lowercase().replace('\\', "");
    let mentions_states =
        [r#""state":"#, r#""states":"#, "'states':"].iter().any(|field| text.contains(field));
    if mentions_states { Err(OTHER_FORM.into()) } else { Ok(BTreeMap::new()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count_states(body: &str) -> Option<usize> {
        read_states(body.as_bytes(), |key| key == "a").ok().map(|states| states.len())
    }

    #[test]
    fn a_reply_returns_its_states_or_has_none_or_is_refused() {
        for body in [r#"{"states": {"a": 1}}"#, "\u{feff}{\"States\": {\"a\": null}}\r\n"] {
            assert_eq!(count_states(body), Some(1), "{body}");
        }
        for body in ["", "OK", "null", "{}", r#"{"states": null}"#, r#"{"ok": true}"#, "saved 3 states"] {
            assert_eq!(count_states(body), Some(0), "{body}");
        }
        let other_forms = [
            r#"{"state": {"a": 1}}"#,
            r#"{"data": {"states": {"a": 1}}}"#,
            r#"{"a": 1}"#,
            r#"{"states": [1]}"#,
            r#"{"states": {"a": NaN}}"#,
            r#""{\"states\": {\"a\": 1}}""#,
            "{'states': {'a': 1}}",
        ];
        for body in other_forms {
            assert_eq!(count_states(body), None, "{body}");
        }
    }
}
