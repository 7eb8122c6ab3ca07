//! A role's output gate, in front of whatever an app lets out through the API.

use http::{HeaderMap, HeaderName, HeaderValue};
use utoipa::IntoParams;

use super::Api;
use crate::problem::Problem;
use crate::proxy::headers::RINGWAY_SOURCE;

const RINGWAY_ROLE: HeaderName = HeaderName::from_static("ringway-role");

pub type Marks = [(&'static str, &'static str); 2];

/// Only for the OpenAPI document.
#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code)]
pub struct Gated {
    /// Puts the call under that role's output gate. A dropped call gets 202 and `Ringway-Dropped: true`.
    #[param(rename = "Ringway-Role")]
    role: Option<String>,
}

impl Api {
    /// The headers for the reply, if the gate drops this call.
    pub(super) fn dropped(&self, headers: &HeaderMap) -> Result<Option<Marks>, Problem> {
        let Some(role) = headers.get(RINGWAY_ROLE) else { return Ok(None) };
        let source = headers.get(RINGWAY_SOURCE).map(HeaderValue::as_bytes);
        if !self.roles.drops_output(role.to_str().unwrap_or_default(), source)? {
            return Ok(None);
        }
        self.dropped_calls.inc();
        Ok(Some([("ringway-dropped", "true"), ("proxy-status", "ringway; error=proxy_internal_response")]))
    }
}
