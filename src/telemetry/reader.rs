//! Gauges whose values are fetched when Prometheus asks.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

/// Labels and a value, for each series.
pub type Samples = Vec<(Vec<(&'static str, String)>, i64)>;

pub struct Reader {
    pub name: &'static str,
    pub help: &'static str,
    pub read: Box<dyn Fn() -> Samples + Send + Sync>,
}

impl Collector for Reader {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut family = encoder.encode_descriptor(self.name, self.help, None, MetricType::Gauge)?;
        (self.read)().iter().try_for_each(|(labels, value)| family.encode_family(labels)?.encode_gauge(value))
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
