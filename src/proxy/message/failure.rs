//! Describes why a request got no reply, and whether the upstream may have acted on it.

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Response};
use serde::{Deserialize, Serialize};

use crate::problem::{Code, Outcome, Problem};

/// The header that carries a [`Failure`] back over a peer link. It is removed from every app's reply, so that no
/// app can forge it.
pub const RINGWAY_FAILURE: HeaderName = HeaderName::from_static("ringway-failure");

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub outcome: Outcome,
    pub code: Code,
    pub detail: String,
    /// Whether the upstream cannot be reached, or its breaker is open for that reason. Only then may another member
    /// stand in for a key's owner.
    #[serde(default)]
    pub is_unreachable: bool,
}

impl Failure {
    pub fn not_sent(code: Code, detail: impl Into<String>) -> Self {
        Self {
            outcome: Outcome::NotSent,
            code,
            detail: detail.into(),
            is_unreachable: code == Code::Unreachable,
        }
    }

    pub fn unknown(code: Code, detail: impl Into<String>) -> Self {
        Self { outcome: Outcome::Unknown, code, detail: detail.into(), is_unreachable: false }
    }

    pub fn no_memory() -> Self {
        Self::not_sent(
            Code::Overloaded,
            "this route has used up its share of `limits.body_memory` on this node",
        )
    }

    /// Encodes the failure as a reply to the entry node, which alone decides whether to retry.
    pub fn for_peer<B: From<Bytes>>(self) -> Response<B> {
        let json = serde_json::to_string(&self).expect("a failure is plain data").replace('\x7f', "");
        let marker = HeaderValue::try_from(json).expect("JSON escapes control characters");
        let mut reply = Problem::from(self).reply();
        reply.headers_mut().insert(RINGWAY_FAILURE, marker);
        reply
    }

    /// Decodes a [`RINGWAY_FAILURE`] header. If the header cannot be parsed, the outcome is unknown.
    pub fn from_peer(marker: &HeaderValue) -> Self {
        serde_json::from_slice(marker.as_bytes()).unwrap_or_else(|_| {
            Self::unknown(Code::BadReply, "the owner reported a failure that this node does not know")
        })
    }
}

impl From<Problem> for Failure {
    /// Treats the problem as a refusal that was made before anything was sent.
    fn from(problem: Problem) -> Self {
        Self::not_sent(problem.code, problem.detail)
    }
}

impl From<Failure> for Problem {
    fn from(Failure { outcome, code, detail, .. }: Failure) -> Self {
        let consequence = match outcome {
            Outcome::NotSent => "the request was not sent, and is safe to repeat",
            Outcome::Unknown => "the outcome is unknown, since the request may have been acted on",
        };
        code.because(format!("{detail}; {consequence}")).with_outcome(outcome)
    }
}
