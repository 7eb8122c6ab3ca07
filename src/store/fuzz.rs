//! Entry points through which a fuzzer exercises the store's parsers. Each function panics only on a bug.

use std::io::Cursor;

use prost::Message;

use super::backup::{self, Label};
use super::disk::journal::format::{self as journal, JournalOffset};
use super::raft::chunks;
use super::raft::records::{EncodedCommand, LogRecord, Progress, Row};
use super::raft::wire::{ClientRequest, ClientResponse, Kind, RaftRequest, RaftResponse};
use super::{Machines, decode, disk, encode};

/// Parses `bytes` as each kind of message that a store link carries, and as the body of a command.
pub fn frame(bytes: &[u8], machines: &Machines) {
    match RaftRequest::decode(bytes).ok().and_then(|request| request.kind) {
        Some(Kind::Append(append)) => append.entries.into_iter().for_each(|entry| drop(entry.into_entry())),
        Some(Kind::Snapshot(head)) => drop(head.progress.into_parts()),
        _ => {}
    }
    let _ = (
        RaftResponse::decode(bytes),
        decode::<(usize, ClientResponse)>(bytes),
        decode::<(usize, ClientRequest)>(bytes),
    );
    if let Some((pick, body)) = bytes.split_first() {
        let mut names: Vec<_> = machines.command_names().collect();
        names.sort_unstable();
        let command = EncodedCommand {
            name: names[usize::from(*pick) % names.len()].into(),
            body: body.to_vec().into(),
        };
        let _ = machines.command_named(&command.name).map(|registered| (registered.validate)(&command.body));
    }
}

/// Parses `bytes` as a row and as a journal file. Then writes `bytes` as a valid record, and checks that a flipped bit
/// is detected.
pub fn record(bytes: &[u8]) {
    let _ = (disk::verify_checksum(b"key", bytes), Progress::decode(bytes).map(Progress::into_parts));
    let _ = LogRecord::decode(bytes).map(|record| record.entry.map(|entry| entry.into_entry()));
    let replayed = |file: &[u8]| {
        let mut records = Vec::new();
        let _ = journal::replay_records(file, 0, 0, &mut |_, record| {
            records.push(record.to_vec());
            Ok(())
        });
        records
    };
    replayed(bytes);
    let _ = journal::read_sync_mark(0, bytes);
    let mut file = [
        &journal::header_of(JournalOffset { size: bytes.len() as u32, ..JournalOffset::default() }, bytes),
        bytes,
    ]
    .concat();
    assert_eq!(replayed(&file), [bytes]);
    flip_a_bit(&mut file, bytes);
    assert!(replayed(&file).is_empty());
}

/// Parses `bytes` as a backup. Then builds a valid backup from `bytes`, and checks that neither truncation nor a
/// flipped bit yields different rows.
pub fn backup(bytes: &[u8]) {
    let rows_of = |file: Vec<u8>| backup::open(Cursor::new(file))?.1.collect::<std::io::Result<Vec<_>>>();
    let _ = rows_of([backup::MAGIC, bytes].concat());
    let label =
        Row { key: String::new(), value: encode(&Label { format: 2, taken: Default::default(), fence: 1 }) };
    let row =
        |part: &[u8]| vec![Row { key: String::from_utf8_lossy(part).into(), value: part.to_vec().into() }];
    let rows: Vec<_> = bytes.split(|byte| *byte == 0).map(row).collect();
    let sealed = chunks::seal(Box::new([vec![label]].into_iter().chain(rows.clone()).map(Ok)));
    let mut file: Vec<u8> = backup::MAGIC
        .iter()
        .copied()
        .chain(sealed.flatten().flat_map(|chunk| crate::peer::encode_frame(&chunk)))
        .collect();
    assert_eq!(rows_of(file.clone()).ok().as_ref(), Some(&rows));
    assert!(rows_of(file[..crc32fast::hash(bytes) as usize % file.len()].into()).is_err());
    flip_a_bit(&mut file, bytes);
    assert!(rows_of(file).ok().is_none_or(|read| read == rows));
}

fn flip_a_bit(file: &mut [u8], seed: &[u8]) {
    let bit = crc32fast::hash(seed) as usize % (8 * file.len());
    file[bit / 8] ^= 1 << (bit % 8);
}
