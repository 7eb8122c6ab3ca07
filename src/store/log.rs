//! The Raft log and vote. An append is acknowledged only once it has been synced.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::sync::{Arc, Mutex, MutexGuard};

use openraft::storage::{IOFlushed, LogState, RaftLogReader, RaftLogStorage};
use prost::Message;
use redb::ReadableTable;

use super::disk::{Checksums, Disk, LOG, Sync, failure, put_meta};
use super::records::{Entry, EntryRecord, LogId, LogIdRecord, Types, Vote, VoteRecord};

#[derive(Clone)]
pub struct Log {
    disk: Disk,
    /// Entries on their way to the disk. With these readable, Raft never waits for a sync to go on.
    unwritten: Arc<Mutex<BTreeMap<u64, Entry>>>,
}

impl Log {
    pub fn new(disk: Disk) -> Self {
        Self { disk, unwritten: Arc::default() }
    }

    fn decode(&self, index: u64, sealed: &[u8]) -> io::Result<Entry> {
        EntryRecord::decode(self.disk.checksums.unseal(&index.to_le_bytes(), sealed)?)?.into_entry()
    }
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().expect("no holder panics")
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        // In this order, since an entry leaves the one only after it has reached the other.
        let mut entries: BTreeMap<_, _> = lock(&self.unwritten)
            .iter()
            .filter(|(index, _)| range.contains(index))
            .map(|(index, entry)| (*index, entry.clone()))
            .collect();
        let table = self.disk.view()?.open_table(LOG).map_err(failure)?;
        for row in table.range((range.start_bound().cloned(), range.end_bound().cloned())).map_err(failure)? {
            let (index, sealed) = row.map_err(failure)?;
            entries.insert(index.value(), self.decode(index.value(), sealed.value())?);
        }
        Ok(entries.into_values().collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.disk.meta::<VoteRecord>("vote")?.map(Into::into))
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let unwritten = lock(&self.unwritten).last_key_value().map(|(_, entry)| entry.log_id);
        let last_purged_log_id = self.disk.meta::<LogIdRecord>("purged")?.map(Into::into);
        let table = self.disk.view()?.open_table(LOG).map_err(failure)?;
        let written =
            table.last().map_err(failure)?.map(|(index, sealed)| self.decode(index.value(), sealed.value()));
        let last_log_id = unwritten.or(written.transpose()?.map(|entry| entry.log_id)).or(last_purged_log_id);
        Ok(LogState { last_purged_log_id, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let vote = VoteRecord::from(*vote);
        self.disk.write(Sync::Now, move |tables| put_meta(tables, "vote", &vote)).await
    }

    async fn append<I: IntoIterator<Item = Entry, IntoIter: Send> + Send>(
        &mut self,
        entries: I,
        synced: IOFlushed<Types>,
    ) -> io::Result<()> {
        let entries: BTreeMap<_, _> = entries.into_iter().map(|entry| (entry.log_id.index, entry)).collect();
        let (unwritten, indexes) = (self.unwritten.clone(), Vec::from_iter(entries.keys().copied()));
        lock(&unwritten).extend(entries.clone());
        let write = |tables: &redb::WriteTransaction| {
            let mut table = tables.open_table(LOG).map_err(failure)?;
            for (index, entry) in entries {
                let sealed = Checksums::seal(&index.to_le_bytes(), &EntryRecord::from(entry).encode_to_vec());
                table.insert(index, sealed.as_slice()).map_err(failure)?;
            }
            Ok(())
        };
        self.disk.submit(Sync::Now, write, move |result| {
            if result.is_ok() {
                lock(&unwritten).retain(|index, _| indexes.binary_search(index).is_err());
            }
            synced.io_completed(result);
        });
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let first_to_go = last.map_or(0, |last| last.index + 1);
        let truncate = move |tables: &redb::WriteTransaction| {
            tables.open_table(LOG).map_err(failure)?.retain_in(first_to_go.., |_, _| false).map_err(failure)
        };
        self.disk.write(Sync::Later, truncate).await
    }

    /// The state that covers these entries was written earlier to the same file, so no crash can keep
    /// the purge and lose the state.
    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        let purge = move |tables: &redb::WriteTransaction| {
            tables
                .open_table(LOG)
                .map_err(failure)?
                .retain_in(..=last.index, |_, _| false)
                .map_err(failure)?;
            put_meta(tables, "purged", &LogIdRecord::from(last))
        };
        self.disk.write(Sync::Later, purge).await
    }
}
