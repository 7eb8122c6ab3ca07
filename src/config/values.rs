//! Value types and deserializers that validate a setting when it is read.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use http::Uri;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use crate::units::check_unit;

/// Implements `Deserialize` through `FromStr`, so that a string in the file is parsed in the same way as a flag.
macro_rules! deserialize_from_str {
    ($($type:ty),+) => {$(
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                String::deserialize(input)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )+};
}
pub(super) use deserialize_from_str;

deserialize_from_str!(Name, HostPort, AppAddress, Network);

/// The name of a node, cluster, route or the like. A name needs no escaping in a header, URL or log.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<str>);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if text.len() <= 128 && text.starts_with(char::is_alphanumeric) && text.bytes().all(allowed) {
            return Ok(Self(text.into()));
        }
        Err(format!(
            "{text:?} is not a name; use up to 128 ASCII letters, digits, `.`, `_` and `-`, \
             starting with a letter or digit"
        ))
    }
}

impl std::borrow::Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl Serialize for Name {
    fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.serialize_str(&self.0)
    }
}

/// A DNS name or IP address, with an optional port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    pub host: String,
    pub port: Option<u16>,
}

impl FromStr for HostPort {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || format!("{text:?} is not an address; write it as `host:7946` or `[::1]:7946`");
        if let Ok(address) = text.trim().parse::<Ipv6Addr>() {
            return Ok(Self { host: address.to_string(), port: None });
        }
        let authority: http::uri::Authority = text.trim().parse().map_err(|_| invalid())?;
        let port = authority.port_u16().filter(|port| *port != 0);
        let has_only_a_host = authority.as_str() == authority.host();
        if authority.host().is_empty() || text.contains('@') || (port.is_none() && !has_only_a_host) {
            return Err(invalid());
        }
        Ok(Self { host: authority.host().trim_matches(['[', ']']).into(), port })
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') { write!(f, "[{}]", self.host) } else { f.write_str(&self.host) }?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

/// Where the local app listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AppAddress {
    Tcp(HostPort),
    Unix(PathBuf),
}

impl FromStr for AppAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(path) = text.strip_prefix("unix:").filter(|path| !path.is_empty()) {
            return Ok(Self::Unix(path.strip_prefix("//").unwrap_or(path).into()));
        }
        let url = text.parse::<Uri>().ok();
        url.filter(|url| url.scheme_str() == Some("http") && url.path() == "/" && url.query().is_none())
            .and_then(|url| url.authority()?.as_str().parse().ok())
            .map(Self::Tcp)
            .ok_or_else(|| {
                format!(
                    "{text:?} is not an app's address; write it as `http://127.0.0.1:3000`, with no path, \
                     or as `unix:/run/app.sock`"
                )
            })
    }
}

impl fmt::Display for AppAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => write!(f, "http://{address}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// One IP address, or a CIDR range of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Network(pub ipnet::IpNet);

impl FromStr for Network {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse()
            .or_else(|_| text.parse::<std::net::IpAddr>().map(Into::into))
            .map(Self)
            .map_err(|_| format!("{text:?} is not a network; write it as `10.0.0.7` or `10.0.0.0/8`"))
    }
}

/// Reads a duration such as `"250ms"`, from a millisecond to a year.
pub fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    const ALLOWED: std::ops::RangeInclusive<Duration> =
        Duration::from_millis(1)..=Duration::from_hours(366 * 24);
    let value = toml::Value::deserialize(input)?;
    value.as_str().map(check_unit).transpose().map_err(D::Error::custom)?;
    let parsed = value.as_str().and_then(|text| humantime::parse_duration(text).ok());
    parsed.filter(|duration| ALLOWED.contains(duration)).ok_or_else(|| {
        D::Error::custom(format!(
            "{value} is not a duration from 1ms to a year; write it in quotes with a unit, as \"250ms\" or \"5s\""
        ))
    })
}

pub fn socket_address<'de, D: Deserializer<'de>>(input: D) -> Result<SocketAddr, D::Error> {
    listen_address(&String::deserialize(input)?).map_err(D::Error::custom)
}

/// Resolves `HOST:PORT`. An IPv4 address is preferred, so `localhost` means `127.0.0.1`.
pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    if let Ok(port) = text.trim().trim_start_matches([':', '*']).parse::<u16>() {
        return Err(format!(
            "{text:?} names no host; write \"127.0.0.1:{port}\" for this machine alone, or \"0.0.0.0:{port}\" for all its interfaces"
        ));
    }
    let found = text.trim().to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| {
        format!("{text:?} is not a known host and a port; write it as \"127.0.0.1:8080\", \"localhost:8080\" or \"[::1]:8080\"")
    })
}

/// A list of comma-separated values. An empty value, as after a trailing comma, is ignored.
#[derive(Clone, Debug)]
pub struct CommaList<T>(pub Vec<T>);

impl<T: FromStr> FromStr for CommaList<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
        items.map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

pub fn some_duration<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    duration(input).map(Some)
}

/// Reads a number from `MIN` to `MAX`, which may have a fraction.
pub fn number<'de, D: Deserializer<'de>, const MIN: u32, const MAX: u32>(input: D) -> Result<f64, D::Error> {
    let number = f64::deserialize(input)?;
    let is_allowed = (f64::from(MIN)..=f64::from(MAX)).contains(&number);
    if is_allowed {
        Ok(number)
    } else {
        Err(D::Error::custom(format!("{number} is out of range; use {MIN} to {MAX}")))
    }
}

/// Reads a size such as `"64KiB"`, from `MIN` to `MAX` bytes.
pub fn size<'de, D: Deserializer<'de>, const MIN: u64, const MAX: u64>(input: D) -> Result<usize, D::Error> {
    let size = ByteSize::deserialize(input)?;
    if (MIN..=MAX).contains(&size.0) {
        return Ok(size.0 as usize);
    }
    Err(D::Error::custom(format!("{size} is out of range; use {} to {}", ByteSize(MIN), ByteSize(MAX))))
}

/// Reads a whole number from `MIN` to `MAX`.
pub fn count<'de, D: Deserializer<'de>, const MIN: u32, const MAX: u32>(input: D) -> Result<u32, D::Error> {
    let number = i64::deserialize(input)?;
    let allowed = u32::try_from(number).ok().filter(|number| (MIN..=MAX).contains(number));
    allowed.ok_or_else(|| D::Error::custom(format!("{number} is out of range; use {MIN} to {MAX}")))
}
