//! What a queue is declared with.

use http::uri::PathAndQuery;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::config::{Name, PRIMARY};
use crate::path::parse_path;
use crate::problem::{Code, Problem};
use crate::resilience::Backoff;
use crate::units::{Span, byte_count, check_range};

pub const MAX_BATCH_EVENTS: usize = 1000;
/// For publishing and for delivery.
pub const MAX_BATCH_SIZE: usize = 4 << 20;

/// What is left out takes its default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = QueueSettings, example = json!({"path": "/internal/receipts"}))]
pub struct Settings {
    /// Where batches are posted. It must lie under `/internal`, or under a route that the config names.
    pub path: String,
    #[serde(default)]
    pub order: Order,
    /// Whose leader gets a serial queue's events. Without one, `primary`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = String, required = false)]
    pub role: Option<Name>,
    /// Each batch then has one key, and takes a turn in that actor's mailbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = String, required = false)]
    pub actor: Option<Name>,
    /// Creates the queue paused. It does nothing to a queue that exists.
    #[serde(default)]
    pub start_paused: bool,
    /// With `false`, each start of a node holds deliveries to it, until `resume?node=`.
    #[serde(default = "yes")]
    pub resume_on_start: bool,
    /// A node delivers nothing until its app answers 200 here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub ready_path: Option<String>,
    /// The most events in a delivery. 100 by default.
    #[serde(default = "count::<100>")]
    #[schema(minimum = 1, maximum = 1000)]
    pub batch_size: u32,
    /// How long a batch waits to fill. 2 ms by default.
    #[serde(default = "milliseconds::<2>")]
    pub batch_wait: Span,
    /// The most batches in flight on each node. 8 by default; a serial queue has one.
    #[serde(default = "count::<8>")]
    #[schema(minimum = 1, maximum = 256)]
    pub concurrency: u32,
    /// How long the app may take over a batch. 30 s by default.
    #[serde(default = "milliseconds::<30_000>")]
    pub timeout: Span,
    /// Attempts that a bad event is charged before it is a dead letter. 10 by default.
    #[serde(default = "count::<10>")]
    #[schema(minimum = 1, maximum = 1_000_000)]
    pub max_attempts: u32,
    /// The wait after a first failure. 100 ms by default.
    #[serde(default = "milliseconds::<100>")]
    pub initial_delay: Span,
    /// The wait doubles up to this. 5 s by default.
    #[serde(default = "milliseconds::<5000>")]
    pub max_delay: Span,
    #[serde(default)]
    pub on_dead_letter: OnDeadLetter,
    /// What the queue may hold, with its dead letters and what it retains. 4 GiB by default. It may also be
    /// given as a string, such as `"1GiB"`.
    #[serde(default = "four_gibibytes", deserialize_with = "byte_count")]
    #[schema(minimum = 1024)]
    pub max_bytes: u64,
    /// How long an event's `id` is remembered. 10 minutes by default.
    #[serde(default = "milliseconds::<600_000>")]
    pub id_window: Span,
    /// Keeps only the newest waiting event of each key.
    #[serde(default)]
    pub conflate: bool,
    /// Drops an event that has waited this long.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Span, required = false)]
    pub ttl: Option<Span>,
    /// Keeps delivered events this long, for `replay`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Span, required = false)]
    pub retain: Option<Span>,
}

/// `key`: each key's events in order, to its owner. `serial`: all in order, to a role's leader.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = QueueOrder)]
pub enum Order {
    #[default]
    Key,
    Serial,
}

/// Whether the events behind a dead letter wait for it, or go on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnDeadLetter {
    #[default]
    Hold,
    Skip,
}

impl Settings {
    /// `actor_and_role` gives the actor or role that the config puts in front of a path.
    pub fn check(
        &self,
        actor_and_role: impl Fn(&PathAndQuery) -> Result<(Option<Name>, Option<String>), Problem>,
    ) -> Result<(), Problem> {
        let (hour, years) = (Span::seconds(3600), Span::MAX);
        check_range("batch_size", self.batch_size as usize, 1, MAX_BATCH_EVENTS)?;
        check_range("batch_wait", self.batch_wait, Span(0), hour)?;
        check_range("concurrency", self.concurrency, 1, 256)?;
        check_range("timeout", self.timeout, Span(1), hour)?;
        check_range("max_attempts", self.max_attempts, 1, 1_000_000)?;
        check_range("max_bytes", self.max_bytes, 1024, 1 << 50)?;
        check_range("ttl", self.ttl.unwrap_or(hour), Span(1), years)?;
        check_range("retain", self.retain.unwrap_or(hour), Span(1), years)?;
        self.backoff().check()?;
        self.ready_path.as_deref().map(|path| parse_path("ready_path", path)).transpose()?;
        let fault = match actor_and_role(&parse_path("path", &self.path)?)? {
            _ if self.is_serial() && self.actor.is_some() => "a serial queue takes no `actor`".into(),
            _ if !self.is_serial() && self.role.is_some() => "`role` needs `\"order\": \"serial\"`".into(),
            (Some(actor), _) if self.actor.as_ref() != Some(&actor) => {
                format!("`path` is under a route of the actor {actor}, so set `\"actor\": \"{actor}\"`")
            }
            (_, Some(role)) if self.leader_of() != Some(&role) => {
                format!(
                    "`path` is under a leader route, so set `\"order\": \"serial\", \"role\": \"{role}\"`"
                )
            }
            _ => return Ok(()),
        };
        Err(Code::BadRequest.because(fault))
    }

    /// The first of the settings that cannot change which differs.
    pub fn conflict_with(&self, other: &Self) -> Option<&'static str> {
        let differences = [
            ("order", self.order != other.order),
            ("role", self.leader_of() != other.leader_of()),
            ("actor", self.actor != other.actor),
            ("conflate", self.conflate != other.conflate),
        ];
        differences.into_iter().find_map(|(field, differs)| differs.then_some(field))
    }

    /// How many of a line's events a node keeps in view.
    pub fn line_limit(&self) -> usize {
        if self.is_serial() { usize::MAX } else { (2 * self.batch_size as usize).max(128) }
    }

    pub fn is_serial(&self) -> bool {
        self.order == Order::Serial
    }

    /// For a serial queue.
    pub fn leader_of(&self) -> Option<&str> {
        self.is_serial().then(|| self.role.as_ref().map_or(PRIMARY, Name::as_str))
    }

    /// Events are in order within a line. A serial queue is one line, and otherwise each key is.
    pub fn line_of<'a>(&self, key: &'a str) -> &'a str {
        if self.is_serial() { "" } else { key }
    }

    pub fn backoff(&self) -> Backoff {
        Backoff { initial_delay: self.initial_delay, max_delay: self.max_delay }
    }
}

fn yes() -> bool {
    true
}

fn count<const N: u32>() -> u32 {
    N
}

fn milliseconds<const N: u64>() -> Span {
    Span(N)
}

fn four_gibibytes() -> u64 {
    4 << 30
}
