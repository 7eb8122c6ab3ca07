//! The cluster's secret and the API token, which come only from the environment or a file it names.

use std::{env, fmt, fs};

use anyhow::{Context, Result, bail, ensure};

const CLUSTER_SECRET: &str = "RINGWAY_SECRET";
const API_TOKEN: &str = "RINGWAY_API_TOKEN";

/// Variables that no child process may inherit.
pub const CLUSTER_SECRET_VARIABLES: [&str; 2] = [CLUSTER_SECRET, "RINGWAY_SECRET_FILE"];

/// Text that is never printed.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    pub fn of_cluster() -> Result<Option<Self>> {
        let secret = Self::read(CLUSTER_SECRET)?;
        if let Some(length) = secret.as_ref().map(|secret| secret.0.chars().count()) {
            ensure!(
                length >= 32,
                "{CLUSTER_SECRET} has {length} characters and needs at least 32; make one with `openssl rand -hex 32`"
            );
        }
        Ok(secret)
    }

    pub fn of_api() -> Result<Option<Self>> {
        let token = Self::read(API_TOKEN)?;
        ensure!(
            token.as_ref().is_none_or(|token| !token.0.contains(char::is_control)),
            "{API_TOKEN} must be one line of text, since it travels in a header"
        );
        Ok(token)
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    fn read(variable: &str) -> Result<Option<Self>> {
        let text = match (env::var_os(variable), env::var_os(format!("{variable}_FILE"))) {
            (None, None) => return Ok(None),
            (Some(_), Some(_)) => bail!("both {variable} and {variable}_FILE are set; unset one"),
            (Some(text), None) => {
                text.into_string().ok().with_context(|| format!("{variable} is not UTF-8"))?
            }
            (None, Some(path)) => fs::read_to_string(&path)
                .with_context(|| format!("cannot read {}, which {variable}_FILE names", path.display()))?,
        };
        let secret = Self::from(text.as_str());
        ensure!(!secret.0.is_empty(), "{variable} is empty; give it a value or unset it");
        Ok(Some(secret))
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
