//! A saga as its starter wrote it. It never changes.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::config::Name;
use crate::json::{Verbatim, optional_text_or_integer};
use crate::problem::{Code, Problem};
use crate::resilience::Backoff;
use crate::units::{Span, check_range};

const MAX_STEPS: usize = 100;
const MAX_INPUT_SIZE: usize = 1 << 20;
const MAX_NAME_SIZE: usize = 128;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = SagaPlan, example = json!({"steps": [{"name": "reserve", "input": {"count": 1},
    "action": {"path": "/internal/reserve", "key": "apples"}, "compensation": {"path": "/internal/release", "key": "apples"}}]}))]
pub struct Plan {
    #[schema(min_items = 1, max_items = 100)]
    pub steps: Vec<Step>,
    /// A saga that is still running after this long is compensated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Span, required = false)]
    pub deadline: Option<Span>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = SagaStep)]
pub struct Step {
    /// Later steps find its output under this name.
    #[schema(min_length = 1, max_length = 128)]
    pub name: String,
    pub action: Call,
    /// Without one, the step is not undone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Call, required = false)]
    pub compensation: Option<Call>,
    /// Any JSON. Both calls get it byte for byte.
    #[serde(default)]
    #[schema(value_type = Value)]
    pub input: Verbatim,
    /// For each attempt of either call. 10 s by default.
    #[serde(default = "ten_seconds")]
    pub timeout: Span,
    /// For the action: by default 10 attempts.
    #[serde(default, skip_serializing_if = "Retry::is_default")]
    pub retry: Retry,
    /// By default 200 attempts, which take over an hour.
    #[serde(default, skip_serializing_if = "Retry::is_default")]
    pub compensation_retry: Retry,
}

/// A POST to the app, or with `service` to an outside service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = SagaCall)]
pub struct Call {
    /// For the app, it must lie under `/internal` or under a route that the config names.
    pub path: String,
    /// The call goes to its owner. A route that has its key in the path goes by that instead.
    #[serde(default, deserialize_with = "optional_text_or_integer", skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub key: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = String, required = false)]
    pub service: Option<Name>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = SagaRetry)]
pub struct Retry {
    #[schema(nullable = false, minimum = 1, maximum = 1_000_000)]
    pub max_attempts: Option<u32>,
    /// The wait after a first failure. 100 ms by default.
    #[schema(value_type = Span, required = false)]
    pub initial_delay: Option<Span>,
    /// The wait doubles up to this. 30 s by default.
    #[schema(value_type = Span, required = false)]
    pub max_delay: Option<Span>,
}

/// Which of a step's two calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Side {
    Action,
    Compensation,
}

impl Plan {
    /// `validate` refuses a call that could never be sent.
    pub fn check(&self, validate: impl Fn(&Call) -> Result<(), Problem>) -> Result<(), Problem> {
        if !(1..=MAX_STEPS).contains(&self.steps.len()) {
            return Err(Code::BadRequest.because(format!("`steps` must have from 1 to {MAX_STEPS} steps")));
        }
        if self.steps.iter().map(|step| step.input.bytes().len()).sum::<usize>() > MAX_INPUT_SIZE {
            return Err(Code::BodyTooLarge
                .because(format!("the inputs may have at most {MAX_INPUT_SIZE} bytes together")));
        }
        check_range("deadline", self.deadline.unwrap_or(Span::MAX), Span(1), Span::MAX)?;
        for (index, step) in self.steps.iter().enumerate() {
            let is_twin = self.steps[..index].iter().any(|earlier| earlier.name == step.name);
            if is_twin || !(1..=MAX_NAME_SIZE).contains(&step.name.len()) {
                return Err(Code::BadRequest.because(format!(
                    "step {index} needs a `name` of its own, of 1 to {MAX_NAME_SIZE} bytes"
                )));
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
    pub fn call(&self, side: Side) -> Option<&Call> {
        if side == Side::Action { Some(&self.action) } else { self.compensation.as_ref() }
    }

    /// The most attempts, and the waits between them.
    pub fn policy(&self, side: Side) -> (u32, Backoff) {
        let (retry, attempts) =
            if side == Side::Action { (self.retry, 10) } else { (self.compensation_retry, 200) };
        let initial_delay =
            retry.initial_delay.unwrap_or(Span(100).min(retry.max_delay.unwrap_or(Span::MAX)));
        let max_delay = retry.max_delay.unwrap_or(Span::seconds(30).max(initial_delay));
        (retry.max_attempts.unwrap_or(attempts), Backoff { initial_delay, max_delay })
    }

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

impl Retry {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

fn ten_seconds() -> Span {
    Span::seconds(10)
}
