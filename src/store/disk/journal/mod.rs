//! The journal: the append-only files that hold the Raft log. Records that wait together share one sync.
//!
//! Recovery must never mistake damage for a crash, or a replica would forget entries that it had acknowledged. So
//! all files have the same size, the redb file lists which files exist, and each file [records](format) how far it
//! has been synced.

pub mod format;
mod writer;

use std::io;
use std::path::{Path, PathBuf};

pub use format::JournalOffset;
use format::{HEADER_SIZE, file_size, header_of, read_sync_mark, record_space, replay_records, used_length};
use prost::Message;
use writer::{Job, Writer};

use super::Disk;
use super::health::{DiskHealth, damaged};
use crate::runtime::DiskThread;
use crate::runtime::fs::File;
use crate::store::raft::records::LogIdRecord;

const PREFIX: &str = "journal-";

/// The inclusive range of the journal's file numbers, which is stored in the redb file.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Files {
    #[prost(uint32, tag = "1")]
    pub first: u32,
    #[prost(uint32, tag = "2")]
    pub last: u32,
}

/// A handle that assigns each record its location, and queues the writes for the [`Writer`] thread.
pub struct Journal {
    directory: PathBuf,
    health: DiskHealth,
    /// The location of the next record, unless that record is too large for the rest of the file.
    end: JournalOffset,
    thread: DiskThread<Job>,
}

impl Journal {
    /// Opens or creates the journal, and calls `replay` with every record in order. The error has the kind
    /// `InvalidData` if a file is damaged.
    pub fn open(
        directory: &Path,
        disk: &Disk,
        mut replay: impl FnMut(JournalOffset, &[u8]) -> io::Result<()>,
    ) -> io::Result<Self> {
        let mut writer = match disk.meta::<Files>("journal")? {
            None => Writer::create_file(directory, disk, Files { first: 0, last: 0 })?,
            Some(files) => recover(directory, disk, files, &mut replay)?,
        };
        writer.remove_unlisted_files()?;
        let end = writer.end();
        let thread = DiskThread::start("journal", move |jobs| writer.run_batch(jobs))?;
        Ok(Self { directory: directory.into(), health: disk.health.clone(), end, thread })
    }

    /// Queues a record, and returns its location. The record can be read once a later [`Self::sync`] has completed.
    /// The record and its header must fit in [`record_space`].
    pub fn append(&mut self, record: &impl Message) -> JournalOffset {
        let size = record.encoded_len();
        let padded_size = HEADER_SIZE + size.next_multiple_of(HEADER_SIZE);
        if self.end.offset as usize + padded_size > record_space() {
            self.end = JournalOffset { file: self.end.file + 1, ..JournalOffset::default() };
        }
        let location = JournalOffset { size: size as u32, ..self.end };
        self.end.offset += padded_size as u32;
        let mut bytes = Vec::with_capacity(padded_size);
        bytes.resize(HEADER_SIZE, 0);
        record.encode(&mut bytes).expect("a vector grows");
        let header = header_of(location, &bytes[HEADER_SIZE..]);
        bytes[..HEADER_SIZE].copy_from_slice(&header);
        bytes.resize(padded_size, 0);
        // If the writer has failed, the next sync reports the error.
        let _ = self.thread.send(Job::Write(location, bytes));
        location
    }

    /// Queues a sync of all appended records, and returns at once. The writer thread calls `done` with the result.
    pub fn sync(&self, done: impl FnOnce(io::Result<()>) + Send + 'static) {
        let operation = self.health.begin_operation();
        let done = Box::new(move |result| {
            drop(operation);
            done(result);
        });
        if let Err(Job::Sync(done)) = self.thread.send(Job::Sync(done)) {
            done(Err(io::Error::other("the journal's thread has stopped")));
        }
    }

    /// Reads a record and verifies its checksum.
    pub fn read(&self, location: JournalOffset) -> io::Result<Vec<u8>> {
        self.health.watch(|| {
            let mut bytes = vec![0; HEADER_SIZE + location.size as usize];
            let file = File::open(path_of(&self.directory, location.file)).map_err(missing)?;
            self.health.read_exact_at(&file, &mut bytes, location.offset.into()).map_err(missing)?;
            let record = bytes.split_off(HEADER_SIZE);
            if bytes == header_of(location, &record) {
                Ok(record)
            } else {
                Err(damaged("a log entry fails its checksum"))
            }
        })
    }

    /// Queues a purge, which runs before any later record is written. The purge records that the log begins after
    /// `purged`, and then removes the files before `first_file`. With `None`, it removes all files but the last.
    pub fn purge(&self, purged: LogIdRecord, first_file: Option<u32>) {
        let _ = self.thread.send(Job::Purge { purged, first_file: first_file.unwrap_or(self.end.file) });
    }
}

pub fn is_journal_file(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(PREFIX.as_bytes()))
}

pub fn path_of(directory: &Path, file: u32) -> PathBuf {
    directory.join(format!("{PREFIX}{file:010}"))
}

/// Reports a missing or truncated journal file as damage. Other errors pass through unchanged.
pub fn missing(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof => damaged("a part of the log is missing"),
        _ => error,
    }
}

/// Replays every file, and returns a writer that appends to the last file.
fn recover(
    directory: &Path,
    disk: &Disk,
    files: Files,
    replay: &mut impl FnMut(JournalOffset, &[u8]) -> io::Result<()>,
) -> io::Result<Writer> {
    let mut bytes = vec![0; file_size()];
    let mut synced = 0;
    let mut end = 0;
    for number in files.first..=files.last {
        let file = File::open(path_of(directory, number)).map_err(missing)?;
        disk.health.read_exact_at(&file, &mut bytes, 0).map_err(missing)?;
        let (records, mark) = bytes.split_at(record_space());
        synced = read_sync_mark(number, mark)?;
        end = replay_records(records, number, synced, replay)?;
        if number != files.last && used_length(&records[end..]) > 0 {
            return Err(damaged("an entry in the middle of the log is blank"));
        }
    }
    // Zero the remains of a torn write. Otherwise a later recovery could find them after a new record.
    let torn_end = end + used_length(&bytes[end..record_space()]);
    bytes[end..torn_end].fill(0);
    // Rewrite everything after the sync mark, because those bytes may exist only in the page cache. After a failed
    // sync, Linux marks the pages as clean, so no later sync would write them. Rewriting makes them dirty again.
    Writer::resume(directory, disk, files, synced, &bytes[synced..torn_end], end)
}
