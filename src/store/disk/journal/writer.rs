//! The thread that writes and syncs the journal's files.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::format::{file_size, record_space, sync_mark};
use super::{Files, JournalOffset, is_journal_file, path_of};
use crate::runtime::fs::{self, File};
use crate::store::disk::{Disk, put_meta};
use crate::store::raft::records::LogIdRecord;

/// How long an idle writer waits before it syncs the sync mark alone. Normally the mark reaches the disk with the
/// next records.
const MARK_DELAY: Duration = Duration::from_millis(250);
/// The most queued jobs that join a batch, so that a steady stream of writes cannot postpone a sync.
const JOBS_PER_SYNC: usize = 4096;

pub enum Job {
    /// Writes a record, which already has its header and padding.
    Write(JournalOffset, Vec<u8>),
    /// Syncs all earlier writes, and passes the result to the callback.
    Sync(Box<dyn FnOnce(io::Result<()>) + Send>),
    /// Records `purged` as the last purged entry, and removes the files before `first_file`.
    Purge { purged: LogIdRecord, first_file: u32 },
}

pub struct Writer {
    directory: PathBuf,
    disk: Disk,
    files: Files,
    /// The last of `files`, to which records are appended.
    file: File,
    /// The offset at which the records in `file` end.
    written: usize,
    /// The offset that was last written to the sync mark of `file`. It never exceeds `written`.
    marked: usize,
    /// Whether the sync mark itself has been synced since it was last written.
    is_mark_synced: bool,
    /// The first error. After an error, nothing more is written and every sync fails, because a later record would
    /// follow a gap.
    failure: Option<io::Error>,
}

impl Writer {
    /// Creates the empty file `files.last`, and returns its writer. The file is synced before the redb file lists
    /// it, so a listed file that is missing always means damage.
    pub fn create_file(directory: &Path, disk: &Disk, files: Files) -> io::Result<Self> {
        let _operation = disk.health.begin_operation();
        let file = fs::open_or_create(&path_of(directory, files.last))?;
        file.set_len(0)?;
        file.set_len(file_size() as u64)?;
        file.write_all_at(&sync_mark(files.last, 0), record_space() as u64)?;
        file.sync_all()?;
        File::open(directory)?.sync_all()?;
        disk.write(|tables| put_meta(tables, "journal", &files))?;
        Ok(Self::new(directory, disk, files, file))
    }

    /// Returns a writer for the last file, whose records end at `end`. First writes `tail` at `tail_offset`, and
    /// syncs the file.
    pub fn resume(
        directory: &Path,
        disk: &Disk,
        files: Files,
        tail_offset: usize,
        tail: &[u8],
        end: usize,
    ) -> io::Result<Self> {
        let _operation = disk.health.begin_operation();
        let file = fs::open_to_write(&path_of(directory, files.last))?;
        file.write_all_at(tail, tail_offset as u64)?;
        // `marked` starts at 0, so the sync also rewrites the mark.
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
            failure: None,
        }
    }

    pub fn end(&self) -> JournalOffset {
        JournalOffset { file: self.files.last, offset: self.written as u32, size: 0 }
    }

    /// Runs a batch of jobs with one sync. An empty batch syncs the mark. Returns how soon the mark must be synced if
    /// no job arrives.
    pub fn run_batch(&mut self, jobs: &mut dyn Iterator<Item = Job>) -> Option<Duration> {
        let mut sync_callbacks = Vec::new();
        let mut is_empty = true;
        for job in jobs.take(JOBS_PER_SYNC) {
            is_empty = false;
            match job {
                Job::Write(location, bytes) => self.unless_failed(|writer| writer.write(location, &bytes)),
                Job::Purge { purged, first_file } => {
                    self.unless_failed(|writer| writer.purge(purged, first_file))
                }
                Job::Sync(done) => sync_callbacks.push(done),
            }
        }
        if is_empty || !sync_callbacks.is_empty() {
            self.unless_failed(Self::sync);
        }
        for done in sync_callbacks {
            let error = self.failure.as_ref().map(|error| io::Error::new(error.kind(), error.to_string()));
            done(error.map_or(Ok(()), Err));
        }
        (self.failure.is_none() && !self.is_mark_synced).then_some(MARK_DELAY)
    }

    /// Runs `step` unless an earlier step has failed, and records its error.
    fn unless_failed(&mut self, step: impl FnOnce(&mut Self) -> io::Result<()>) {
        if self.failure.is_none() {
            self.failure = step(self).err().inspect(|error| self.disk.health.record(error));
        }
    }

    /// Syncs the records, and then moves the mark past them.
    fn sync(&mut self) -> io::Result<()> {
        self.file.sync_data()?;
        self.is_mark_synced = self.marked == self.written;
        if !self.is_mark_synced {
            self.file.write_all_at(&sync_mark(self.files.last, self.written), record_space() as u64)?;
            self.marked = self.written;
        }
        Ok(())
    }

    fn write(&mut self, location: JournalOffset, bytes: &[u8]) -> io::Result<()> {
        if location.file != self.files.last {
            // Sync the full file's records, and then its mark, before starting the next file.
            while self.marked < self.written || !self.is_mark_synced {
                self.sync()?;
            }
            *self =
                Self::create_file(&self.directory, &self.disk, Files { last: location.file, ..self.files })?;
        }
        self.written = location.offset as usize + bytes.len();
        self.file.write_all_at(bytes, location.offset.into())
    }

    fn purge(&mut self, purged: LogIdRecord, first_file: u32) -> io::Result<()> {
        self.files.first = self.files.first.max(first_file);
        self.disk.write(|tables| {
            put_meta(tables, "purged", &purged).and(put_meta(tables, "journal", &self.files))
        })?;
        self.remove_unlisted_files()
    }

    /// Removes the journal files outside `files`. A purge leaves such files, and so can a crash.
    pub fn remove_unlisted_files(&self) -> io::Result<()> {
        let listed = path_of(&self.directory, self.files.first)..=path_of(&self.directory, self.files.last);
        for path in fs::list(&self.directory)? {
            if is_journal_file(&path) && !listed.contains(&path) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}
