//! The config file's tables for the app, TLS, limits and gossip, with their defaults.

use std::path::PathBuf;
use std::time::Duration;

use http::HeaderValue;
use http::uri::PathAndQuery;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use super::values::{AppAddress, HostPort, count, duration, size};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a table; write `[app]`, and below it `url = \"http://…\"`"
)]
pub struct App {
    pub url: Option<AppAddress>,
    pub protocol: Protocol,
    /// The `Host` header of Ringway's own calls to the app. The default is the host and port of `url`.
    #[serde(deserialize_with = "host")]
    pub host: Option<HeaderValue>,
    /// How long an idle connection to the app is kept. Some app servers close a connection after 2 s. The default
    /// is shorter, so that no request races with that close.
    #[serde(deserialize_with = "duration")]
    pub idle_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub connect_timeout: Duration,
    /// The path that the health check requests. With no path, the app is healthy while it accepts connections.
    #[serde(deserialize_with = "health_path")]
    pub health_path: Option<PathAndQuery>,
    #[serde(deserialize_with = "duration")]
    pub health_interval: Duration,
    #[serde(deserialize_with = "duration")]
    pub health_timeout: Duration,
    /// The number of failed checks in a row that takes the member out of the ring.
    #[serde(deserialize_with = "count::<_, 1, 100>")]
    pub health_failures: u32,
    /// How long requests may wait while the app answers nothing, not even a probe, before the app counts as hung.
    /// The setting applies only with no `health_path`. `None` turns the detection off.
    #[serde(deserialize_with = "duration_or_never")]
    pub hung_after: Option<Duration>,
}

impl Default for App {
    fn default() -> Self {
        Self {
            url: None,
            protocol: Protocol::Http1,
            host: None,
            idle_timeout: Duration::from_secs(1),
            connect_timeout: Duration::from_secs(2),
            health_path: None,
            health_interval: Duration::from_secs(1),
            health_timeout: Duration::from_secs(2),
            health_failures: 2,
            hung_after: Some(Duration::from_secs(40)),
        }
    }
}

fn duration_or_never<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    match toml::Value::deserialize(input)? {
        toml::Value::String(text) if text == "never" => Ok(None),
        value => duration(value)
            .map(Some)
            .map_err(|error| D::Error::custom(format!("{}, or write \"never\"", error.message()))),
    }
}

fn host<'de, D: Deserializer<'de>>(input: D) -> Result<Option<HeaderValue>, D::Error> {
    let text = String::deserialize(input)?;
    let host = text.parse::<HostPort>().ok().and_then(|host| host.to_string().try_into().ok());
    host.map(Some)
        .ok_or_else(|| D::Error::custom(format!("{text:?} is not a host; write it as \"shop.example.com\"")))
}

fn health_path<'de, D: Deserializer<'de>>(input: D) -> Result<Option<PathAndQuery>, D::Error> {
    let text = String::deserialize(input)?;
    let path = text.parse().ok().filter(|_| text.starts_with('/'));
    path.map(Some)
        .ok_or_else(|| D::Error::custom(format!("{text:?} is not a path; write it as \"/healthz\"")))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    #[default]
    Http1,
    Http2,
}

/// PEM files for the gateway port, or the API port.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub cert: Spanned<PathBuf>,
    pub key: Spanned<PathBuf>,
}

/// Limits on the connections, memory and time that callers can use.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    #[serde(deserialize_with = "count::<_, 1, 10_000_000>")]
    pub connections: u32,
    /// The most bytes in the request line and all headers together.
    #[serde(deserialize_with = "size::<_, 1024, { 128 * 1024 }>")]
    pub header_size: usize,
    #[serde(deserialize_with = "size::<_, 1, { 16 * 1024 }>")]
    pub key_size: usize,
    /// The most keys of actors, and the most keys of sticky routes, that are remembered for `on_release`.
    #[serde(deserialize_with = "count::<_, 1, 100_000_000>")]
    pub active_keys: u32,
    /// The largest request body that is kept for a retry. A larger body streams through, and is never sent twice.
    #[serde(deserialize_with = "size::<_, 0, { 64 << 20 }>")]
    pub replay_size: usize,
    /// The most bytes for all the bodies that the node holds at once. The minimum is enough for the largest call to
    /// the API.
    #[serde(deserialize_with = "size::<_, { 16 << 20 }, { 1 << 40 }>")]
    pub body_memory: usize,
    /// The time limit from the first byte of a request to the end of its headers.
    #[serde(deserialize_with = "duration")]
    pub header_timeout: Duration,
    /// The longest pause while a caller sends or reads a body.
    #[serde(deserialize_with = "duration")]
    pub body_timeout: Duration,
    /// How long a caller's connection may be idle between requests. The default exceeds a load balancer's usual
    /// timeout, so that the load balancer closes first.
    #[serde(deserialize_with = "duration")]
    pub idle_timeout: Duration,
    /// The longest silence on a connection that carries a reply, WebSocket or gRPC call.
    #[serde(deserialize_with = "duration")]
    pub stream_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 16_384,
            header_size: 32 * 1024,
            key_size: 1024,
            active_keys: 250_000,
            replay_size: 64 * 1024,
            body_memory: 256 << 20,
            header_timeout: Duration::from_secs(10),
            body_timeout: Duration::from_secs(60),
            idle_timeout: Duration::from_secs(620),
            stream_timeout: Duration::from_hours(1),
        }
    }
}

/// The settings of the failure detector. Shorter times detect a failure sooner, but are more likely to mistake a
/// pause for a failure.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gossip {
    /// SWIM's protocol period. Each node probes one member per interval, and a probe fails after one interval.
    #[serde(deserialize_with = "duration")]
    pub probe_interval: Duration,
    /// How many members are sent a ping-req when a member does not answer a direct ping.
    #[serde(deserialize_with = "count::<_, 0, 16>")]
    pub indirect_probes: u32,
    /// The base of the suspicion timeout. A suspect has `suspicion × max(1, log10(members))` to refute a confirmed
    /// suspicion, and six times as long while no other node confirms the suspicion.
    #[serde(deserialize_with = "duration")]
    pub suspicion: Duration,
    /// The time between full exchanges of the member list. With more than 32 members, the time is multiplied by
    /// `log2(members / 16)`.
    #[serde(deserialize_with = "duration")]
    pub sync_interval: Duration,
    /// How long a faulty or departed member stays listed.
    #[serde(deserialize_with = "duration")]
    pub forget_after: Duration,
}

impl Default for Gossip {
    fn default() -> Self {
        Self {
            probe_interval: Duration::from_millis(500),
            indirect_probes: 3,
            suspicion: Duration::from_millis(1500),
            sync_interval: Duration::from_secs(30),
            forget_after: Duration::from_hours(1),
        }
    }
}
