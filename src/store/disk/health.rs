//! Tracks the health of a replica's disk: whether an operation has failed, and whether an operation is stalled.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use nix::errno::Errno;

use crate::runtime::Instant;
use crate::runtime::fs::File;

/// A disk counts as slow once one operation has waited this long.
pub const STALL_LIMIT: Duration = Duration::from_secs(1);

/// The worst failure so far, and the operations in progress. Clones share their state.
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

/// How serious a failure is. The variants are ordered from the least to the most serious.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// A transient failure, such as a full disk or a failed write. The synced data is intact, so the replica can
    /// restart.
    Transient,
    /// A read failed with EIO. Repeated read failures are treated as damage.
    Unreadable,
    /// Data that the replica had synced is corrupt or missing.
    Damage,
}

/// The disk operations in progress.
#[derive(Debug, Default)]
struct Operations {
    /// The start time of each operation, by number. Numbers increase, so the first entry is the oldest.
    started: BTreeMap<u64, Instant>,
    next_number: u64,
}

/// A guard that marks a disk operation as in progress until the guard is dropped.
pub struct Operation {
    operations: Arc<Mutex<Operations>>,
    number: u64,
}

impl DiskHealth {
    /// Returns the health for a replica that restarts. Earlier failures are forgotten, but an operation that still
    /// hangs counts as a stall.
    pub fn without_failures(&self) -> Self {
        Self { worst_failure: Arc::default(), operations: self.operations.clone() }
    }

    pub fn failure(&self) -> Option<DiskFailure> {
        lock(&self.worst_failure).clone()
    }

    /// Records a failure. An error of the kind `InvalidData` counts as damage, and any other error as transient.
    pub fn record(&self, error: &io::Error) {
        let is_damage = error.kind() == io::ErrorKind::InvalidData;
        self.record_as(if is_damage { Severity::Damage } else { Severity::Transient }, error);
    }

    fn record_as(&self, severity: Severity, error: &io::Error) {
        let mut worst = lock(&self.worst_failure);
        if worst.as_ref().is_none_or(|worst| worst.severity < severity) {
            *worst = Some(DiskFailure { severity, cause: error.to_string() });
        }
    }

    /// Runs `work` on the replica's files, and records any error. A panic counts as damage, because redb panics on
    /// a corrupt page.
    pub fn watch<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        crate::process::catch_panic(work)
            .unwrap_or_else(|| Err(damaged("its internal structure is invalid")))
            .inspect_err(|error| self.record(error))
    }

    /// Reads from `file`, and records EIO as [`Severity::Unreadable`].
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

    /// Returns how long the oldest unfinished operation has waited.
    pub fn stall(&self) -> Duration {
        lock(&self.operations).started.values().next().map_or(Duration::ZERO, Instant::elapsed)
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        lock(&self.operations).started.remove(&self.number);
    }
}

/// Makes an error that [`DiskHealth::record`] counts as damage.
pub fn damaged(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the replica's file is damaged: {what}"))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}
