//! What a queue is declared with.

use serde::{Deserialize, Serialize};

use crate::config::{Name, PRIMARY};
use crate::resilience::Backoff;
use crate::units::Span;

pub const MAX_BATCH_EVENTS: usize = 1000;
/// For publishing and for delivery.
pub const MAX_BATCH_SIZE: usize = 4 << 20;

/// A queue's settings as they are stored. [`QueueSettings`](crate::queue::QueueSettings) says what each means.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub path: String,
    pub order: Order,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<Name>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub actor: Option<Name>,
    pub start_paused: bool,
    pub resume_on_start: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ready_path: Option<String>,
    pub batch_size: u32,
    pub batch_wait: Span,
    pub concurrency: u32,
    pub timeout: Span,
    pub max_attempts: u32,
    pub initial_delay: Span,
    pub max_delay: Span,
    pub on_dead_letter: OnDeadLetter,
    pub max_bytes: u64,
    pub id_window: Span,
    pub conflate: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ttl: Option<Span>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retain: Option<Span>,
}

/// `key`: each key's events in order, to its owner. `serial`: all in order, to a role's leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Key,
    Serial,
}

/// Whether the events behind a dead letter wait for it, or go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnDeadLetter {
    Hold,
    Skip,
}

impl Settings {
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
