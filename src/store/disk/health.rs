//! What a replica knows of its disk's health: whether an operation has failed, and whether one is stalled.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use nix::errno::Errno;

/// A disk counts as slow once one operation has waited this long.
pub const STALL_LIMIT: Duration = Duration::from_secs(1);

/// Clones share their state.
#[derive(Clone, Debug, Default)]
pub struct DiskHealth {
    worst_failure: Arc<Mutex<Option<DiskFailure>>>,
    operations: Arc<Mutex<Operations>>,
}

#[derive(Clone, Debug)]
pub struct DiskFailure {
    pub severity: Severity,
    pub cause: String,
}

/// In rising order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// The disk is full, or a write has failed. What was synced before is sound, so the replica can restart.
    Passing,
    /// A read failed with EIO. If that keeps happening, it is damage.
    Unreadable,
    /// Something that the replica had synced is wrong or missing.
    Damage,
}

/// The start of each operation that is under way, by number.
#[derive(Debug, Default)]
struct Operations {
    started: BTreeMap<u64, Instant>,
    next_number: u64,
}

/// Held while something waits for the disk.
pub struct Operation {
    operations: Arc<Mutex<Operations>>,
    number: u64,
}

impl DiskHealth {
    /// For a replica that restarts. Earlier failures no longer count, but an operation that still hangs does.
    pub fn without_failures(&self) -> Self {
        Self { worst_failure: Arc::default(), operations: self.operations.clone() }
    }

    pub fn failure(&self) -> Option<DiskFailure> {
        lock(&self.worst_failure).clone()
    }

    /// An error of the kind `InvalidData` is damage.
    pub fn record(&self, error: &io::Error) {
        let is_damage = error.kind() == io::ErrorKind::InvalidData;
        self.record_as(if is_damage { Severity::Damage } else { Severity::Passing }, error);
    }

    fn record_as(&self, severity: Severity, error: &io::Error) {
        let mut worst = lock(&self.worst_failure);
        if worst.as_ref().is_none_or(|worst| worst.severity < severity) {
            *worst = Some(DiskFailure { severity, cause: error.to_string() });
        }
    }

    /// Runs work on the replica's files, and records its error. redb panics on a page that makes no sense, so a
    /// panic is damage too.
    pub fn watch<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        crate::process::catch_panic(work)
            .unwrap_or_else(|| Err(damaged("its structure makes no sense")))
            .inspect_err(|error| self.record(error))
    }

    pub fn read_exact_at(&self, file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        file.read_exact_at(bytes, offset).inspect_err(|error| {
            if error.raw_os_error() == Some(Errno::EIO as i32) {
                self.record_as(Severity::Unreadable, error);
            }
        })
    }

    pub fn begin_operation(&self) -> Operation {
        let mut operations = lock(&self.operations);
        let number = operations.next_number;
        operations.next_number += 1;
        operations.started.insert(number, Instant::now());
        Operation { operations: self.operations.clone(), number }
    }

    /// How long the oldest unfinished operation has waited.
    pub fn stall(&self) -> Duration {
        lock(&self.operations).started.values().next().map_or(Duration::ZERO, Instant::elapsed)
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        lock(&self.operations).started.remove(&self.number);
    }
}

pub fn damaged(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the replica's file is damaged: {what}"))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}
