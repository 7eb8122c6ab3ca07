//! A replica's redb file. Every row has a checksum, and every write is one synced transaction.

pub mod bulk;
pub mod directory;
pub mod file;
pub mod health;
pub mod journal;
pub mod layers;
pub mod volume;

use std::io;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use redb::{
    CompactionMode, Database, ReadOnlyTable, ReadableDatabase, ReadableTableMetadata, TableDefinition,
    WriteTransaction,
};

use super::machine::rows::{Rows, Visit};
use file::ShrinkingFile;
use health::{DiskHealth, damaged};

use crate::runtime::{scaled, spawn_disk_work};

type Definition = TableDefinition<'static, &'static str, &'static [u8]>;

/// The table of the state machines' rows. A snapshot holds exactly these rows.
pub const STATE: Definition = TableDefinition::new("state");
/// The table of data that belongs to this replica alone, such as its id, its vote and its last applied entry.
pub const META: Definition = TableDefinition::new("meta");

const CACHE_SIZE: usize = 8 << 20;
/// The largest file whose integrity is checked when it is opened. Checking a larger file would delay a restart, so
/// that file is checked while the replica serves.
const MAX_SIZE_CHECKED_AT_OPEN: usize = 256 << 20;
/// The fewest bytes that a compaction must free. The gain must be large, because the replica is out of service
/// during a compaction.
const MIN_COMPACTION_GAIN: usize = 32 << 20;
/// The most bytes of rows that a compaction may have to move. This limit keeps the compaction short.
const MAX_COMPACTION_SIZE: u64 = 256 << 20;

/// A handle to the open redb file. Clones share the database.
#[derive(Clone)]
pub struct Disk {
    database: Arc<OpenDatabase>,
    pub file: ShrinkingFile,
    pub health: DiskHealth,
    /// Whether the whole file's integrity was checked when it was opened.
    pub was_checked: bool,
}

/// A database that catches a panic while it is dropped.
///
/// redb writes to its file on closing, and may panic if the file is damaged. The process must survive that panic,
/// so that it can set the file aside.
struct OpenDatabase(Option<Database>);

impl Deref for OpenDatabase {
    type Target = Database;

    fn deref(&self) -> &Database {
        self.0.as_ref().expect("the database is taken only in `drop`")
    }
}

impl Drop for OpenDatabase {
    fn drop(&mut self) {
        crate::process::catch_panic(|| drop(self.0.take()));
    }
}

/// A read-only view of the file as it was at one moment.
pub struct DiskView {
    state: ReadOnlyTable<&'static str, &'static [u8]>,
    meta: ReadOnlyTable<&'static str, &'static [u8]>,
    health: DiskHealth,
}

impl Disk {
    /// Opens or creates the file. The error has the kind `InvalidData` if the file is damaged.
    pub fn open(path: &Path, health: DiskHealth) -> io::Result<Self> {
        let file = ShrinkingFile::open(path, health.clone())?;
        let was_checked = file.length()? <= scaled(MAX_SIZE_CHECKED_AT_OPEN) as u64;
        let mut builder = Database::builder();
        builder.set_cache_size(scaled(CACHE_SIZE)).set_check_integrity_on_open(was_checked);
        // redb writes and syncs its header on opening. This also makes a commit durable if its last sync failed.
        let database = health.watch(|| builder.create_with_backend(file.clone()).map_err(failure))?;
        let disk = Self { database: OpenDatabase(Some(database)).into(), file, health, was_checked };
        let is_new =
            || Ok(matches!(disk.view()?.open_table(META), Err(redb::TableError::TableDoesNotExist(_))));
        if disk.health.watch(is_new)? {
            disk.write(|tables| {
                tables.open_table(STATE).and(tables.open_table(META)).map(drop).map_err(failure)
            })?;
        }
        Ok(disk)
    }

    /// Returns whether [`Self::compact`] is worthwhile. Without a compaction, the file can shrink only as far as
    /// its last used page.
    pub fn is_mostly_empty(&self) -> io::Result<bool> {
        let saved = self.saved()?;
        let space_taken = self.file.space_taken()?;
        let limit = MAX_COMPACTION_SIZE.min(space_taken / 2);
        let mut size = 0;
        saved.scan("", "", &mut |key, row| {
            size += (key.len() + row.len()) as u64;
            Ok(size <= limit)
        })?;
        if size > limit {
            return Ok(false);
        }
        let pages = self.health.watch(|| saved.state.stats().map_err(failure))?;
        let space_used = pages.stored_bytes() + pages.metadata_bytes() + pages.fragmented_bytes();
        Ok(space_taken > scaled(MIN_COMPACTION_GAIN) as u64 + 2 * space_used)
    }

    /// Moves the rows to the start of the file. Fails with `ResourceBusy` if this `Disk` has a clone.
    pub fn compact(&mut self) -> io::Result<()> {
        let database = Arc::get_mut(&mut self.database)
            .and_then(|open| open.0.as_mut())
            .ok_or(io::ErrorKind::ResourceBusy)?;
        self.health.watch(|| database.compact(CompactionMode::Balanced).map(drop).map_err(failure))?;
        // An empty commit saves redb's allocator state, so that a restart needs no repair.
        self.write(|_| Ok(()))
    }

    pub fn view(&self) -> io::Result<redb::ReadTransaction> {
        self.database.begin_read().map_err(failure)
    }

    pub fn saved(&self) -> io::Result<DiskView> {
        self.health.watch(|| {
            let view = self.view()?;
            let open = |table| view.open_table(table).map_err(failure);
            Ok(DiskView { state: open(STATE)?, meta: open(META)?, health: self.health.clone() })
        })
    }

    pub fn meta<M: Message + Default>(&self, key: &str) -> io::Result<Option<M>> {
        self.saved()?.meta(key)
    }

    /// Runs `work` in one transaction, and blocks until the transaction is synced.
    pub fn write(&self, work: impl FnOnce(&WriteTransaction) -> io::Result<()>) -> io::Result<()> {
        self.health.watch(|| {
            let mut tables = self.database.begin_write().map_err(failure)?;
            // Quick repair turns on two-phase commit. Without it, redb would mistake damage to the last commit for
            // a crash during that commit, and would silently roll the commit back.
            tables.set_quick_repair(true);
            work(&tables)?;
            tables.commit().map_err(failure)
        })
    }

    pub async fn set_meta(&self, key: &'static str, message: impl Message + 'static) -> io::Result<()> {
        let disk = self.clone();
        let _operation = self.health.begin_operation();
        spawn_disk_work(move || disk.write(|tables| put_meta(tables, key, &message))).await?
    }
}

impl DiskView {
    pub fn meta<M: Message + Default>(&self, key: &str) -> io::Result<Option<M>> {
        self.get(&self.meta, key)?.map(|bytes| Ok(M::decode(bytes)?)).transpose()
    }

    fn get(&self, table: &ReadOnlyTable<&str, &[u8]>, key: &str) -> io::Result<Option<Bytes>> {
        self.health.watch(|| {
            let sealed = table.get_owned(key).map_err(failure)?;
            sealed
                .map(|sealed| verify_checksum(key.as_bytes(), sealed.value()).map(Bytes::copy_from_slice))
                .transpose()
        })
    }
}

impl Rows for DiskView {
    fn read(&self, key: &str) -> io::Result<Option<Bytes>> {
        self.get(&self.state, key)
    }

    fn scan(&self, prefix: &str, from: &str, visit: Visit<'_>) -> io::Result<()> {
        let mut rows =
            self.health.watch(|| redb::ReadableTable::range(&self.state, from..).map_err(failure))?;
        while let Some((key, sealed)) = self.health.watch(|| rows.next().transpose().map_err(failure))? {
            let (key, value) = self
                .health
                .watch(|| Ok((key.value(), verify_checksum(key.value().as_bytes(), sealed.value())?)))?;
            if !key.starts_with(prefix) || !visit(key, value)? {
                break;
            }
        }
        Ok(())
    }
}

/// Converts a redb error to an I/O error. Corruption and truncation are reported as damage.
pub fn failure(error: impl Into<redb::Error>) -> io::Error {
    match error.into() {
        redb::Error::Corrupted(what) => damaged(&what),
        redb::Error::Io(error) if error.kind() == io::ErrorKind::UnexpectedEof => damaged("it is truncated"),
        redb::Error::Io(error) => error,
        other => io::Error::other(other),
    }
}

/// Appends a checksum to a row's value. The checksum also covers the key, which detects a valid value under the
/// wrong key.
pub fn add_checksum(key: &[u8], value: &[u8]) -> Vec<u8> {
    [value, &crc(key, value)].concat()
}

/// Verifies and removes the checksum that [`add_checksum`] appended.
pub fn verify_checksum<'a>(key: &[u8], sealed: &'a [u8]) -> io::Result<&'a [u8]> {
    let value = sealed.split_last_chunk().filter(|(value, sum)| **sum == crc(key, value));
    value.map(|(value, _)| value).ok_or_else(|| damaged("a row fails its checksum"))
}

fn crc(key: &[u8], value: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key);
    hasher.update(value);
    hasher.finalize().to_le_bytes()
}

/// Writes a row with its checksum, or removes the row if `value` is `None`.
pub fn put(table: &mut redb::Table<'_, &str, &[u8]>, key: &str, value: Option<&[u8]>) -> io::Result<()> {
    match value {
        Some(value) => table.insert(key, add_checksum(key.as_bytes(), value).as_slice()).map(drop),
        None => table.remove(key).map(drop),
    }
    .map_err(failure)
}

pub fn put_meta(tables: &WriteTransaction, key: &str, message: &impl Message) -> io::Result<()> {
    put(&mut tables.open_table(META).map_err(failure)?, key, Some(&message.encode_to_vec()))
}
