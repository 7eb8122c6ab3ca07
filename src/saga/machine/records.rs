//! The rows that store a saga. A saga that is waiting exists only as rows, and has no task on any node.

use std::io;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::commands::SagaTimer;
use super::plan::Plan;
use super::progress::{Next, Progress, State, Task};
use crate::json::RawJson;
use crate::store::{ApplyContext, Hex, Rows, RowsMut, Table, cancel_timer, notify, set_timer};
use crate::units::{Span, Timestamp};

/// Each saga's plan, keyed by id. The plan has its own row so that it is not rewritten after every call.
pub const PLANS: Table<Plan> = Table::new("saga/plan/");
/// The part of each saga that changes, keyed by id.
pub const SAGAS: Table<Saga> = Table::new("saga/progress/");
/// The output of each action that has succeeded, keyed by the saga's nonce and the step's index.
const OUTPUTS: Table<RawJson> = Table::new("saga/output/");
/// An index of all sagas, keyed by state and id.
pub const BY_STATE: Table<()> = Table::new("saga/state/");
/// A single row with the number of sagas in each state, indexed by [`State`].
pub const COUNTS: Table<[u64; 5]> = Table::new("saga/counts");
/// An index of the sagas that any node may claim, keyed by the log time at which they became ready and by id.
pub const READY: Table<()> = Table::new("saga/ready/");
/// A single row that is written whenever a saga becomes ready, to wake the nodes that are long-polling for work.
pub const READY_SIGNAL: Table<()> = Table::new("saga/bell");
/// An index of the claimed sagas, keyed by [`Claimant`] and id.
pub const CLAIMS: Table<()> = Table::new("saga/claim/");

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Saga {
    pub id: String,
    /// A random string in each of the saga's idempotency keys. The nonce makes those keys differ from the keys of
    /// every other saga, including an expired saga with the same id.
    pub nonce: String,
    pub progress: Progress,
    /// Whether a node is running the saga, or what the saga is waiting for.
    pub place: RunState,
    /// A counter that rises each time the saga is scheduled. A result names the value under which its call was
    /// assigned, so the result is recorded only once. The counter has nothing to do with an actor's turns.
    pub turn: u64,
    /// Whether a restore has paused the saga. A paused saga makes no call until an operator resumes it.
    pub is_paused: bool,
    pub started: Timestamp,
    pub finished: Option<Timestamp>,
    /// The log time at which the deadline's timer fires. The field is `None` while no such timer is set.
    pub deadline_at: Option<u64>,
    /// How long the saga is kept after it finishes.
    pub retain: Span,
    /// The `traceparent` of the request that started the saga. Every call carries this header.
    pub trace: Option<String>,
}

/// Where a saga is in the cycle of waiting, being claimed and making a call.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    /// No call is scheduled, because the saga is finished, stuck or paused.
    Nowhere,
    /// This claimant holds the saga, and may be making this call.
    Claimed(Claimant, Task),
    /// The saga has been waiting since this log time for a node to claim it.
    Ready(u64),
    /// The saga's next call is not due until this log time.
    Asleep(u64),
}

/// The holder of a claim on a saga.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claimant {
    pub session: u64,
    /// A random number that identifies one request for claims. A node that missed the reply repeats the request with
    /// the same token, and learns which sagas it was granted.
    pub token: u64,
}

/// A call that a node must make now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub task: Task,
    /// The value of [`Saga::turn`] when the call was assigned.
    pub turn: u64,
}

impl Claimant {
    /// Returns the part of [`CLAIMS`] that lists this claimant's sagas by id.
    pub fn claims(self) -> Table<()> {
        CLAIMS.below(format_args!("{}/{}", Hex(self.session), Hex(self.token)))
    }
}

impl Saga {
    pub fn outputs(&self) -> Table<RawJson> {
        OUTPUTS.below(&self.nonce)
    }

    /// Returns the output of each step's action, indexed by step.
    pub fn all_outputs(&self, rows: &dyn Rows) -> io::Result<Vec<Option<RawJson>>> {
        (0..self.progress.steps.len()).map(|step| self.outputs().get(rows, step)).collect()
    }

    /// Returns the call that is assigned to the claimant `to`, if that claimant holds the saga.
    pub fn assignment(&self, to: Claimant) -> Option<Assignment> {
        match self.place {
            RunState::Claimed(claimant, task) if claimant == to => Some(Assignment { task, turn: self.turn }),
            _ => None,
        }
    }

    /// Schedules the next call, no earlier than the log time `not_before`. A call that is already due is assigned to
    /// `claimant`, or is offered to all nodes if there is no claimant.
    pub fn schedule_next(&mut self, plan: &Plan, now: u64, not_before: u64, claimant: Option<Claimant>) {
        self.place = match (self.progress.advance(plan), claimant) {
            (Next::Nothing, _) => RunState::Nowhere,
            _ if self.is_paused => RunState::Nowhere,
            (Next::Call(_, due), _) if due.max(not_before) > now => RunState::Asleep(due.max(not_before)),
            (Next::Call(task, _), Some(claimant)) => RunState::Claimed(claimant, task),
            (Next::Call(..), None) => RunState::Ready(now),
        };
        self.turn += 1;
    }

    /// Writes the saga, and brings every index and timer up to date. `before` holds the states with which the saga
    /// was last saved, and is `None` for a new saga.
    pub fn save(
        &mut self,
        rows: &mut dyn RowsMut,
        context: ApplyContext,
        before: Option<(State, RunState)>,
    ) -> io::Result<()> {
        let id = &self.id;
        let state = self.progress.state;
        let (old_state, old_run_state) = before.unzip();
        let index_key = |place| match place {
            RunState::Claimed(claimant, _) => Some(claimant.claims().key(id)),
            RunState::Ready(since) => Some(READY.key(format_args!("{}/{id}", Hex(since)))),
            _ => None,
        };
        let old_index_key = old_run_state.and_then(index_key);
        let new_index_key = index_key(self.place);
        if old_index_key != new_index_key {
            old_index_key.into_iter().for_each(|key| rows.write(key, None));
            new_index_key.into_iter().for_each(|key| rows.write(key, Some(Default::default())));
        }
        if let Some(RunState::Asleep(until)) = old_run_state {
            cancel_timer::<SagaTimer>(rows, until, SagaTimer::Wake(id.clone()));
        }
        match self.place {
            RunState::Asleep(until) => SagaTimer::Wake(id.clone()).set(rows, until),
            RunState::Ready(_) => READY_SIGNAL.put(rows, "", &()),
            _ => {}
        }
        if old_state != Some(state) {
            update_state_index(rows, id, old_state, Some(state))?;
            if let Some(deadline) = self.deadline_at.take_if(|_| state != State::Running) {
                cancel_timer::<SagaTimer>(rows, deadline, SagaTimer::Deadline(id.clone()));
            }
            if state.is_finished() {
                self.finished = Some(Timestamp(context.wall));
                SagaTimer::Forget(id.clone()).set(rows, context.now + self.retain.0);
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
        update_state_index(rows, &self.id, Some(self.progress.state), None)
    }
}

impl SagaTimer {
    /// Sets the timer to fire at the log time `at`.
    pub fn set(self, rows: &mut dyn RowsMut, at: u64) {
        set_timer(rows, at, &self, &self);
    }
}

/// Moves a saga between states in [`BY_STATE`] and [`COUNTS`]. `from` is `None` for a new saga, and `to` is `None`
/// for a deleted saga.
fn update_state_index(
    rows: &mut dyn RowsMut,
    id: &str,
    from: Option<State>,
    to: Option<State>,
) -> io::Result<()> {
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
