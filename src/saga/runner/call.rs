//! Makes one attempt of a saga's call, and classifies the result.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderName, HeaderValue};
use serde::Serialize;

use crate::dispatch::{CallTarget, OwnCalls, describe_reply};
use crate::json::RawJson;
use crate::path::parse_path;
use crate::problem::{Code, Outcome, Problem};
use crate::proxy::headers::IDEMPOTENCY_KEY;
use crate::proxy::{Failure, Outbound, Read};
use crate::resilience::AttemptOutcome;
use crate::runtime::{Instant, timeout_at};
use crate::saga::machine::plan::{Call, Side};
use crate::saga::machine::progress::{AttemptResult, Task};
use crate::saga::query::SagaSnapshot;
use crate::telemetry::TRACEPARENT;
use crate::units::Span;

/// The header in which a compensation carries the `Idempotency-Key` of the action that it undoes.
const RINGWAY_COMPENSATES: HeaderName = HeaderName::from_static("ringway-compensates");
const MAX_OUTPUT_SIZE: usize = 64 << 10;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);

/// The JSON body of an action or a compensation.
#[derive(Serialize)]
struct Body<'a> {
    saga: &'a str,
    step: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<&'a str>,
    input: &'a RawJson,
    /// The outputs of the earlier steps, by step name. A compensation also gets its own step's output, if there is
    /// one.
    outputs: BTreeMap<&'a str, &'a RawJson>,
    /// For a compensation, the `Idempotency-Key` of the action to undo.
    #[serde(skip_serializing_if = "Option::is_none")]
    compensates: Option<&'a str>,
}

/// Refuses a call that could never be sent.
pub fn validate(calls: &OwnCalls, call: &Call) -> Result<(), Problem> {
    calls.validate(&mut calls.post(parse_path("path", &call.path)?, "saga", Bytes::new()), addressee_of(call))
}

/// Sends the call once, and reads the reply. Both must finish within the step's timeout.
pub async fn attempt(calls: &OwnCalls, snapshot: &SagaSnapshot, task: Task) -> AttemptResult {
    let step = &snapshot.plan.steps[task.step];
    let started = Instant::now();
    let failed = |error, retry_after: Duration| AttemptResult::Failed {
        error,
        elapsed: Span(started.elapsed().as_millis() as u64),
        retry_after: retry_after.min(MAX_RETRY_AFTER).into(),
    };
    let call = step.call(task.side).unwrap_or(&step.action);
    let send = async {
        calls
            .send_once(
                &mut request(calls, snapshot, task, call)?,
                addressee_of(call),
                step.timeout.duration(),
            )
            .await
    };
    let mut reply = match send.await {
        Ok(reply) => reply,
        Err(Failure { outcome: Outcome::Unknown, detail, .. }) => return failed(detail, Duration::ZERO),
        Err(Failure { code, detail, .. }) if is_caused_by_cluster_state(code) => {
            return AttemptResult::HeldBack(detail);
        }
        Err(Failure { detail, .. }) => return AttemptResult::NotSent(detail),
    };
    let read =
        timeout_at(started + step.timeout.duration(), reply.body_mut().read_up_to(MAX_OUTPUT_SIZE)).await;
    let status = reply.status();
    let read = read.unwrap_or(Read::CutOff);
    if let (None, Read::Whole(body) | Read::Beginning(body)) = (&call.service, &read) {
        calls.note_answer(&call.path, status, body);
    }
    match read {
        Read::CutOff => {
            failed(format!("the reply with status {} was cut off", status.as_u16()), Duration::ZERO)
        }
        _ if status.is_success() && task.side == Side::Compensation => {
            AttemptResult::Succeeded(RawJson::default())
        }
        Read::Whole(body) if status.is_success() => AttemptResult::Succeeded(output(&body)),
        _ if status.is_success() => {
            AttemptResult::Unusable(format!("its output has more than {MAX_OUTPUT_SIZE} bytes"))
        }
        Read::Whole(body) | Read::Beginning(body) => {
            let error = describe_reply(status, &body);
            // A 4xx is a final refusal, apart from the four statuses that ask the caller to try again.
            if status.is_client_error() && !matches!(status.as_u16(), 408 | 409 | 425 | 429) {
                return AttemptResult::Refused(error);
            }
            failed(error, AttemptOutcome::answered(status.as_u16(), reply.headers()).retry_after())
        }
    }
}

fn request(
    calls: &OwnCalls,
    SagaSnapshot { saga, plan, outputs }: &SagaSnapshot,
    task: Task,
    call: &Call,
) -> Result<Outbound, Failure> {
    let step = &plan.steps[task.step];
    let idempotency_key_of = |side| format!("{}-{}-{side}", saga.nonce, task.step);
    let compensates = (task.side == Side::Compensation).then(|| idempotency_key_of(Side::Action));
    // The body holds only the outputs that were known before the first attempt, so every attempt has the same body.
    let known_outputs = plan.steps.iter().zip(outputs).take(task.step + usize::from(compensates.is_some()));
    let body = Body {
        saga: &saga.id,
        step: &step.name,
        key: call.key.as_deref(),
        input: &step.input,
        outputs: known_outputs
            .filter_map(|(step, output)| Some((step.name.as_str(), output.as_ref()?)))
            .collect(),
        compensates: compensates.as_deref(),
    };
    let mut request = calls.post(parse_path("path", &call.path)?, "saga", RawJson::of(&body).into());
    let headers = [
        (IDEMPOTENCY_KEY, Some(idempotency_key_of(task.side))),
        (RINGWAY_COMPENSATES, compensates),
        (TRACEPARENT, saga.trace.clone()),
    ];
    request.headers.extend(
        headers.into_iter().filter_map(|(name, value)| Some((name, HeaderValue::try_from(value?).ok()?))),
    );
    Ok(request)
}

/// Whether the cluster's own state kept the call from being sent. Such a failure says nothing about the step.
fn is_caused_by_cluster_state(code: Code) -> bool {
    use Code::*;
    matches!(
        code,
        BreakerOpen
            | Overloaded
            | TooManyConnections
            | MailboxFull
            | NoOwner
            | NoLeader
            | NotReady
            | StoreUnavailable
            | RoutesDiffer
    )
}

/// Converts a reply's body to a step's output. An empty body becomes null, and a body that is not JSON becomes a
/// string.
fn output(body: &[u8]) -> RawJson {
    let text = String::from_utf8_lossy(body);
    match text.trim_start_matches('\u{feff}').trim() {
        "" => RawJson::default(),
        json => json.parse().unwrap_or_else(|_| RawJson::of(&text)),
    }
}

fn addressee_of(call: &Call) -> CallTarget<'_> {
    match &call.service {
        Some(service) => CallTarget::Service(service),
        None => CallTarget::App(call.key.as_deref().map(str::as_bytes)),
    }
}
