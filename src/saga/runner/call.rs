//! One attempt of one of a saga's calls.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderName, HeaderValue};
use serde::Serialize;
use tokio::time::{Instant, timeout_at};

use crate::dispatch::{Addressee, OwnCalls, describe_reply};
use crate::json::Verbatim;
use crate::path::parse_path;
use crate::problem::{Code, Outcome, Problem};
use crate::proxy::headers::IDEMPOTENCY_KEY;
use crate::proxy::{Failure, Outbound, Read};
use crate::resilience::Ending;
use crate::saga::machine::plan::{Call, Side};
use crate::saga::machine::progress::{Report, Task};
use crate::saga::query::SagaSnapshot;
use crate::telemetry::TRACEPARENT;
use crate::units::Span;

/// On a compensation: its action's `Idempotency-Key`.
const RINGWAY_COMPENSATES: HeaderName = HeaderName::from_static("ringway-compensates");
const MAX_OUTPUT_SIZE: usize = 64 << 10;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);

#[derive(Serialize)]
struct Body<'a> {
    saga: &'a str,
    step: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<&'a str>,
    input: &'a Verbatim,
    outputs: BTreeMap<&'a str, &'a Verbatim>,
    #[serde(skip_serializing_if = "Option::is_none")]
    compensates: Option<&'a str>,
}

pub fn validate(calls: &OwnCalls, call: &Call) -> Result<(), Problem> {
    calls.validate(&mut calls.post(parse_path("path", &call.path)?, "saga", Bytes::new()), addressee_of(call))
}

pub async fn attempt(calls: &OwnCalls, snapshot: &SagaSnapshot, task: Task) -> Report {
    let (step, started) = (&snapshot.plan.steps[task.step], Instant::now());
    let failed = |error, retry_after: Duration| Report::Failed {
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
        Err(Failure { code, detail, .. }) if is_ringways_own(code) => return Report::HeldBack(detail),
        Err(Failure { detail, .. }) => return Report::NotSent(detail),
    };
    let read =
        timeout_at(started + step.timeout.duration(), reply.body_mut().read_up_to(MAX_OUTPUT_SIZE)).await;
    let status = reply.status();
    let read = read.unwrap_or(Read::CutOff);
    if let (None, Read::Whole(body) | Read::Beginning(body)) = (&call.service, &read) {
        calls.note_answer(&call.path, status, body);
    }
    match read {
        Read::CutOff => failed(format!("the reply, a {}, was cut off", status.as_u16()), Duration::ZERO),
        _ if status.is_success() && task.side == Side::Compensation => Report::Succeeded(Verbatim::default()),
        Read::Whole(body) if status.is_success() => Report::Succeeded(output(&body)),
        _ if status.is_success() => {
            Report::Unusable(format!("its output has more than {MAX_OUTPUT_SIZE} bytes"))
        }
        Read::Whole(body) | Read::Beginning(body) => {
            let error = describe_reply(status, &body);
            if status.is_client_error() && !matches!(status.as_u16(), 408 | 409 | 425 | 429) {
                return Report::Refused(error);
            }
            failed(error, Ending::answered(status.as_u16(), reply.headers()).retry_after())
        }
    }
}

fn request(
    calls: &OwnCalls,
    SagaSnapshot { saga, plan, outputs }: &SagaSnapshot,
    task: Task,
    call: &Call,
) -> Result<Outbound, Failure> {
    let (step, key_of) = (&plan.steps[task.step], |side| format!("{}-{}-{side}", saga.nonce, task.step));
    let compensates = (task.side == Side::Compensation).then(|| key_of(Side::Action));
    // Only those that every attempt has, so that the body is the same each time.
    let known = plan.steps.iter().zip(outputs).take(task.step + usize::from(compensates.is_some()));
    let body = Body {
        saga: &saga.id,
        step: &step.name,
        key: call.key.as_deref(),
        input: &step.input,
        outputs: known.filter_map(|(step, output)| Some((step.name.as_str(), output.as_ref()?))).collect(),
        compensates: compensates.as_deref(),
    };
    let mut request = calls.post(parse_path("path", &call.path)?, "saga", Verbatim::of(&body).into());
    let headers = [
        (IDEMPOTENCY_KEY, Some(key_of(task.side))),
        (RINGWAY_COMPENSATES, compensates),
        (TRACEPARENT, saga.trace.clone()),
    ];
    request.headers.extend(
        headers.into_iter().filter_map(|(name, value)| Some((name, HeaderValue::try_from(value?).ok()?))),
    );
    Ok(request)
}

/// Whether the call was held back by the cluster's own state, which says nothing about the step.
fn is_ringways_own(code: Code) -> bool {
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

fn output(body: &[u8]) -> Verbatim {
    let text = String::from_utf8_lossy(body);
    match text.trim_start_matches('\u{feff}').trim() {
        "" => Verbatim::default(),
        json => json.parse().unwrap_or_else(|_| Verbatim::of(&text)),
    }
}

fn addressee_of(call: &Call) -> Addressee<'_> {
    match &call.service {
        Some(service) => Addressee::Service(service),
        None => Addressee::App(call.key.as_deref().map(str::as_bytes)),
    }
}
