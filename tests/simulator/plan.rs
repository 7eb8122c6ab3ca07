//! What a seed chooses before its run begins: the cluster, its settings, its workload and its faults.

use std::time::Duration;

use strum::IntoEnumIterator;

use crate::faults::Fault;
use crate::world::random::{self, chance, one_of};

/// A clock may count this many seconds too many or too few in 1,000. A lease of 2.5 s on the slowest such clock
/// still ends before 3 s have passed on the fastest.
pub const MAX_DRIFT: u32 = 90;

/// The part of a run that comes before the storm. It begins with a healthy cluster, so it can demand service.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Opening {
    /// The storm begins as soon as the cluster is ready.
    None,
    /// The storm begins before the store has been founded.
    FaultsWhileFounding,
    SickMinority,
    Flood,
    OldCopy,
    /// Each voter in turn is replaced by a node with a new name.
    Autoscaling,
    /// Every node restarts, and the spares come back first.
    SparesFirst,
}

#[derive(Debug)]
pub struct Plan {
    pub nodes: usize,
    pub voters: usize,
    pub opening: Opening,
    /// The kinds of fault that the storm draws from. Leaving kinds out lets the others meet more often.
    pub storm_kinds: Vec<Fault>,
    pub storm_faults: usize,
    /// The longest pause between the starts of two faults.
    pub storm_pause: Duration,
    pub drift: u32,
    pub network_latency: Duration,
    pub disk_latency: Duration,
    pub disk_bytes_per_second: u32,
    /// The number by which the store's limits in bytes are divided.
    pub limit_divisor: usize,
    pub log_entries: u32,
    pub replace_after_seconds: u32,
    pub has_health_path: bool,
    /// Whether the seeds' name lists only the running nodes, as a headless service in Kubernetes does.
    pub lists_only_running_seeds: bool,
    /// The share of callers that hang up early.
    pub hang_ups: f64,
}

impl Plan {
    pub fn choose() -> Self {
        use Opening::{Autoscaling, FaultsWhileFounding, Flood, OldCopy, SickMinority, SparesFirst};
        let none = Opening::None;
        let opening = one_of([
            none,
            none,
            none,
            none,
            FaultsWhileFounding,
            SickMinority,
            SickMinority,
            SickMinority,
            Flood,
            OldCopy,
            Autoscaling,
            SparesFirst,
        ]);
        let nodes = match opening {
            SparesFirst => one_of([6, 7]),
            Autoscaling => 3,
            _ => one_of([3, 3, 3, 4, 4, 5, 5, 6, 7]),
        };
        let kept_share = one_of([0.15, 0.3, 0.6, 1.0]);
        let mut storm_kinds =
            Vec::from_iter(Fault::iter().filter(|kind| kind.joins_storms() && chance(kept_share)));
        storm_kinds.push(one_of([Fault::Crash, Fault::PowerLoss, Fault::Partition, Fault::Freeze]));
        Self {
            nodes,
            voters: if nodes >= 5 && opening != SparesFirst && chance(0.5) { 5 } else { 3 },
            opening,
            storm_kinds,
            storm_faults: random::within(6..=18),
            storm_pause: random::seconds(0.5..=2.5),
            drift: one_of([0, 1, MAX_DRIFT]),
            network_latency: random::seconds(0.00005..=0.003),
            disk_latency: random::seconds(0.00005..=0.005),
            // A flood must be more than the disks can write.
            disk_bytes_per_second: if opening == Flood { 2_000_000 } else { 200_000_000 },
            limit_divisor: if opening == Flood { 16 } else { one_of([1, 16, 256, 256]) },
            log_entries: one_of([1, 10, 100, 50_000]),
            replace_after_seconds: one_of([2, 2, 5, 5, 5, 30]),
            has_health_path: chance(0.7),
            lists_only_running_seeds: opening == SparesFirst
                || (opening != FaultsWhileFounding && chance(0.3)),
            hang_ups: one_of([0.0, 0.0, 0.1]),
        }
    }

    /// The most voters that may be sick, or may have lost data, at one time.
    pub fn minority(&self) -> usize {
        self.voters / 2
    }

    /// The settings that every node shares, as the end of a config file. It begins inside the table `[app]`.
    pub fn settings(&self) -> String {
        let health =
            if self.has_health_path { r#"health_path = "/healthz""# } else { r#"hung_after = "4s""# };
        let Self { voters, log_entries, replace_after_seconds, .. } = self;
        format!(
            r#"{health}
            [store]
            voters = {voters}
            log_entries = {log_entries}
            replace_after = "{replace_after_seconds}s"
            min_free = "1MiB"
            [actors]
            turn_limit = "4s"
            mailbox_size = 32
            [policies.default]
            attempt_timeout = "10s"
            [damping]
            max_duration = "5s"
            [shutdown]
            grace = "500ms"
            timeout = "3s"
            {}"#,
            crate::workloads::ROUTES.concat()
        )
    }
}
