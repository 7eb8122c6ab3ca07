//! What changes a saga.
//!
//! A call is claimed in the store before it is made. So whatever a dead node may have sent is known.

use std::io;

use serde::{Deserialize, Serialize};

use super::plan::{Plan, Side};
use super::progress::{Progress, Report, State};
use super::records::{Assignment, BY_STATE, CLAIMS, Claimant, PLANS, READY, RunState, SAGAS, Saga};
use crate::problem::{Code, Problem};
use crate::session;
use crate::store::{
    ApplyContext, ApplyError, Command, CommandResult, Hex, Rows, RowsMut, cancel_timer, refusable,
};
use crate::units::{Moment, Span};

/// Runs `change` on a saga and saves it, unless that refuses.
pub fn edit<T>(
    rows: &mut dyn RowsMut,
    stamp: ApplyContext,
    id: &str,
    change: impl FnOnce(&mut Saga, &Plan, &mut dyn RowsMut) -> Result<T, ApplyError>,
) -> io::Result<CommandResult<T>> {
    refusable(|| {
        let (mut saga, plan) = SAGAS.get(rows, id)?.zip(PLANS.get(rows, id)?).ok_or_else(unknown)?;
        let before = (saga.progress.state, saga.place);
        let reply = change(&mut saga, &plan, rows)?;
        saga.save(rows, stamp, Some(before))?;
        Ok(reply)
    })
}

pub fn unknown() -> Problem {
    Code::NotFound.because("there is no such saga; it was never started, or has finished and expired")
}

fn if_open(rows: &dyn Rows, claimant: Option<Claimant>) -> io::Result<Option<Claimant>> {
    let Some(claimant) = claimant else { return Ok(None) };
    Ok(session::is_open(rows, claimant.session)?.then_some(claimant))
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub id: String,
    pub nonce: String,
    pub plan: Plan,
    pub retain: Span,
    pub trace: Option<String>,
    /// The node that would run it at once.
    pub claimant: Option<Claimant>,
}

impl Command for Start {
    const NAME: &'static str = "start_saga";
    /// The saga, if it is new.
    type Reply = CommandResult<Option<Saga>>;

    fn adds_data(&self) -> bool {
        true
    }

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<Self::Reply> {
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
            started: Moment(stamp.wall),
            finished: None,
            deadline_at: None,
            retain,
            trace,
        };
        saga.start_deadline(&plan, rows, stamp.now);
        saga.go_on(&plan, stamp.now, 0, if_open(rows, claimant)?);
        saga.save(rows, stamp, None)?;
        Ok(Ok(Some(saga)))
    }
}

/// Claims ready sagas until the claimant has `count`, so it can be repeated.
#[derive(Debug, Serialize, Deserialize)]
pub struct Claim {
    pub claimant: Claimant,
    pub count: usize,
}

impl Command for Claim {
    const NAME: &'static str = "claim_sagas";
    /// The ids of all that it has.
    type Reply = Vec<String>;

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<Vec<String>> {
        let Some(claimant) = if_open(rows, Some(self.claimant))? else { return Ok(Vec::new()) };
        let held = claimant.claims().keys(rows, "", usize::MAX)?.len();
        for key in READY.keys(rows, "", self.count.saturating_sub(held))? {
            let claim = |saga: &mut Saga, plan: &Plan, _: &mut dyn RowsMut| {
                saga.go_on(plan, stamp.now, 0, Some(claimant));
                Ok(())
            };
            let _ = edit(rows, stamp, Hex::split(&key)?.1, claim)?;
        }
        claimant.claims().keys(rows, "", usize::MAX)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub claimant: Claimant,
    /// Of the assignment. `None` for whichever the claimant has.
    pub turn: Option<u64>,
    pub report: Report,
    /// From 0 to 1, for the jitter.
    pub chance: f64,
    /// Whether the node would make the next call too.
    pub goes_on: bool,
}

impl Command for Record {
    const NAME: &'static str = "record_saga";
    type Reply = Option<Assignment>;

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<Self::Reply> {
        let record = |saga: &mut Saga, plan: &Plan, rows: &mut dyn RowsMut| {
            let current = saga
                .assignment(self.claimant)
                .filter(|current| self.turn.is_none_or(|turn| turn == current.turn));
            if let Some(Assignment { task, .. }) = current {
                if let (Report::Succeeded(output), Side::Action) = (&self.report, task.side) {
                    saga.outputs().put(rows, task.step, output);
                }
                let wait = Span::from(saga.progress.record(plan, task, &self.report, stamp.now, self.chance));
                saga.go_on(
                    plan,
                    stamp.now,
                    stamp.now + wait.0,
                    if_open(rows, self.goes_on.then_some(self.claimant))?,
                );
            }
            Ok(saga.assignment(self.claimant))
        };
        Ok(edit(rows, stamp, &self.id, record)?.ok().flatten())
    }
}

/// Takes back some of the claims of the sessions that have closed.
pub fn orphans(rows: &dyn Rows) -> io::Result<Vec<Record>> {
    let mut orphans = Vec::new();
    for session in session::closed_holders(rows, &CLAIMS)? {
        for key in CLAIMS.below::<()>(Hex(session)).keys(rows, "", 200)? {
            let (token, id) = Hex::split(&key)?;
            let claimant = Claimant { session, token };
            orphans.push(Record {
                id: id.into(),
                claimant,
                turn: None,
                report: Report::Lost,
                chance: 0.0,
                goes_on: false,
            });
        }
    }
    Ok(orphans)
}

/// Pauses every saga that has calls to make, since it may have made them after the backup was taken.
pub fn after_restore(rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<()> {
    for state in [State::Running, State::Compensating] {
        for id in BY_STATE.below::<()>(state).keys(rows, "", usize::MAX)? {
            let _ = edit(rows, stamp, &id, |saga, plan, rows| {
                if let RunState::Claimed(_, task) = saga.place {
                    saga.progress.record(plan, task, &Report::Lost, stamp.now, 0.0);
                }
                saga.progress.doubt_the_rest(stamp.now);
                if let Some(deadline) = saga.deadline_at.take() {
                    cancel_timer::<Alarm>(rows, deadline, Alarm::Deadline(id.clone()));
                }
                saga.is_paused = true;
                saga.go_on(plan, stamp.now, 0, None);
                Ok(())
            })?;
        }
    }
    Ok(())
}

/// What an operator asks of a saga.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OperatorCommand {
    Cancel(String),
    Resume { id: String, skips: bool },
}

impl Command for OperatorCommand {
    const NAME: &'static str = "order_saga";
    type Reply = CommandResult<()>;

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<Self::Reply> {
        match self {
            Self::Cancel(id) => edit(rows, stamp, &id, |saga, plan, _| {
                if saga.progress.state == State::Completed {
                    return Err(Code::Conflict
                        .because("the saga has completed, and cannot be cancelled")
                        .into());
                }
                saga.turn_back(plan, stamp.now, "it was cancelled");
                Ok(())
            }),
            Self::Resume { id, skips } => edit(rows, stamp, &id, |saga, plan, rows| {
                let state = saga.progress.state;
                if state != State::Stuck && (skips || !saga.is_paused) {
                    return Err(Code::Conflict.because(format!("the saga is {state}, and not stuck")).into());
                }
                saga.is_paused = false;
                saga.start_deadline(plan, rows, stamp.now);
                saga.progress.resume(skips);
                saga.go_on(plan, stamp.now, 0, None);
                Ok(())
            }),
        }
    }
}

/// It is also the timer's id.
#[derive(Debug, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum Alarm {
    #[strum(to_string = "wake/{0}")]
    Wake(String),
    #[strum(to_string = "deadline/{0}")]
    Deadline(String),
    #[strum(to_string = "forget/{0}")]
    Forget(String),
}

impl Command for Alarm {
    const NAME: &'static str = "saga_alarm";
    type Reply = ();

    fn apply(self, rows: &mut dyn RowsMut, stamp: ApplyContext) -> io::Result<()> {
        let id = match &self {
            Self::Forget(id) => return SAGAS.get(rows, id)?.map_or(Ok(()), |saga| saga.remove(rows)),
            Self::Wake(id) | Self::Deadline(id) => id,
        };
        let ring = |saga: &mut Saga, plan: &Plan, _: &mut dyn RowsMut| {
            match self {
                Self::Wake(_) => saga.go_on(plan, stamp.now, 0, None),
                _ => saga.turn_back(plan, stamp.now, "it passed its deadline"),
            }
            Ok(())
        };
        edit(rows, stamp, id, ring).map(drop)
    }
}

impl Saga {
    fn start_deadline(&mut self, plan: &Plan, rows: &mut dyn RowsMut, now: u64) {
        if let Some(deadline) = plan.deadline.filter(|_| self.progress.state == State::Running) {
            Alarm::Deadline(self.id.clone()).set(rows, *self.deadline_at.insert(now + deadline.0));
        }
    }

    /// A call that is in flight ends first.
    fn turn_back(&mut self, plan: &Plan, now: u64, reason: &str) {
        if self.progress.state == State::Running {
            self.progress.turn_back(reason.into());
            if !matches!(self.place, RunState::Claimed(..)) {
                self.go_on(plan, now, 0, None);
            }
        }
    }
}
