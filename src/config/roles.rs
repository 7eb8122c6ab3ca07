//! The config file's tables for the store and for roles, with their defaults.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use super::Name;
use super::values::{count, duration, size};

pub const PRIMARY: &str = "primary";

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Store {
    /// Three outlast the loss of one, and five the loss of two.
    #[serde(deserialize_with = "three_or_five")]
    pub voters: u32,
    /// How long a voter may be silent before a spare takes its seat.
    #[serde(deserialize_with = "duration")]
    pub replace_after: Duration,
    /// With less free space than this on any voter, new data is refused.
    #[serde(deserialize_with = "size::<_, 0, { u64::MAX }>")]
    pub min_free: usize,
    /// Kept behind the state. A replica that has missed more gets a snapshot.
    #[serde(deserialize_with = "count::<_, 1, 10_000_000>")]
    pub log_entries: u32,
    /// How long a request waits for its role to have a leader.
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
    /// A vacant role goes to the highest. A member that is not named has 0.
    pub priorities: BTreeMap<Name, i32>,
    /// Each is a program and its arguments, and no shell reads them.
    pub on_promote: Vec<String>,
    pub on_demote: Vec<String>,
    pub run: Vec<String>,
    /// For each command, for `run` to stop, and for the old leader's requests to end.
    #[serde(deserialize_with = "duration")]
    pub timeout: Duration,
    pub gates: Gates,
    /// Where commands run: beside the config file.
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

/// What a role's standbys take in and let out. The leader's gates are always open.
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

/// `input` can be enabled only along with a choice of `output`.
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
    /// What was not chosen stays as in `before`.
    pub fn over(self, before: Gates) -> Result<Gates, &'static str> {
        let Self { input, output } = self;
        if input == Some(Gate::Enabled) && output.is_none() {
            return Err(
                "copies would double the app's side effects; with `input` enabled, set `output` to \"drop\" or \"enabled\"",
            );
        }
        Ok(Gates { input: input.unwrap_or(before.input), output: output.unwrap_or(before.output) })
    }
}
