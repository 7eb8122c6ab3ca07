//! Outside services as the config file writes them.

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
    /// The service recognises a repeated request, so any method may be retried.
    #[serde(default)]
    pub dedupes: bool,
    #[serde(default)]
    pub protocol: Protocol,
    /// PEM certificates to trust instead of the system's.
    pub ca_file: Option<Spanned<PathBuf>>,
    /// These replace the top-level tables.
    pub breaker: Option<Breaker>,
    pub overload: Option<Overload>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceUrl {
    pub uses_tls: bool,
    pub address: HostPort,
    /// With no `/` at its end, so it is empty for the root.
    pub path: String,
}

impl FromStr for ServiceUrl {
    type Err = String;

    /// The error leaves the URL out, since it may hold a password.
    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let url = text.parse::<Uri>().ok().filter(|_| !text.contains(['?', '#']))?;
            let uses_tls = [("http", false), ("https", true)]
                .into_iter()
                .find(|(scheme, _)| url.scheme_str() == Some(scheme))?
                .1;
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
