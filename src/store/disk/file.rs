//! The file under redb, which gives space back a little at a time.
//!
//! redb shortens its file within a commit, by gibibytes once a backlog has gone. A file system takes seconds
//! over that, and every voter would stall at the same entry.

use std::fs::File;
use std::io;
use std::ops::{Bound, Range};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};
use redb::backends::FileBackend;
use redb::{BackendError, StorageBackend};

use super::health::DiskHealth;

/// Whole pages, since redb takes a file that is longer by those for one whose shortening a crash cut off.
const STEP: u64 = 16 << 20;

#[derive(Clone, Debug)]
pub struct ShrinkingFile(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    file: File,
    backend: FileBackend,
    health: DiskHealth,
    /// What redb last set, while it has the file open.
    length: Mutex<Option<u64>>,
}

impl ShrinkingFile {
    pub fn open(path: &Path, health: DiskHealth) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let (backend, length) = (FileBackend::new(file.try_clone()?), Mutex::default());
        Ok(Self(Arc::new(Shared { file, backend, health, length })))
    }

    /// Whether it goes on past what redb uses. It waits for nothing.
    pub fn has_excess(&self) -> io::Result<bool> {
        let actual = self.0.file.metadata()?.len();
        Ok(self.0.length.try_lock().is_ok_and(|length| length.is_some_and(|wanted| wanted < actual)))
    }

    /// Cuts off a piece of the excess.
    pub fn shrink(&self) -> io::Result<()> {
        let (length, actual) = (self.length(), self.0.file.metadata()?.len());
        match *length {
            Some(wanted) if wanted < actual => self.0.file.set_len(wanted.max(actual.saturating_sub(STEP))),
            _ => Ok(()),
        }
    }

    /// On the disk, without what is about to be cut off.
    pub fn space_taken(&self) -> io::Result<u64> {
        Ok((self.0.file.metadata()?.blocks() * 512).min(self.length().unwrap_or(u64::MAX)))
    }

    /// For what redb takes back of the excess. Holes stay: past 4 GiB it gives up and takes back gibibytes of them.
    fn blank(&self, mut range: Range<u64>) -> io::Result<()> {
        while !range.is_empty() {
            let start = match lseek(&self.0.file, range.start.cast_signed(), Whence::SeekData) {
                Err(Errno::ENXIO) => break,
                start => start?.cast_unsigned().min(range.end),
            };
            let size = STEP.min(range.end - start);
            self.0.file.write_all_at(&vec![0; size as usize], start)?;
            range.start = start + size;
        }
        Ok(())
    }

    fn length(&self) -> MutexGuard<'_, Option<u64>> {
        self.0.length.lock().expect("no holder panics")
    }
}

impl StorageBackend for ShrinkingFile {
    fn len(&self) -> Result<u64, BackendError> {
        self.length().map_or_else(|| self.0.backend.len(), Ok)
    }

    fn set_len(&self, wanted: u64) -> Result<(), BackendError> {
        let (mut length, actual) = (self.length(), self.0.backend.len()?);
        self.blank(length.unwrap_or(actual)..wanted.min(actual))?;
        if wanted > actual {
            self.0.backend.set_len(wanted)?;
        }
        *length = Some(wanted);
        Ok(())
    }

    fn close(&self) -> Result<(), BackendError> {
        *self.length() = None;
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
