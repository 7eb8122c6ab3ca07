//! A replica's chores: saving its rows, trimming its log, giving space back, and checking a large file.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tracing::info;

use super::replica::Replica;
use crate::store::Rows;
use crate::store::disk::Disk;
use crate::store::disk::health::damaged;
use crate::telemetry::Throttle;

const SAVE_INTERVAL: Duration = Duration::from_secs(5);
const TRIM_INTERVAL: Duration = Duration::from_millis(100);
/// The log that is kept behind the state, unless `store.log_entries` is reached first.
const LOG_SIZE: u64 = 64 << 20;
/// While a replica is catching up, the leader keeps this much for it.
const LOG_SIZE_FOR_LAGGARDS: u64 = 1 << 30;
const COMPACTION_INTERVAL: Duration = Duration::from_secs(5);
const CHECKED_AT_ONCE: usize = 2000;

impl Replica {
    /// Returns only if the disk fails.
    pub async fn keep_disk(&self) -> io::Result<Infallible> {
        let (never, ..) = tokio::try_join!(
            self.keep_saving(),
            self.keep_trimming(),
            keep_shrinking(&self.state.disk),
            check(&self.state.disk)
        )?;
        Ok(never)
    }

    /// Returns when the disk is low, a file that is mostly empty is why, and the store can spare this replica.
    pub async fn until_compaction_is_due(&self) -> io::Result<()> {
        let notice = Throttle::default();
        loop {
            sleep(COMPACTION_INTERVAL).await;
            let disk = self.state.disk.clone();
            if self.volume.disk_room() != Some(0) || !spawn_blocking(move || disk.is_mostly_empty()).await?? {
                continue;
            }
            if self.ask_to_pause().await {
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

    /// Waits until there is half as much again to trim, since each trim costs a save.
    async fn keep_trimming(&self) -> io::Result<Infallible> {
        let entries = u64::from(self.settings.log_entries);
        loop {
            sleep(TRIM_INTERVAL).await;
            if self.log.excess_over(entries + entries / 2, LOG_SIZE + LOG_SIZE / 2).is_none() {
                continue;
            }
            let (wanted, needed) = (self.log.excess_over(entries, LOG_SIZE), self.laggards_progress());
            let forced = self.log.excess_over(entries.max(1_000_000), LOG_SIZE_FOR_LAGGARDS);
            let (upto, metrics) =
                (needed.map_or(wanted, |needed| wanted.min(Some(needed))).max(forced), self.metrics());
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

async fn keep_shrinking(disk: &Disk) -> io::Result<()> {
    loop {
        sleep(TRIM_INTERVAL).await;
        if disk.file.has_excess()? {
            let file = disk.file.clone();
            spawn_blocking(move || file.shrink()).await??;
        }
    }
}

/// Reads every row in order, and looks each up again, which tries every page of the tree.
async fn check(disk: &Disk) -> io::Result<()> {
    let mut next = (!disk.was_checked).then(String::new);
    while let Some(from) = next {
        let disk = disk.clone();
        let check_some = move || {
            let (saved, mut last, mut count) = (disk.saved()?, None::<String>, 0);
            disk.health.watch(|| {
                saved.scan("", &from, &mut |key, _| {
                    if saved.read(key)?.is_none()
                        || last.replace(key.into()).is_some_and(|last| *last >= *key)
                    {
                        return Err(damaged("a row is out of place"));
                    }
                    count += 1;
                    Ok(count < CHECKED_AT_ONCE)
                })
            })?;
            io::Result::Ok(last.map(|last| last + "\0"))
        };
        next = spawn_blocking(check_some).await??;
        sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}
