//! A machine's disk, with Linux's page cache in front of it.
//!
//! - A write changes the cache. Only a sync of the file makes the write durable, and only a sync of a directory makes
//!   new, removed and changed names durable.
//! - A loss of power keeps any subset of the unsynced sectors, and the unsynced changes of names up to some point.
//! - A failed sync writes only some of its pages, and marks all of them as clean. No later sync writes the others,
//!   and the cache may drop them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use nix::errno::Errno;

use super::{Machine, Process, random, wait};
use crate::trace::{self, Milestone};

pub const SECTOR: usize = 512;
pub const PAGE: usize = 4096;
const CAPACITY: u64 = 64 << 30;

/// The bytes of a file. A page that is missing is a hole.
#[derive(Clone, Default)]
pub struct Contents {
    pub pages: BTreeMap<u64, Arc<[u8; PAGE]>>,
    pub length: u64,
}

#[derive(Clone, Default)]
pub struct Inode {
    pub cached: Contents,
    pub durable: Contents,
    /// The pages that the next sync writes.
    pub dirty: BTreeSet<u64>,
    /// The process that has locked the file. The lock ends with that process.
    pub locked_by: Option<Process>,
}

#[derive(Clone, Default)]
pub struct SharedInode(Arc<Mutex<Inode>>);

pub type Names = BTreeMap<PathBuf, SharedInode>;

/// The faults of a disk that last for a while.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sickness {
    /// The share of syncs that fails with EIO.
    pub failed_syncs: f64,
    /// The share of reads that fails with EIO.
    pub failed_reads: f64,
    /// The most that each job is delayed, on top of the usual latency.
    pub delay: Duration,
    pub is_hanging: bool,
    /// The bytes that the files may take, if the disk is nearly full.
    pub capacity: Option<u64>,
}

#[derive(Default)]
pub struct Disk {
    pub names: Names,
    /// The names as they were at the last sync of a directory, and after each later change. It is empty if no change
    /// is unsynced.
    unsynced_names: Vec<Names>,
    /// The least time that a job takes.
    pub latency: Duration,
    pub time_per_byte: Duration,
    /// The bytes that were written and have not yet delayed a job.
    pub backlog: u32,
    pub sickness: Sickness,
    pub trap: Option<Trap>,
}

/// A fault that strikes just before an operation on the disk, even in the middle of a job.
pub struct Trap {
    /// How many more operations go through.
    pub operations: usize,
    /// Whether only syncs count as operations. Otherwise every change counts too.
    pub counts_only_syncs: bool,
    pub strike: Box<dyn FnOnce()>,
}

thread_local! {
    static DISKS: RefCell<BTreeMap<Machine, Disk>> = RefCell::default();
}

pub fn of<T>(machine: Machine, act: impl FnOnce(&mut Disk) -> T) -> T {
    DISKS.with_borrow_mut(|disks| act(disks.entry(machine).or_default()))
}

/// Waits for as long as a job on the current machine's disk takes. The job itself then runs in one step.
pub async fn wait_for_job() {
    let machine = Machine::current();
    let latency = of(machine, |disk| {
        let varying = (disk.latency + disk.sickness.delay).as_micros() as usize;
        let transfer = disk.time_per_byte * std::mem::take(&mut disk.backlog);
        disk.latency + transfer + Duration::from_micros(random::within(0..=varying) as u64)
    });
    wait(latency).await;
    while of(machine, |disk| disk.sickness.is_hanging) {
        wait(Duration::from_millis(50)).await;
    }
}

impl Disk {
    pub fn change_names(&mut self, change: impl FnOnce(&mut Names)) {
        if self.unsynced_names.is_empty() {
            self.unsynced_names.push(self.names.clone());
        }
        change(&mut self.names);
        self.unsynced_names.push(self.names.clone());
    }

    pub fn sync_names(&mut self) {
        self.unsynced_names.clear();
    }

    pub fn space_taken(&self) -> u64 {
        self.names.values().map(|inode| (inode.lock().cached.pages.len() * PAGE) as u64).sum()
    }

    pub fn free_space(&self) -> u64 {
        self.sickness.capacity.unwrap_or(CAPACITY).saturating_sub(self.space_taken())
    }

    pub fn lose_power(&mut self) {
        if let Some(names) = random::any_of(std::mem::take(&mut self.unsynced_names)) {
            self.names = names;
        }
        let kept_share = random::one_of([0.0, 0.2, 0.5, 0.9, 1.0]);
        self.names.values().for_each(|inode| inode.lock().lose_power(kept_share));
    }

    /// Returns a copy of the files, as a snapshot of the volume would hold them after a sync.
    pub fn copy(&self) -> Names {
        let copy_of = |inode: &SharedInode| {
            let contents = inode.lock().cached.clone();
            SharedInode(Arc::new(Mutex::new(Inode {
                durable: contents.clone(),
                cached: contents,
                ..Inode::default()
            })))
        };
        self.names.iter().map(|(path, inode)| (path.clone(), copy_of(inode))).collect()
    }

    pub fn replace_files(&mut self, names: Names) {
        self.names = names;
        self.sync_names();
    }

    /// Changes one sector that is not blank, in a file that `is_chosen` selects. Returns the file and the offset.
    pub fn damage(
        &mut self,
        is_chosen: impl Fn(&Path) -> bool,
        change: impl Fn(&mut [u8]),
    ) -> Option<(PathBuf, u64)> {
        let (path, inode) = random::any_of(self.names.iter().filter(|(path, _)| is_chosen(path)))?;
        let Inode { cached, durable, .. } = &mut *inode.lock();
        let (number, page) = random::any_of(&durable.pages)?;
        let used = page.chunks(SECTOR).enumerate().filter(|(_, sector)| **sector != [0; SECTOR]);
        let (number, start) = (*number, random::any_of(used)?.0 * SECTOR);
        for page in [cached, durable].into_iter().filter_map(|contents| contents.pages.get_mut(&number)) {
            change(&mut Arc::make_mut(page)[start..start + SECTOR]);
        }
        Some((path.clone(), number * PAGE as u64 + start as u64))
    }
}

impl SharedInode {
    pub fn lock(&self) -> MutexGuard<'_, Inode> {
        self.0.lock().expect("no holder panics")
    }
}

impl Inode {
    pub fn sync(&mut self, fails: bool) -> io::Result<()> {
        let is_evicting = fails && random::chance(0.3);
        for number in std::mem::take(&mut self.dirty) {
            if !fails || random::chance(0.5) {
                match self.cached.pages.get(&number) {
                    Some(page) => self.durable.pages.insert(number, page.clone()),
                    None => self.durable.pages.remove(&number),
                };
            } else if is_evicting {
                match self.durable.pages.get(&number) {
                    Some(page) => self.cached.pages.insert(number, page.clone()),
                    None => self.cached.pages.remove(&number),
                };
            }
        }
        self.durable.set_length(self.cached.length);
        if fails { Err(Errno::EIO.into()) } else { Ok(()) }
    }

    pub fn set_length(&mut self, length: u64) {
        self.dirty.extend(self.cached.pages.range(length / PAGE as u64..).map(|(number, _)| *number));
        self.cached.set_length(length);
    }

    fn lose_power(&mut self, kept_share: f64) {
        let mut outcomes = BTreeSet::new();
        for number in std::mem::take(&mut self.dirty) {
            let Some(cached) = self.cached.pages.get(&number) else { continue };
            let durable =
                Arc::make_mut(self.durable.pages.entry(number).or_insert_with(|| Arc::new([0; PAGE])));
            for (old, new) in
                durable.chunks_mut(SECTOR).zip(cached.chunks(SECTOR)).filter(|(old, new)| old != new)
            {
                let is_kept = random::chance(kept_share);
                if is_kept {
                    old.copy_from_slice(new);
                }
                outcomes.insert(is_kept);
            }
        }
        if outcomes.len() == 2 {
            trace::reach(Milestone::WriteTorn);
        }
        self.durable.set_length(random::one_of([self.durable.length, self.cached.length]));
        self.cached = self.durable.clone();
    }
}

impl Contents {
    fn set_length(&mut self, length: u64) {
        self.pages.split_off(&length.div_ceil(PAGE as u64));
        if let Some(last) = self.pages.get_mut(&(length / PAGE as u64)) {
            Arc::make_mut(last)[length as usize % PAGE..].fill(0);
        }
        self.length = length;
    }
}
