//! Files. Only its owner can use a file or a directory that is created here.

use std::fs::{DirBuilder, OpenOptions};
pub use std::fs::{File, read, remove_file, rename};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};
pub use redb::backends::FileBackend;
use tempfile::NamedTempFile;
pub use tempfile::tempfile_in as create_unnamed_in;

/// Opens a file that exists, for reading and writing.
pub fn open_to_write(path: &Path) -> io::Result<File> {
    read_and_write().open(path)
}

/// Opens a file for reading and writing, and creates it if necessary.
pub fn open_or_create(path: &Path) -> io::Result<File> {
    read_and_write().create(true).truncate(false).open(path)
}

fn read_and_write() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options
}

/// Replaces a file's contents atomically. The change is durable once the caller has synced the directory.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

/// Creates a directory and its parents, unless they exist. Each new directory is durable when this returns.
pub fn create_directory(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let new_directories = path.ancestors().take_while(|directory| !directory.exists()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
    path.ancestors().skip(1).take(new_directories).try_for_each(|parent| File::open(parent)?.sync_all())
}

/// Returns the paths of a directory's entries.
pub fn list(directory: &Path) -> io::Result<Vec<PathBuf>> {
    std::fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect()
}

pub fn exists(path: &Path) -> bool {
    path.exists()
}

pub fn length(file: &File) -> io::Result<u64> {
    Ok(file.metadata()?.len())
}

/// Returns the bytes that the file occupies on the disk. Its holes occupy none.
pub fn space_taken(file: &File) -> io::Result<u64> {
    Ok(file.metadata()?.blocks() * 512)
}

/// Returns the free bytes on the disk that holds the file.
pub fn free_space(file: &File) -> io::Result<u64> {
    let space = nix::sys::statvfs::fstatvfs(file)?;
    Ok(space.blocks_available() as u64 * space.fragment_size() as u64)
}

/// Returns the first offset from `from` on that is not in a hole, or `None` if only holes follow.
pub fn next_data(file: &File, from: u64) -> io::Result<Option<u64>> {
    match lseek(file, from.cast_signed(), Whence::SeekData) {
        Err(Errno::ENXIO) => Ok(None),
        offset => Ok(Some(offset?.cast_unsigned())),
    }
}
