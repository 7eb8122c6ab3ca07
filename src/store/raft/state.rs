//! Raft's state machine. It applies log entries to the rows, saves the rows, and makes and installs snapshots.
//!
//! A snapshot is a read transaction. It costs nothing until a replica needs it, and its rows are then streamed.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures_util::{Stream, TryStreamExt};
use openraft::EntryPayload;
use openraft::storage::{EntryResponder, RaftSnapshotBuilder, RaftStateMachine};
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use redb::WriteTransaction;
use tokio::sync::Notify;

use super::records::{Entry, LogId, Progress, Replies, Row, Types};
use super::wire::Lane;
use crate::runtime::{self, Instant, scaled, spawn_disk_work};
use crate::store::disk::bulk::{put_in_order, remove_in_order};
use crate::store::disk::layers::Layers;
use crate::store::disk::{Disk, DiskView, STATE, failure, put_meta};
use crate::store::machine::apply::Applier;
use crate::store::{Machines, Rows};

/// A save begins once the unsaved changes exceed this size.
const SAVE_SIZE: usize = 4 << 20;
/// While the unsaved changes exceed this size, the leader proposes no bulk data.
const ADMISSION_LIMIT: usize = 2 * SAVE_SIZE;
/// While they exceed this size, the leader proposes no large entry of small commands either.
const SMALL_ADMISSION_LIMIT: usize = 3 * SAVE_SIZE;
/// Above this size of unsaved changes, applying waits for a save. That also delays reads and session renewals.
const APPLY_LIMIT: usize = 4 * SAVE_SIZE;
const ROOM_POLL: Duration = Duration::from_millis(2);
/// Applying yields after this long, because heartbeats and session renewals share the thread.
const LONGEST_RUN: Duration = Duration::from_millis(2);
const CHUNK_SIZE: usize = 256 * 1024;

/// A snapshot's rows, in batches.
pub type SnapshotRows = Box<dyn Iterator<Item = io::Result<Vec<Row>>> + Send>;
pub type Snapshot = SnapshotOf<Types, SnapshotRows>;

/// The replicated state machine. Clones share their state.
#[derive(Clone)]
pub struct State {
    pub disk: Disk,
    machines: Arc<Machines>,
    /// The number that is added to a log index to make a fence. It is the store's id, which is the wall clock in
    /// microseconds at the store's founding.
    pub fence_base: u64,
    /// The saved rows, with the unsaved changes on top.
    layers: Arc<Mutex<Layers>>,
    /// Held during a save or the installation of a snapshot, so that only one of them writes the file's rows.
    saving: Arc<Mutex<()>>,
    wants_saving: Arc<Notify>,
}

impl State {
    pub fn open(disk: &Disk, machines: Arc<Machines>, fence_base: u64) -> io::Result<Self> {
        let layers = Mutex::new(Layers::over(disk.saved()?)?).into();
        Ok(Self {
            disk: disk.clone(),
            machines,
            fence_base,
            layers,
            saving: Arc::default(),
            wants_saving: Arc::default(),
        })
    }

    /// The rows as they are after the last entry that was applied.
    pub fn rows(&self) -> MutexGuard<'_, Layers> {
        self.layers.lock().expect("no holder panics")
    }

    pub async fn save(&self) -> io::Result<()> {
        let state = self.clone();
        spawn_disk_work(move || state.save_blocking()).await?
    }

    /// Writes the unsaved changes and the last applied log id to disk, in one transaction.
    pub fn save_blocking(&self) -> io::Result<()> {
        let _saving = self.saving.lock();
        let (changes, progress) = {
            let mut layers = self.rows();
            (layers.begin_save()?, layers.progress.clone())
        };
        self.disk.write(|tables| {
            let mut table = tables.open_table(STATE).map_err(failure)?;
            let removed = changes.iter().filter(|(_, value)| value.is_none()).map(|(key, _)| key.as_str());
            remove_in_order(&mut table, &Vec::from_iter(removed))?;
            put_in_order(
                &mut table,
                changes.iter().filter_map(|(key, value)| Some((key.as_str(), value.as_deref()?))),
            )?;
            put_meta(tables, "progress", &progress)
        })?;
        let saved = self.disk.saved()?;
        self.rows().end_save(saved);
        Ok(())
    }

    /// Requests a save in the background above [`SAVE_SIZE`], and waits for a save above [`APPLY_LIMIT`].
    pub async fn save_if_full(&self) -> io::Result<()> {
        let unsaved = self.rows().unsaved_size();
        if unsaved > scaled(APPLY_LIMIT) {
            let _operation = self.disk.health.begin_operation();
            self.save().await?;
        } else if unsaved > scaled(SAVE_SIZE) {
            self.wants_saving.notify_one();
        }
        Ok(())
    }

    pub async fn until_save_is_due(&self) {
        while self.rows().unsaved_size() <= scaled(SAVE_SIZE) {
            self.wants_saving.notified().await;
        }
    }

    /// Waits until a large entry can be applied without waiting for a save.
    pub async fn until_room(&self, lane: Lane) {
        let limit = if lane == Lane::Bulk { ADMISSION_LIMIT } else { SMALL_ADMISSION_LIMIT };
        while self.rows().unsaved_size() > scaled(limit) {
            runtime::sleep(ROOM_POLL).await;
        }
    }

    pub fn apply_entry(&self, Entry { log_id, payload }: Entry) -> io::Result<Replies> {
        let rows = &mut *self.rows();
        rows.progress.applied = Some(log_id.into());
        match payload {
            // An error poisons the rows, because a partly applied entry must never be saved.
            EntryPayload::Normal(proposal) => {
                let applier = Applier::new(&self.machines, &self.disk.health, rows, self.fence_base);
                return applier.apply(log_id, &proposal).inspect_err(|_| rows.poison());
            }
            EntryPayload::Membership(membership) => {
                rows.progress.membership_at = Some(log_id.into());
                rows.progress.membership = Some((&membership).into());
            }
            EntryPayload::Blank => {}
        }
        Ok(Replies::new())
    }
}

/// Makes a snapshot of the saved rows. Each row's checksum is verified as it is read, so damage is never passed on.
pub fn snapshot(saved: DiskView) -> io::Result<Snapshot> {
    let (last_log_id, last_membership) =
        saved.meta::<Progress>("progress")?.unwrap_or_default().into_parts()?;
    let mut from = String::new();
    let chunks = std::iter::from_fn(move || {
        let mut chunk = Vec::<Row>::new();
        let mut size = 0;
        let scanned = saved.scan("", &from, &mut |key, value| {
            chunk.push(Row { key: key.into(), value: bytes::Bytes::copy_from_slice(value) });
            size += key.len() + value.len();
            Ok(size < scaled(CHUNK_SIZE))
        });
        if scanned.is_ok() {
            from = format!("{}\0", chunk.last()?.key);
        }
        Some(scanned.map(|()| chunk))
    });
    Ok(Snapshot {
        meta: SnapshotMetaOf::<Types> { last_log_id, last_membership },
        snapshot: Box::new(chunks),
    })
}

/// Replaces all saved rows with those of a snapshot.
pub fn replace_rows(tables: &WriteTransaction, chunks: SnapshotRows) -> io::Result<()> {
    tables.delete_table(STATE).map_err(failure)?;
    let mut table = tables.open_table(STATE).map_err(failure)?;
    for chunk in chunks {
        put_in_order(&mut table, chunk?.iter().map(|row| (row.key.as_str(), &*row.value)))?;
    }
    put_meta(tables, "has_snapshot", &true)
}

impl RaftStateMachine<Types> for State {
    type SnapshotData = SnapshotRows;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembershipOf<Types>)> {
        self.rows().progress.clone().into_parts()
    }

    /// Replies are sent without waiting for a save, because a majority has already synced the entries to its logs.
    async fn apply<S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send>(
        &mut self,
        mut entries: S,
    ) -> io::Result<()> {
        let mut running_since = Instant::now();
        while let Some((entry, responder)) = entries.try_next().await? {
            let replies = self.apply_entry(entry)?;
            if let Some(responder) = responder {
                responder.send(replies);
            }
            self.save_if_full().await?;
            if running_since.elapsed() > LONGEST_RUN {
                runtime::yield_now().await;
                running_since = Instant::now();
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMetaOf<Types>,
        chunks: SnapshotRows,
    ) -> io::Result<()> {
        let state = self.clone();
        let progress = Progress::new(meta.last_log_id, &meta.last_membership);
        spawn_disk_work(move || {
            let _saving = state.saving.lock();
            state
                .disk
                .write(|tables| replace_rows(tables, chunks).and(put_meta(tables, "progress", &progress)))?;
            *state.rows() = Layers::over(state.disk.saved()?)?;
            Ok(())
        })
        .await?
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let saved = self.disk.saved()?;
        saved.meta::<bool>("has_snapshot")?.map(|_| snapshot(saved)).transpose()
    }
}

impl RaftSnapshotBuilder<Types> for State {
    type SnapshotData = SnapshotRows;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        self.save().await?;
        if self.disk.meta::<bool>("has_snapshot")?.is_none() {
            self.disk.set_meta("has_snapshot", true).await?;
        }
        snapshot(self.disk.saved()?)
    }
}
