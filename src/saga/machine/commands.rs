//! The commands that change a saga.
//!
//! A node claims a call in the store before making the call. The store therefore knows every call that a dead node
//! may have sent.

use std::io;

use serde::{Deserialize, Serialize};

use super::plan::{Plan, Side};
use super::progress::{AttemptResult, Progress, State};
use super::records::{Assignment, BY_STATE, CLAIMS, Claimant, PLANS, READY, RunState, SAGAS, Saga};
use crate::problem::{Code, Problem};
use crate::session;
use crate::store::{
    ApplyContext, ApplyError, Command, CommandResult, Hex, Rows, RowsMut, cancel_timer, refusable,
};
use crate::units::{Span, Timestamp};

/// Loads a saga, runs `change` on it, and saves the result. The saga is not saved if `change` refuses.
pub fn edit<T>(
    rows: &mut dyn RowsMut,
    context: ApplyContext,
    id: &str,
    change: impl FnOnce(&mut Saga, &Plan, &mut dyn RowsMut) -> Result<T, ApplyError>,
) -> io::Result<CommandResult<T>> {
    refusable(|| {
        let (mut saga, plan) = SAGAS.get(rows, id)?.zip(PLANS.get(rows, id)?).ok_or_else(unknown)?;
        let before = (saga.progress.state, saga.place);
        let reply = change(&mut saga, &plan, rows)?;
        saga.save(rows, context, Some(before))?;
        Ok(reply)
    })
}

/// The error for a saga id that the store does not hold.
pub fn unknown() -> Problem {
    Code::NotFound.because("there is no such saga; it was never started, or has finished and expired")
}

/// Returns the claimant if its session is still open.
fn if_open(rows: &dyn Rows, claimant: Option<Claimant>) -> io::Result<Option<Claimant>> {
    let Some(claimant) = claimant else { return Ok(None) };
    Ok(session::is_open(rows, claimant.session)?.then_some(claimant))
}

/// Stores a new saga. Repeating the command with the same id and plan changes nothing. The fields are those of
/// [`Saga`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub id: String,
    pub nonce: String,
    pub plan: Plan,
    pub retain: Span,
    pub trace: Option<String>,
    /// The node that offers to run the saga at once. With `None`, the saga waits for any node to claim it.
    pub claimant: Option<Claimant>,
}

impl Command for Start {
    const NAME: &'static str = "start_saga";
    /// The new saga, or `None` if the saga was already started with the same plan.
    type Reply = CommandResult<Option<Saga>>;

    fn adds_data(&self) -> bool {
        true
    }

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<Self::Reply> {
        let Self { id, nonce, plan, retain, trace, claimant } = self;
        match PLANS.get(rows, &id)? {
            Some(earlier) if earlier == plan => return Ok(Ok(None)),
            Some(_) => {
                return Ok(Err(Code::Conflict.because(
                    "a saga with this id was started with another body; in an `input`, even white space counts",
                )));
            }
            None => PLANS.put(rows, &id, &plan),
        }
        let mut saga = Saga {
            id,
            nonce,
            progress: Progress::new(&plan),
            place: RunState::Nowhere,
            turn: 0,
            is_paused: false,
            started: Timestamp(context.wall),
            finished: None,
            deadline_at: None,
            retain,
            trace,
        };
        saga.start_deadline(&plan, rows, context.now);
        saga.schedule_next(&plan, context.now, 0, if_open(rows, claimant)?);
        saga.save(rows, context, None)?;
        Ok(Ok(Some(saga)))
    }
}

/// Claims ready sagas until the claimant holds `count` of them. Repeating the command is therefore harmless.
#[derive(Debug, Serialize, Deserialize)]
pub struct Claim {
    pub claimant: Claimant,
    pub count: usize,
}

impl Command for Claim {
    const NAME: &'static str = "claim_sagas";
    /// The ids of all the sagas that the claimant now holds.
    type Reply = Vec<String>;

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<Vec<String>> {
        let Some(claimant) = if_open(rows, Some(self.claimant))? else { return Ok(Vec::new()) };
        let held = claimant.claims().keys(rows, "", usize::MAX)?.len();
        for key in READY.keys(rows, "", self.count.saturating_sub(held))? {
            let claim = |saga: &mut Saga, plan: &Plan, _: &mut dyn RowsMut| {
                saga.schedule_next(plan, context.now, 0, Some(claimant));
                Ok(())
            };
            let _ = edit(rows, context, Hex::split(&key)?.1, claim)?;
        }
        claimant.claims().keys(rows, "", usize::MAX)
    }
}

/// Records the result of an attempt, and schedules the saga's next call. The command changes nothing unless the
/// claimant still holds the assignment, so a result that is sent twice counts once.
#[derive(Debug, Serialize, Deserialize)]
pub struct RecordAttempt {
    pub id: String,
    pub claimant: Claimant,
    /// The [`Assignment::turn`] that the result belongs to. `None` matches any assignment that the claimant holds.
    pub turn: Option<u64>,
    pub report: AttemptResult,
    /// A random number from 0 to 1, which sets the backoff's jitter. The node draws the number because `apply` must
    /// be deterministic.
    pub chance: f64,
    /// Whether the node offers to make the next call too. A node that is stopping does not.
    pub goes_on: bool,
}

impl Command for RecordAttempt {
    const NAME: &'static str = "record_saga";
    /// The call that the claimant must make next, if there is one.
    type Reply = Option<Assignment>;

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<Self::Reply> {
        let record = |saga: &mut Saga, plan: &Plan, rows: &mut dyn RowsMut| {
            let current = saga
                .assignment(self.claimant)
                .filter(|current| self.turn.is_none_or(|turn| turn == current.turn));
            if let Some(Assignment { task, .. }) = current {
                if let (AttemptResult::Succeeded(output), Side::Action) = (&self.report, task.side) {
                    saga.outputs().put(rows, task.step, output);
                }
                let wait =
                    Span::from(saga.progress.record(plan, task, &self.report, context.now, self.chance));
                let not_before = context.now + wait.0;
                let next_claimant = if_open(rows, self.goes_on.then_some(self.claimant))?;
                saga.schedule_next(plan, context.now, not_before, next_claimant);
            }
            Ok(saga.assignment(self.claimant))
        };
        Ok(edit(rows, context, &self.id, record)?.ok().flatten())
    }
}

/// Returns commands that take back the claims of closed sessions, up to 200 for each session.
pub fn orphaned_claims(rows: &dyn Rows) -> io::Result<Vec<RecordAttempt>> {
    let mut orphaned_claims = Vec::new();
    for session in session::closed_holders(rows, &CLAIMS)? {
        for key in CLAIMS.below::<()>(Hex(session)).keys(rows, "", 200)? {
            let (token, id) = Hex::split(&key)?;
            let claimant = Claimant { session, token };
            orphaned_claims.push(RecordAttempt {
                id: id.into(),
                claimant,
                turn: None,
                report: AttemptResult::Lost,
                chance: 0.0,
                goes_on: false,
            });
        }
    }
    Ok(orphaned_claims)
}

/// Pauses every saga that has calls left to make, because those calls may have been made after the backup was taken.
pub fn after_restore(rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<()> {
    for state in [State::Running, State::Compensating] {
        for id in BY_STATE.below::<()>(state).keys(rows, "", usize::MAX)? {
            let _ = edit(rows, context, &id, |saga, plan, rows| {
                if let RunState::Claimed(_, task) = saga.place {
                    saga.progress.record(plan, task, &AttemptResult::Lost, context.now, 0.0);
                }
                saga.progress.mark_remaining_in_doubt(context.now);
                if let Some(deadline) = saga.deadline_at.take() {
                    cancel_timer::<SagaTimer>(rows, deadline, SagaTimer::Deadline(id.clone()));
                }
                saga.is_paused = true;
                saga.schedule_next(plan, context.now, 0, None);
                Ok(())
            })?;
        }
    }
    Ok(())
}

/// An operator's request to change a saga.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OperatorCommand {
    /// Starts to compensate the saga with this id.
    Cancel(String),
    /// Resumes a paused or stuck saga. A stuck compensation is retried, or is skipped if `skips` is set.
    Resume { id: String, skips: bool },
}

impl Command for OperatorCommand {
    const NAME: &'static str = "order_saga";
    type Reply = CommandResult<()>;

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<Self::Reply> {
        match self {
            Self::Cancel(id) => edit(rows, context, &id, |saga, plan, _| {
                if saga.progress.state == State::Completed {
                    return Err(Code::Conflict
                        .because("the saga has completed, and cannot be cancelled")
                        .into());
                }
                saga.begin_compensation(plan, context.now, "it was cancelled");
                Ok(())
            }),
            Self::Resume { id, skips } => edit(rows, context, &id, |saga, plan, rows| {
                let state = saga.progress.state;
                if state != State::Stuck && (skips || !saga.is_paused) {
                    return Err(Code::Conflict.because(format!("the saga is {state}, and not stuck")).into());
                }
                saga.is_paused = false;
                saga.start_deadline(plan, rows, context.now);
                saga.progress.resume(skips);
                saga.schedule_next(plan, context.now, 0, None);
                Ok(())
            }),
        }
    }
}

/// The command that runs when one of a saga's timers fires. Each variant holds the saga's id. The `Display` form is
/// the timer's id.
#[derive(Debug, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum SagaTimer {
    /// Fires when the saga's next call is due.
    #[strum(to_string = "wake/{0}")]
    Wake(String),
    /// Fires when a running saga reaches its plan's `deadline`.
    #[strum(to_string = "deadline/{0}")]
    Deadline(String),
    /// Fires when a finished saga has been kept for its `retain` time, and deletes the saga.
    #[strum(to_string = "forget/{0}")]
    Forget(String),
}

impl Command for SagaTimer {
    const NAME: &'static str = "saga_alarm";
    type Reply = ();

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<()> {
        let id = match &self {
            Self::Forget(id) => return SAGAS.get(rows, id)?.map_or(Ok(()), |saga| saga.remove(rows)),
            Self::Wake(id) | Self::Deadline(id) => id,
        };
        let fire = |saga: &mut Saga, plan: &Plan, _: &mut dyn RowsMut| {
            match self {
                Self::Wake(_) => saga.schedule_next(plan, context.now, 0, None),
                _ => saga.begin_compensation(plan, context.now, "it passed its deadline"),
            }
            Ok(())
        };
        edit(rows, context, id, fire).map(drop)
    }
}

impl Saga {
    /// Sets the deadline's timer, if the plan has a deadline and the saga is running.
    fn start_deadline(&mut self, plan: &Plan, rows: &mut dyn RowsMut, now: u64) {
        if let Some(deadline) = plan.deadline.filter(|_| self.progress.state == State::Running) {
            let deadline_at = now + deadline.0;
            self.deadline_at = Some(deadline_at);
            SagaTimer::Deadline(self.id.clone()).set(rows, deadline_at);
        }
    }

    /// Starts to compensate a running saga. If a call is in flight, compensation begins once that call's result is
    /// recorded.
    fn begin_compensation(&mut self, plan: &Plan, now: u64, reason: &str) {
        if self.progress.state == State::Running {
            self.progress.begin_compensation(reason.into());
            if !matches!(self.place, RunState::Claimed(..)) {
                self.schedule_next(plan, now, 0, None);
            }
        }
    }
}
