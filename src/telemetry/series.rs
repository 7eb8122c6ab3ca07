//! Metrics that are computed at each scrape, so that a series disappears with the thing that it measures.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;

/// The labels and the value of each series in a family.
pub type Samples = Vec<(Vec<(&'static str, String)>, i64)>;

/// A family of metrics whose samples come from a function.
pub struct Series {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    read: Box<dyn Fn() -> Samples + Send + Sync>,
}

impl Series {
    pub fn gauge(name: &'static str, help: &'static str, samples: Samples) -> Self {
        Self::read_by(name, help, move || samples.clone())
    }

    pub fn counter(name: &'static str, help: &'static str, samples: Samples) -> Self {
        Self { kind: MetricType::Counter, ..Self::gauge(name, help, samples) }
    }

    pub(super) fn read_by(
        name: &'static str,
        help: &'static str,
        read: impl Fn() -> Samples + Send + Sync + 'static,
    ) -> Self {
        Self { name, help, kind: MetricType::Gauge, read: Box::new(read) }
    }
}

impl Collector for Series {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut family = encoder.encode_descriptor(self.name, self.help, None, self.kind)?;
        (self.read)().iter().try_for_each(|(labels, value)| {
            match (self.kind, family.encode_family(labels)?) {
                (MetricType::Counter, mut series) => {
                    series.encode_counter::<NoLabelSet, _, u64>(&value.cast_unsigned(), None)
                }
                (_, mut series) => series.encode_gauge(value),
            }
        })
    }
}

impl fmt::Debug for Series {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
