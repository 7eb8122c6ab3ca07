//! Queries that read sagas from the store, and the form in which users see a saga.

use std::io;

use serde::{Deserialize, Serialize};
use strum::VariantArray;
use utoipa::ToSchema;

use super::machine::plan::{Plan, Side, Step};
use super::machine::progress::{CallOutcome, State, StepProgress, Task};
use super::machine::records::{BY_STATE, COUNTS, PLANS, READY, READY_SIGNAL, RunState, SAGAS, Saga};
use super::types::SagaState;
use crate::json::RawJson;
use crate::store::{Machines, Query, Rows, decode};
use crate::telemetry::Series;
use crate::units::Timestamp;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Saga)]
pub struct SagaStatus {
    #[schema(example = "order-17")]
    pub id: String,
    pub state: SagaState,
    /// The reason why the saga is being compensated, or was compensated.
    #[schema(required)]
    pub reason: Option<String>,
    /// Whether the saga was restored from a backup and is waiting for `resume`.
    pub paused: bool,
    pub started: Timestamp,
    /// The time at which the saga became completed or compensated. The field is absent until then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Timestamp, required = false)]
    pub finished: Option<Timestamp>,
    pub steps: Vec<StepStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = SagaStepStatus)]
pub struct StepStatus {
    pub name: String,
    pub state: StepState,
    pub attempts: u32,
    /// The action's last five errors. An error that repeats in a row is listed once.
    pub errors: Vec<String>,
    /// The action's reply, as JSON if it parses and otherwise as text. The output is null until the action succeeds,
    /// and is always null in a list of sagas.
    #[schema(value_type = Value)]
    pub output: RawJson,
    pub compensation_attempts: u32,
    pub compensation_errors: Vec<String>,
}

/// The state of one step. `skipped` means that an operator skipped the step's compensation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[schema(as = SagaStepState)]
pub enum StepState {
    Pending,
    Running,
    Completed,
    Failed,
    Compensating,
    Compensated,
    Stuck,
    Skipped,
}

/// Everything that the store holds for one saga.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SagaSnapshot {
    pub saga: Saga,
    pub plan: Plan,
    /// The output of each step's action, indexed by step. An entry is `None` until the action succeeds.
    pub outputs: Vec<Option<RawJson>>,
}

/// Reads the saga with this id. As a long poll, the query waits until the saga is finished or stuck.
#[derive(Serialize, Deserialize)]
pub struct Load(pub String);

/// Reads a page of sagas in order of id, starting at `from`. If `state` is set, only sagas in that state are listed.
#[derive(Serialize, Deserialize)]
pub struct List {
    pub state: Option<State>,
    pub from: String,
    pub limit: usize,
}

/// Reads the number of sagas in each state. The answer is indexed by [`State`].
#[derive(Serialize, Deserialize)]
pub struct Counts;

/// Asks whether any saga is ready to be claimed. As a long poll, the query waits until a saga is ready.
#[derive(Serialize, Deserialize)]
pub struct AnyReady;

impl Query for Load {
    const NAME: &'static str = "saga";
    type Answer = Option<SagaSnapshot>;

    fn watched_row(&self, rows: &dyn Rows) -> io::Result<Option<String>> {
        for state in [State::Running, State::Compensating] {
            let index_key = BY_STATE.key(format_args!("{state}/{}", self.0));
            if rows.read(&index_key)?.is_some() {
                return Ok(Some(index_key));
            }
        }
        Ok(None)
    }
}

impl Query for List {
    const NAME: &'static str = "sagas";
    /// A page of sagas, and whether more sagas follow.
    type Answer = (Vec<SagaStatus>, bool);
}

impl Query for Counts {
    const NAME: &'static str = "saga_counts";
    type Answer = [u64; 5];
}

impl Query for AnyReady {
    const NAME: &'static str = "any_saga_ready";
    type Answer = bool;

    fn may_be_stale(&self, _: &dyn Rows) -> io::Result<bool> {
        Ok(true)
    }

    fn watched_row(&self, rows: &dyn Rows) -> io::Result<Option<String>> {
        Ok(READY.keys(rows, "", 1)?.is_empty().then(|| READY_SIGNAL.key("")))
    }
}

pub fn register(machines: &mut Machines) {
    machines
        .query(|Load(id), rows, _| {
            let Some((saga, plan)) = SAGAS.get(rows, &id)?.zip(PLANS.get(rows, &id)?) else {
                return Ok(None);
            };
            Ok(Some(SagaSnapshot { outputs: saga.all_outputs(rows)?, saga, plan }))
        })
        .query(|list: List, rows, _| list.answer(rows))
        .query(|Counts, rows, _| Ok(COUNTS.get(rows, "")?.unwrap_or_default()))
        .query(|query: AnyReady, rows, _| Ok(query.watched_row(rows)?.is_none()));
}

impl List {
    /// A page ends early once more than this many bytes of rows have been read for it.
    const MAX_READ: usize = 4 << 20;

    fn answer(self, rows: &dyn Rows) -> io::Result<(Vec<SagaStatus>, bool)> {
        let ids = match self.state {
            Some(state) => BY_STATE.below::<()>(state).keys(rows, self.from, self.limit + 1)?,
            None => SAGAS.keys(rows, self.from, self.limit + 1)?,
        };
        let mut page = Vec::new();
        let mut size = 0;
        for id in ids.iter().take(self.limit) {
            let Some((saga, plan)) = SAGAS.raw(rows, id)?.zip(PLANS.raw(rows, id)?) else { continue };
            let snapshot = SagaSnapshot { saga: decode(&saga)?, plan: decode(&plan)?, outputs: Vec::new() };
            page.push(snapshot.status());
            size += saga.len() + plan.len();
            if size > Self::MAX_READ {
                break;
            }
        }
        let has_more = page.len() < ids.len();
        Ok((page, has_more))
    }
}

impl SagaSnapshot {
    pub fn status(self) -> SagaStatus {
        let Saga { id, progress, place, is_paused, started, finished, .. } = self.saga;
        let mut outputs = self.outputs.into_iter();
        let status =
            |(step, (Step { name, .. }, StepProgress { action, compensation, .. })): (usize, (_, _))| {
                let is_in_flight =
                    |side| matches!(place, RunState::Claimed(_, task) if task == Task { step, side });
                let has_begun = !action.errors.is_empty();
                StepStatus {
                    name,
                    state: match (compensation.end, action.end) {
                        (Some(CallOutcome::Succeeded), _) => StepState::Compensated,
                        (Some(CallOutcome::Failed), _) => StepState::Stuck,
                        (Some(CallOutcome::Skipped), _) => StepState::Skipped,
                        _ if is_in_flight(Side::Compensation) || compensation.setbacks > 0 => {
                            StepState::Compensating
                        }
                        (_, Some(CallOutcome::Succeeded)) => StepState::Completed,
                        _ if is_in_flight(Side::Action)
                            || (has_begun && progress.state == State::Running) =>
                        {
                            StepState::Running
                        }
                        _ if has_begun => StepState::Failed,
                        _ => StepState::Pending,
                    },
                    attempts: action.attempts,
                    errors: action.errors,
                    output: outputs.next().flatten().unwrap_or_default(),
                    compensation_attempts: compensation.attempts,
                    compensation_errors: compensation.errors,
                }
            };
        let steps = self.plan.steps.into_iter().zip(progress.steps).enumerate().map(status).collect();
        SagaStatus {
            id,
            state: progress.state.into(),
            reason: progress.reason,
            paused: is_paused,
            started,
            finished,
            steps,
        }
    }
}

pub fn metrics(counts: [u64; 5]) -> Series {
    let sample = |state: &State| (vec![("state", state.to_string())], counts[*state as usize].cast_signed());
    Series::gauge("sagas", "Sagas that the store holds", State::VARIANTS.iter().map(sample).collect())
}
