//! How far a saga has got, and what it does next. It knows no rows and no nodes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::plan::{Plan, Side};
use crate::json::Verbatim;
use crate::units::Span;

const KEPT_ERRORS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::VariantArray)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    Running,
    Completed,
    Compensating,
    Compensated,
    Stuck,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Progress {
    pub state: State,
    /// Why it is being compensated.
    pub reason: Option<String>,
    pub steps: Vec<StepProgress>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StepProgress {
    pub action: Tries,
    pub compensation: Tries,
    /// Set by an attempt that may have been acted on: the log time at which its timeout has passed.
    pub in_doubt_until: Option<u64>,
}

/// The attempts of one call.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tries {
    pub end: Option<End>,
    pub attempts: u32,
    /// Those that count against the policy. `resume` clears it.
    pub charged: u32,
    /// Failures and waits in a row, for the backoff.
    pub setbacks: u32,
    pub errors: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum End {
    Succeeded,
    Failed,
    /// By an operator.
    Skipped,
}

/// One call of one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    pub step: usize,
    pub side: Side,
}

/// What came of one attempt.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Report {
    Succeeded(Verbatim),
    /// A business failure: the app did nothing, and will not.
    Refused(String),
    /// It succeeded, but its output cannot be kept.
    Unusable(String),
    /// It may have been acted on.
    Failed {
        error: String,
        elapsed: Span,
        retry_after: Span,
    },
    NotSent(String),
    /// Ringway held it back, as an open breaker does. That uses no attempt.
    HeldBack(String),
    /// Its node's session closed, before or after the call.
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Not before this log time.
    Call(Task, u64),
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

    /// Does nothing unless the saga is running.
    pub fn turn_back(&mut self, reason: String) {
        if self.state == State::Running {
            (self.state, self.reason) = (State::Compensating, Some(reason));
        }
    }

    /// Returns how long to wait before the next call. `chance` is for the jitter.
    pub fn record(&mut self, plan: &Plan, task: Task, report: &Report, now: u64, chance: f64) -> Duration {
        let (step, progress) = (&plan.steps[task.step], &mut self.steps[task.step]);
        let ((max_attempts, backoff), was_running) = (step.policy(task.side), self.state == State::Running);
        let doubt = match report {
            Report::Failed { elapsed, .. } => Some(step.timeout.0.saturating_sub(elapsed.0)),
            Report::Lost => Some(step.timeout.0),
            Report::Unusable(_) => Some(0),
            _ => None,
        };
        if task.side == Side::Action {
            progress.in_doubt_until = progress.in_doubt_until.max(doubt.map(|left| now + left));
        }
        let tries = if task.side == Side::Action { &mut progress.action } else { &mut progress.compensation };
        let (error, is_charged, is_final) = match report {
            Report::Succeeded(_) => {
                (tries.attempts, tries.end) = (tries.attempts + 1, Some(End::Succeeded));
                return Duration::ZERO;
            }
            Report::Lost => {
                tries.note("the node that was running this call lost its session");
                return Duration::ZERO;
            }
            Report::Refused(error) | Report::Unusable(error) => (error, true, true),
            Report::Failed { error, .. } | Report::NotSent(error) => (error, true, false),
            Report::HeldBack(error) => (error, false, false),
        };
        tries.note(error);
        tries.setbacks += 1;
        tries.attempts += u32::from(is_charged);
        tries.charged += u32::from(is_charged);
        if is_final || tries.charged >= max_attempts {
            tries.end = Some(End::Failed);
            match task.side {
                Side::Action => self.turn_back(format!("the step {:?} failed: {error}", step.name)),
                Side::Compensation => self.state = State::Stuck,
            }
            return Duration::ZERO;
        }
        let asked = if let Report::Failed { retry_after, .. } = report {
            retry_after.duration()
        } else {
            Duration::ZERO
        };
        // An action of a saga that has turned back is not tried again.
        if task.side == Side::Action && !was_running {
            Duration::ZERO
        } else {
            backoff.after(tries.setbacks, chance).max(asked)
        }
    }

    /// Finds the next call, or finishes the saga. No call may be in flight.
    pub fn advance(&mut self, plan: &Plan) -> Next {
        let (next, end) = match self.state {
            State::Running => {
                let step = self.steps.iter().position(|step| step.action.end.is_none());
                (step.map(|step| Next::Call(Task { step, side: Side::Action }, 0)), State::Completed)
            }
            State::Compensating => {
                let is_owed = |step: &usize| {
                    let StepProgress { action, compensation, in_doubt_until } = &self.steps[*step];
                    let may_have_acted = action.end == Some(End::Succeeded) || in_doubt_until.is_some();
                    may_have_acted && plan.steps[*step].compensation.is_some() && compensation.end.is_none()
                };
                let call = |step| {
                    Next::Call(
                        Task { step, side: Side::Compensation },
                        self.steps[step].in_doubt_until.unwrap_or(0),
                    )
                };
                ((0..self.steps.len()).rev().find(is_owed).map(call), State::Compensated)
            }
            _ => return Next::Nothing,
        };
        next.unwrap_or_else(|| {
            self.state = end;
            Next::Nothing
        })
    }

    /// After a restore: any step that was still to run may have run since the backup was taken.
    pub fn doubt_the_rest(&mut self, now: u64) {
        for step in
            self.steps.iter_mut().filter(|step| step.action.end.is_none() && self.state == State::Running)
        {
            step.in_doubt_until = step.in_doubt_until.max(Some(now));
        }
    }

    /// Gives a stuck saga's compensation all its attempts again, or passes over it.
    pub fn resume(&mut self, skips: bool) {
        for tries in self
            .steps
            .iter_mut()
            .map(|step| &mut step.compensation)
            .filter(|tries| tries.end == Some(End::Failed))
        {
            (tries.end, tries.charged, tries.setbacks) = (skips.then_some(End::Skipped), 0, 0);
            self.state = State::Compensating;
        }
    }
}

impl Tries {
    fn note(&mut self, error: &str) {
        if self.errors.last().is_none_or(|last| last != error) {
            self.errors.drain(..self.errors.len().saturating_sub(KEPT_ERRORS - 1));
            self.errors.push(error.into());
        }
    }
}
