//! Routes as the config file writes them.

use std::str::FromStr;
use std::time::Duration;

use http::HeaderName;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::Deserialize;
use toml::Spanned;

use super::Name;
use super::values::{count, deserialize_from_str, duration, size};

deserialize_from_str!(PathPattern, KeySource, Mode, Caller);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    /// This path and all below it.
    pub path: Spanned<PathPattern>,
    /// Without one, the route is sticky on `Ringway-Key` when a caller sends it.
    pub key: Option<Spanned<KeySource>>,
    #[serde(default)]
    pub mode: Mode,
    /// For `mode = "leader"`. Without one, `primary`.
    pub role: Option<Spanned<Name>>,
    /// For `mode = "actor"`. Routes that name one actor share its mailboxes. Without one, the route's name.
    pub actor: Option<Spanned<Name>>,
    /// Refused by the gateway. Unless this says otherwise, only `/internal` is.
    pub internal: Option<bool>,
    /// Without one, its service's or else the default.
    pub policy: Option<Spanned<Name>>,
    /// The app recognises a repeated request, so any method may be retried.
    #[serde(default)]
    pub dedupes: bool,
    /// Serves the route in place of the app.
    pub service: Option<Spanned<Name>>,
    /// Honours `Idempotency-Key`.
    pub idempotency: Option<Idempotency>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Idempotency {
    pub caller: Caller,
    /// A request that changes something and has no key gets 400.
    #[serde(default)]
    pub required: bool,
    /// How long a key and its reply are kept.
    #[serde(default = "a_day", deserialize_with = "duration")]
    pub expiry: Duration,
    /// Once the route's stored replies take this much, a key keeps its outcome but not its reply.
    #[serde(default = "a_gibibyte", deserialize_with = "size::<_, 0, { 1 << 50 }>")]
    pub max_bytes: usize,
    /// Once the route has this many keys, a new one is refused.
    #[serde(default = "ten_million", deserialize_with = "count::<_, 1, { u32::MAX }>")]
    pub max_keys: u32,
}

fn a_gibibyte() -> usize {
    1 << 30
}

fn ten_million() -> u32 {
    10_000_000
}

fn a_day() -> Duration {
    Duration::from_hours(24)
}

/// What tells one caller from another. `None` lets anyone who knows a key and its request read the reply.
#[derive(Clone, Debug, PartialEq)]
pub struct Caller(pub Option<KeySource>);

impl FromStr for Caller {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            _ if text == "none" => Ok(Self(None)),
            Ok(KeySource::Path(_) | KeySource::Affinity) | Err(_) => Err(format!(
                "{text:?} is not a caller; write `header:NAME`, `cookie:NAME`, `query:NAME` or `none`"
            )),
            Ok(source) => Ok(Self(Some(source))),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Sticky,
    Actor,
    Leader,
}

impl FromStr for Mode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "sticky" => Ok(Self::Sticky),
            "leader" => Ok(Self::Leader),
            "actor" => Ok(Self::Actor),
            _ => Err(format!("{text:?} is not a mode; use \"sticky\", \"actor\" or \"leader\"")),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathPattern(pub Vec<Part>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// Decoded, and folded by [`fold_case`].
    Literal(String),
    Parameter(String),
}

/// Upper case first, so that `ı` and `ſ`, which some apps read as `i` and `s`, fold to those too.
pub fn fold_case(text: &str) -> String {
    text.replace('İ', "i").to_uppercase().to_lowercase()
}

impl PathPattern {
    /// Which segment of a matching path holds the parameter.
    pub fn position_of(&self, parameter: &str) -> Option<usize> {
        self.0.iter().position(|part| matches!(part, Part::Parameter(name) if name == parameter))
    }

    /// The literals in place, with `None` for each parameter. Equal shapes match the same paths.
    pub fn shape(&self) -> Vec<Option<String>> {
        let literal = |part: &Part| match part {
            Part::Literal(text) => Some(text.clone()),
            Part::Parameter(_) => None,
        };
        self.0.iter().map(literal).collect()
    }
}

impl FromStr for PathPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.starts_with('/') {
            return Err(format!("the path {text:?} must start with `/`"));
        }
        let mut parts = Vec::new();
        for segment in text.split('/').filter(|segment| !segment.is_empty()) {
            let part = segment.parse()?;
            if matches!(part, Part::Parameter(_)) && parts.contains(&part) {
                return Err(format!("the path names {segment} twice; rename one"));
            }
            parts.push(part);
        }
        if parts.first() == Some(&Part::Literal("_ringway".into())) {
            return Err("`/_ringway` is reserved for health checks; choose another path".into());
        }
        Ok(Self(parts))
    }
}

impl FromStr for Part {
    type Err = String;

    fn from_str(segment: &str) -> Result<Self, String> {
        let is_word =
            |name: &&str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
        if let Some(name) = segment.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).filter(is_word)
        {
            return Ok(Self::Parameter(name.into()));
        }
        if segment.contains('*') {
            return Err("a route already covers every path below its own; remove the `*`".into());
        }
        if is_foreign_syntax(segment) {
            let literal = utf8_percent_encode(segment, RESERVED_IN_PATTERN);
            return Err(format!(
                "{segment:?} is not how Ringway writes a parameter; write a whole segment as `{{id}}`. \
                 If you mean those very characters, percent-encode them as `{literal}`"
            ));
        }
        match percent_decode_str(segment).decode_utf8() {
            Ok(text) if text != "." && text != ".." => Ok(Self::Literal(fold_case(&text))),
            _ => Err(format!(
                "{segment:?} cannot be part of a path; write plain text, or a whole parameter as `{{id}}`"
            )),
        }
    }
}

const RESERVED_IN_PATTERN: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Whether another framework would read the segment as a parameter or a pattern: `<id>`, `[id]`, `$id`, `:id`, `(\d+)`,
/// `%s` and their like. As a literal it would match no request, and the route would silently do nothing.
fn is_foreign_syntax(segment: &str) -> bool {
    let is_escape =
        |rest: &str| rest.get(..2).is_some_and(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()));
    segment.contains(['{', '}', '<', '>', '[', ']', '$', '^', '|', '\\', '?', '#', ';'])
        || segment.starts_with([':', '('])
        || segment.ends_with('(')
        || [".:", "-:", "_:", "@:", "(:", "(.", ".+"].iter().any(|marker| segment.contains(marker))
        || !segment.split('%').skip(1).all(is_escape)
}

/// Where a request carries its key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeySource {
    Path(String),
    Header(HeaderName),
    Query(String),
    Cookie(String),
    /// A random cookie that Ringway sets itself.
    Affinity,
}

impl FromStr for KeySource {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.split_once(':').map(|(place, name)| (place, name.trim()));
        match parts.filter(|(_, name)| !name.is_empty()) {
            None if text == "affinity" => Ok(Self::Affinity),
            Some(("path", name)) => Ok(Self::Path(name.into())),
            Some(("query", name)) => Ok(Self::Query(name.into())),
            Some(("cookie", name)) => Ok(Self::Cookie(name.into())),
            Some(("header", name)) => {
                name.parse().map(Self::Header).map_err(|_| format!("{name:?} is not a header's name"))
            }
            _ => Err(format!(
                "{text:?} is not a key; write `path:NAME`, `header:NAME`, `query:NAME`, `cookie:NAME` or `affinity`"
            )),
        }
    }
}

impl std::fmt::Display for KeySource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Path(name) => write!(f, "the path parameter `{name}`"),
            Self::Header(name) => write!(f, "the header `{name}`"),
            Self::Query(name) => write!(f, "the query parameter `{name}`"),
            Self::Cookie(name) => write!(f, "the cookie `{name}`"),
            Self::Affinity => f.write_str("the affinity cookie"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Actors {
    /// Requests that may wait for one key.
    #[serde(deserialize_with = "count::<_, 0, 100_000>")]
    pub mailbox_size: u32,
    /// A turn that lasts longer is given up, and the next has a higher fence.
    #[serde(deserialize_with = "duration")]
    pub turn_limit: Duration,
}

impl Default for Actors {
    fn default() -> Self {
        Self { mailbox_size: 256, turn_limit: Duration::from_secs(120) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sagas {
    /// How long a saga is kept once it is completed or compensated.
    #[serde(deserialize_with = "duration")]
    pub retain: Duration,
    /// Sagas that one node runs at a time. One that waits to retry does not count.
    #[serde(deserialize_with = "count::<_, 1, 100_000>")]
    pub concurrency: u32,
}

impl Default for Sagas {
    fn default() -> Self {
        Self { retain: Duration::from_hours(7 * 24), concurrency: 256 }
    }
}
