//! The encoding of a snapshot's rows on a link or in a file: a series of checksummed chunks. An empty chunk marks the
//! end.

use std::io::{self, Read};

use bytes::Bytes;
use prost::Message;

use super::records::Row;
use super::state::SnapshotRows;
use super::wire::MAX_FRAME_SIZE;

#[derive(Clone, PartialEq, Message)]
pub struct Chunk {
    #[prost(message, repeated, tag = "1")]
    pub rows: Vec<Row>,
    /// The checksum of these rows and all earlier rows. It detects a chunk that is lost, duplicated or reordered.
    #[prost(fixed32, tag = "2")]
    checksum: u32,
}

/// The running checksum of a series of chunks.
#[derive(Default)]
pub struct ChunkChecksum(crc32fast::Hasher);

impl ChunkChecksum {
    pub fn seal(&mut self, rows: Vec<Row>) -> Chunk {
        Chunk { checksum: self.add(&rows), rows }
    }

    pub fn check(&mut self, chunk: &Chunk) -> io::Result<()> {
        if self.add(&chunk.rows) == chunk.checksum {
            Ok(())
        } else {
            Err(io::Error::other("it fails its checksum"))
        }
    }

    fn add(&mut self, rows: &[Row]) -> u32 {
        for part in rows.iter().flat_map(|row| [row.key.as_bytes(), &row.value]) {
            self.0.update(&(part.len() as u32).to_le_bytes());
            self.0.update(part);
        }
        self.0.clone().finalize()
    }
}

/// Turns batches of rows into checksummed chunks, and appends the empty chunk.
pub fn seal(rows: SnapshotRows) -> impl Iterator<Item = io::Result<Chunk>> + Send {
    let mut checksum = ChunkChecksum::default();
    rows.chain([Ok(Vec::new())]).map(move |rows| Ok(checksum.seal(rows?)))
}

/// Reads and verifies [framed](crate::peer::encode_frame) chunks, up to the empty chunk that must end the file.
pub fn read(mut file: impl Read + Send + 'static) -> SnapshotRows {
    let mut checksum = ChunkChecksum::default();
    let mut next = move || {
        let mut size = [0; 4];
        let mut bytes = Vec::new();
        let cut_off = || io::Error::new(io::ErrorKind::UnexpectedEof, "it is cut off");
        file.read_exact(&mut size).map_err(|_| cut_off())?;
        let size = u32::from_be_bytes(size);
        if file.by_ref().take(size.min(MAX_FRAME_SIZE).into()).read_to_end(&mut bytes)? < size as usize {
            return Err(cut_off());
        }
        let chunk = Chunk::decode(Bytes::from(bytes)).map_err(|_| io::Error::other("it is damaged"))?;
        checksum.check(&chunk)?;
        if chunk.rows.is_empty() && file.read(&mut [0])? > 0 {
            return Err(io::Error::other("it has extra bytes after its last chunk"));
        }
        Ok(Some(chunk.rows).filter(|rows| !rows.is_empty()))
    };
    Box::new(std::iter::from_fn(move || next().transpose()))
}
