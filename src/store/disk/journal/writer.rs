//! The thread that writes and syncs the journal's files.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use super::format::{FILE_SIZE, RECORD_SPACE, sync_mark};
use super::{Files, JournalOffset, is_journal_file, path_of};
use crate::store::disk::{Disk, put_meta};
use crate::store::raft::records::LogIdRecord;

/// The sync mark reaches the disk with the next records. If none come for this long, it gets a sync of its own.
const MARK_DELAY: Duration = Duration::from_millis(250);
const JOBS_PER_SYNC: usize = 4096;

pub enum Job {
    Write(JournalOffset, Vec<u8>),
    Sync(Box<dyn FnOnce(io::Result<()>) + Send>),
    Purge { purged: LogIdRecord, first_file: u32 },
}

pub struct Writer {
    directory: PathBuf,
    disk: Disk,
    files: Files,
    /// The last of `files`.
    file: File,
    /// The offset at which its records end.
    written: usize,
    /// What its sync mark says. It is never more than `written`.
    marked: usize,
    is_mark_synced: bool,
}

impl Writer {
    pub fn begin_file(directory: &Path, disk: &Disk, files: Files) -> io::Result<Self> {
        let _operation = disk.health.begin_operation();
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(path_of(directory, files.last))?;
        file.set_len(FILE_SIZE as u64)?;
        file.write_all_at(&sync_mark(files.last, 0), RECORD_SPACE as u64)?;
        file.sync_all()?;
        File::open(directory)?.sync_all()?;
        disk.write(|tables| put_meta(tables, "journal", &files))?;
        Ok(Self::new(directory, disk, files, file))
    }

    /// Goes on with the last file, whose records end at `end`. It first writes `tail` at its offset, and syncs.
    pub fn resume(
        directory: &Path,
        disk: &Disk,
        files: Files,
        (offset, tail): (usize, &[u8]),
        end: usize,
    ) -> io::Result<Self> {
        let _operation = disk.health.begin_operation();
        let file = File::options().write(true).open(path_of(directory, files.last))?;
        file.write_all_at(tail, offset as u64)?;
        // A `marked` of 0 has the mark written again too.
        let mut writer = Self { written: end, ..Self::new(directory, disk, files, file) };
        writer.sync()?;
        Ok(writer)
    }

    fn new(directory: &Path, disk: &Disk, files: Files, file: File) -> Self {
        Self {
            directory: directory.into(),
            disk: disk.clone(),
            files,
            file,
            written: 0,
            marked: 0,
            is_mark_synced: true,
        }
    }

    pub fn end(&self) -> JournalOffset {
        JournalOffset { file: self.files.last, offset: self.written as u32, size: 0 }
    }

    /// After a failure nothing more is written, since a later record must not land where an earlier one did not.
    pub fn run(&mut self, queue: &Receiver<Job>) {
        let mut result = Ok(());
        loop {
            let is_mark_waiting = result.is_ok() && !self.is_mark_synced;
            let first = match queue.recv_timeout(if is_mark_waiting { MARK_DELAY } else { Duration::MAX }) {
                Ok(job) => job,
                Err(RecvTimeoutError::Timeout) => Job::Sync(Box::new(drop)),
                Err(RecvTimeoutError::Disconnected) => return,
            };
            let mut waiting = Vec::new();
            for job in [first].into_iter().chain(queue.try_iter().take(JOBS_PER_SYNC)) {
                match job {
                    Job::Write(place, bytes) => result = result.and_then(|()| self.write(place, &bytes)),
                    Job::Purge { purged, first_file } => {
                        result = result.and_then(|()| self.purge(purged, first_file))
                    }
                    Job::Sync(done) => waiting.push(done),
                }
            }
            if !waiting.is_empty() {
                result = result.and_then(|()| self.sync());
            }
            if let Err(error) = &result {
                self.disk.health.record(error);
            }
            for done in waiting {
                done(
                    result.as_ref().copied().map_err(|error| io::Error::new(error.kind(), error.to_string())),
                );
            }
        }
    }

    /// Syncs the records, and then moves the mark past them.
    fn sync(&mut self) -> io::Result<()> {
        self.file.sync_data()?;
        self.is_mark_synced = self.marked == self.written;
        if !self.is_mark_synced {
            self.file.write_all_at(&sync_mark(self.files.last, self.written), RECORD_SPACE as u64)?;
            self.marked = self.written;
        }
        Ok(())
    }

    fn write(&mut self, place: JournalOffset, bytes: &[u8]) -> io::Result<()> {
        if place.file != self.files.last {
            while self.marked < self.written || !self.is_mark_synced {
                self.sync()?;
            }
            *self = Self::begin_file(&self.directory, &self.disk, Files { last: place.file, ..self.files })?;
        }
        self.written = place.offset as usize + bytes.len();
        self.file.write_all_at(bytes, place.offset.into())
    }

    fn purge(&mut self, purged: LogIdRecord, first_file: u32) -> io::Result<()> {
        self.files.first = self.files.first.max(first_file);
        self.disk.write(|tables| {
            put_meta(tables, "purged", &purged).and(put_meta(tables, "journal", &self.files))
        })?;
        self.remove_strays()
    }

    pub fn remove_strays(&self) -> io::Result<()> {
        let ours = path_of(&self.directory, self.files.first)..=path_of(&self.directory, self.files.last);
        for file in fs::read_dir(&self.directory)? {
            let path = file?.path();
            if is_journal_file(&path) && !ours.contains(&path) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}
