//! The config file's tables for retries, breakers, overload, flap damping and shutdown, with their defaults.

use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::values::{count, duration, number, some_duration};

/// A retry policy: when and how often a request is tried again.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// The most attempts, including the first attempt.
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
    /// How long one attempt waits for the reply to begin. Time spent sending the request's body does not count.
    #[serde(deserialize_with = "some_duration")]
    attempt_timeout: Option<Duration>,
    /// The time limit for all attempts and waits together.
    #[serde(deserialize_with = "some_duration")]
    deadline: Option<Duration>,
    pub retry_on: Vec<FailureKind>,
    #[serde(deserialize_with = "error_statuses")]
    pub retry_statuses: Vec<u16>,
    /// The longest `Retry-After` that is honoured. A reply that asks for a longer wait is passed to the caller
    /// instead.
    #[serde(deserialize_with = "duration")]
    pub max_retry_after: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Jitter {
    /// Wait for a random time between zero and the whole delay, so that callers that failed together retry at
    /// different times.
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
    /// A policy with a single attempt, for a caller that makes its own retries.
    pub fn once(timeout: Duration) -> Self {
        Self { max_attempts: 1, attempt_timeout: Some(timeout), deadline: Some(timeout), ..Self::default() }
    }

    /// The time limit for one attempt, or `default` if the policy sets no limit.
    pub fn attempt_timeout(&self, default: Duration) -> Duration {
        self.attempt_timeout.unwrap_or(default)
    }

    /// The time limit for all attempts and waits together. If the policy sets no deadline, the limit is the longer
    /// of `default` and one attempt's timeout.
    pub fn deadline(&self, default: Duration) -> Duration {
        self.deadline.unwrap_or(self.attempt_timeout(default).max(default))
    }
}

fn error_statuses<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<u16>, D::Error> {
    let statuses = Vec::<u16>::deserialize(input)?;
    match statuses.iter().find(|status| !(400..600).contains(*status)) {
        Some(status) => Err(D::Error::custom(format!("{status} is not an error status; use 400 to 599"))),
        None => Ok(statuses),
    }
}

/// Limits the retries in the last ten seconds to `ratio × requests + 10 × per_second`, where `requests` counts the
/// requests in those ten seconds. With the defaults, 1,000 requests allow 210 retries.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RetryBudget {
    /// The retries that each request earns. A value below 1 is rounded down to 1/2, 1/3, 1/4 and so on, and a value
    /// below 0.001 counts as 0. A value above 1 is rounded down to a whole number.
    #[serde(deserialize_with = "number::<_, 0, 100>")]
    pub ratio: f64,
    /// The average retries per second that are allowed however few requests there are. All ten seconds' worth may
    /// be used at once.
    #[serde(deserialize_with = "count::<_, 0, 1_000_000>")]
    pub per_second: u32,
}

impl Default for RetryBudget {
    fn default() -> Self {
        Self { ratio: 0.2, per_second: 1 }
    }
}

/// The settings of a circuit breaker.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Breaker {
    /// The number of failures in a row that opens the breaker.
    #[serde(deserialize_with = "count::<_, 1, 1_000_000>")]
    pub failures: u32,
    /// How long the breaker stays open before it becomes half-open. If a probe takes longer than this, the breaker
    /// admits another probe.
    #[serde(deserialize_with = "duration")]
    pub open_for: Duration,
    /// The number of requests that a half-open breaker admits. The breaker closes if they all succeed.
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
    /// The most requests to one upstream whose replies have not begun. The same number may wait for their turn.
    #[serde(deserialize_with = "count::<_, 1, 1_000_000>")]
    pub max_in_flight: u32,
    /// How long a request waits for its turn before it is refused.
    #[serde(deserialize_with = "duration")]
    pub max_wait: Duration,
}

impl Default for Overload {
    fn default() -> Self {
        Self { max_in_flight: 1024, max_wait: Duration::from_millis(100) }
    }
}

/// The settings of flap damping. Each flap adds 1 to a member's score, which halves every `half_life`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Damping {
    pub enabled: bool,
    #[serde(deserialize_with = "duration")]
    pub half_life: Duration,
    /// The score at which a member is damped. The member is released when its score falls below a third of the
    /// limit.
    #[serde(deserialize_with = "number::<_, 1, 1000>")]
    pub limit: f64,
    /// The longest time for which a member stays damped, whatever its score.
    #[serde(deserialize_with = "duration")]
    pub max_duration: Duration,
    /// The largest fraction of the members with an app that may be damped at once. The resulting count is rounded
    /// down.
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
    /// How long a stopping node keeps serving after its readiness check starts to fail. The load balancer must
    /// notice the failure within this time.
    #[serde(deserialize_with = "duration")]
    pub grace: Duration,
    /// How long open requests have to finish after the grace period.
    #[serde(deserialize_with = "duration")]
    pub timeout: Duration,
}

impl Default for Shutdown {
    /// The two times add up to less than the 30 s after which Kubernetes kills a pod.
    fn default() -> Self {
        Self { grace: Duration::from_secs(5), timeout: Duration::from_secs(20) }
    }
}
