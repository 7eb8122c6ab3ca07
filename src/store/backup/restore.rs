//! Founds a new store from a backup, or from the data directory of a surviving replica. The source is never
//! changed.
//!
//! The new store has one voter and a new id, so no node of the old store can join it.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use openraft::storage::RaftLogReader;
use openraft::vote::leader_id_adv::LeaderId;

use super::Label;
use crate::config::Name;
use crate::runtime::{self, wall_clock};
use crate::store::cluster::founding::new_store_id;
use crate::store::disk::directory::{DataDirectory, FORMAT, REPLICA};
use crate::store::disk::health::DiskHealth;
use crate::store::disk::{Disk, put_meta};
use crate::store::machine::apply::CLOCK;
use crate::store::raft::log::Log;
use crate::store::raft::records::{LogId, LogIdRecord, Membership, Progress, Row};
use crate::store::raft::state::{SnapshotRows, State, replace_rows};
use crate::store::{ApplyContext, Machines, backup, migrate};

/// The new data directory, and the node that will use it.
pub struct RestoreTarget<'a> {
    pub data_dir: &'a Path,
    pub cluster: &'a Name,
    pub node: &'a Name,
}

/// Restores `source`, which is a backup file or a data directory, and returns its label. Calls `progress` with the
/// size in bytes of each chunk of rows.
pub async fn restore(
    source: &Path,
    target: RestoreTarget<'_>,
    machines: Machines,
    progress: impl Fn(u64) + Send + 'static,
) -> Result<Label> {
    let machines = Arc::new(machines);
    let shown = target.data_dir.display();
    let is_empty = fs::read_dir(target.data_dir)
        .map_or(true, |files| files.flatten().all(|file| file.file_name() == "lost+found"));
    ensure!(is_empty, "{shown} is not empty; restore into a new directory");
    // Build the replica in a temporary directory on the target's file system, so that it can be renamed into place.
    // The temporary directory is removed on success and on failure.
    let existing_ancestor =
        std::path::absolute(target.data_dir)?.ancestors().find(|path| path.is_dir()).map(Path::to_owned);
    let scratch =
        tempfile::Builder::new().prefix(".restoring-").tempdir_in(existing_ancestor.unwrap_or_default());
    let scratch = scratch.with_context(|| format!("cannot write to {shown}"))?;
    let file = scratch.path().join("restored.redb");
    let build = async {
        let (label, rows) = match source.is_dir() {
            true => read_survivor(source, scratch.path(), machines.clone()).await?,
            false => backup::open(BufReader::new(File::open(source)?))?,
        };
        let chunk_size =
            |rows: &Vec<Row>| rows.iter().map(|row| (row.key.len() + row.value.len()) as u64).sum();
        let rows = Box::new(rows.inspect(move |chunk| progress(chunk.as_ref().map_or(0, chunk_size))));
        // The store's id is the base of its fences, so it must exceed every fence in the source.
        let store = new_store_id().max(label.fence + 1);
        create_replica(&file, target.node, store, label.format, rows, machines).await?;
        anyhow::Ok((label, store))
    };
    let (label, store) = build
        .await
        .with_context(|| format!("cannot restore from {}, so nothing was changed", source.display()))?;
    let directory = DataDirectory::open(target.data_dir, target.cluster, target.node)?;
    directory.bind(store)?;
    fs::rename(file, target.data_dir.join(REPLICA))?;
    directory.replica_file()?;
    Ok(label)
}

/// Copies a surviving replica to `scratch`, applies its whole log, and returns the resulting rows.
///
/// Entries that the replica did not know to be committed are applied too, because they may have been acknowledged.
async fn read_survivor(
    source: &Path,
    scratch: &Path,
    machines: Arc<Machines>,
) -> Result<(Label, SnapshotRows)> {
    let (_lock, store) = DataDirectory::borrow(source)?;
    for file in fs::read_dir(source)?.flatten().filter(|file| file.path().is_file()) {
        fs::copy(file.path(), scratch.join(file.file_name()))?;
    }
    let disk = Disk::open(&scratch.join(REPLICA), DiskHealth::default())?;
    migrate::upgrade(scratch, &disk, &machines)?;
    let mut log = Log::open(scratch, &disk)?;
    let state = State::open(&disk, machines, store)?;
    loop {
        let next = state.rows().progress.applied.map_or(0, |applied| LogId::from(applied).index + 1);
        let entries = log.limited_get_log_entries(next, u64::MAX).await?;
        if entries.is_empty() {
            break;
        }
        entries.into_iter().try_for_each(|entry| state.apply_entry(entry).map(drop))?;
        state.save_if_full().await?;
    }
    ensure!(
        state.rows().progress.applied.is_some(),
        "the replica is empty; use the directory of a node that was a voter"
    );
    state.save().await?;
    let (label, rows) = backup::unlabel(backup::labelled_rows(&state)?)?;
    // The closure owns `disk`, which keeps the file open for as long as the rows are read.
    Ok((label, Box::new(rows.inspect(move |_| _ = &disk))))
}

/// Creates the new store's only replica in `file`. The replica looks as if it had installed a snapshot, so each
/// replica that joins is sent a snapshot instead of the log.
async fn create_replica(
    file: &Path,
    node: &Name,
    store: u64,
    format: u64,
    rows: SnapshotRows,
    machines: Arc<Machines>,
) -> io::Result<()> {
    let disk = Disk::open(file, DiskHealth::default())?;
    let replica = runtime::random_range(1..=u64::MAX);
    let first = LogIdRecord::from(LogId::new(LeaderId { term: 0, node_id: 0 }, 1));
    let voters = Membership::from(std::collections::BTreeMap::from([(replica, node.to_string())]));
    disk.write(|tables| {
        replace_rows(tables, rows)?;
        put_meta(tables, "format", &FORMAT)?;
        put_meta(tables, "replica", &replica)?;
        put_meta(tables, "purged", &first)?;
        put_meta(
            tables,
            "progress",
            &Progress {
                applied: Some(first),
                membership_at: Some(first),
                membership: Some((&voters).into()),
            },
        )
    })?;
    let state = State::open(&disk, machines.clone(), store)?;
    if format < FORMAT {
        migrate::upgrade_rows(&state, &machines)?;
    }
    {
        let rows = &mut *state.rows();
        let context = ApplyContext {
            fence: store,
            now: CLOCK.get(rows, "")?.unwrap_or(0),
            wall: wall_clock(),
            disk_room: None,
        };
        machines.restored.iter().try_for_each(|adjust| adjust(rows, context))?;
    }
    state.save().await
}
