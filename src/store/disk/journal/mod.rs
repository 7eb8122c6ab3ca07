//! The files of the Raft log: records that are only ever appended, with one sync for all that wait together.
//!
//! Damage must not pass for a crash, or a replica would forget what it had acknowledged. So every file has one
//! size, the redb file says which files there are, and each file [says](format) how far it has been synced.

pub mod format;
mod writer;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

pub use format::JournalOffset;
use format::{FILE_SIZE, HEAD, RECORD_SPACE, head_of, read_sync_mark, replay_records, used_length};
use prost::Message;
use writer::{Job, Writer};

use super::Disk;
use super::health::{DiskHealth, damaged};
use crate::store::raft::records::LogIdRecord;

const PREFIX: &str = "journal-";

/// The numbers of the journal's files, as the redb file keeps them.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Files {
    #[prost(uint32, tag = "1")]
    pub first: u32,
    #[prost(uint32, tag = "2")]
    pub last: u32,
}

pub struct Journal {
    directory: PathBuf,
    health: DiskHealth,
    /// Where the next record goes, if it fits.
    end: JournalOffset,
    jobs: mpsc::Sender<Job>,
}

impl Journal {
    /// Gives `replay` every record, in order. The error is of the kind `InvalidData` if a file is damaged.
    pub fn open(
        directory: &Path,
        disk: &Disk,
        mut replay: impl FnMut(JournalOffset, &[u8]) -> io::Result<()>,
    ) -> io::Result<Self> {
        let mut writer = match disk.meta::<Files>("journal")? {
            None => Writer::begin_file(directory, disk, Files { first: 0, last: 0 })?,
            Some(files) => recover(directory, disk, files, &mut replay)?,
        };
        writer.remove_strays()?;
        let end = writer.end();
        let (jobs, queue) = mpsc::channel();
        std::thread::Builder::new().name("journal".into()).spawn(move || writer.run(&queue))?;
        Ok(Self { directory: directory.into(), health: disk.health.clone(), end, jobs })
    }

    /// The record can be read back once a later [`Self::sync`] is done. It must be smaller than a file.
    pub fn append(&mut self, record: &impl Message) -> JournalOffset {
        let size = record.encoded_len();
        let room = HEAD + size.next_multiple_of(HEAD);
        if self.end.offset as usize + room > RECORD_SPACE {
            self.end = JournalOffset { file: self.end.file + 1, ..JournalOffset::default() };
        }
        let place = JournalOffset { size: size as u32, ..self.end };
        self.end.offset += room as u32;
        let mut bytes = Vec::with_capacity(room);
        bytes.resize(HEAD, 0);
        record.encode(&mut bytes).expect("a vector grows");
        let head = head_of(place, &bytes[HEAD..]);
        bytes[..HEAD].copy_from_slice(&head);
        bytes.resize(room, 0);
        // If the writer has failed, the next sync says so.
        let _ = self.jobs.send(Job::Write(place, bytes));
        place
    }

    /// Returns at once, and calls `done` from the writing thread.
    pub fn sync(&self, done: impl FnOnce(io::Result<()>) + Send + 'static) {
        let operation = self.health.begin_operation();
        let done = Box::new(move |result| {
            drop(operation);
            done(result);
        });
        if let Err(mpsc::SendError(Job::Sync(done))) = self.jobs.send(Job::Sync(done)) {
            done(Err(io::Error::other("the journal's thread has stopped")));
        }
    }

    pub fn read(&self, place: JournalOffset) -> io::Result<Vec<u8>> {
        self.health.watch(|| {
            let mut bytes = vec![0; HEAD + place.size as usize];
            let file = File::open(path_of(&self.directory, place.file)).map_err(missing)?;
            self.health.read_exact_at(&file, &mut bytes, place.offset.into()).map_err(missing)?;
            let record = bytes.split_off(HEAD);
            if bytes == head_of(place, &record) {
                Ok(record)
            } else {
                Err(damaged("a log entry fails its checksum"))
            }
        })
    }

    /// Records that the log begins after `purged`, before any later record is written. Then removes the files
    /// before `first_file`, or with `None` all but the last.
    pub fn purge(&self, purged: LogIdRecord, first_file: Option<u32>) {
        let _ = self.jobs.send(Job::Purge { purged, first_file: first_file.unwrap_or(self.end.file) });
    }
}

pub fn is_journal_file(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(PREFIX.as_bytes()))
}

pub fn path_of(directory: &Path, file: u32) -> PathBuf {
    directory.join(format!("{PREFIX}{file:010}"))
}

pub fn missing(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof => damaged("a part of the log is missing"),
        _ => error,
    }
}

/// Replays every file, and returns a writer for the end of the last.
fn recover(
    directory: &Path,
    disk: &Disk,
    files: Files,
    replay: &mut impl FnMut(JournalOffset, &[u8]) -> io::Result<()>,
) -> io::Result<Writer> {
    let mut bytes = vec![0; FILE_SIZE];
    let (mut synced, mut end) = (0, 0);
    for number in files.first..=files.last {
        let file = File::open(path_of(directory, number)).map_err(missing)?;
        disk.health.read_exact_at(&file, &mut bytes, 0).map_err(missing)?;
        let (records, mark) = bytes.split_at(RECORD_SPACE);
        synced = read_sync_mark(number, mark)?;
        end = replay_records(records, number, synced, replay)?;
        if number != files.last && used_length(&records[end..]) > 0 {
            return Err(damaged("a log entry is blank"));
        }
    }
    // The rest of a torn write must not come to lie behind a new record, so it is overwritten with zeros.
    let torn_end = end + used_length(&bytes[end..RECORD_SPACE]);
    bytes[end..torn_end].fill(0);
    // What lies after the mark may be only in the page cache. If its sync failed, Linux now takes those pages for
    // clean and no further sync would write them. Writing them again makes them dirty.
    Writer::resume(directory, disk, files, (synced, &bytes[synced..torn_end]), end)
}
