//! The config file's tables for outside services.

use std::path::PathBuf;
use std::str::FromStr;

use http::Uri;
use serde::Deserialize;
use toml::Spanned;

use super::values::deserialize_from_str;
use super::{Breaker, HostPort, Name, Overload, Protocol};

deserialize_from_str!(ServiceUrl);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Service {
    pub url: ServiceUrl,
    pub policy: Option<Spanned<Name>>,
    /// Whether the service recognises a repeated request, so that a request with any method may be retried.
    #[serde(default)]
    pub dedupes: bool,
    #[serde(default)]
    pub protocol: Protocol,
    /// A PEM file of certificates to trust instead of the system's certificates.
    pub ca_file: Option<Spanned<PathBuf>>,
    /// Replaces the top-level `[breaker]` for this service.
    pub breaker: Option<Breaker>,
    /// Replaces the top-level `[overload]` for this service.
    pub overload: Option<Overload>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceUrl {
    pub uses_tls: bool,
    pub address: HostPort,
    /// The base path, with no trailing `/`. The root is the empty string.
    pub path: String,
}

impl FromStr for ServiceUrl {
    type Err = String;

    /// The error does not quote the URL, because the URL may hold a password.
    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let url = text.parse::<Uri>().ok().filter(|_| !text.contains(['?', '#']))?;
            let uses_tls = match url.scheme_str()? {
                "http" => false,
                "https" => true,
                _ => return None,
            };
            Some(Self {
                uses_tls,
                address: url.authority()?.as_str().parse().ok()?,
                path: url.path().trim_end_matches('/').into(),
            })
        };
        parse().ok_or_else(|| {
            "write a service's URL as `https://host:port/path`, with no password or query".into()
        })
    }
}

impl std::fmt::Display for ServiceUrl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}://{}{}", if self.uses_tls { "https" } else { "http" }, self.address, self.path)
    }
}
