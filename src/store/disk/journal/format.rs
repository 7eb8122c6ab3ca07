//! The layout of one journal file, and how recovery tells a crash from damage.
//!
//! A file holds [`record_space`] bytes of records, and then a page with the *sync mark*: the offset up to which
//! the records are known to have been synced. The mark is written only after the sync that it describes, so it may
//! lag but never runs ahead.
//!
//! | what recovery finds | conclusion |
//! | --- | --- |
//! | a file that is too short, or a mark that fails its checksum | damage |
//! | a missing or bad record before the mark | damage |
//! | a bad record after the mark, with no blank sector | damage |
//! | a record after the mark with a blank sector | a torn write, which is discarded with all later records |

use std::io;

use crate::runtime::scaled;
use crate::store::disk::health::damaged;

/// The unit that a disk writes atomically.
const SECTOR: usize = 512;
/// The size of a record's header, which holds the record's length, the record's checksum and the header's own
/// checksum. Records are aligned to this size, so a header never spans two sectors.
pub const HEADER_SIZE: usize = 16;

/// The location of a record in the journal. A later record compares as greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct JournalOffset {
    /// The number of the journal file.
    pub file: u32,
    /// The offset of the record's header in that file.
    pub offset: u32,
    /// The record's length, without its header and padding.
    pub size: u32,
}

/// The bytes of each file that hold records. The sync mark is at this offset.
pub fn record_space() -> usize {
    scaled(16 << 20)
}

pub fn file_size() -> usize {
    record_space() + 4096
}

/// Returns the header for `record` at `location`.
pub fn header_of(location: JournalOffset, record: &[u8]) -> [u8; HEADER_SIZE] {
    encode_header(location, crc32fast::hash(record))
}

/// Encodes a header. The header's checksum also covers the location, which detects a valid record in the wrong file
/// or at the wrong offset.
fn encode_header(location: JournalOffset, checksum: u32) -> [u8; HEADER_SIZE] {
    let covered = [location.file, location.offset, location.size, checksum].map(u32::to_le_bytes);
    let words = [location.size, checksum, crc32fast::hash(covered.as_flattened()), u32::MAX];
    words.map(u32::to_le_bytes).as_flattened().try_into().expect("four words")
}

/// Encodes a sync mark. A mark has the form of a header, with the synced offset instead of a length.
pub fn sync_mark(file: u32, synced: usize) -> [u8; HEADER_SIZE] {
    encode_header(JournalOffset { file, offset: record_space() as u32, size: synced as u32 }, 0)
}

/// Returns the synced offset from a file's last page.
pub fn read_sync_mark(file: u32, page: &[u8]) -> io::Result<usize> {
    let synced = page.first_chunk().map(|word| u32::from_le_bytes(*word) as usize);
    synced
        .filter(|synced| page.starts_with(&sync_mark(file, *synced)))
        .ok_or_else(|| damaged("the log's sync mark fails its checksum"))
}

/// Calls `replay` with each record in order, and returns the offset at which the records end. `synced` is the
/// offset in the file's sync mark.
pub fn replay_records(
    bytes: &[u8],
    file: u32,
    synced: usize,
    replay: &mut impl FnMut(JournalOffset, &[u8]) -> io::Result<()>,
) -> io::Result<usize> {
    let mut offset = 0;
    while let Some(header) = bytes[offset..].first_chunk::<HEADER_SIZE>().filter(|header| !is_blank(*header))
    {
        let word = |index: usize| u32::from_le_bytes(header.as_chunks().0[index]);
        let location = JournalOffset { file, offset: offset as u32, size: word(0) };
        let checksum = word(1);
        let start = offset + HEADER_SIZE;
        let record = bytes[start..]
            .get(..location.size as usize)
            .filter(|_| *header == encode_header(location, checksum));
        let record = record.ok_or_else(|| damaged("a log entry's header fails its checksum"))?;
        if crc32fast::hash(record) != checksum {
            // A blank sector means a torn write. The check below still reports damage if the record was synced.
            let mut sectors = bytes[..start + record.len()].chunks(SECTOR).skip(start.div_ceil(SECTOR));
            if sectors.any(is_blank) {
                break;
            }
            return Err(damaged("a log entry fails its checksum"));
        }
        replay(location, record)?;
        offset = bytes.len().min(start + record.len().next_multiple_of(HEADER_SIZE));
    }
    if offset < synced {
        return Err(damaged("a part of the log that had been synced is blank"));
    }
    Ok(offset)
}

/// Returns the length of `bytes` without its trailing blank sectors.
pub fn used_length(bytes: &[u8]) -> usize {
    let last_used = bytes.chunks(SECTOR).rposition(|sector| !is_blank(sector));
    last_used.map_or(0, |sector| bytes.len().min((sector + 1) * SECTOR))
}

fn is_blank(sector: &[u8]) -> bool {
    *sector == [0; SECTOR][..sector.len()]
}
