//! The config file's tables for riding out failures, with their defaults.

use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::values::{count, duration, number, some_duration};

/// When and how often a request is tried again.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// The first included.
    #[serde(deserialize_with = "count::<_, 1, 100>")]
    pub max_attempts: u32,
    /// Retry `n` waits up to `min(max_delay, initial_delay × multiplier^(n-1))`.
    #[serde(deserialize_with = "duration")]
    pub initial_delay: Duration,
    #[serde(deserialize_with = "number::<_, 1, 100>")]
    pub multiplier: f64,
    #[serde(deserialize_with = "duration")]
    pub max_delay: Duration,
    pub jitter: Jitter,
    /// Until a reply begins. Time spent on the request's body does not count.
    #[serde(deserialize_with = "some_duration")]
    attempt_timeout: Option<Duration>,
    #[serde(deserialize_with = "some_duration")]
    deadline: Option<Duration>,
    pub retry_on: Vec<FailureKind>,
    #[serde(deserialize_with = "error_statuses")]
    pub retry_statuses: Vec<u16>,
    /// A reply that asks for a longer wait is passed to the caller instead.
    #[serde(deserialize_with = "duration")]
    pub max_retry_after: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Jitter {
    /// Anywhere from no wait to the whole delay, so that callers who failed together retry apart.
    Full,
    None,
}

/// The ways in which an attempt can end with no reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    NotSent,
    ConnectionLost,
    Timeout,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            max_attempts: 3,
            initial_delay: Duration::from_millis(50),
            multiplier: 2.0,
            max_delay: Duration::from_secs(1),
            jitter: Jitter::Full,
            attempt_timeout: None,
            deadline: None,
            retry_on: vec![FailureKind::NotSent, FailureKind::ConnectionLost, FailureKind::Timeout],
            retry_statuses: vec![502, 503, 504],
            max_retry_after: Duration::from_secs(5),
        }
    }
}

impl Policy {
    /// One attempt, for a caller that makes its own retries.
    pub fn once(timeout: Duration) -> Self {
        Self { max_attempts: 1, attempt_timeout: Some(timeout), deadline: Some(timeout), ..Self::default() }
    }

    /// `usual` is the caller's choice for a policy that sets none.
    pub fn attempt_timeout(&self, usual: Duration) -> Duration {
        self.attempt_timeout.unwrap_or(usual)
    }

    /// For all attempts and waits together. Unless it is set, it leaves room for one whole attempt.
    pub fn deadline(&self, usual: Duration) -> Duration {
        self.deadline.unwrap_or(self.attempt_timeout(usual).max(usual))
    }
}

fn error_statuses<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<u16>, D::Error> {
    let statuses = Vec::<u16>::deserialize(input)?;
    match statuses.iter().find(|status| !(400..600).contains(*status)) {
        Some(status) => Err(D::Error::custom(format!("{status} is not an error status; use 400 to 599"))),
        None => Ok(statuses),
    }
}

/// Caps retries at `ratio × requests + per_second`, over the last ten seconds.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RetryBudget {
    #[serde(deserialize_with = "number::<_, 0, 100>")]
    pub ratio: f64,
    #[serde(deserialize_with = "count::<_, 0, 1_000_000>")]
    pub per_second: u32,
}

impl Default for RetryBudget {
    fn default() -> Self {
        Self { ratio: 0.2, per_second: 1 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Breaker {
    /// In a row, to open it.
    #[serde(deserialize_with = "count::<_, 1, 1_000_000>")]
    pub failures: u32,
    /// Also how long a probe may hold its place.
    #[serde(deserialize_with = "duration")]
    pub open_for: Duration,
    /// Admitted when half-open. All must succeed to close it.
    #[serde(deserialize_with = "count::<_, 1, 1000>")]
    pub probes: u32,
}

impl Default for Breaker {
    fn default() -> Self {
        Self { failures: 5, open_for: Duration::from_secs(2), probes: 1 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Overload {
    /// Requests to one upstream whose replies have not begun. As many again may wait for a place.
    #[serde(deserialize_with = "count::<_, 1, 1_000_000>")]
    pub max_in_flight: u32,
    #[serde(deserialize_with = "duration")]
    pub max_wait: Duration,
}

impl Default for Overload {
    fn default() -> Self {
        Self { max_in_flight: 1024, max_wait: Duration::from_millis(100) }
    }
}

/// Each flap adds 1 to a member's score, which halves every `half_life`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Damping {
    pub enabled: bool,
    #[serde(deserialize_with = "duration")]
    pub half_life: Duration,
    /// The score at which a member is damped. It returns at a third of this.
    #[serde(deserialize_with = "number::<_, 1, 1000>")]
    pub limit: f64,
    #[serde(deserialize_with = "duration")]
    pub max_duration: Duration,
    /// Of the members with an app, rounded down.
    #[serde(deserialize_with = "number::<_, 0, 1>")]
    pub max_share: f64,
}

impl Default for Damping {
    fn default() -> Self {
        Self {
            enabled: true,
            half_life: Duration::from_secs(60),
            limit: 3.0,
            max_duration: Duration::from_secs(600),
            max_share: 0.34,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Shutdown {
    /// How long a node serves on after it fails readiness. A load balancer must notice within this.
    #[serde(deserialize_with = "duration")]
    pub grace: Duration,
    /// How long requests then have to finish.
    #[serde(deserialize_with = "duration")]
    pub timeout: Duration,
}

impl Default for Shutdown {
    /// Together below the 30 s after which Kubernetes kills a pod.
    fn default() -> Self {
        Self { grace: Duration::from_secs(5), timeout: Duration::from_secs(20) }
    }
}
