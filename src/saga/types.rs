//! A saga's plan and state as users write and read them. These types are kept apart from the stored ones, so that the API
//! can gain a field or a rule without changing what replicas must be able to read.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::machine::plan::{Call, Plan, Retry, Side, Step};
use super::machine::progress::State;
use crate::config::Name;
use crate::json::{RawJson, optional_text_or_integer};
use crate::problem::{Code, Problem};
use crate::units::{Span, check_range};

const MAX_STEPS: usize = 100;
/// The limit on the combined size of the inputs of all steps, in bytes.
const MAX_INPUT_SIZE: usize = 1 << 20;
const MAX_NAME_SIZE: usize = 128;

#[derive(Clone, Debug, PartialEq, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"steps": [{"name": "reserve", "input": {"count": 1},
    "action": {"path": "/internal/reserve", "key": "apples"}, "compensation": {"path": "/internal/release", "key": "apples"}}]}))]
pub struct SagaPlan {
    #[schema(min_items = 1, max_items = 100)]
    pub steps: Vec<SagaStep>,
    /// The time limit for the whole saga. A saga that is still running after this long is compensated.
    #[serde(default)]
    #[schema(value_type = Span, required = false)]
    pub deadline: Option<Span>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SagaStep {
    /// The step's name, which must be unique within the saga. Later steps find this step's output under this name.
    #[schema(min_length = 1, max_length = 128)]
    pub name: String,
    pub action: SagaCall,
    /// The call that undoes the action. A step with no compensation is not undone.
    #[serde(default)]
    #[schema(value_type = SagaCall, required = false)]
    pub compensation: Option<SagaCall>,
    /// Any JSON value. The action and the compensation both receive the value byte for byte.
    #[serde(default)]
    #[schema(value_type = Value)]
    pub input: RawJson,
    /// The time limit for each attempt of the action or the compensation. The default is 10 s.
    #[serde(default = "ten_seconds")]
    pub timeout: Span,
    /// The retry policy for the action. The default is 10 attempts.
    #[serde(default)]
    pub retry: SagaRetry,
    /// The retry policy for the compensation. The default is 200 attempts, which take over an hour.
    #[serde(default)]
    pub compensation_retry: SagaRetry,
}

/// A POST request. The request goes to the app, or to an outside service if `service` is set.
#[derive(Clone, Debug, PartialEq, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SagaCall {
    /// The request's path. For a call to the app, the path must lie under `/internal` or under a route in the config.
    pub path: String,
    /// The key whose owner receives the call. If the route takes its key from the path, the key in the path is used
    /// instead.
    #[serde(default, deserialize_with = "optional_text_or_integer")]
    #[schema(nullable = false)]
    pub key: Option<String>,
    #[serde(default)]
    #[schema(value_type = String, required = false)]
    pub service: Option<Name>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SagaRetry {
    #[schema(nullable = false, minimum = 1, maximum = 1_000_000)]
    pub max_attempts: Option<u32>,
    /// The delay after the first failure. The default is 100 ms.
    #[schema(value_type = Span, required = false)]
    pub initial_delay: Option<Span>,
    /// The longest delay. The delay doubles after each failure until it reaches this value. The default is 30 s.
    #[schema(value_type = Span, required = false)]
    pub max_delay: Option<Span>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, clap::ValueEnum, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum SagaState {
    Running,
    Completed,
    Compensating,
    Compensated,
    Stuck,
}

impl From<SagaPlan> for Plan {
    fn from(from: SagaPlan) -> Self {
        Self { steps: from.steps.into_iter().map(Into::into).collect(), deadline: from.deadline }
    }
}

impl From<SagaStep> for Step {
    fn from(from: SagaStep) -> Self {
        Self {
            name: from.name,
            action: from.action.into(),
            compensation: from.compensation.map(Into::into),
            input: from.input,
            timeout: from.timeout,
            retry: from.retry.into(),
            compensation_retry: from.compensation_retry.into(),
        }
    }
}

impl From<SagaCall> for Call {
    fn from(from: SagaCall) -> Self {
        Self { path: from.path, key: from.key, service: from.service }
    }
}

impl From<SagaRetry> for Retry {
    fn from(from: SagaRetry) -> Self {
        Self { max_attempts: from.max_attempts, initial_delay: from.initial_delay, max_delay: from.max_delay }
    }
}

impl From<State> for SagaState {
    fn from(from: State) -> Self {
        match from {
            State::Running => Self::Running,
            State::Completed => Self::Completed,
            State::Compensating => Self::Compensating,
            State::Compensated => Self::Compensated,
            State::Stuck => Self::Stuck,
        }
    }
}

impl From<SagaState> for State {
    fn from(from: SagaState) -> Self {
        match from {
            SagaState::Running => Self::Running,
            SagaState::Completed => Self::Completed,
            SagaState::Compensating => Self::Compensating,
            SagaState::Compensated => Self::Compensated,
            SagaState::Stuck => Self::Stuck,
        }
    }
}

impl Plan {
    /// Checks the plan against the limits. `validate` must refuse any call that could never be sent.
    pub fn check(&self, validate: impl Fn(&Call) -> Result<(), Problem>) -> Result<(), Problem> {
        if !(1..=MAX_STEPS).contains(&self.steps.len()) {
            return Err(Code::BadRequest.because(format!("`steps` must have from 1 to {MAX_STEPS} steps")));
        }
        let input_size: usize = self.steps.iter().map(|step| step.input.bytes().len()).sum();
        if input_size > MAX_INPUT_SIZE {
            return Err(Code::BodyTooLarge
                .because(format!("the inputs may have at most {MAX_INPUT_SIZE} bytes together")));
        }
        check_range("deadline", self.deadline.unwrap_or(Span::MAX), Span(1), Span::MAX)?;
        for (index, step) in self.steps.iter().enumerate() {
            let is_duplicate = self.steps[..index].iter().any(|earlier| earlier.name == step.name);
            if is_duplicate || !(1..=MAX_NAME_SIZE).contains(&step.name.len()) {
                return Err(Code::BadRequest
                    .because(format!("step {index} needs a unique `name` of 1 to {MAX_NAME_SIZE} bytes")));
            }
            for side in [Side::Action, Side::Compensation] {
                step.check(side, &validate)
                    .map_err(|problem| problem.within(format_args!("the {side} of {:?}", step.name)))?;
            }
        }
        Ok(())
    }
}

impl Step {
    fn check(&self, side: Side, validate: impl Fn(&Call) -> Result<(), Problem>) -> Result<(), Problem> {
        let (attempts, backoff) = self.policy(side);
        check_range("timeout", self.timeout, Span(1), Span::seconds(3600))?;
        check_range("max_attempts", attempts, 1, 1_000_000)?;
        backoff.check()?;
        match self.call(side) {
            Some(Call { key: Some(_), service: Some(_), .. }) => {
                Err(Code::BadRequest.because("a call has a `key` or a `service`, not both"))
            }
            call => call.map_or(Ok(()), validate),
        }
    }
}

fn ten_seconds() -> Span {
    Span::seconds(10)
}
