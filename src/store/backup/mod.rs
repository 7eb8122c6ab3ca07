//! A backup: every row as of one log entry, taken from the leader while it serves.
//!
//! The file is [`MAGIC`] and then checksummed [chunks](super::raft::chunks), of which the first holds a [`Label`].

pub mod restore;

use std::io::{self, Read};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::disk::directory::FORMAT;
use super::machine::notices;
use super::raft::chunks;
use super::raft::chunks::Chunk;
use super::raft::records::Row;
use super::raft::replica::Replica;
use super::raft::server::IDLE_TIMEOUT;
use super::raft::state::{SnapshotRows, State, snapshot};
use super::raft::wire::{Kind, MAX_FRAME_SIZE, RaftRequest, RaftResponse, exchange};
use super::{Store, StoreError, decode, encode, unavailable};
use crate::peer;
use crate::peer::{read_frame, write_frame};
use crate::process::wall_clock;
use crate::units::Timestamp;

pub(super) const MAGIC: &[u8] = b"Ringway backup\n";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Label {
    pub format: u64,
    pub taken: Timestamp,
    /// No fence in the rows is higher.
    pub fence: u64,
}

impl Store {
    /// The bytes of a backup. It holds every write that was acknowledged before this call.
    pub async fn back_up(&self) -> Result<impl Stream<Item = io::Result<Bytes>> + use<>, StoreError> {
        // Any read finds the leader.
        self.read(&notices::NoticesSince(None)).await?;
        let link = self.open_backup().await.map_err(unavailable)?;
        let chunks = stream::try_unfold(Some(link), async |link| {
            let Some(mut link) = link else { return Ok(None) };
            let chunk: Chunk = timeout(IDLE_TIMEOUT, read_frame(&mut link, MAX_FRAME_SIZE)).await??;
            Ok(Some((chunk.framed().into(), Some(link).filter(|_| !chunk.rows.is_empty()))))
        });
        Ok(stream::iter([Ok(Bytes::from_static(MAGIC))]).chain(chunks))
    }

    async fn open_backup(&self) -> io::Result<peer::Stream> {
        let leader = self.client.leader().ok_or_else(|| io::Error::other("it has just lost its leader"))?;
        let mut link = self.peers.connect(&leader).await?;
        let call = RaftRequest { store: self.peers.store_id(), replica: 0, kind: Some(Kind::Backup(true)) };
        timeout(IDLE_TIMEOUT, exchange(&mut link, &call)).await??;
        Ok(link)
    }
}

impl Replica {
    pub(super) async fn send_backup(&self, link: &mut peer::Stream) -> io::Result<RaftResponse> {
        timeout(IDLE_TIMEOUT, self.confirm())
            .await?
            .ok_or_else(|| io::Error::other("it has just lost its leader"))?;
        self.state.save().await?;
        let (rows, (sender, mut sealed)) = (labelled_rows(&self.state)?, mpsc::channel(2));
        spawn_blocking(move || chunks::seal(rows).try_for_each(|chunk| sender.blocking_send(chunk)));
        write_frame(link, &RaftResponse::default()).await?;
        // An error must end the link, since the other side would take a `RaftResponse` for a chunk.
        while let Some(Ok(chunk)) = sealed.recv().await {
            timeout(IDLE_TIMEOUT, write_frame(link, &chunk)).await??;
        }
        tokio::io::AsyncWriteExt::shutdown(link).await.map(|()| RaftResponse::default())
    }
}

/// What has been saved, after its label.
pub(super) fn labelled_rows(state: &State) -> io::Result<SnapshotRows> {
    let saved = snapshot(state.disk.saved()?)?;
    let fence = state.fence_base + saved.meta.last_log_id.map_or(0, |last| last.index);
    let label = Row {
        key: String::new(),
        value: encode(&Label { format: FORMAT, taken: Timestamp(wall_clock()), fence }),
    };
    Ok(Box::new([Ok(vec![label])].into_iter().chain(saved.snapshot)))
}

pub(super) fn open(mut file: impl Read + Send + 'static) -> io::Result<(Label, SnapshotRows)> {
    let mut magic = Vec::new();
    file.by_ref().take(MAGIC.len() as u64).read_to_end(&mut magic)?;
    if magic != MAGIC {
        return Err(io::Error::other("it is not a Ringway backup"));
    }
    unlabel(chunks::read(file))
}

pub(super) fn unlabel(mut rows: SnapshotRows) -> io::Result<(Label, SnapshotRows)> {
    let first = rows.next().transpose()?.and_then(|mut rows| rows.pop());
    let label: Label = decode(&first.ok_or_else(|| io::Error::other("it has no label"))?.value)?;
    if label.format > FORMAT {
        return Err(io::Error::other(format!(
            "it is in format {}, and this version reads up to {FORMAT}",
            label.format
        )));
    }
    Ok((label, rows))
}

/// Reads a backup to its end. Also returns how many rows it has.
pub fn verify(file: impl Read + Send + 'static) -> io::Result<(Label, usize)> {
    let (label, rows) = open(file)?;
    Ok((label, rows.map(|chunk| chunk.map(|rows| rows.len())).sum::<io::Result<_>>()?))
}
