//! Tracks how far a saga has got, and decides which call comes next. This logic does not depend on rows or nodes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::plan::{Plan, Side};
use crate::json::RawJson;
use crate::units::Span;

const KEPT_ERRORS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::VariantArray)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    /// The saga is running its actions in order.
    Running,
    /// Every action has succeeded.
    Completed,
    /// The saga is running its compensations in reverse order.
    Compensating,
    /// Every compensation that was needed has succeeded or been skipped.
    Compensated,
    /// A compensation has failed for good, and the saga waits for an operator.
    Stuck,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Progress {
    pub state: State,
    /// The reason why compensation began.
    pub reason: Option<String>,
    /// One entry for each step of the plan, in the same order.
    pub steps: Vec<StepProgress>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StepProgress {
    pub action: Attempts,
    pub compensation: Attempts,
    /// The log time until which the app may still be working on the action. The field is set once an attempt has
    /// failed in such a way that the app may have acted on it. The step must then be compensated, but not before this
    /// time.
    pub in_doubt_until: Option<u64>,
}

/// The attempts of one call.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Attempts {
    /// The call's final outcome, or `None` while the call may still be attempted.
    pub end: Option<CallOutcome>,
    /// The total number of attempts. Attempts that were held back or lost are not counted.
    pub attempts: u32,
    /// The number of failed attempts that count towards `max_attempts`. Resuming a stuck saga resets this count.
    pub charged: u32,
    /// The number of consecutive attempts that failed or were held back. The backoff grows with this count.
    pub setbacks: u32,
    /// The latest errors, oldest first. An error that repeats in a row is kept once.
    pub errors: Vec<String>,
}

/// The final outcome of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallOutcome {
    Succeeded,
    /// The call failed in a way that is not retried, or used up its attempts.
    Failed,
    /// An operator skipped the compensation.
    Skipped,
}

/// One call of one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    /// The step's index in the plan.
    pub step: usize,
    pub side: Side,
}

/// The result of one attempt.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AttemptResult {
    /// The app answered 2xx. The value is the action's output, and is null for a compensation.
    Succeeded(RawJson),
    /// The app refused the call for a business reason. The app did nothing, and the call is not retried.
    Refused(String),
    /// The action succeeded, but its output is too large to keep. The step fails, and must be compensated.
    Unusable(String),
    /// The attempt failed, and the app may have acted on it.
    Failed {
        error: String,
        /// The time that the attempt took.
        elapsed: Span,
        /// The delay that the reply's `Retry-After` asked for, or zero.
        retry_after: Span,
    },
    /// The request never reached the app. The attempt counts towards `max_attempts`.
    NotSent(String),
    /// Ringway held the request back, for example because a breaker was open. No attempt is counted.
    HeldBack(String),
    /// The node lost its lease or its session, and may or may not have made the call. No attempt is counted.
    Lost,
}

/// What a saga does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// The saga makes this call, no earlier than this log time.
    Call(Task, u64),
    /// The saga is finished or stuck.
    Nothing,
}

impl State {
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Completed | Self::Compensated)
    }
}

impl Progress {
    pub fn new(plan: &Plan) -> Self {
        Self { state: State::Running, reason: None, steps: vec![StepProgress::default(); plan.steps.len()] }
    }

    /// Moves a running saga to `Compensating`. A saga in any other state is left unchanged.
    pub fn begin_compensation(&mut self, reason: String) {
        if self.state == State::Running {
            self.state = State::Compensating;
            self.reason = Some(reason);
        }
    }

    /// Records the result of an attempt, and returns the delay before the next call. `chance` is a random number from
    /// 0 to 1, which sets the jitter.
    pub fn record(
        &mut self,
        plan: &Plan,
        task: Task,
        report: &AttemptResult,
        now: u64,
        chance: f64,
    ) -> Duration {
        let step = &plan.steps[task.step];
        let progress = &mut self.steps[task.step];
        let (max_attempts, backoff) = step.policy(task.side);
        let was_running = self.state == State::Running;
        // If the app may have acted on the attempt, this is how much of the attempt's timeout is left.
        let timeout_left = match report {
            AttemptResult::Failed { elapsed, .. } => Some(step.timeout.0.saturating_sub(elapsed.0)),
            AttemptResult::Lost => Some(step.timeout.0),
            AttemptResult::Unusable(_) => Some(0),
            _ => None,
        };
        if task.side == Side::Action {
            progress.in_doubt_until = progress.in_doubt_until.max(timeout_left.map(|left| now + left));
        }
        let call = if task.side == Side::Action { &mut progress.action } else { &mut progress.compensation };
        let (error, is_charged, is_final) = match report {
            AttemptResult::Succeeded(_) => {
                call.attempts += 1;
                call.end = Some(CallOutcome::Succeeded);
                return Duration::ZERO;
            }
            AttemptResult::Lost => {
                call.record_error("the node that was running this call lost its session");
                return Duration::ZERO;
            }
            AttemptResult::Refused(error) | AttemptResult::Unusable(error) => (error, true, true),
            AttemptResult::Failed { error, .. } | AttemptResult::NotSent(error) => (error, true, false),
            AttemptResult::HeldBack(error) => (error, false, false),
        };
        call.record_error(error);
        call.setbacks += 1;
        call.attempts += u32::from(is_charged);
        call.charged += u32::from(is_charged);
        if is_final || call.charged >= max_attempts {
            call.end = Some(CallOutcome::Failed);
            match task.side {
                Side::Action => self.begin_compensation(format!("the step {:?} failed: {error}", step.name)),
                Side::Compensation => self.state = State::Stuck,
            }
            return Duration::ZERO;
        }
        let requested_delay = if let AttemptResult::Failed { retry_after, .. } = report {
            retry_after.duration()
        } else {
            Duration::ZERO
        };
        // Once compensation has begun, the action is not retried, so no backoff is needed.
        if task.side == Side::Action && !was_running {
            Duration::ZERO
        } else {
            backoff.after(call.setbacks, chance).max(requested_delay)
        }
    }

    /// Returns the next call, or marks the saga finished if no call is left. No call may be in flight.
    pub fn advance(&mut self, plan: &Plan) -> Next {
        let (next, end) = match self.state {
            State::Running => {
                let step = self.steps.iter().position(|step| step.action.end.is_none());
                (step.map(|step| Next::Call(Task { step, side: Side::Action }, 0)), State::Completed)
            }
            State::Compensating => {
                let needs_compensation = |step: &usize| {
                    let StepProgress { action, compensation, in_doubt_until } = &self.steps[*step];
                    let may_have_acted =
                        action.end == Some(CallOutcome::Succeeded) || in_doubt_until.is_some();
                    may_have_acted && plan.steps[*step].compensation.is_some() && compensation.end.is_none()
                };
                let call = |step| {
                    Next::Call(
                        Task { step, side: Side::Compensation },
                        self.steps[step].in_doubt_until.unwrap_or(0),
                    )
                };
                ((0..self.steps.len()).rev().find(needs_compensation).map(call), State::Compensated)
            }
            _ => return Next::Nothing,
        };
        next.unwrap_or_else(|| {
            self.state = end;
            Next::Nothing
        })
    }

    /// Marks every unfinished action of a running saga as in doubt. A restore needs this, because those actions may
    /// have run after the backup was taken.
    pub fn mark_remaining_in_doubt(&mut self, now: u64) {
        if self.state != State::Running {
            return;
        }
        for step in self.steps.iter_mut().filter(|step| step.action.end.is_none()) {
            step.in_doubt_until = step.in_doubt_until.max(Some(now));
        }
    }

    /// Resumes a stuck saga. The failed compensation gets all its attempts again, or is skipped if `skips` is set.
    pub fn resume(&mut self, skips: bool) {
        let compensations = self.steps.iter_mut().map(|step| &mut step.compensation);
        for call in compensations.filter(|call| call.end == Some(CallOutcome::Failed)) {
            call.end = skips.then_some(CallOutcome::Skipped);
            call.charged = 0;
            call.setbacks = 0;
            self.state = State::Compensating;
        }
    }
}

impl Attempts {
    fn record_error(&mut self, error: &str) {
        if self.errors.last().is_none_or(|last| last != error) {
            self.errors.drain(..self.errors.len().saturating_sub(KEPT_ERRORS - 1));
            self.errors.push(error.into());
        }
    }
}
