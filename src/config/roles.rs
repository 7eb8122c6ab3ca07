//! The config file's tables for the store and for roles, with their defaults.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use super::Name;
use super::values::{count, duration, size};

/// The name of the role that always exists.
pub const PRIMARY: &str = "primary";

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Store {
    /// The number of voters. Three voters survive the loss of one, and five survive the loss of two.
    #[serde(deserialize_with = "three_or_five")]
    pub voters: u32,
    /// How long a voter may be silent before a spare replaces it.
    #[serde(deserialize_with = "duration")]
    pub replace_after: Duration,
    /// The free disk space, in bytes, that every voter must have. If any voter has less, the store refuses new
    /// data.
    #[serde(deserialize_with = "size::<_, 0, { u64::MAX }>")]
    pub min_free: usize,
    /// How many log entries are kept after they are applied. A replica that has missed more entries gets a
    /// snapshot.
    #[serde(deserialize_with = "count::<_, 1, 10_000_000>")]
    pub log_entries: u32,
    /// How long a request waits for its role to have a leader, or for its actor to have an owner.
    #[serde(deserialize_with = "duration")]
    pub leader_wait: Duration,
}

impl Default for Store {
    fn default() -> Self {
        Self {
            voters: 3,
            replace_after: Duration::from_secs(30),
            min_free: 256 << 20,
            log_entries: 50_000,
            leader_wait: Duration::from_secs(10),
        }
    }
}

fn three_or_five<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    Some(u32::deserialize(input)?)
        .filter(|voters| matches!(voters, 3 | 5))
        .ok_or_else(|| D::Error::custom("use 3 or 5 voters"))
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Role {
    /// Each member's priority. A vacant role goes to the candidate with the highest priority. The default priority
    /// is 0.
    pub priorities: BTreeMap<Name, i32>,
    /// The command that runs when this node becomes the leader. Each command is a program and its arguments, and
    /// runs without a shell.
    pub on_promote: Vec<String>,
    /// The command that runs when this node stops being the leader.
    pub on_demote: Vec<String>,
    /// The command that keeps running while this node is the leader.
    pub run: Vec<String>,
    /// The time limit for each of these: `on_promote`, `on_demote`, the exit of `run`, and the old leader's open
    /// requests.
    #[serde(deserialize_with = "duration")]
    pub timeout: Duration,
    pub gates: Gates,
    /// The commands' working directory, which is the config file's directory.
    #[serde(skip)]
    pub directory: Option<PathBuf>,
}

impl Default for Role {
    fn default() -> Self {
        Self {
            priorities: BTreeMap::new(),
            on_promote: Vec::new(),
            on_demote: Vec::new(),
            run: Vec::new(),
            timeout: Duration::from_secs(30),
            gates: Gates::default(),
            directory: None,
        }
    }
}

/// The gates control which traffic a role's standbys receive and send. The leader's gates are always open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "ChosenGates")]
pub struct Gates {
    /// Whether standbys get a copy of each request to the role's routes.
    pub input: Gate,
    /// Whether calls that a standby marks with `Ringway-Role` go through.
    pub output: Gate,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display, clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Gate {
    Enabled,
    Drop,
}

/// The gates to set. If you set `input` to `enabled`, you must also set `output`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ChosenGates {
    #[schema(value_type = Gate, required = false)]
    input: Option<Gate>,
    #[schema(value_type = Gate, required = false)]
    output: Option<Gate>,
}

impl Default for Gates {
    fn default() -> Self {
        Self { input: Gate::Drop, output: Gate::Enabled }
    }
}

impl TryFrom<ChosenGates> for Gates {
    type Error = &'static str;

    fn try_from(chosen: ChosenGates) -> Result<Self, Self::Error> {
        chosen.over(Self::default())
    }
}

impl ChosenGates {
    /// Applies the chosen gates to `before`. A gate that was not chosen keeps its value.
    pub fn over(self, before: Gates) -> Result<Gates, &'static str> {
        let Self { input, output } = self;
        if input == Some(Gate::Enabled) && output.is_none() {
            return Err(
                "standbys that get copies of requests could repeat the app's side effects; with `input` enabled, set `output` to \"drop\" or \"enabled\"",
            );
        }
        Ok(Gates { input: input.unwrap_or(before.input), output: output.unwrap_or(before.output) })
    }
}
