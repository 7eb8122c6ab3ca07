//! Decides whether to retry a request, and after what delay. The caller does the waiting.

use std::time::{Duration, UNIX_EPOCH};

use http::HeaderMap;
use http::header::RETRY_AFTER;
use tower::retry::budget::{Budget as _, TpsBudget};

use crate::config::{FailureKind, Jitter, Policy, RetryBudget};
use crate::runtime::{Instant, since_epoch};

/// How an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttemptOutcome {
    Answered { status: u16, retry_after: Option<Duration> },
    Failed(FailureKind),
}

impl AttemptOutcome {
    pub fn answered(status: u16, headers: &HeaderMap) -> Self {
        let wait = |text: &str| {
            if text.bytes().all(|byte| byte.is_ascii_digit()) && !text.is_empty() {
                return Some(Duration::from_secs(text.parse().unwrap_or(u64::MAX)));
            }
            Some(
                httpdate::parse_http_date(text)
                    .ok()?
                    .duration_since(UNIX_EPOCH + since_epoch())
                    .unwrap_or_default(),
            )
        };
        Self::Answered {
            status,
            retry_after: headers.get(RETRY_AFTER).and_then(|value| wait(value.to_str().ok()?)),
        }
    }

    /// Returns the delay that the reply's `Retry-After` asked for, or zero.
    pub fn retry_after(self) -> Duration {
        if let Self::Answered { retry_after: Some(asked), .. } = self { asked } else { Duration::ZERO }
    }
}

/// Tracks one request's attempts against its retry policy.
pub struct Retries<'a> {
    policy: &'a Policy,
    is_repeatable: bool,
    attempt_timeout: Duration,
    deadline: Instant,
    attempts: u32,
}

impl<'a> Retries<'a> {
    /// `is_repeatable` means that repeating the request is harmless. `default_timeout` applies if the policy sets
    /// none.
    pub fn new(policy: &'a Policy, is_repeatable: bool, default_timeout: Duration, now: Instant) -> Self {
        let attempt_timeout = policy.attempt_timeout(default_timeout);
        let deadline = now + policy.deadline(default_timeout);
        Self { policy, is_repeatable, attempt_timeout, deadline, attempts: 1 }
    }

    /// How long an attempt that starts now may take.
    pub fn time_limit(&self, now: Instant) -> Duration {
        self.attempt_timeout.min(self.deadline.saturating_duration_since(now))
    }

    /// Whether the policy retries this outcome, and a retry is safe.
    pub fn allows(&self, ending: AttemptOutcome) -> bool {
        match ending {
            AttemptOutcome::Answered { status, .. } => {
                self.is_repeatable && self.policy.retry_statuses.contains(&status)
            }
            AttemptOutcome::Failed(kind) => {
                (self.is_repeatable || kind == FailureKind::NotSent) && self.policy.retry_on.contains(&kind)
            }
        }
    }

    /// Returns the delay before the next attempt, or `None` if there will be no retry. `chance` is a random number
    /// from 0 to 1, for jitter.
    pub fn next_delay(&mut self, ending: AttemptOutcome, now: Instant, chance: f64) -> Option<Duration> {
        let policy = self.policy;
        let asked = ending.retry_after();
        if !self.allows(ending) || self.attempts >= policy.max_attempts || asked > policy.max_retry_after {
            return None;
        }
        let share = if policy.jitter == Jitter::Full { chance } else { 1.0 };
        let delay = backoff(policy.initial_delay..policy.max_delay, policy.multiplier, self.attempts)
            .mul_f64(share)
            .max(asked);
        self.attempts += 1;
        (now + delay < self.deadline).then_some(delay)
    }
}

/// Returns the delay after `failures` failures in a row, before jitter.
pub(super) fn backoff(delays: std::ops::Range<Duration>, multiplier: f64, failures: u32) -> Duration {
    let grown = delays.start.as_secs_f64() * multiplier.powf(f64::from(failures.saturating_sub(1)));
    Duration::from_secs_f64(grown.min(delays.end.as_secs_f64()))
}

/// Limits retries to a share of all requests, so that retries cannot multiply the load on a failing upstream.
pub struct Budget(TpsBudget);

impl Budget {
    pub fn new(settings: RetryBudget) -> Self {
        // tower truncates `1 / ratio`, which would allow more retries than configured. Round it up instead.
        let ratio = match settings.ratio {
            ..0.001 => 0.0,
            ratio @ ..=1.0 => 1.0 / ((1.0 / ratio - 1e-9).ceil() + 0.5),
            ratio => ratio.floor(),
        } as f32;
        Self(TpsBudget::new(Duration::from_secs(10), settings.per_second, ratio))
    }

    pub fn note_request(&self) {
        self.0.deposit();
    }

    /// Withdraws one retry from the budget. Returns false if the budget is spent.
    pub fn take_retry(&self) -> bool {
        self.0.withdraw()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUSY: AttemptOutcome = AttemptOutcome::Answered { status: 503, retry_after: None };

    fn policy(text: &str) -> Policy {
        toml::from_str(text).unwrap()
    }

    /// Returns the delays, in milliseconds, for a request whose attempts all end at once with `ending`.
    fn delays(policy: &Policy, is_repeatable: bool, ending: AttemptOutcome, chance: f64) -> Vec<u128> {
        let mut now = Instant::now();
        let mut retries = Retries::new(policy, is_repeatable, Duration::from_secs(60), now);
        let next = || retries.next_delay(ending, now, chance).inspect(|delay| now += *delay);
        std::iter::from_fn(next).map(|delay| delay.as_millis()).collect()
    }

    #[test]
    fn delays_grow_up_to_the_longest_and_jitter_shortens_them() {
        let growing = "max_attempts = 5\ninitial_delay = '100ms'\nmultiplier = 3\nmax_delay = '1s'\n";
        assert_eq!(delays(&policy(growing), true, BUSY, 0.5), [50, 150, 450, 500]);
        assert_eq!(
            delays(&policy(&format!("{growing}jitter = 'none'")), true, BUSY, 0.5),
            [100, 300, 900, 1000]
        );
    }

    #[test]
    fn only_what_was_not_sent_is_retried_for_a_request_that_is_not_repeatable() {
        let policy = Policy::default();
        for ending in [
            BUSY,
            AttemptOutcome::Failed(FailureKind::ConnectionLost),
            AttemptOutcome::Failed(FailureKind::Timeout),
        ] {
            assert_eq!(
                (delays(&policy, false, ending, 1.0).len(), delays(&policy, true, ending, 1.0).len()),
                (0, 2)
            );
        }
        assert_eq!(delays(&policy, false, AttemptOutcome::Failed(FailureKind::NotSent), 1.0).len(), 2);
    }

    #[test]
    fn the_policy_chooses_what_is_retried() {
        let policy = policy("retry_on = ['timeout']\nretry_statuses = [429]");
        let is_retried = |ending| !delays(&policy, true, ending, 1.0).is_empty();
        assert!(
            is_retried(AttemptOutcome::Failed(FailureKind::Timeout))
                && is_retried(AttemptOutcome::answered(429, &HeaderMap::new()))
        );
        assert!(!is_retried(AttemptOutcome::Failed(FailureKind::NotSent)) && !is_retried(BUSY));
    }

    #[test]
    fn the_budget_never_allows_more_than_its_ratio() {
        for (ratio, retries) in [(0.0, 0), (0.2, 20), (0.35, 33), (0.6, 50), (1.0, 100), (2.0, 200)] {
            let budget = Budget::new(RetryBudget { ratio, per_second: 0 });
            (0..100).for_each(|_| budget.note_request());
            assert_eq!((0..1000).filter(|_| budget.take_retry()).count(), retries, "at {ratio}");
        }
    }

    #[test]
    fn nothing_runs_past_the_deadline() {
        let policy =
            policy("max_attempts = 100\nmultiplier = 1\nattempt_timeout = '100ms'\ndeadline = '120ms'");
        let now = Instant::now();
        assert_eq!(delays(&policy, true, BUSY, 1.0), [50, 50]);
        let retries = Retries::new(&policy, true, Duration::from_secs(60), now);
        assert_eq!(
            [0, 90].map(|ms| retries.time_limit(now + Duration::from_millis(ms)).as_millis()),
            [100, 30]
        );
    }

    #[test]
    fn retry_after_is_waited_out_or_left_to_the_caller() {
        let asking = |value: &str| {
            let ending =
                AttemptOutcome::answered(503, &HeaderMap::from_iter([(RETRY_AFTER, value.parse().unwrap())]));
            delays(&Policy::default(), true, ending, 1.0)
        };
        assert_eq!(asking("2"), [2000, 2000]);
        for too_long in ["6", "99999999999999999999999", "Fri, 01 Jan 2100 00:00:00 GMT"] {
            assert_eq!(asking(too_long), [], "{too_long}");
        }
        for no_wait in ["soon", "-1", "Thu, 01 Jan 2015 00:00:00 GMT"] {
            assert_eq!(asking(no_wait), [50, 100], "{no_wait}");
        }
    }
}
