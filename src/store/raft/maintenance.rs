//! A replica's background maintenance: saving its rows, trimming its log, releasing disk space, and verifying a large
//! file.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use tracing::info;

use super::replica::Replica;
use crate::runtime::{scaled, sleep, spawn_disk_work, timeout};
use crate::store::Rows;
use crate::store::disk::Disk;
use crate::store::disk::health::damaged;
use crate::telemetry::Throttle;

const SAVE_INTERVAL: Duration = Duration::from_secs(5);
const TRIM_INTERVAL: Duration = Duration::from_millis(100);
/// How many bytes of log are kept after a trim, unless `store.log_entries` is reached first.
const LOG_SIZE: usize = 64 << 20;
/// The most bytes of log that the leader keeps for a follower that is catching up.
const MAX_CATCH_UP_LOG_SIZE: usize = 1 << 30;
const COMPACTION_INTERVAL: Duration = Duration::from_secs(5);
/// How many rows are verified between two pauses.
const VERIFY_BATCH_ROWS: usize = 2000;

impl Replica {
    /// Runs the maintenance tasks. Returns only if the disk fails.
    pub async fn maintain_disk(&self) -> io::Result<Infallible> {
        let (never, ..) = tokio::try_join!(
            self.keep_saving(),
            self.keep_trimming(),
            keep_shrinking(&self.state.disk),
            verify_rows(&self.state.disk)
        )?;
        Ok(never)
    }

    /// Returns once the disk is low, the replica's file is mostly empty, and the leader allows this replica to pause.
    pub async fn until_compaction_is_due(&self) -> io::Result<()> {
        let notice = Throttle::default();
        loop {
            sleep(COMPACTION_INTERVAL).await;
            let disk = self.state.disk.clone();
            if self.volume.disk_room() != Some(0)
                || !spawn_disk_work(move || disk.is_mostly_empty()).await??
            {
                continue;
            }
            if self.request_pause().await {
                return Ok(());
            }
            if notice.allows() {
                info!("the disk is low; this node's replica will be compacted once the store can spare it");
            }
        }
    }

    async fn keep_saving(&self) -> io::Result<Infallible> {
        loop {
            let _ = timeout(SAVE_INTERVAL, self.state.until_save_is_due()).await;
            self.state.rows().remove_closed_watchers();
            if self.state.rows().unsaved_size() > 0 {
                self.state.save().await?;
            }
        }
    }

    /// Trims the log whenever it exceeds its limits by half. The slack makes trims rare, since each trim costs a save.
    async fn keep_trimming(&self) -> io::Result<Infallible> {
        let entries = u64::from(self.settings.log_entries);
        let size = scaled(LOG_SIZE);
        loop {
            sleep(TRIM_INTERVAL).await;
            if self.log.excess_over(entries + entries / 2, size + size / 2).is_none() {
                continue;
            }
            let wanted = self.log.excess_over(entries, size);
            let lowest_match = self.lowest_match_index();
            let forced = self.log.excess_over(entries.max(1_000_000), scaled(MAX_CATCH_UP_LOG_SIZE));
            // Keep the entries that a responding follower still needs, unless the log has grown too large.
            let upto = lowest_match.map_or(wanted, |lowest_match| wanted.min(Some(lowest_match))).max(forced);
            let metrics = self.metrics();
            let Some(upto) = upto.filter(|_| upto > metrics.purged.map(|purged| purged.index)) else {
                continue;
            };
            if metrics.snapshot.is_none_or(|snapshot| snapshot.index < upto) {
                self.raft.trigger().snapshot().await.map_err(io::Error::other)?;
            }
            self.raft.trigger().purge_log(upto).await.map_err(io::Error::other)?;
        }
    }
}

/// Returns the unused end of the replica's file to the file system, a step at a time.
async fn keep_shrinking(disk: &Disk) -> io::Result<()> {
    loop {
        sleep(TRIM_INTERVAL).await;
        if disk.file.has_excess()? {
            let file = disk.file.clone();
            spawn_disk_work(move || file.shrink()).await??;
        }
    }
}

/// Verifies a file that was not checked when it was opened. It scans every row in order and also looks each row up by
/// its key, which visits every page of the B-tree.
async fn verify_rows(disk: &Disk) -> io::Result<()> {
    let mut next = (!disk.was_checked).then(String::new);
    while let Some(from) = next {
        let disk = disk.clone();
        let verify_batch = move || {
            let saved = disk.saved()?;
            let mut last = None::<String>;
            let mut count = 0;
            disk.health.watch(|| {
                saved.scan("", &from, &mut |key, _| {
                    if saved.read(key)?.is_none()
                        || last.replace(key.into()).is_some_and(|last| *last >= *key)
                    {
                        return Err(damaged("a row is out of place"));
                    }
                    count += 1;
                    Ok(count < VERIFY_BATCH_ROWS)
                })
            })?;
            io::Result::Ok(last.map(|last| last + "\0"))
        };
        next = spawn_disk_work(verify_batch).await??;
        sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}
