//! Applies a role's output gate to the side effects that an app causes through the API.

use http::{HeaderMap, HeaderName, HeaderValue};
use utoipa::IntoParams;

use super::Api;
use crate::problem::Problem;
use crate::proxy::headers::RINGWAY_SOURCE;

const RINGWAY_ROLE: HeaderName = HeaderName::from_static("ringway-role");

/// The reply headers which tell the app that its call was dropped.
pub type DroppedHeaders = [(&'static str, &'static str); 2];

/// Describes the `Ringway-Role` header in the OpenAPI document. No handler extracts this type.
#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code)]
pub struct OutputGateHeader {
    /// The role whose output gate applies to this call. If the gate drops the call, the response is 202 with
    /// `Ringway-Dropped: true`.
    #[param(rename = "Ringway-Role")]
    role: Option<String>,
}

impl Api {
    /// Returns the reply's headers if the output gate drops this call, and counts the drop. Returns `None` if the
    /// call may proceed.
    pub(super) fn apply_output_gate(&self, headers: &HeaderMap) -> Result<Option<DroppedHeaders>, Problem> {
        let Some(role) = headers.get(RINGWAY_ROLE) else { return Ok(None) };
        let source = headers.get(RINGWAY_SOURCE).map(HeaderValue::as_bytes);
        if !self.roles.drops_output(role.to_str().unwrap_or_default(), source)? {
            return Ok(None);
        }
        self.dropped_calls.inc();
        Ok(Some([("ringway-dropped", "true"), ("proxy-status", "ringway; error=proxy_internal_response")]))
    }
}
