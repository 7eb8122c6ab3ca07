//! The stored form of a saga's plan. A plan never changes once its saga has started.

use serde::{Deserialize, Serialize};

use crate::config::Name;
use crate::json::RawJson;
use crate::resilience::Backoff;
use crate::units::Span;

/// The stored form of [`SagaPlan`](crate::saga::SagaPlan), which documents the fields of this type and of the types
/// below.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub steps: Vec<Step>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Span>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub name: String,
    pub action: Call,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compensation: Option<Call>,
    pub input: RawJson,
    pub timeout: Span,
    #[serde(default, skip_serializing_if = "Retry::is_default")]
    pub retry: Retry,
    #[serde(default, skip_serializing_if = "Retry::is_default")]
    pub compensation_retry: Retry,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub path: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<Name>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Retry {
    pub max_attempts: Option<u32>,
    pub initial_delay: Option<Span>,
    pub max_delay: Option<Span>,
}

/// Selects one of a step's two calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Side {
    Action,
    Compensation,
}

impl Step {
    pub fn call(&self, side: Side) -> Option<&Call> {
        if side == Side::Action { Some(&self.action) } else { self.compensation.as_ref() }
    }

    /// Returns the call's maximum number of attempts and its backoff, with the defaults filled in.
    pub fn policy(&self, side: Side) -> (u32, Backoff) {
        let (retry, default_attempts) = match side {
            Side::Action => (self.retry, 10),
            Side::Compensation => (self.compensation_retry, 200),
        };
        // A default delay is adjusted to the delay that the user set, so that `initial_delay <= max_delay`.
        let initial_delay =
            retry.initial_delay.unwrap_or(Span(100).min(retry.max_delay.unwrap_or(Span::MAX)));
        let max_delay = retry.max_delay.unwrap_or(Span::seconds(30).max(initial_delay));
        (retry.max_attempts.unwrap_or(default_attempts), Backoff { initial_delay, max_delay })
    }
}

impl Retry {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}
