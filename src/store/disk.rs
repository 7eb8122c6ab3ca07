//! A replica's redb file, with a checksum on every record and one thread that writes.
//!
//! Writes take effect in the order they were given. Those that wait together share a transaction and a sync.

use std::io;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use prost::Message;
use redb::{
    Database, Durability, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction,
};
use tokio::sync::oneshot;

use super::{Rows, RowsMut};

pub const LOG: TableDefinition<u64, &[u8]> = TableDefinition::new("log");
/// The machines' rows, which are what a snapshot holds.
pub const STATE: TableDefinition<&str, &[u8]> = TableDefinition::new("state");
/// This replica's own: its id, its vote, and how far it has got.
pub const META: TableDefinition<&str, &[u8]> = TableDefinition::new("meta");

const CACHE_SIZE: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sync {
    Now,
    /// With the next write that is synced. A crash before then undoes it whole.
    Later,
}

type Work = Box<dyn FnOnce(&WriteTransaction) -> io::Result<()> + Send>;

struct Job {
    sync: Sync,
    work: Work,
    done: Box<dyn FnOnce(io::Result<()>) + Send>,
}

#[derive(Clone)]
pub struct Disk {
    database: Arc<Database>,
    jobs: mpsc::Sender<Job>,
    pub checksums: Checksums,
}

/// Seals and checks records, and remembers whether one was ever wrong.
#[derive(Clone, Default)]
pub struct Checksums(Arc<AtomicBool>);

impl Disk {
    /// The error is of the kind `InvalidData` if the file is damaged.
    pub fn open(path: &Path) -> io::Result<Self> {
        let open =
            || Database::builder().set_cache_size(CACHE_SIZE).set_check_integrity_on_open(true).create(path);
        let opened = std::panic::catch_unwind(open).map_err(|_| damage("its structure makes no sense"))?;
        let database = Arc::new(opened.map_err(failure)?);
        let create_tables = |tables: &WriteTransaction| {
            tables
                .open_table(LOG)
                .and(tables.open_table(STATE))
                .and(tables.open_table(META))
                .map(drop)
                .map_err(failure)
        };
        commit(&database, Sync::Later, create_tables)?;
        let (jobs, queue) = mpsc::channel();
        let for_writer = database.clone();
        std::thread::Builder::new().name("disk".into()).spawn(move || write_batches(&for_writer, &queue))?;
        Ok(Self { database, jobs, checksums: Checksums::default() })
    }

    pub fn view(&self) -> io::Result<ReadTransaction> {
        self.database.begin_read().map_err(failure)
    }

    /// The machines' rows as they are now.
    pub fn rows(&self) -> io::Result<impl Rows + use<>> {
        Ok(self.checksums.on(self.view()?.open_table(STATE).map_err(failure)?))
    }

    pub fn meta<M: Message + Default>(&self, key: &str) -> io::Result<Option<M>> {
        self.checksums.on(self.view()?.open_table(META).map_err(failure)?).message(key)
    }

    /// Returns at once, and calls `done` from the writing thread.
    pub fn submit(
        &self,
        sync: Sync,
        work: impl FnOnce(&WriteTransaction) -> io::Result<()> + Send + 'static,
        done: impl FnOnce(io::Result<()>) + Send + 'static,
    ) {
        if let Err(mpsc::SendError(job)) =
            self.jobs.send(Job { sync, work: Box::new(work), done: Box::new(done) })
        {
            (job.done)(Err(io::Error::other("an earlier write failed")));
        }
    }

    pub async fn write<T: Send + 'static>(
        &self,
        sync: Sync,
        work: impl FnOnce(&WriteTransaction) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let ((give, value), (finish, finished)) = (oneshot::channel(), oneshot::channel());
        self.submit(
            sync,
            |tables| work(tables).map(|value| drop(give.send(value))),
            |result| drop(finish.send(result)),
        );
        finished.await.map_err(io::Error::other)??;
        value.await.map_err(io::Error::other)
    }
}

/// Stops at the first failure, since a later write must not land where an earlier one did not.
fn write_batches(database: &Database, queue: &mpsc::Receiver<Job>) {
    while let Ok(first) = queue.recv() {
        let batch: Vec<_> = [first].into_iter().chain(queue.try_iter()).collect();
        let sync = if batch.iter().any(|job| job.sync == Sync::Now) { Sync::Now } else { Sync::Later };
        let (work, waiting): (Vec<_>, Vec<_>) = batch.into_iter().map(|job| (job.work, job.done)).unzip();
        let result = commit(database, sync, |tables| work.into_iter().try_for_each(|work| work(tables)));
        for done in waiting {
            done(result.as_ref().copied().map_err(|error| io::Error::new(error.kind(), error.to_string())));
        }
        if result.is_err() {
            return;
        }
    }
}

fn commit(
    database: &Database,
    sync: Sync,
    work: impl FnOnce(&WriteTransaction) -> io::Result<()>,
) -> io::Result<()> {
    let mut tables = database.begin_write().map_err(failure)?;
    match sync {
        // In two phases. Otherwise redb would take damage to the last commit for a crash during it, and
        // quietly undo a write that was acknowledged.
        Sync::Now => tables.set_quick_repair(true),
        Sync::Later => tables.set_durability(Durability::None).map_err(io::Error::other)?,
    }
    work(&tables)?;
    tables.commit().map_err(failure)
}

pub fn failure(error: impl Into<redb::Error>) -> io::Error {
    match error.into() {
        redb::Error::Corrupted(what) => damage(&what),
        redb::Error::Io(error) if error.kind() == io::ErrorKind::UnexpectedEof => damage("it is cut short"),
        redb::Error::Io(error) => error,
        other => io::Error::other(other),
    }
}

fn damage(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the replica's file is damaged: {what}"))
}

impl Checksums {
    pub fn found_damage(&self) -> bool {
        self.0.load(Relaxed)
    }

    pub fn on<T>(&self, table: T) -> Checked<T> {
        Checked { table, checksums: self.clone() }
    }

    /// The key is covered too, so that a sound record in the wrong place is noticed.
    pub fn seal(key: &[u8], value: &[u8]) -> Vec<u8> {
        [value, &crc(key, value)].concat()
    }

    pub fn unseal<'a>(&self, key: &[u8], sealed: &'a [u8]) -> io::Result<&'a [u8]> {
        let value = sealed.split_last_chunk().filter(|(value, sum)| **sum == crc(key, value));
        value.map(|(value, _)| value).ok_or_else(|| {
            self.0.store(true, Relaxed);
            damage("a record fails its checksum")
        })
    }
}

fn crc(key: &[u8], value: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key);
    hasher.update(value);
    hasher.finalize().to_le_bytes()
}

/// A table whose records are sealed and checked on their way.
pub struct Checked<T> {
    table: T,
    checksums: Checksums,
}

impl<T: ReadableTable<&'static str, &'static [u8]>> Checked<T> {
    pub fn message<M: Message + Default>(&self, key: &str) -> io::Result<Option<M>> {
        self.read(key)?.map(|bytes| Ok(M::decode(bytes.as_slice())?)).transpose()
    }
}

impl<T: ReadableTable<&'static str, &'static [u8]>> Rows for Checked<T> {
    fn read(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let sealed = self.table.get(key).map_err(failure)?;
        sealed.map(|sealed| Ok(self.checksums.unseal(key.as_bytes(), sealed.value())?.into())).transpose()
    }

    fn read_all(&self, prefix: &str) -> io::Result<Vec<(String, Vec<u8>)>> {
        let mut found = Vec::new();
        for row in self.table.range(prefix..).map_err(failure)? {
            let (key, sealed) = row.map_err(failure)?;
            if !key.value().starts_with(prefix) {
                break;
            }
            found.push((
                key.value().into(),
                self.checksums.unseal(key.value().as_bytes(), sealed.value())?.into(),
            ));
        }
        Ok(found)
    }
}

impl RowsMut for Checked<redb::Table<'_, &'static str, &'static [u8]>> {
    fn write(&mut self, key: &str, value: Option<&[u8]>) -> io::Result<()> {
        match value {
            Some(value) => {
                self.table.insert(key, Checksums::seal(key.as_bytes(), value).as_slice()).map(drop)
            }
            None => self.table.remove(key).map(drop),
        }
        .map_err(failure)
    }
}

pub fn put_meta(tables: &WriteTransaction, key: &str, message: &impl Message) -> io::Result<()> {
    Checksums::default()
        .on(tables.open_table(META).map_err(failure)?)
        .write(key, Some(&message.encode_to_vec()))
}
