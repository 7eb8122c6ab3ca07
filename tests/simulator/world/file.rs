//! Open files, and the operations on names. The simulated disk has no directories: a directory is a prefix of paths.

use std::fs::{Permissions, TryLockError};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::errno::Errno;

use super::disk::{self, Disk, PAGE, SharedInode, Trap};
use super::{Process, random};
use crate::trace;

#[derive(Clone)]
pub struct File {
    process: Process,
    /// This is `None` for a directory.
    inode: Option<SharedInode>,
    position: u64,
}

impl std::fmt::Debug for File {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a file of {:?}", self.process)
    }
}

/// Lets `process` use its machine's disk, unless the process has been killed.
fn on_disk<T>(process: Process, act: impl FnOnce(&mut Disk) -> io::Result<T>) -> io::Result<T> {
    if !process.is_alive() {
        return Err(io::Error::other("the process has been killed"));
    }
    disk::of(process.machine, act)
}

/// Works like [`on_disk`] for a change, before which a trap may spring.
fn change_disk<T>(process: Process, change: impl FnOnce(&mut Disk) -> io::Result<T>) -> io::Result<T> {
    pass_trap(process, false)?;
    on_disk(process, change)
}

fn pass_trap(process: Process, is_sync: bool) -> io::Result<()> {
    let is_sprung = |trap: &mut Trap| {
        let counts = is_sync || !trap.counts_only_syncs;
        counts && trap.operations.checked_sub(1).map(|left| trap.operations = left).is_none()
    };
    let sprung = on_disk(process, |disk| Ok(disk.trap.take_if(is_sprung)))?;
    sprung.into_iter().for_each(|trap| (trap.strike)());
    Ok(())
}

pub fn list(directory: &Path) -> io::Result<Vec<PathBuf>> {
    on_disk(Process::current(), |disk| {
        Ok(random::shuffled(disk.names.keys().filter(|path| path.parent() == Some(directory)).cloned()))
    })
}

pub fn exists(path: &Path) -> bool {
    on_disk(Process::current(), |disk| Ok(disk.names.contains_key(path))).unwrap_or(false)
}

pub fn rename(from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
    change_disk(Process::current(), |disk| {
        let inode = disk.names.get(from.as_ref()).cloned().ok_or(ErrorKind::NotFound)?;
        disk.change_names(|names| {
            names.remove(from.as_ref());
            names.insert(to.as_ref().into(), inode);
        });
        Ok(())
    })
}

pub fn remove_file(path: impl AsRef<Path>) -> io::Result<()> {
    change_disk(Process::current(), |disk| {
        disk.names.get(path.as_ref()).ok_or(ErrorKind::NotFound)?;
        disk.change_names(|names| drop(names.remove(path.as_ref())));
        Ok(())
    })
}

impl File {
    /// Opens a file that exists. A path with no parent but the root is a directory.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let (path, process) = (path.as_ref(), Process::current());
        let is_directory = path.parent() == Some(Path::new("/"));
        let find = |disk: &mut Disk| disk.names.get(path).cloned().ok_or(ErrorKind::NotFound.into());
        let inode = (!is_directory).then(|| on_disk(process, find)).transpose()?;
        Ok(Self { process, inode, position: 0 })
    }

    pub fn unnamed() -> Self {
        Self { process: Process::current(), inode: Some(SharedInode::default()), position: 0 }
    }

    /// Gives this file a name, in place of any file that has the name.
    pub fn link(&self, path: &Path) -> io::Result<()> {
        let inode = self.inode()?.clone();
        change_disk(self.process, |disk| {
            disk.change_names(|names| drop(names.insert(path.into(), inode)));
            Ok(())
        })
    }

    fn inode(&self) -> io::Result<&SharedInode> {
        self.inode.as_ref().ok_or(ErrorKind::IsADirectory.into())
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(self.clone())
    }

    /// Locking a directory always succeeds, because a machine runs one node at a time.
    pub fn try_lock(&self) -> Result<(), TryLockError> {
        let Some(inode) = &self.inode else { return Ok(()) };
        let locked_by = &mut inode.lock().locked_by;
        if locked_by.is_some_and(Process::is_alive) {
            return Err(TryLockError::WouldBlock);
        }
        *locked_by = Some(self.process);
        Ok(())
    }

    pub fn unlock(&self) -> io::Result<()> {
        self.inode()?.lock().locked_by.take_if(|holder| *holder == self.process);
        Ok(())
    }

    /// Does nothing, because a machine has one user.
    pub fn set_permissions(&self, _: Permissions) -> io::Result<()> {
        Ok(())
    }

    pub fn length(&self) -> io::Result<u64> {
        Ok(self.inode()?.lock().cached.length)
    }

    pub fn space_taken(&self) -> io::Result<u64> {
        Ok((self.inode()?.lock().cached.pages.len() * PAGE) as u64)
    }

    pub fn free_space(&self) -> io::Result<u64> {
        on_disk(self.process, |disk| Ok(disk.free_space()))
    }

    pub fn next_data(&self, from: u64) -> io::Result<Option<u64>> {
        let inode = self.inode()?.lock();
        Ok(inode
            .cached
            .pages
            .range(from / PAGE as u64..)
            .next()
            .map(|(number, _)| from.max(number * PAGE as u64)))
    }

    pub fn set_len(&self, length: u64) -> io::Result<()> {
        change_disk(self.process, |_| self.inode().map(|inode| inode.lock().set_length(length)))
    }

    pub fn sync_data(&self) -> io::Result<()> {
        self.sync_all()
    }

    pub fn sync_all(&self) -> io::Result<()> {
        pass_trap(self.process, true)?;
        on_disk(self.process, |disk| {
            let fails = random::chance(disk.sickness.failed_syncs);
            match &self.inode {
                Some(inode) => inode.lock().sync(fails),
                None if fails => Err(Errno::EIO.into()),
                None => {
                    disk.sync_names();
                    Ok(())
                }
            }
        })
    }
}

impl FileExt for File {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        if on_disk(self.process, |disk| Ok(random::chance(disk.sickness.failed_reads)))? {
            return Err(Errno::EIO.into());
        }
        let contents = &self.inode()?.lock().cached;
        let size = buffer.len().min(contents.length.saturating_sub(offset) as usize);
        let end = offset + size as u64;
        buffer[..size].fill(0);
        for (number, page) in contents.pages.range(offset / PAGE as u64..end.div_ceil(PAGE as u64)) {
            let page_start = number * PAGE as u64;
            let (from, to) = (page_start.max(offset), end.min(page_start + PAGE as u64));
            let bytes = &page[(from - page_start) as usize..(to - page_start) as usize];
            buffer[(from - offset) as usize..(to - offset) as usize].copy_from_slice(bytes);
        }
        Ok(size)
    }

    /// Writes up to the end of a page, so that a trap or a full disk can interrupt a longer write.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        let (number, start) = (offset / PAGE as u64, offset as usize % PAGE);
        let size = bytes.len().min(PAGE - start);
        change_disk(self.process, |disk| {
            let is_full = disk.sickness.capacity.is_some() && disk.free_space() == 0;
            let inode = &mut *self.inode()?.lock();
            if is_full && !inode.cached.pages.contains_key(&number) {
                return Err(Errno::ENOSPC.into());
            }
            let page = inode.cached.pages.entry(number).or_insert_with(|| Arc::new([0; PAGE]));
            Arc::make_mut(page)[start..start + size].copy_from_slice(&bytes[..size]);
            inode.cached.length = inode.cached.length.max(offset + size as u64);
            inode.dirty.insert(number);
            disk.backlog += size as u32;
            trace::record((offset, size));
            Ok(size)
        })
    }
}

impl Read for File {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_at(buffer, self.position).inspect(|size| self.position += *size as u64)
    }
}

impl Write for File {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_at(bytes, self.position).inspect(|size| self.position += *size as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(offset) => offset,
            SeekFrom::Current(change) => self.position.saturating_add_signed(change),
            SeekFrom::End(change) => self.length()?.saturating_add_signed(change),
        };
        Ok(self.position)
    }
}
