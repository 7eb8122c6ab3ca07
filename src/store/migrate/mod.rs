//! Upgrades a replica from an earlier data format to the current format.
//!
//! | format | how it differs from the formats after it |
//! | --- | --- |
//! | 1 | The log is in the redb file, each entry has one command, and rows and commands are JSON. |
//! | 2, 3 | The journal's files have no sync mark, and the rows have no counts for the storage budgets. |
//!
//! Each step is either committed by one transaction or safe to repeat, so an upgrade can restart after a crash.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use prost::Message;
use redb::{ReadableTable, TableDefinition};
use serde_json::Value;

use super::disk::directory::FORMAT;
use super::disk::health::damaged;
use super::disk::journal::format::{file_size, record_space, sync_mark};
use super::disk::journal::{self, Files, Journal};
use super::disk::{Disk, STATE, failure, put, put_meta, verify_checksum};
use super::machine::apply::{CLIENTS, ClientRecord};
use super::raft::records::{EncodedCommand, EntryRecord, LogRecord};
use super::raft::state::State;
use super::{Machines, Rows, encode};
use crate::runtime::fs;

/// The redb table in which format 1 keeps the log, by index.
const LOG: TableDefinition<u64, &[u8]> = TableDefinition::new("log");

/// The field of a format 1 entry that later formats do not read.
#[derive(Message)]
struct OldEntry {
    #[prost(message, optional, tag = "2")]
    command: Option<EncodedCommand>,
}

/// Upgrades the replica, unless it already has the current format.
pub fn upgrade(directory: &Path, disk: &Disk, machines: &Arc<Machines>) -> io::Result<()> {
    if disk.meta::<u64>("format")? == Some(FORMAT) {
        return Ok(());
    }
    add_sync_marks(directory, disk)?;
    move_log_to_journal(directory, disk)?;
    let state = State::open(disk, machines.clone(), 0)?;
    upgrade_rows(&state, machines)?;
    state.save_blocking()?;
    disk.write(|tables| put_meta(tables, "format", &FORMAT))
}

/// Runs the functions that features registered with [`Machines::on_upgrade`].
pub fn upgrade_rows(state: &State, machines: &Machines) -> io::Result<()> {
    machines.upgrades.iter().try_for_each(|upgrade| upgrade(&mut *state.rows()))
}

/// Adds a sync mark of 0 to each journal file. Opening the journal later advances the last file's mark.
fn add_sync_marks(directory: &Path, disk: &Disk) -> io::Result<()> {
    let Some(Files { first, last }) = disk.meta("journal")? else { return Ok(()) };
    for number in first..=last {
        let file = fs::open_to_write(&journal::path_of(directory, number)).map_err(journal::missing)?;
        if fs::length(&file)? < record_space() as u64 {
            return Err(damaged("a file of the log is truncated"));
        }
        file.set_len(file_size() as u64)?;
        file.write_all_at(&sync_mark(number, 0), record_space() as u64)?;
        file.sync_all()?;
    }
    Ok(())
}

/// Moves a format 1 log to the journal, and converts its commands and the rows to MessagePack. Does nothing to a
/// replica of a later format.
fn move_log_to_journal(directory: &Path, disk: &Disk) -> io::Result<()> {
    let log = match disk.view()?.open_table(LOG) {
        Err(redb::TableError::TableDoesNotExist(_)) => return Ok(()),
        log => log.map_err(failure)?,
    };
    let mut journal = Journal::open(directory, disk, |_, _| Ok(()))?;
    // Discard any entries that an interrupted upgrade has already copied.
    journal.append(&LogRecord { entry: None, void_from: Some(0) });
    for row in log.iter().map_err(failure)? {
        let (index, sealed) = row.map_err(failure)?;
        let bytes = verify_checksum(&index.value().to_le_bytes(), sealed.value())?;
        let mut entry = EntryRecord::decode(bytes)?;
        if let Some((proposal, old)) = entry.proposal.as_mut().zip(OldEntry::decode(bytes)?.command) {
            proposal.commands = vec![EncodedCommand { body: transcode(&old.body)?, ..old }];
        }
        journal.append(&LogRecord { entry: Some(entry), void_from: None });
    }
    let (done, synced) = mpsc::channel();
    journal.sync(move |result| drop(done.send(result)));
    synced.recv().map_err(io::Error::other)??;

    let saved = disk.saved()?;
    let client_prefix = CLIENTS.key("");
    disk.write(|tables| {
        let mut table = tables.open_table(STATE).map_err(failure)?;
        saved.scan("", "", &mut |key, json| {
            let row = match key {
                _ if key.starts_with("store/version/") => None,
                _ if key.starts_with(&client_prefix) => Some(transcode_client(json)?),
                _ => Some(transcode(json)?),
            };
            put(&mut table, key, row.as_deref()).map(|()| true)
        })?;
        tables.delete_table(LOG).map(drop).map_err(failure)
    })?;
    tracing::info!("upgraded this node's replica from format 1");
    Ok(())
}

/// Converts JSON to MessagePack.
fn transcode(json: &[u8]) -> io::Result<Bytes> {
    Ok(encode(&serde_json::from_slice::<Value>(json)?))
}

/// Converts a format 1 client record. The client's process has ended, so the record keeps the numbers of the
/// applied entries but drops their replies.
fn transcode_client(json: &[u8]) -> io::Result<Bytes> {
    #[derive(serde::Deserialize)]
    struct Old {
        floor: u64,
        replies: std::collections::BTreeMap<u64, Value>,
        last_seen: u64,
    }
    let Old { floor, replies, last_seen } = serde_json::from_slice(json)?;
    Ok(encode(&ClientRecord {
        floor,
        replies: replies.into_keys().map(|number| (number, Vec::new())).collect(),
        last_seen,
    }))
}
