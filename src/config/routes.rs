//! The config file's tables for routes, actors and sagas.

use std::str::FromStr;
use std::time::Duration;

use http::HeaderName;
use http::uri::PathAndQuery;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::Deserialize;
use toml::Spanned;

use super::Name;
use super::values::{count, deserialize_from_str, duration, size};

deserialize_from_str!(PathPattern, KeySource, Mode, Caller, ReleasePath);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    /// The path to match. The route also covers every path below it.
    pub path: Spanned<PathPattern>,
    /// Where a request carries its key. The default is the `Ringway-Key` header, if the caller sends it.
    pub key: Option<Spanned<KeySource>>,
    #[serde(default)]
    pub mode: Mode,
    /// The role of a leader route. The default is `primary`.
    pub role: Option<Spanned<Name>>,
    /// The actor of an actor route. The default is the route's name. Routes that name the same actor share its
    /// mailboxes.
    pub actor: Option<Spanned<Name>>,
    /// Whether the requests of an actor route go to the key's owner without taking turns.
    pub concurrent: Option<Spanned<bool>>,
    /// The internal path at which the app is told that it must let go of keys.
    pub on_release: Option<Spanned<ReleasePath>>,
    /// How long a key may be idle before it is released.
    pub release_after: Option<Spanned<IdleTime>>,
    /// Whether the gateway refuses callers' requests for the route. By default, only the route for `/internal` is
    /// internal.
    pub internal: Option<bool>,
    /// The retry policy. The default is the service's policy, or else the policy named `default`.
    pub policy: Option<Spanned<Name>>,
    /// Whether the app recognises a repeated request, so that a request with any method may be retried.
    #[serde(default)]
    pub dedupes: bool,
    /// The outside service that serves the route instead of the app.
    pub service: Option<Spanned<Name>>,
    /// If this is set, the route honours the `Idempotency-Key` header.
    pub idempotency: Option<Idempotency>,
}

impl Route {
    /// Returns the name of the route's actor, if it is an actor route. `name` is the route's own name.
    pub fn actor_name<'a>(&'a self, name: &'a Name) -> Option<&'a Name> {
        (self.mode == Mode::Actor).then(|| self.actor.as_ref().map_or(name, Spanned::get_ref))
    }

    /// Returns the path of `on_release` and the time of `release_after`, if the route releases its keys.
    pub fn release(&self) -> Option<(&PathAndQuery, Duration)> {
        let idle_time = self.release_after.as_ref().map_or(Duration::from_mins(10), |time| time.get_ref().0);
        Some((&self.on_release.as_ref()?.get_ref().0, idle_time))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ReleasePath(PathAndQuery);

impl FromStr for ReleasePath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('{') || text.contains("/:") {
            return Err(
                "`on_release` takes no parameter, because each release names its keys in its body".into()
            );
        }
        crate::path::parse_path("on_release", text).map(Self).map_err(|problem| problem.detail)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct IdleTime(#[serde(deserialize_with = "duration")] Duration);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Idempotency {
    pub caller: Caller,
    /// Whether a request that changes something must have a key. Such a request with no key gets 400.
    #[serde(default)]
    pub required: bool,
    /// How long a key and its reply are kept.
    #[serde(default = "default_expiry", deserialize_with = "duration")]
    pub expiry: Duration,
    /// The most bytes of stored replies for the route. Beyond this limit, a key keeps its outcome but not its
    /// reply.
    #[serde(default = "default_max_bytes", deserialize_with = "size::<_, 0, { 1 << 50 }>")]
    pub max_bytes: usize,
    /// The most keys for the route. Beyond this limit, a new key is refused.
    #[serde(default = "default_max_keys", deserialize_with = "count::<_, 1, { u32::MAX }>")]
    pub max_keys: u32,
}

fn default_max_bytes() -> usize {
    1 << 30
}

fn default_max_keys() -> u32 {
    10_000_000
}

fn default_expiry() -> Duration {
    Duration::from_hours(24)
}

/// The part of a request that identifies its caller. With `None`, anyone who knows an idempotency key and its
/// request can read the stored reply.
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

/// A route's path, such as `/carts/{id}`, split into segments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathPattern(pub Vec<Segment>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Segment {
    /// Fixed text, percent-decoded and then folded by [`fold_case`].
    Literal(String),
    /// A segment such as `{id}`, which matches any text.
    Parameter(String),
}

/// Folds text for case-insensitive matching. The text is converted to upper case first, so that `ı` and `ſ` fold to
/// `i` and `s`, as some apps read them.
pub fn fold_case(text: &str) -> String {
    text.replace('İ', "i").to_uppercase().to_lowercase()
}

impl PathPattern {
    /// The index of the segment that holds the parameter.
    pub fn position_of(&self, parameter: &str) -> Option<usize> {
        self.0.iter().position(|part| matches!(part, Segment::Parameter(name) if name == parameter))
    }

    /// The pattern's segments, with `None` for each parameter. Patterns with equal shapes match the same paths.
    pub fn shape(&self) -> Vec<Option<String>> {
        let literal = |part: &Segment| match part {
            Segment::Literal(text) => Some(text.clone()),
            Segment::Parameter(_) => None,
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
            if matches!(part, Segment::Parameter(_)) && parts.contains(&part) {
                return Err(format!("the path names {segment} twice; rename one"));
            }
            parts.push(part);
        }
        if parts.first() == Some(&Segment::Literal("_ringway".into())) {
            return Err("`/_ringway` is reserved for health checks; choose another path".into());
        }
        Ok(Self(parts))
    }
}

impl FromStr for Segment {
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

/// The characters that an error message percent-encodes when it suggests how to write a literal segment.
const RESERVED_IN_PATTERN: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Whether another framework would read the segment as a parameter or a pattern. Examples are `<id>`, `[id]`,
/// `$id`, `:id`, `(\d+)` and `%s`. As a literal, such a segment would match no real request, and the route would
/// silently do nothing.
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
    /// The most requests that may wait for one key.
    #[serde(deserialize_with = "count::<_, 0, 100_000>")]
    pub mailbox_size: u32,
    /// The longest turn. A turn that lasts longer is abandoned, and the next turn has a higher fence.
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
    /// The most sagas that one node runs at a time. A saga that is waiting to retry does not count.
    #[serde(deserialize_with = "count::<_, 1, 100_000>")]
    pub concurrency: u32,
}

impl Default for Sagas {
    fn default() -> Self {
        Self { retain: Duration::from_hours(7 * 24), concurrency: 256 }
    }
}
