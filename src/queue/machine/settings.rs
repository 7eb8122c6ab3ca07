//! A queue's settings in their stored form.

use serde::{Deserialize, Serialize};

use crate::config::{Name, PRIMARY};
use crate::resilience::Backoff;
use crate::units::Span;

pub const MAX_BATCH_EVENTS: usize = 1000;
/// The most bytes in one batch, whether it is published or delivered.
pub const MAX_BATCH_BYTES: usize = 4 << 20;

/// A queue's settings as they are stored. [`QueueSettings`](crate::queue::QueueSettings) documents each field.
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

/// With `Key`, each key's events go to the key's owner, in order. With `Serial`, all events go to a role's leader,
/// in one order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Key,
    Serial,
}

/// With `Hold`, the events behind a dead letter wait for it. With `Skip`, they are delivered without it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnDeadLetter {
    Hold,
    Skip,
}

impl Settings {
    /// Returns the name of the first immutable setting that differs in `other`.
    pub fn conflict_with(&self, other: &Self) -> Option<&'static str> {
        let differences = [
            ("order", self.order != other.order),
            ("role", self.leader_role() != other.leader_role()),
            ("actor", self.actor != other.actor),
            ("conflate", self.conflate != other.conflate),
        ];
        differences.into_iter().find_map(|(field, differs)| differs.then_some(field))
    }

    /// The most events of one FIFO that a consumer keeps in its window.
    pub fn fifo_limit(&self) -> usize {
        if self.is_serial() { usize::MAX } else { (2 * self.batch_size as usize).max(128) }
    }

    pub fn is_serial(&self) -> bool {
        self.order == Order::Serial
    }

    /// The role whose leader gets the events, or `None` if the queue is not serial.
    pub fn leader_role(&self) -> Option<&str> {
        self.is_serial().then(|| self.role.as_ref().map_or(PRIMARY, Name::as_str))
    }

    /// The key of the FIFO that holds this key's events. Each key has its own FIFO, except in a serial queue, whose
    /// only FIFO has the empty key.
    pub fn fifo_of<'a>(&self, key: &'a str) -> &'a str {
        if self.is_serial() { "" } else { key }
    }

    pub fn backoff(&self) -> Backoff {
        Backoff { initial_delay: self.initial_delay, max_delay: self.max_delay }
    }
}
