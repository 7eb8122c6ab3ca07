//! A replica's redb file, with a checksum on every row. Each write is one transaction, and is synced.

pub mod bulk;
pub mod directory;
pub mod file;
pub mod health;
pub mod journal;
pub mod layers;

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

type Definition = TableDefinition<'static, &'static str, &'static [u8]>;

/// The machines' rows, which are what a snapshot holds.
pub const STATE: Definition = TableDefinition::new("state");
/// This replica's own: its id, its vote, and how far it has got.
pub const META: Definition = TableDefinition::new("meta");

const CACHE_SIZE: usize = 8 << 20;
/// Checking a larger file would keep a restarted node waiting, so it is checked while it serves.
const CHECKED_AT_OPEN: u64 = 256 << 20;
/// The replica is out of service while it is compacted, so that is done only for a large gain at a small cost.
const MIN_GAIN: u64 = 32 << 20;
const MAX_COMPACTED: u64 = 256 << 20;

#[derive(Clone)]
pub struct Disk {
    database: Arc<OpenDatabase>,
    pub file: ShrinkingFile,
    pub health: DiskHealth,
    pub was_checked: bool,
}

/// redb writes to its file as it closes it, and may panic if the file is damaged. That must not end the process,
/// which has yet to set the file aside.
struct OpenDatabase(Option<Database>);

impl Deref for OpenDatabase {
    type Target = Database;

    fn deref(&self) -> &Database {
        self.0.as_ref().expect("it is taken only when it is dropped")
    }
}

impl Drop for OpenDatabase {
    fn drop(&mut self) {
        crate::process::catch_panic(|| drop(self.0.take()));
    }
}

/// The file as it was at one moment.
pub struct Saved {
    state: ReadOnlyTable<&'static str, &'static [u8]>,
    meta: ReadOnlyTable<&'static str, &'static [u8]>,
    health: DiskHealth,
}

impl Disk {
    /// The error is of the kind `InvalidData` if the file is damaged.
    pub fn open(path: &Path, health: DiskHealth) -> io::Result<Self> {
        let was_checked = path.metadata().map_or(0, |file| file.len()) <= CHECKED_AT_OPEN;
        let mut builder = Database::builder();
        builder.set_cache_size(CACHE_SIZE).set_check_integrity_on_open(was_checked);
        let file = ShrinkingFile::open(path, health.clone())?;
        // redb writes and syncs its header as it opens, so a commit whose last sync failed is made durable here.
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

    /// Whether [`Self::compact`] is worth while. Only that frees the space in front of a row that stays.
    pub fn is_mostly_empty(&self) -> io::Result<bool> {
        let (saved, taken, mut size) = (self.saved()?, self.file.space_taken()?, 0);
        let limit = MAX_COMPACTED.min(taken / 2);
        saved.scan("", "", &mut |key, row| {
            size += (key.len() + row.len()) as u64;
            Ok(size <= limit)
        })?;
        if size > limit {
            return Ok(false);
        }
        let pages = self.health.watch(|| saved.state.stats().map_err(failure))?;
        Ok(taken > MIN_GAIN + 2 * (pages.stored_bytes() + pages.metadata_bytes() + pages.fragmented_bytes()))
    }

    /// Moves the rows to the start of the file. There must be no clone.
    pub fn compact(&mut self) -> io::Result<()> {
        let database = Arc::get_mut(&mut self.database)
            .and_then(|open| open.0.as_mut())
            .ok_or(io::ErrorKind::ResourceBusy)?;
        self.health.watch(|| database.compact(CompactionMode::Balanced).map(drop).map_err(failure))?;
        // So that a restart needs no repair.
        self.write(|_| Ok(()))
    }

    pub fn view(&self) -> io::Result<redb::ReadTransaction> {
        self.database.begin_read().map_err(failure)
    }

    pub fn saved(&self) -> io::Result<Saved> {
        self.health.watch(|| {
            let view = self.view()?;
            let open = |table| view.open_table(table).map_err(failure);
            Ok(Saved { state: open(STATE)?, meta: open(META)?, health: self.health.clone() })
        })
    }

    pub fn meta<M: Message + Default>(&self, key: &str) -> io::Result<Option<M>> {
        self.saved()?.meta(key)
    }

    /// Blocks until it is on the disk.
    pub fn write(&self, work: impl FnOnce(&WriteTransaction) -> io::Result<()>) -> io::Result<()> {
        self.health.watch(|| {
            let mut tables = self.database.begin_write().map_err(failure)?;
            // In two phases. Otherwise redb would take damage to the last commit for a crash during it,
            // and quietly undo it.
            tables.set_quick_repair(true);
            work(&tables)?;
            tables.commit().map_err(failure)
        })
    }

    pub async fn set_meta(&self, key: &'static str, message: impl Message + 'static) -> io::Result<()> {
        let (disk, _operation) = (self.clone(), self.health.begin_operation());
        tokio::task::spawn_blocking(move || disk.write(|tables| put_meta(tables, key, &message))).await?
    }
}

impl Saved {
    pub fn meta<M: Message + Default>(&self, key: &str) -> io::Result<Option<M>> {
        self.get(&self.meta, key)?.map(|bytes| Ok(M::decode(bytes)?)).transpose()
    }

    fn get(&self, table: &ReadOnlyTable<&str, &[u8]>, key: &str) -> io::Result<Option<Bytes>> {
        self.health.watch(|| {
            let sealed = table.get_owned(key).map_err(failure)?;
            sealed
                .map(|sealed| unseal(key.as_bytes(), sealed.value()).map(Bytes::copy_from_slice))
                .transpose()
        })
    }
}

impl Rows for Saved {
    fn read(&self, key: &str) -> io::Result<Option<Bytes>> {
        self.get(&self.state, key)
    }

    fn scan(&self, prefix: &str, from: &str, visit: Visit<'_>) -> io::Result<()> {
        let mut rows =
            self.health.watch(|| redb::ReadableTable::range(&self.state, from..).map_err(failure))?;
        while let Some((key, sealed)) = self.health.watch(|| rows.next().transpose().map_err(failure))? {
            let (key, value) =
                self.health.watch(|| Ok((key.value(), unseal(key.value().as_bytes(), sealed.value())?)))?;
            if !key.starts_with(prefix) || !visit(key, value)? {
                break;
            }
        }
        Ok(())
    }
}

pub fn failure(error: impl Into<redb::Error>) -> io::Error {
    match error.into() {
        redb::Error::Corrupted(what) => damaged(&what),
        redb::Error::Io(error) if error.kind() == io::ErrorKind::UnexpectedEof => damaged("it is cut short"),
        redb::Error::Io(error) => error,
        other => io::Error::other(other),
    }
}

/// The key is covered too, so that a sound row in the wrong place is noticed.
pub fn seal(key: &[u8], value: &[u8]) -> Vec<u8> {
    [value, &crc(key, value)].concat()
}

pub fn unseal<'a>(key: &[u8], sealed: &'a [u8]) -> io::Result<&'a [u8]> {
    let value = sealed.split_last_chunk().filter(|(value, sum)| **sum == crc(key, value));
    value.map(|(value, _)| value).ok_or_else(|| damaged("a row fails its checksum"))
}

fn crc(key: &[u8], value: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key);
    hasher.update(value);
    hasher.finalize().to_le_bytes()
}

/// `None` removes the row.
pub fn put(table: &mut redb::Table<'_, &str, &[u8]>, key: &str, value: Option<&[u8]>) -> io::Result<()> {
    match value {
        Some(value) => table.insert(key, seal(key.as_bytes(), value).as_slice()).map(drop),
        None => table.remove(key).map(drop),
    }
    .map_err(failure)
}

pub fn put_meta(tables: &WriteTransaction, key: &str, message: &impl Message) -> io::Result<()> {
    put(&mut tables.open_table(META).map_err(failure)?, key, Some(&message.encode_to_vec()))
}
