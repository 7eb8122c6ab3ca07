//! Files.

use std::io::{self, Read, Write};
use std::ops::Bound;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use redb::{BackendError, StorageBackend};

pub use crate::world::file::{File, exists, list, remove_file, rename};

pub fn read(path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn open_to_write(path: &Path) -> io::Result<File> {
    File::open(path)
}

pub fn open_or_create(path: &Path) -> io::Result<File> {
    if !exists(path) {
        File::unnamed().link(path)?;
    }
    File::open(path)
}

pub fn create_unnamed_in(_: &Path) -> io::Result<File> {
    Ok(File::unnamed())
}

pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut file = File::unnamed();
    file.write_all(contents)?;
    file.sync_all()?;
    file.link(path)
}

/// Does nothing, because every directory exists on a simulated disk.
pub fn create_directory(_: &Path) -> io::Result<()> {
    Ok(())
}

pub fn length(file: &File) -> io::Result<u64> {
    file.length()
}

pub fn space_taken(file: &File) -> io::Result<u64> {
    file.space_taken()
}

pub fn free_space(file: &File) -> io::Result<u64> {
    file.free_space()
}

pub fn next_data(file: &File, from: u64) -> io::Result<Option<u64>> {
    file.next_data(from)
}

/// redb's access to a file.
#[derive(Debug)]
pub struct FileBackend {
    file: File,
    has_lock: AtomicBool,
}

impl FileBackend {
    pub fn new(file: File) -> Self {
        Self { file, has_lock: AtomicBool::new(false) }
    }
}

impl StorageBackend for FileBackend {
    /// Locks the whole file, as redb does in several ranges to keep a second database from opening it.
    fn try_lock_range(&self, _: Bound<u64>, _: Bound<u64>) -> Result<bool, BackendError> {
        let has_lock = self.has_lock.load(Relaxed) || self.file.try_lock().is_ok();
        self.has_lock.store(has_lock, Relaxed);
        Ok(has_lock)
    }

    fn query_lock_range(&self, _: Bound<u64>, _: Bound<u64>) -> Result<bool, BackendError> {
        Ok(false)
    }

    fn close(&self) -> Result<(), BackendError> {
        if self.has_lock.swap(false, Relaxed) {
            self.file.unlock()?;
        }
        Ok(())
    }

    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.file.length()?)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        Ok(self.file.read_exact_at(out, offset)?)
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        Ok(self.file.set_len(length)?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(self.file.sync_data()?)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        Ok(self.file.write_all_at(data, offset)?)
    }
}
