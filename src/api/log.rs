//! Logs every change that is made through the API. An app's traffic can fill no disk: past a rate, it is counted.

use std::net::IpAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::Request;

use super::kind::Kind;
use crate::json::excerpt;
use crate::telemetry::Access;

const PERIOD: Duration = Duration::from_secs(10);
/// Of an app's traffic, in each period.
const MAX_LINES: u64 = 200;

pub struct CallLog {
    logs_access: bool,
    /// In this period.
    traffic: AtomicU64,
}

impl CallLog {
    pub fn new(logs_access: bool) -> Self {
        Self { logs_access, traffic: 0.into() }
    }

    /// The entry and its message, unless the call gets no line.
    pub(super) fn begin<B>(
        &self,
        kind: Kind,
        request: &Request<B>,
        from: IpAddr,
    ) -> Option<(Access, &'static str)> {
        let message = match kind {
            Kind::Traffic if !self.logs_access && self.traffic.fetch_add(1, Relaxed) >= MAX_LINES => {
                return None;
            }
            Kind::Traffic | Kind::Order => "change through the API",
            Kind::Page | Kind::Read | Kind::Service => self.logs_access.then_some("API request")?,
        };
        let mut entry = Access::begin(request, &from.to_string());
        // These say what an order does. Any other parameter might be a secret.
        let mut query = request.uri().query().filter(|_| kind == Kind::Order).unwrap_or_default().split('&');
        let known = query.find(|pair| pair.starts_with("node=") || pair.starts_with("force="));
        entry.path.extend(known.map(|pair| format!("?{}", excerpt(pair))));
        Some((entry, message))
    }

    pub async fn keep_counting(&self) {
        loop {
            tokio::time::sleep(PERIOD).await;
            self.end_period();
        }
    }

    pub fn end_period(&self) {
        let count = self.traffic.swap(0, Relaxed).saturating_sub(MAX_LINES);
        if count > 0 {
            tracing::info!(
                count,
                "further publishes, saves and starts of sagas through the API; --access-log gives each a line"
            );
        }
    }
}
