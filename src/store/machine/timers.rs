//! A timer is a command that is applied at a later log time. Timers are stored as rows, so they survive restarts
//! and failovers.

use std::fmt::Display;
use std::io;

use crate::store::raft::records::EncodedCommand;
use crate::store::{Command, Hex, Rows, RowsMut, Table, encode};

/// The timers, with keys of the form `{time}/{command name}/{id}`. Each row holds an encoded command.
const TIMERS: Table<()> = Table::new("store/timer/");
/// The most timers that one entry fires, so that no entry delays the log for long.
const MAX_TIMERS_PER_ENTRY: usize = 500;

/// Schedules `command` for the log time `at`. Replaces any timer with the same time, command type and `id`.
pub fn set_timer<C: Command>(rows: &mut dyn RowsMut, at: u64, id: impl Display, command: &C) {
    rows.write(TIMERS.key(format_args!("{}/{}/{id}", Hex(at), C::NAME)), Some(encode(command)));
}

pub fn cancel_timer<C: Command>(rows: &mut dyn RowsMut, at: u64, id: impl Display) {
    TIMERS.remove(rows, format_args!("{}/{}/{id}", Hex(at), C::NAME));
}

/// Returns the log time of the earliest timer.
pub fn earliest(rows: &dyn Rows) -> io::Result<Option<u64>> {
    TIMERS.keys(rows, "", 1)?.first().map(|key| Ok(Hex::split(key)?.0)).transpose()
}

/// Returns the keys of the timers that are due, earliest first, up to [`MAX_TIMERS_PER_ENTRY`].
pub fn due(rows: &dyn Rows, now: u64) -> io::Result<Vec<String>> {
    let mut keys = Vec::new();
    TIMERS.scan(rows, "", |key, _| {
        let is_due = Hex::split(key)?.0 <= now;
        keys.extend(is_due.then(|| key.to_owned()));
        Ok(is_due && keys.len() < MAX_TIMERS_PER_ENTRY)
    })?;
    Ok(keys)
}

/// Removes a timer and returns its command. Returns `None` if the timer is gone, which happens when an earlier
/// timer in the same entry has cancelled it.
pub fn take(rows: &mut dyn RowsMut, key: &str) -> io::Result<Option<EncodedCommand>> {
    let Some(body) = TIMERS.raw(rows, key)? else { return Ok(None) };
    TIMERS.remove(rows, key);
    let name = Hex::split(key)?.1.split('/').next().unwrap_or_default();
    Ok(Some(EncodedCommand { name: name.into(), body }))
}
