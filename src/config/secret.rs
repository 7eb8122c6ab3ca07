//! The cluster's secret and the API's tokens. Each comes from an environment variable, or from the file that the
//! variable's `_FILE` form names.
//!
//! Each variable also has an `_ALSO` form, for rotation. The value of that form is accepted but never sent.

use std::{env, fmt, fs};

use anyhow::{Context, Result, bail, ensure};

const CLUSTER_SECRET: &str = "RINGWAY_SECRET";
const API_TOKEN: &str = "RINGWAY_API_TOKEN";
const READ_TOKEN: &str = "RINGWAY_API_READ_TOKEN";

/// Variables that no child process may inherit.
pub const CLUSTER_SECRET_VARIABLES: [&str; 4] =
    [CLUSTER_SECRET, "RINGWAY_SECRET_FILE", "RINGWAY_SECRET_ALSO", "RINGWAY_SECRET_ALSO_FILE"];

/// Text that is never printed.
#[derive(Clone)]
pub struct Secret(String);

/// What follows a variable's name for its main value and for its alternate.
const SUFFIXES: [&str; 2] = ["", "_ALSO"];

#[derive(Debug)]
pub struct Tokens {
    /// The tokens that allow every call. If the list is empty, the API is open to everyone who can reach it.
    pub full: Vec<Secret>,
    pub read_only: Vec<Secret>,
}

impl Tokens {
    pub fn read() -> Result<Self> {
        let tokens = Self { full: Secret::tokens(API_TOKEN)?, read_only: Secret::tokens(READ_TOKEN)? };
        ensure!(
            tokens.read_only.is_empty() || !tokens.full.is_empty(),
            "{READ_TOKEN} restricts nothing unless {API_TOKEN} is set too"
        );
        let is_both = tokens.read_only.iter().any(|token| tokens.full.iter().any(|full| full.0 == token.0));
        ensure!(!is_both, "{READ_TOKEN} must differ from {API_TOKEN}");
        Ok(tokens)
    }
}

impl Secret {
    /// Reads the cluster's secrets: first the secret to use, and then the `_ALSO` secret if it is set.
    pub fn read_cluster_secrets() -> Result<Vec<Self>> {
        let secrets = Self::read_with_alternate(CLUSTER_SECRET)?;
        for (secret, suffix) in secrets.iter().zip(SUFFIXES) {
            let length = secret.0.chars().count();
            ensure!(
                length >= 32,
                "{CLUSTER_SECRET}{suffix} has {length} characters and needs at least 32; make one with `openssl rand -hex 32`"
            );
        }
        Ok(secrets)
    }

    /// Reads the token that a client of the API sends.
    pub fn read_api_token() -> Result<Option<Self>> {
        Ok(Self::tokens(API_TOKEN)?.into_iter().next())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    fn tokens(variable: &str) -> Result<Vec<Self>> {
        let tokens = Self::read_with_alternate(variable)?;
        for (token, suffix) in tokens.iter().zip(SUFFIXES) {
            ensure!(
                !token.0.contains(char::is_control),
                "{variable}{suffix} must be one line of text, since it travels in a header"
            );
        }
        Ok(tokens)
    }

    /// Reads `variable` and then its `_ALSO` form. The `_ALSO` file may be empty, so that a deployment can always
    /// name the file.
    fn read_with_alternate(variable: &str) -> Result<Vec<Self>> {
        let secret = Self::read(variable)?;
        let alternate = Self::read(&format!("{variable}_ALSO"))?.filter(|alternate| !alternate.0.is_empty());
        ensure!(
            secret.as_ref().is_none_or(|secret| !secret.0.is_empty()),
            "{variable} is empty, apart from white space; give it a value or unset it"
        );
        ensure!(secret.is_some() || alternate.is_none(), "{variable}_ALSO is set, and {variable} is not");
        Ok(secret.into_iter().chain(alternate).collect())
    }

    fn read(variable: &str) -> Result<Option<Self>> {
        let value_of = |variable: &str| env::var_os(variable).filter(|value| !value.is_empty());
        let text = match (value_of(variable), value_of(&format!("{variable}_FILE"))) {
            (None, None) => return Ok(None),
            (Some(_), Some(_)) => bail!("both {variable} and {variable}_FILE are set; unset one"),
            (Some(text), None) => {
                text.into_string().ok().with_context(|| format!("{variable} is not UTF-8"))?
            }
            (None, Some(path)) => fs::read_to_string(&path)
                .with_context(|| format!("cannot read {}, which {variable}_FILE names", path.display()))?,
        };
        Ok(Some(Self::from(text.as_str())))
    }
}

impl From<&str> for Secret {
    /// Ignores what editors add: a byte-order mark, carriage returns and surrounding white space.
    fn from(text: &str) -> Self {
        Self(text.trim_start_matches('\u{feff}').trim().replace("\r\n", "\n"))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
