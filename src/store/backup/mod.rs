//! Backups. A backup holds every row as of one log entry, and is taken from the leader while it keeps serving.
//!
//! The file is [`MAGIC`] followed by checksummed [chunks](super::raft::chunks). The first chunk holds a [`Label`].

pub mod restore;

use std::io::{self, Read};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::disk::directory::FORMAT;
use super::machine::notices;
use super::raft::chunks::{self, Chunk};
use super::raft::records::Row;
use super::raft::replica::Replica;
use super::raft::server::IDLE_TIMEOUT;
use super::raft::state::{SnapshotRows, State, snapshot};
use super::raft::wire::{Kind, MAX_FRAME_SIZE, RaftRequest, RaftResponse, exchange};
use super::{Store, StoreError, decode, encode, unavailable};
use crate::peer::{self, read_frame, write_frame};
use crate::runtime::{spawn_disk_work, timeout, wall_clock};
use crate::units::Timestamp;

pub(super) const MAGIC: &[u8] = b"Ringway backup\n";

/// The header of a backup.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Label {
    /// The data format of the rows.
    pub format: u64,
    /// When the backup was taken, by the leader's wall clock.
    pub taken: Timestamp,
    /// An upper bound on every fence in the rows.
    pub fence: u64,
}

impl Store {
    /// Streams a backup from the leader. The backup holds every write that was acknowledged before this call.
    pub async fn back_up(&self) -> Result<impl Stream<Item = io::Result<Bytes>> + use<>, StoreError> {
        // The result is unused. The read makes the client find the current leader.
        self.current::<notices::NewNotices>().await?;
        let link = self.open_backup().await.map_err(unavailable)?;
        let chunks = stream::try_unfold(Some(link), async |link| {
            let Some(mut link) = link else { return Ok(None) };
            let chunk: Chunk = timeout(IDLE_TIMEOUT, read_frame(&mut link, MAX_FRAME_SIZE)).await??;
            Ok(Some((peer::encode_frame(&chunk).into(), Some(link).filter(|_| !chunk.rows.is_empty()))))
        });
        Ok(stream::iter([Ok(Bytes::from_static(MAGIC))]).chain(chunks))
    }

    async fn open_backup(&self) -> io::Result<peer::Stream> {
        let leader = self.client.leader().ok_or_else(|| io::Error::other("it has just lost its leader"))?;
        let mut link = self.peers.connect(&leader).await?;
        let request =
            RaftRequest { store: self.peers.store_id(), replica: 0, kind: Some(Kind::Backup(true)) };
        timeout(IDLE_TIMEOUT, exchange(&mut link, &request)).await??;
        Ok(link)
    }
}

impl Replica {
    /// Confirms that this replica is the leader, streams a backup over `link`, and closes the link.
    pub(super) async fn send_backup(&self, link: &mut peer::Stream) -> io::Result<RaftResponse> {
        timeout(IDLE_TIMEOUT, self.confirm())
            .await?
            .ok_or_else(|| io::Error::other("it has just lost its leader"))?;
        self.state.save().await?;
        let rows = labelled_rows(&self.state)?;
        let (sender, mut sealed) = mpsc::channel(2);
        spawn_disk_work(move || chunks::seal(rows).try_for_each(|chunk| sender.blocking_send(chunk)));
        write_frame(link, &RaftResponse::default()).await?;
        // On an error the link is closed without an error response, because the receiver would parse that as a chunk.
        while let Some(Ok(chunk)) = sealed.recv().await {
            timeout(IDLE_TIMEOUT, write_frame(link, &chunk)).await??;
        }
        tokio::io::AsyncWriteExt::shutdown(link).await.map(|()| RaftResponse::default())
    }
}

/// Returns a chunk with the [`Label`], followed by the rows that are saved on disk.
pub(super) fn labelled_rows(state: &State) -> io::Result<SnapshotRows> {
    let saved = snapshot(state.disk.saved()?)?;
    let fence = state.fence_base + saved.meta.last_log_id.map_or(0, |last| last.index);
    let label = Row {
        key: String::new(),
        value: encode(&Label { format: FORMAT, taken: Timestamp(wall_clock()), fence }),
    };
    Ok(Box::new([Ok(vec![label])].into_iter().chain(saved.snapshot)))
}

/// Checks the start of a backup file, and returns its label and an iterator over its rows.
pub(super) fn open(mut file: impl Read + Send + 'static) -> io::Result<(Label, SnapshotRows)> {
    let mut magic = Vec::new();
    file.by_ref().take(MAGIC.len() as u64).read_to_end(&mut magic)?;
    if magic != MAGIC {
        return Err(io::Error::other("it is not a Ringway backup"));
    }
    unlabel(chunks::read(file))
}

/// Takes the [`Label`] off the front of `rows`. Fails if the rows are in a newer format than this version reads.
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

/// Reads a whole backup to verify its checksums. Returns its label and its number of rows.
pub fn verify(file: impl Read + Send + 'static) -> io::Result<(Label, usize)> {
    let (label, rows) = open(file)?;
    Ok((label, rows.map(|chunk| chunk.map(|rows| rows.len())).sum::<io::Result<_>>()?))
}
