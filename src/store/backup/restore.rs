//! Founds a new store from a backup, or from one replica that has survived the rest. The source is only read.
//!
//! The new store has one voter and another id, so no node of the old one can join it.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use openraft::storage::RaftLogReader;
use openraft::vote::leader_id_adv::LeaderId;

use super::Label;
use crate::config::Name;
use crate::process::wall_clock;
use crate::store::backup;
use crate::store::cluster::founding::new_store_id;
use crate::store::disk::directory::{DataDirectory, FORMAT, REPLICA};
use crate::store::disk::health::DiskHealth;
use crate::store::disk::{Disk, put_meta};
use crate::store::machine::apply::CLOCK;
use crate::store::raft::log::Log;
use crate::store::raft::records::{LogId, LogIdRecord, Membership, Progress};
use crate::store::raft::state::{SnapshotRows, State, replace_rows};
use crate::store::{ApplyContext, Machines, migrate};

/// Who the new data directory is for.
pub struct RestoreTarget<'a> {
    pub data_dir: &'a Path,
    pub cluster: &'a Name,
    pub node: &'a Name,
}

/// `progress` is told the size of each piece that has been written.
pub async fn restore(
    source: &Path,
    target: RestoreTarget<'_>,
    machines: Machines,
    progress: impl Fn(u64) + Send + 'static,
) -> Result<Label> {
    let (machines, shown) = (Arc::new(machines), target.data_dir.display());
    let is_empty = fs::read_dir(target.data_dir)
        .map_or(true, |files| files.flatten().all(|file| file.file_name() == "lost+found"));
    ensure!(is_empty, "{shown} is not empty; restore into a new directory");
    // On the same disk as the result, and gone again whatever happens.
    let nearest =
        std::path::absolute(target.data_dir)?.ancestors().find(|path| path.is_dir()).map(Path::to_owned);
    let scratch = tempfile::Builder::new().prefix(".restoring-").tempdir_in(nearest.unwrap_or_default());
    let scratch = scratch.with_context(|| format!("cannot write to {shown}"))?;
    let file = scratch.path().join("restored.redb");
    let build = async {
        let (label, rows) = match source.is_dir() {
            true => read_survivor(source, scratch.path(), machines.clone()).await?,
            false => backup::open(BufReader::new(File::open(source)?))?,
        };
        let size = |rows: &Vec<crate::store::raft::records::Row>| {
            rows.iter().map(|row| (row.key.len() + row.value.len()) as u64).sum()
        };
        let rows = Box::new(rows.inspect(move |chunk| progress(chunk.as_ref().map_or(0, size))));
        let store = new_store_id().max(label.fence + 1);
        found(&file, target.node, store, label.format, rows, machines).await?;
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

/// Applies all of its log, since an entry that it did not know to be committed may have been acknowledged.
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
    let (mut log, state) = (Log::open(scratch, &disk)?, State::open(&disk, machines, store)?);
    let next = state.rows().progress.applied.map_or(0, |applied| LogId::from(applied).index + 1);
    let mut entries = std::pin::pin!(log.entries_stream(next..).await);
    while let Some(entry) = entries.try_next().await? {
        state.apply_entry(entry)?;
        state.save_if_full().await?;
    }
    ensure!(
        state.rows().progress.applied.is_some(),
        "its replica is empty; use the directory of a node that was a voter"
    );
    state.save().await?;
    let (label, rows) = backup::unlabel(backup::labelled_rows(&state)?)?;
    // The file must stay open for as long as it is read.
    Ok((label, Box::new(rows.inspect(move |_| _ = &disk))))
}

/// Makes a replica that looks as if it had installed a snapshot, so that those who join are sent one.
async fn found(
    file: &Path,
    node: &Name,
    store: u64,
    format: u64,
    rows: SnapshotRows,
    machines: Arc<Machines>,
) -> io::Result<()> {
    let (disk, replica) = (Disk::open(file, DiskHealth::default())?, rand::random_range(1..=u64::MAX));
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
        let stamp = ApplyContext {
            fence: store,
            now: CLOCK.get(rows, "")?.unwrap_or(0),
            wall: wall_clock(),
            disk_room: None,
        };
        machines.restored.iter().try_for_each(|adjust| adjust(rows, stamp))?;
    }
    state.save().await
}
