//! A queue's settings as users write them.

use http::uri::PathAndQuery;
use serde::Deserialize;
use utoipa::ToSchema;

use crate::config::Name;
use crate::path::parse_path;
use crate::problem::{Code, Problem};
use crate::queue::machine::settings::{self as stored, MAX_BATCH_EVENTS, Settings};
use crate::units::{Span, byte_count, check_range};

/// A queue's settings. A setting that you leave out takes its default.
#[derive(Clone, Debug, PartialEq, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"path": "/internal/receipts"}))]
pub struct QueueSettings {
    /// The app's path to which batches are posted. It must lie under `/internal`, or under a route in the config.
    pub path: String,
    #[serde(default)]
    pub order: Order,
    /// The role whose leader gets a serial queue's events. `primary` by default.
    #[serde(default)]
    #[schema(value_type = String, required = false)]
    pub role: Option<Name>,
    /// Makes the queue a durable mailbox of this actor. Each batch then has one key, and runs as one turn of the
    /// actor.
    #[serde(default)]
    #[schema(value_type = String, required = false)]
    pub actor: Option<Name>,
    /// Creates the queue paused. This setting has no effect on a queue that already exists.
    #[serde(default)]
    pub start_paused: bool,
    /// With `false`, delivery to a node is held each time the node starts, until you call `resume?node=`.
    #[serde(default = "yes")]
    pub resume_on_start: bool,
    /// A node delivers nothing until its app answers 200 at this path.
    #[serde(default)]
    #[schema(nullable = false)]
    pub ready_path: Option<String>,
    /// The most events in one batch. 100 by default.
    #[serde(default = "count::<100>")]
    #[schema(minimum = 1, maximum = 1000)]
    pub batch_size: u32,
    /// How long a batch waits to fill. 2 ms by default.
    #[serde(default = "milliseconds::<2>")]
    pub batch_wait: Span,
    /// The most batches in flight on each node. 8 by default. A serial queue has only one batch in flight.
    #[serde(default = "count::<8>")]
    #[schema(minimum = 1, maximum = 256)]
    pub concurrency: u32,
    /// How long the app has to answer a batch. 30 s by default.
    #[serde(default = "milliseconds::<30_000>")]
    pub timeout: Span,
    /// How many failures make an event a dead letter. A failure counts if the app names the event in `failed`, or
    /// if the app acknowledges another batch between two failures of this event alone. 10 by default.
    #[serde(default = "count::<10>")]
    #[schema(minimum = 1, maximum = 1_000_000)]
    pub max_attempts: u32,
    /// The wait after a first failure. 100 ms by default.
    #[serde(default = "milliseconds::<100>")]
    pub initial_delay: Span,
    /// The longest wait after a failure. The wait doubles until it reaches this value. 5 s by default.
    #[serde(default = "milliseconds::<5000>")]
    pub max_delay: Span,
    #[serde(default)]
    pub on_dead_letter: OnDeadLetter,
    /// The most bytes that the queue may hold, including dead letters, retained events and remembered ids. 4 GiB by
    /// default. The size may also be a string, such as `"1GiB"`.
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
    #[serde(default)]
    #[schema(value_type = Span, required = false)]
    pub ttl: Option<Span>,
    /// Keeps delivered events this long, for `replay`.
    #[serde(default)]
    #[schema(value_type = Span, required = false)]
    pub retain: Option<Span>,
}

/// With `key`, each key's events go to the key's owner, in order. With `serial`, all events go to a role's leader,
/// in one order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = QueueOrder)]
pub enum Order {
    #[default]
    Key,
    Serial,
}

/// With `hold`, the events behind a dead letter wait for it. With `skip`, they are delivered without it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnDeadLetter {
    #[default]
    Hold,
    Skip,
}

impl From<QueueSettings> for Settings {
    fn from(from: QueueSettings) -> Self {
        Self {
            path: from.path,
            order: from.order.into(),
            role: from.role,
            actor: from.actor,
            start_paused: from.start_paused,
            resume_on_start: from.resume_on_start,
            ready_path: from.ready_path,
            batch_size: from.batch_size,
            batch_wait: from.batch_wait,
            concurrency: from.concurrency,
            timeout: from.timeout,
            max_attempts: from.max_attempts,
            initial_delay: from.initial_delay,
            max_delay: from.max_delay,
            on_dead_letter: from.on_dead_letter.into(),
            max_bytes: from.max_bytes,
            id_window: from.id_window,
            conflate: from.conflate,
            ttl: from.ttl,
            retain: from.retain,
        }
    }
}

impl From<Order> for stored::Order {
    fn from(from: Order) -> Self {
        match from {
            Order::Key => Self::Key,
            Order::Serial => Self::Serial,
        }
    }
}

impl From<OnDeadLetter> for stored::OnDeadLetter {
    fn from(from: OnDeadLetter) -> Self {
        match from {
            OnDeadLetter::Hold => Self::Hold,
            OnDeadLetter::Skip => Self::Skip,
        }
    }
}

impl Settings {
    /// Checks that each setting is in range, and that the settings agree with each other and with the routes.
    ///
    /// `actor_and_role` returns the actor or role of the route that matches a path.
    pub fn check(
        &self,
        actor_and_role: impl Fn(&PathAndQuery) -> Result<(Option<Name>, Option<String>), Problem>,
    ) -> Result<(), Problem> {
        let hour = Span::seconds(3600);
        check_range("batch_size", self.batch_size as usize, 1, MAX_BATCH_EVENTS)?;
        check_range("batch_wait", self.batch_wait, Span(0), hour)?;
        check_range("concurrency", self.concurrency, 1, 256)?;
        check_range("timeout", self.timeout, Span(1), hour)?;
        check_range("max_attempts", self.max_attempts, 1, 1_000_000)?;
        check_range("max_bytes", self.max_bytes, 1024, 1 << 50)?;
        check_range("ttl", self.ttl.unwrap_or(hour), Span(1), Span::MAX)?;
        check_range("retain", self.retain.unwrap_or(hour), Span(1), Span::MAX)?;
        self.backoff().check()?;
        self.ready_path.as_deref().map(|path| parse_path("ready_path", path)).transpose()?;
        let fault = match actor_and_role(&parse_path("path", &self.path)?)? {
            _ if self.is_serial() && self.actor.is_some() => "a serial queue takes no `actor`".into(),
            _ if !self.is_serial() && self.role.is_some() => "`role` needs `\"order\": \"serial\"`".into(),
            (Some(actor), _) if self.actor.as_ref() != Some(&actor) => {
                format!("`path` is under a route of the actor {actor}, so set `\"actor\": \"{actor}\"`")
            }
            (_, Some(role)) if self.leader_role() != Some(&role) => {
                format!(
                    "`path` is under a leader route, so set `\"order\": \"serial\", \"role\": \"{role}\"`"
                )
            }
            _ => return Ok(()),
        };
        Err(Code::BadRequest.because(fault))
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
