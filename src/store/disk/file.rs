//! A storage backend for redb that truncates its file in small steps.
//!
//! redb truncates its file during a commit, by gibibytes after a large backlog has drained. A file system takes
//! seconds to do that, and every voter would stall at the same entry. So this backend only records the new length,
//! and [`ShrinkingFile::shrink`] later removes the *excess*: the bytes beyond that length.

use std::io;
use std::ops::{Bound, Range};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use redb::{BackendError, StorageBackend};

use super::health::DiskHealth;
use crate::runtime::fs::{self, File, FileBackend};

/// The most bytes that are truncated or zeroed at once. This must be a whole number of pages. redb accepts a file
/// with extra whole pages, which it treats as a truncation that a crash interrupted.
const STEP: u64 = 16 << 20;

#[derive(Clone, Debug)]
pub struct ShrinkingFile(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    file: File,
    backend: FileBackend,
    health: DiskHealth,
    /// The length that redb last set. This is `None` until redb sets a length, and after redb closes the file.
    logical_length: Mutex<Option<u64>>,
}

impl ShrinkingFile {
    pub fn open(path: &Path, health: DiskHealth) -> io::Result<Self> {
        let file = fs::open_or_create(path)?;
        let backend = FileBackend::new(file.try_clone()?);
        Ok(Self(Arc::new(Shared { file, backend, health, logical_length: Mutex::default() })))
    }

    pub fn length(&self) -> io::Result<u64> {
        fs::length(&self.0.file)
    }

    /// Returns whether the file is longer than its logical length. Returns false instead of waiting for a resize
    /// that is in progress.
    pub fn has_excess(&self) -> io::Result<bool> {
        let actual = self.length()?;
        let Ok(logical_length) = self.0.logical_length.try_lock() else { return Ok(false) };
        Ok(logical_length.is_some_and(|wanted| wanted < actual))
    }

    /// Truncates up to [`STEP`] bytes of the excess.
    pub fn shrink(&self) -> io::Result<()> {
        let logical_length = self.logical_length();
        let actual = self.length()?;
        match *logical_length {
            Some(wanted) if wanted < actual => self.0.file.set_len(wanted.max(actual.saturating_sub(STEP))),
            _ => Ok(()),
        }
    }

    /// Returns the bytes that the file occupies on the disk, capped at its logical length.
    pub fn space_taken(&self) -> io::Result<u64> {
        Ok(fs::space_taken(&self.0.file)?.min(self.logical_length().unwrap_or(u64::MAX)))
    }

    /// Zeroes a part of the excess that redb grows back into, because redb expects new space to be zero.
    ///
    /// Holes are skipped, since they already read as zero. In a file of over 4 GiB, redb releases and reclaims
    /// gibibytes of holes at a time.
    fn zero_range(&self, mut range: Range<u64>) -> io::Result<()> {
        while !range.is_empty() {
            let Some(start) = fs::next_data(&self.0.file, range.start)? else { break };
            let start = start.min(range.end);
            let size = STEP.min(range.end - start);
            self.0.file.write_all_at(&vec![0; size as usize], start)?;
            range.start = start + size;
        }
        Ok(())
    }

    fn logical_length(&self) -> MutexGuard<'_, Option<u64>> {
        self.0.logical_length.lock().expect("no holder panics")
    }
}

impl StorageBackend for ShrinkingFile {
    fn len(&self) -> Result<u64, BackendError> {
        self.logical_length().map_or_else(|| self.0.backend.len(), Ok)
    }

    fn set_len(&self, wanted: u64) -> Result<(), BackendError> {
        let mut logical_length = self.logical_length();
        let actual = self.0.backend.len()?;
        self.zero_range(logical_length.unwrap_or(actual)..wanted.min(actual))?;
        if wanted > actual {
            self.0.backend.set_len(wanted)?;
        }
        *logical_length = Some(wanted);
        Ok(())
    }

    fn close(&self) -> Result<(), BackendError> {
        *self.logical_length() = None;
        self.0.backend.close()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        Ok(self.0.health.read_exact_at(&self.0.file, out, offset)?)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.0.backend.write(offset, data)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        let _operation = self.0.health.begin_operation();
        self.0.backend.sync_data()
    }

    fn try_lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Result<bool, BackendError> {
        self.0.backend.try_lock_range(start, end)
    }

    fn try_lock_shared_range(&self, start: Bound<u64>, end: Bound<u64>) -> Result<bool, BackendError> {
        self.0.backend.try_lock_shared_range(start, end)
    }

    fn lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Result<(), BackendError> {
        self.0.backend.lock_range(start, end)
    }

    fn lock_shared_range(&self, start: Bound<u64>, end: Bound<u64>) -> Result<(), BackendError> {
        self.0.backend.lock_shared_range(start, end)
    }

    fn query_lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Result<bool, BackendError> {
        self.0.backend.query_lock_range(start, end)
    }

    fn unlock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Result<(), BackendError> {
        self.0.backend.unlock_range(start, end)
    }
}
