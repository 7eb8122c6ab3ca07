//! A replica's redb file, with a checksum on every row. Each write is one transaction, and is synced.

use std::io;
use std::ops::Bound;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use prost::Message;
use redb::{CursorMut, Database, ReadOnlyTable, ReadableDatabase, TableDefinition, WriteTransaction};

use super::rows::{Rows, Visit};

type Definition = TableDefinition<'static, &'static str, &'static [u8]>;

/// The machines' rows, which are what a snapshot holds.
pub const STATE: Definition = TableDefinition::new("state");
/// This replica's own: its id, its vote, and how far it has got.
pub const META: Definition = TableDefinition::new("meta");

const CACHE_SIZE: usize = 16 << 20;
/// Checking a larger file would keep a restarted node waiting, so it is checked while it serves.
const CHECKED_AT_OPEN: u64 = 256 << 20;

#[derive(Clone)]
pub struct Disk {
    database: Arc<Database>,
    pub damage: Damage,
    pub was_checked: bool,
}

/// Remembers whether anything that was read was ever wrong.
#[derive(Clone, Default)]
pub struct Damage(Arc<AtomicBool>);

/// The file as it was at one moment.
pub struct Saved {
    state: ReadOnlyTable<&'static str, &'static [u8]>,
    meta: ReadOnlyTable<&'static str, &'static [u8]>,
    damage: Damage,
}

impl Disk {
    /// The error is of the kind `InvalidData` if the file is damaged.
    pub fn open(path: &Path) -> io::Result<Self> {
        let (damage, was_checked) =
            (Damage::default(), path.metadata().map_or(0, |file| file.len()) <= CHECKED_AT_OPEN);
        let mut builder = Database::builder();
        builder.set_cache_size(CACHE_SIZE).set_check_integrity_on_open(was_checked);
        let database = damage.watch(|| builder.create(path).map_err(failure))?.into();
        let disk = Self { database, damage, was_checked };
        if disk.saved().is_err() {
            disk.write(|tables| {
                tables.open_table(STATE).and(tables.open_table(META)).map(drop).map_err(failure)
            })?;
        }
        Ok(disk)
    }

    pub fn view(&self) -> io::Result<redb::ReadTransaction> {
        self.database.begin_read().map_err(failure)
    }

    pub fn saved(&self) -> io::Result<Saved> {
        self.damage.watch(|| {
            let view = self.view()?;
            let open = |table| view.open_table(table).map_err(failure);
            Ok(Saved { state: open(STATE)?, meta: open(META)?, damage: self.damage.clone() })
        })
    }

    pub fn meta<M: Message + Default>(&self, key: &str) -> io::Result<Option<M>> {
        self.saved()?.meta(key)
    }

    /// Blocks until it is on the disk.
    pub fn write(&self, work: impl FnOnce(&WriteTransaction) -> io::Result<()>) -> io::Result<()> {
        self.damage.watch(|| {
            let mut tables = self.database.begin_write().map_err(failure)?;
            // In two phases. Otherwise redb would take damage to the last commit for a crash during it,
            // and quietly undo it.
            tables.set_quick_repair(true);
            work(&tables)?;
            tables.commit().map_err(failure)
        })
    }

    pub async fn set_meta(&self, key: &'static str, message: impl Message + 'static) -> io::Result<()> {
        let disk = self.clone();
        tokio::task::spawn_blocking(move || disk.write(|tables| put_meta(tables, key, &message))).await?
    }
}

impl Saved {
    pub fn meta<M: Message + Default>(&self, key: &str) -> io::Result<Option<M>> {
        self.get(&self.meta, key)?.map(|bytes| Ok(M::decode(bytes)?)).transpose()
    }

    fn get(&self, table: &ReadOnlyTable<&str, &[u8]>, key: &str) -> io::Result<Option<Bytes>> {
        self.damage.watch(|| {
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
            self.damage.watch(|| redb::ReadableTable::range(&self.state, from..).map_err(failure))?;
        while let Some((key, sealed)) = self.damage.watch(|| rows.next().transpose().map_err(failure))? {
            let (key, value) =
                self.damage.watch(|| Ok((key.value(), unseal(key.value().as_bytes(), sealed.value())?)))?;
            if !key.starts_with(prefix) || !visit(key, value)? {
                break;
            }
        }
        Ok(())
    }
}

impl Damage {
    pub fn is_found(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// redb panics on a page that makes no sense.
    pub fn watch<T>(&self, read: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let result = catch_unwind(AssertUnwindSafe(read));
        result.unwrap_or_else(|_| Err(damaged("its structure makes no sense"))).inspect_err(|error| {
            self.0.fetch_or(error.kind() == io::ErrorKind::InvalidData, Relaxed);
        })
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

pub fn damaged(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the replica's file is damaged: {what}"))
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

/// Like [`put`] for each, but neighbours share a cursor, which is faster and fills the pages.
pub fn put_in_order<'a>(
    table: &mut redb::Table<'_, &str, &[u8]>,
    changes: impl Iterator<Item = (&'a str, Option<&'a [u8]>)>,
) -> io::Result<()> {
    let following = |cursor: &mut CursorMut<'_, &str, &[u8]>| {
        cursor.peek_next().map(|row| row.map(|(key, _)| key.value().to_owned())).map_err(failure)
    };
    let mut changes = changes.peekable();
    while let Some((first, _)) = changes.peek() {
        let mut cursor = table.lower_bound_mut(Bound::Included(*first)).map_err(failure)?;
        let mut next = following(&mut cursor)?;
        while let Some((key, value)) =
            changes.next_if(|(key, _)| next.as_deref().is_none_or(|next| *key <= next))
        {
            if next.as_deref() == Some(key) {
                cursor.remove_next().map_err(failure)?;
                next = following(&mut cursor)?;
            }
            if let Some(value) = value {
                cursor.insert_before(key, seal(key.as_bytes(), value).as_slice()).map_err(failure)?;
            }
        }
        cursor.close().map_err(failure)?;
    }
    Ok(())
}

pub fn put_meta(tables: &WriteTransaction, key: &str, message: &impl Message) -> io::Result<()> {
    put(&mut tables.open_table(META).map_err(failure)?, key, Some(&message.encode_to_vec()))
}
