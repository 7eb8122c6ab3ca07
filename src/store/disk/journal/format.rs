//! The bytes of one journal file, and how recovery tells a crash from damage.
//!
//! A file holds [`RECORD_SPACE`] bytes of records, and then a page with the *sync mark*: the offset up to which
//! the records are known to have been synced. The mark is written only after the sync that it describes, so it may
//! lag but never runs ahead.
//!
//! | what recovery finds | verdict |
//! | --- | --- |
//! | a file of another size, or a mark that fails its checksum | damage |
//! | a missing or bad record before the mark | damage |
//! | a bad record after the mark, with no blank sector | damage |
//! | a record after the mark with a blank sector | a torn write, which is discarded with all that follows |

use std::io;

use crate::store::disk::health::damaged;

pub const RECORD_SPACE: usize = 16 << 20;
pub const FILE_SIZE: usize = RECORD_SPACE + 4096;
const SECTOR: usize = 512;
/// A record's length, its checksum, and a checksum of those. Records are aligned to this, so a head lies in one sector.
pub const HEAD: usize = 16;

/// Where a record lies. Later records have higher places.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct JournalOffset {
    pub file: u32,
    pub offset: u32,
    pub size: u32,
}

pub fn head_of(place: JournalOffset, record: &[u8]) -> [u8; HEAD] {
    head_from(place, crc32fast::hash(record))
}

/// The head covers the place too, so that a sound record in the wrong file is noticed.
fn head_from(place: JournalOffset, checksum: u32) -> [u8; HEAD] {
    let covered = [place.file, place.offset, place.size, checksum].map(u32::to_le_bytes);
    let words = [place.size, checksum, crc32fast::hash(covered.as_flattened()), u32::MAX];
    words.map(u32::to_le_bytes).as_flattened().try_into().expect("four words")
}

/// The mark has the form of a head, with the synced offset in place of a length.
pub fn sync_mark(file: u32, synced: usize) -> [u8; HEAD] {
    head_from(JournalOffset { file, offset: RECORD_SPACE as u32, size: synced as u32 }, 0)
}

pub fn read_sync_mark(file: u32, page: &[u8]) -> io::Result<usize> {
    let synced = page.first_chunk().map(|word| u32::from_le_bytes(*word) as usize);
    synced
        .filter(|synced| page.starts_with(&sync_mark(file, *synced)))
        .ok_or_else(|| damaged("the log's sync mark fails its checksum"))
}

/// Gives `replay` each record in order, and returns the offset at which the records end. `synced` is the sync mark.
pub fn replay_records(
    bytes: &[u8],
    file: u32,
    synced: usize,
    replay: &mut impl FnMut(JournalOffset, &[u8]) -> io::Result<()>,
) -> io::Result<usize> {
    let mut offset = 0;
    while let Some(head) = bytes[offset..].first_chunk::<HEAD>().filter(|head| !is_blank(*head)) {
        let word = |index: usize| u32::from_le_bytes(head.as_chunks().0[index]);
        let (place, start) = (JournalOffset { file, offset: offset as u32, size: word(0) }, offset + HEAD);
        let record = bytes[start..].get(..place.size as usize).filter(|_| *head == head_from(place, word(1)));
        let record = record.ok_or_else(|| damaged("a log entry's head fails its checksum"))?;
        if crc32fast::hash(record) != word(1) {
            let mut sectors = bytes[..start + record.len()].chunks(SECTOR).skip(start.div_ceil(SECTOR));
            if sectors.any(is_blank) {
                break;
            }
            return Err(damaged("a log entry fails its checksum"));
        }
        replay(place, record)?;
        offset = bytes.len().min(start + record.len().next_multiple_of(HEAD));
    }
    if offset < synced {
        return Err(damaged("a part of the log that had been synced is blank"));
    }
    Ok(offset)
}

/// The length without the blank sectors at the end.
pub fn used_length(bytes: &[u8]) -> usize {
    let last_used = bytes.chunks(SECTOR).rposition(|sector| !is_blank(sector));
    last_used.map_or(0, |sector| bytes.len().min((sector + 1) * SECTOR))
}

fn is_blank(sector: &[u8]) -> bool {
    *sector == [0; SECTOR][..sector.len()]
}
