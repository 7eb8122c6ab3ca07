//! Counts and times callers' requests.

use http::StatusCode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use crate::problem::Code;
use crate::runtime::Instant;
use crate::telemetry::{Counters, Metrics};

pub struct Meter {
    by_class: [Counter; 5],
    errors: Counters,
    duration: Histogram,
}

impl Meter {
    pub fn new(metrics: &Metrics) -> Self {
        let requests =
            metrics.register("requests", "Callers' requests by the status of the reply", Counters::default());
        Self {
            by_class: ["1xx", "2xx", "3xx", "4xx", "5xx"]
                .map(|class| requests.get_or_create_owned(&[("status", class)])),
            errors: metrics.register(
                "request_errors",
                "Requests that Ringway refused or could not get answered",
                Counters::default(),
            ),
            duration: metrics.register(
                "request_duration_seconds",
                "Time until the reply began",
                Histogram::new(exponential_buckets(0.000_25, 4.0, 9)),
            ),
        }
    }

    pub fn replied(&self, status: StatusCode, started: Instant) {
        self.by_class[usize::from(status.as_u16() / 100).min(5) - 1].inc();
        self.duration.observe(started.elapsed().as_secs_f64());
    }

    pub fn failed(&self, code: Code) {
        self.errors.get_or_create(&[("code", code.into())]).inc();
    }
}
