//! A timer is a command that is applied later, by log time. Timers are rows, so they last.

use std::fmt::Display;
use std::io;

use bytes::Bytes;

use super::rows::Visit;
use super::{Command, Hex, Machines, Rows, RowsMut, Stamp, Table, encode};

/// By time, command and id.
const TIMERS: Table<()> = Table::new("store/timer/");
/// One entry rings no more than this, so that it never holds up the log for long.
const MAX_TIMERS: usize = 500;
const MAX_WRITES: usize = 2000;

/// Replaces any timer with the same time, kind of command and `id`.
pub fn set_timer<C: Command>(rows: &mut dyn RowsMut, at: u64, id: impl Display, command: &C) {
    rows.write(TIMERS.key(format_args!("{}/{}/{id}", Hex(at), C::NAME)), Some(encode(command)));
}

pub fn cancel_timer<C: Command>(rows: &mut dyn RowsMut, at: u64, id: impl Display) {
    TIMERS.remove(rows, format_args!("{}/{}/{id}", Hex(at), C::NAME));
}

pub fn earliest(rows: &dyn Rows) -> io::Result<Option<u64>> {
    TIMERS.keys(rows, "", 1)?.first().map(|key| Ok(Hex::split(key)?.0)).transpose()
}

pub fn ring(machines: &Machines, rows: &mut dyn RowsMut, stamp: Stamp) -> io::Result<()> {
    let mut rows = Counted { rows, writes: 0 };
    for key in TIMERS.keys(&rows, "", MAX_TIMERS)? {
        let (at, rest) = Hex::split(&key)?;
        if at > stamp.now || rows.writes >= MAX_WRITES {
            break;
        }
        // An earlier one may have cancelled it.
        if let Some(command) = TIMERS.raw(&rows, &key)? {
            TIMERS.remove(&mut rows, &key);
            (machines.command_named(rest.split('/').next().unwrap_or_default())?.apply)(
                &command, &mut rows, stamp,
            )?;
        }
    }
    Ok(())
}

struct Counted<'a> {
    rows: &'a mut dyn RowsMut,
    writes: usize,
}

impl Rows for Counted<'_> {
    fn read(&self, key: &str) -> io::Result<Option<Bytes>> {
        self.rows.read(key)
    }

    fn scan(&self, prefix: &str, from: &str, visit: Visit<'_>) -> io::Result<()> {
        self.rows.scan(prefix, from, visit)
    }
}

impl RowsMut for Counted<'_> {
    fn write(&mut self, key: String, value: Option<Bytes>) {
        self.writes += 1;
        self.rows.write(key, value);
    }
}
