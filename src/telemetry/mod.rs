//! Logs and Prometheus metrics. Each module registers its own metrics here. Every label must have a bounded set of
//! values.

mod access;
mod log;
mod series;
mod throttle;
mod trace;

use std::sync::{Arc, Mutex, MutexGuard};

pub use access::{AccessLogEntry, with_request_id};
pub use log::{finish_logging, lost_log_lines, start_logging};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Metric, Registry};
use series::Samples;
pub use series::Series;
pub use throttle::Throttle;
pub use trace::{TRACEPARENT, traceparent};

/// A family of counters with one label, which has a fixed set of values.
pub type Counters = Family<[(&'static str, &'static str); 1], Counter>;
/// A family of gauges whose label values come from the cluster or the config.
pub type Gauges = Family<Vec<(&'static str, String)>, Gauge>;

pub type Seconds = Gauge<f64, std::sync::atomic::AtomicU64>;

#[derive(Clone, Debug)]
pub struct Metrics(Arc<Mutex<Registry>>);

impl Default for Metrics {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Registry::with_prefix("ringway"))))
    }
}

impl Metrics {
    pub fn register<M: Metric + Clone>(&self, name: &str, help: &str, metric: M) -> M {
        self.registry().register(name, help, metric.clone());
        metric
    }

    /// Registers a family of gauges that `read` computes at each scrape. A series therefore disappears with the
    /// thing that it measures.
    pub fn register_reader(
        &self,
        name: &'static str,
        help: &'static str,
        read: impl Fn() -> Samples + Send + Sync + 'static,
    ) {
        self.registry().register_collector(Box::new(Series::read_by(name, help, read)));
    }

    /// Renders the registered metrics in Prometheus's text format, followed by `more`, which the caller has read
    /// from the store.
    pub fn render(&self, more: Vec<Series>) -> String {
        use prometheus_client::encoding::prometheus_text::encode;
        let mut text = String::new();
        let mut others = Registry::with_prefix("ringway");
        more.into_iter().for_each(|series| others.register_collector(Box::new(series)));
        encode(&mut text, &self.registry())
            .and_then(|()| encode(&mut text, &others))
            .expect("a string takes any write");
        text
    }

    fn registry(&self) -> MutexGuard<'_, Registry> {
        self.0.lock().expect("no holder panics")
    }
}
