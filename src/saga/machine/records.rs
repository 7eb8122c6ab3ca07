//! The rows of a saga. One that waits is only rows, and takes no node's memory.

use std::io;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::commands::Alarm;
use super::plan::Plan;
use super::progress::{Next, Progress, State, Task};
use crate::json::Verbatim;
use crate::store::{ApplyContext, Hex, Rows, RowsMut, Table, cancel_timer, notify, set_timer};
use crate::units::{Moment, Span};

pub const PLANS: Table<Plan> = Table::new("saga/plan/");
pub const SAGAS: Table<Saga> = Table::new("saga/progress/");
/// By nonce and step.
const OUTPUTS: Table<Verbatim> = Table::new("saga/output/");
/// By state and id.
pub const BY_STATE: Table<()> = Table::new("saga/state/");
/// One row: how many are in each state.
pub const COUNTS: Table<[u64; 5]> = Table::new("saga/counts");
/// By time and id: those that any node may claim.
pub const READY: Table<()> = Table::new("saga/ready/");
/// One row, which is written whenever one becomes ready.
pub const BELL: Table<()> = Table::new("saga/bell");
/// By [`Claimant`] and id.
pub const CLAIMS: Table<()> = Table::new("saga/claim/");

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Saga {
    pub id: String,
    /// Makes its idempotency keys unlike those of any other saga, even one with this id.
    pub nonce: String,
    pub progress: Progress,
    pub place: RunState,
    /// Counts the tasks handed out, so that a report is recorded once.
    pub turn: u64,
    /// By a restore, until `resume`.
    pub is_paused: bool,
    pub started: Moment,
    pub finished: Option<Moment>,
    pub deadline_at: Option<u64>,
    pub retain: Span,
    pub trace: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    Nowhere,
    /// That node may be making this call.
    Claimed(Claimant, Task),
    /// Since this log time.
    Ready(u64),
    /// Until this log time.
    Asleep(u64),
}

/// A session, and a number that lets it ask again for the claims that it may have been given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claimant {
    pub session: u64,
    pub token: u64,
}

/// A call that a node is to make now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub task: Task,
    pub turn: u64,
}

impl Claimant {
    pub fn claims(self) -> Table<()> {
        CLAIMS.below(format_args!("{}/{}", Hex(self.session), Hex(self.token)))
    }
}

impl Saga {
    pub fn outputs(&self) -> Table<Verbatim> {
        OUTPUTS.below(&self.nonce)
    }

    /// By step.
    pub fn all_outputs(&self, rows: &dyn Rows) -> io::Result<Vec<Option<Verbatim>>> {
        (0..self.progress.steps.len()).map(|step| self.outputs().get(rows, step)).collect()
    }

    pub fn assignment(&self, to: Claimant) -> Option<Assignment> {
        match self.place {
            RunState::Claimed(claimant, task) if claimant == to => Some(Assignment { task, turn: self.turn }),
            _ => None,
        }
    }

    /// Moves on to the next call, which is not made before `not_before`. It goes to `claimant` if it is due.
    pub fn go_on(&mut self, plan: &Plan, now: u64, not_before: u64, claimant: Option<Claimant>) {
        self.place = match (self.progress.advance(plan), claimant) {
            (Next::Nothing, _) => RunState::Nowhere,
            _ if self.is_paused => RunState::Nowhere,
            (Next::Call(_, due), _) if due.max(not_before) > now => RunState::Asleep(due.max(not_before)),
            (Next::Call(task, _), Some(claimant)) => RunState::Claimed(claimant, task),
            (Next::Call(..), None) => RunState::Ready(now),
        };
        self.turn += 1;
    }

    /// Writes it, and brings every index and timer up to date. `before` is how it was last saved.
    pub fn save(
        &mut self,
        rows: &mut dyn RowsMut,
        stamp: ApplyContext,
        before: Option<(State, RunState)>,
    ) -> io::Result<()> {
        let (id, state) = (&self.id, self.progress.state);
        let (old_state, old_place) = before.unzip();
        let listing = |place| match place {
            RunState::Claimed(claimant, _) => Some(claimant.claims().key(id)),
            RunState::Ready(since) => Some(READY.key(format_args!("{}/{id}", Hex(since)))),
            _ => None,
        };
        let (old_listing, new_listing) = (old_place.and_then(listing), listing(self.place));
        if old_listing != new_listing {
            old_listing.into_iter().for_each(|key| rows.write(key, None));
            new_listing.into_iter().for_each(|key| rows.write(key, Some(Default::default())));
        }
        if let Some(RunState::Asleep(until)) = old_place {
            cancel_timer::<Alarm>(rows, until, Alarm::Wake(id.clone()));
        }
        match self.place {
            RunState::Asleep(until) => Alarm::Wake(id.clone()).set(rows, until),
            RunState::Ready(_) => BELL.put(rows, "", &()),
            _ => {}
        }
        if old_state != Some(state) {
            relist(rows, id, old_state, Some(state))?;
            if let Some(deadline) = self.deadline_at.take_if(|_| state != State::Running) {
                cancel_timer::<Alarm>(rows, deadline, Alarm::Deadline(id.clone()));
            }
            if state.is_finished() {
                self.finished = Some(Moment(stamp.wall));
                Alarm::Forget(id.clone()).set(rows, stamp.now + self.retain.0);
            }
            if state == State::Stuck {
                let error = self.progress.steps.iter().find_map(|step| step.compensation.errors.last());
                notify(rows, "saga_stuck", &json!({ "id": id, "error": error }))?;
            }
        }
        SAGAS.put(rows, id, self);
        Ok(())
    }

    pub fn remove(&self, rows: &mut dyn RowsMut) -> io::Result<()> {
        (0..self.progress.steps.len()).for_each(|step| self.outputs().remove(rows, step));
        SAGAS.remove(rows, &self.id);
        PLANS.remove(rows, &self.id);
        relist(rows, &self.id, Some(self.progress.state), None)
    }
}

impl Alarm {
    pub fn set(self, rows: &mut dyn RowsMut, at: u64) {
        set_timer(rows, at, &self, &self);
    }
}

fn relist(rows: &mut dyn RowsMut, id: &str, from: Option<State>, to: Option<State>) -> io::Result<()> {
    let mut counts = COUNTS.get(rows, "")?.unwrap_or_default();
    if let Some(from) = from {
        BY_STATE.remove(rows, format_args!("{from}/{id}"));
        counts[from as usize] -= 1;
    }
    if let Some(to) = to {
        BY_STATE.put(rows, format_args!("{to}/{id}"), &());
        counts[to as usize] += 1;
    }
    COUNTS.put(rows, "", &counts);
    Ok(())
}
