//! This node's data directory together with the state of the disk that holds it: its free space and its stalls.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::directory::DataDirectory;
use super::health::{DiskHealth, STALL_LIMIT};
use crate::runtime::{self, Instant, sleep};
use crate::telemetry::Throttle;

const WATCH_INTERVAL: Duration = Duration::from_millis(200);
/// A disk is reported as slow for this long after its last stall, so that the report does not flap between stalls.
const SLOW_FOR: Duration = Duration::from_secs(3);

pub struct Volume {
    /// The data directory, or `None` if the node runs with `--no-store`.
    pub directory: Option<Arc<DataDirectory>>,
    pub health: DiskHealth,
    /// The setting `store.min_free`.
    min_free: u64,
    /// The latest measurement of the free space.
    free_bytes: Mutex<Option<u64>>,
}

/// The state of the disk that this node gossips to the others.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct DiskCondition {
    /// The free space is at or below `store.min_free`.
    pub is_low: bool,
    /// An operation on the disk has stalled within the last [`SLOW_FOR`].
    pub is_slow: bool,
}

impl Volume {
    pub fn new(directory: Option<DataDirectory>, min_free: u64) -> Self {
        let directory = directory.map(Arc::new);
        Self { directory, health: DiskHealth::default(), min_free, free_bytes: Mutex::default() }
    }

    /// Runs `work` on the data directory, on a thread that may block.
    pub async fn on_directory<T: Send + 'static>(
        &self,
        work: impl FnOnce(&DataDirectory) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let directory = self.directory.clone().ok_or(io::ErrorKind::NotFound)?;
        runtime::spawn_disk_work(move || work(&directory)).await?
    }

    /// Changes the directory's label. The change is quick on a healthy disk, so a long wait counts as a stall.
    pub async fn relabel(
        &self,
        change: impl FnOnce(&DataDirectory) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let operation = self.health.begin_operation();
        self.on_directory(move |directory| {
            let _until_done = operation;
            change(directory)
        })
        .await
    }

    /// Whether the directory's label says that it holds a replica of this store.
    pub fn is_bound_to(&self, store: u64) -> bool {
        self.directory.as_ref().is_some_and(|directory| directory.store() == store)
    }

    pub fn free_bytes(&self) -> Option<u64> {
        *self.free_bytes.lock().expect("no holder panics")
    }

    /// The free space above `store.min_free`.
    pub fn disk_room(&self) -> Option<u64> {
        self.free_bytes().map(|free| free.saturating_sub(self.min_free))
    }

    /// Keeps measuring the disk, and calls `report` whenever its condition changes.
    pub async fn watch(self: Arc<Self>, report: impl Fn(DiskCondition)) {
        let warning = Throttle::default();
        let mut last_stall = None;
        let mut reported = DiskCondition::default();
        loop {
            let free_bytes = self.directory.as_ref().and_then(|directory| directory.free_bytes().ok());
            *self.free_bytes.lock().expect("no holder panics") = free_bytes;
            if self.health.stall() >= STALL_LIMIT {
                last_stall = Some(Instant::now());
                if warning.allows() {
                    tracing::warn!("this node's disk has kept a write waiting for over a second");
                }
            }
            let condition = DiskCondition {
                is_low: self.disk_room() == Some(0),
                is_slow: last_stall.is_some_and(|at| at.elapsed() < SLOW_FOR),
            };
            if std::mem::replace(&mut reported, condition) != condition {
                report(condition);
            }
            sleep(WATCH_INTERVAL).await;
        }
    }
}
