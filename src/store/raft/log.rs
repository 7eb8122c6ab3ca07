//! The Raft log and vote. An append is acknowledged only once it has been synced.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use openraft::storage::{IOFlushed, LogState, RaftLogReader, RaftLogStorage};
use prost::Message;
use tokio::sync::oneshot;

use super::records::{Entry, LogId, LogIdRecord, LogRecord, Types, Vote, VoteRecord};
use crate::runtime::scaled;
use crate::store::disk::Disk;
use crate::store::disk::health::damaged;
use crate::store::disk::journal::format::record_space;
use crate::store::disk::journal::{Journal, JournalOffset};

/// The size of the cache of the latest entries, which are about to be sent and applied.
const RECENT_SIZE: usize = 4 << 20;
/// A batch of entries is read until it reaches this size.
const READ_SIZE: usize = 1 << 20;

/// Raft's log storage. Entries are in the journal, and the vote is in the replica's file. Clones share their state.
#[derive(Clone)]
pub struct Log {
    disk: Disk,
    index: Arc<Mutex<Index>>,
}

struct Index {
    journal: Journal,
    /// The position of each entry in the journal, by log index. The indexes are consecutive.
    offsets: BTreeMap<u64, JournalOffset>,
    /// The cache of the latest entries, by log index. An entry is evicted only after it has been synced.
    recent: BTreeMap<u64, (JournalOffset, Entry)>,
    /// The total [`cost`] of the entries in `recent`.
    recent_size: usize,
    /// The position of the last entry that is known to be synced.
    synced: JournalOffset,
    vote: Option<Vote>,
    /// The last entry that was removed from the start of the log.
    purged: Option<LogId>,
}

impl Log {
    /// Opens the log by reading the whole journal. If the journal is damaged, the error's kind is `InvalidData`.
    pub fn open(directory: &Path, disk: &Disk) -> io::Result<Self> {
        let mut offsets = BTreeMap::new();
        let journal = Journal::open(directory, disk, |offset, record| {
            let LogRecord { entry, void_from } = LogRecord::decode(record)?;
            void_from.map(|index| offsets.split_off(&index));
            offsets.extend(entry.map(|entry| (LogId::from(entry.id).index, offset)));
            Ok(())
        })?;
        let purged = disk.meta::<LogIdRecord>("purged")?.map(LogId::from);
        let first = purged.map_or(0, |purged| purged.index + 1);
        let offsets = offsets.split_off(&first);
        if !offsets.keys().copied().eq(first..first + offsets.len() as u64) {
            return Err(damaged("the log has a hole"));
        }
        let vote = disk.meta::<VoteRecord>("vote")?.map(Into::into);
        let recent = BTreeMap::new();
        let index = Index {
            journal,
            offsets,
            recent,
            recent_size: 0,
            synced: JournalOffset::default(),
            vote,
            purged,
        };
        Ok(Self { disk: disk.clone(), index: Arc::new(Mutex::new(index)) })
    }

    /// Returns the index up to which the log must be purged to keep at most `entries` entries and about `size` bytes.
    /// Returns `None` if the log is within both limits. The size is measured in whole journal files.
    pub fn excess_over(&self, entries: u64, size: usize) -> Option<u64> {
        let index = self.index();
        let (first, oldest) = index.offsets.first_key_value()?;
        let (last, newest) = index.offsets.last_key_value()?;
        let oldest_file = u64::from(newest.file).saturating_sub((size / record_space()) as u64);
        let too_old = index.offsets.iter().take_while(|(_, offset)| u64::from(offset.file) < oldest_file);
        let by_size = if u64::from(oldest.file) < oldest_file { too_old.last() } else { None };
        let by_count = last.checked_sub(entries).filter(|excess| excess >= first);
        by_size.map(|(index, _)| *index).max(by_count)
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().expect("no holder panics")
    }

    async fn sync(&self) -> io::Result<()> {
        let (done, synced) = oneshot::channel();
        self.index().journal.sync(|result| drop(done.send(result)));
        synced.await.map_err(io::Error::other)?
    }
}

impl Index {
    /// Reads the entries in `range`, and stops once it has read `size` bytes.
    fn read(&self, range: (Bound<u64>, Bound<u64>), size: usize) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let mut read = 0;
        for (index, offset) in self.offsets.range((range.0, Bound::Unbounded)) {
            if !range.contains(index) || read >= size {
                break;
            }
            read += offset.size as usize;
            entries.push(match self.recent.get(index) {
                Some((_, entry)) => entry.clone(),
                None => {
                    let record = LogRecord::decode(bytes::Bytes::from(self.journal.read(*offset)?))?;
                    record.entry.unwrap_or_default().into_entry()?
                }
            });
        }
        Ok(entries)
    }

    fn forget_recent(&mut self, is_unwanted: impl Fn(&u64) -> bool) {
        self.recent.retain(|index, _| !is_unwanted(index));
        self.recent_size = self.recent.values().map(|(offset, _)| cost(*offset)).sum();
    }
}

/// The approximate memory that a cached entry takes.
fn cost(offset: JournalOffset) -> usize {
    offset.size as usize + 512
}

fn bounds(range: &impl RangeBounds<u64>) -> (Bound<u64>, Bound<u64>) {
    (range.start_bound().cloned(), range.end_bound().cloned())
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        self.index().read(bounds(&range), usize::MAX)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.index().read(bounds(&(start..end)), scaled(READ_SIZE))
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.index().vote)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let index = self.index();
        let last = index.offsets.last_key_value().map_or(0, |(last, _)| *last);
        let last_log_id = index.read(bounds(&(last..)), 1)?.pop().map(|entry| entry.log_id).or(index.purged);
        Ok(LogState { last_purged_log_id: index.purged, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.sync().await?;
        self.disk.set_meta("vote", VoteRecord::from(*vote)).await?;
        self.index().vote = Some(*vote);
        Ok(())
    }

    async fn append<I: IntoIterator<Item = Entry, IntoIter: Send> + Send>(
        &mut self,
        entries: I,
        flushed: IOFlushed<Types>,
    ) -> io::Result<()> {
        let index = &mut *self.index();
        let mut last = JournalOffset::default();
        for entry in entries {
            last = index.journal.append(&LogRecord { entry: Some(entry.clone().into()), void_from: None });
            index.offsets.insert(entry.log_id.index, last);
            index.recent.insert(entry.log_id.index, (last, entry));
            index.recent_size += cost(last);
        }
        while index.recent_size > scaled(RECENT_SIZE)
            && let Some(oldest) = index.recent.first_entry().filter(|oldest| oldest.get().0 <= index.synced)
        {
            index.recent_size -= cost(oldest.remove().0);
        }
        let shared = Arc::downgrade(&self.index);
        index.journal.sync(move |result| {
            if result.is_ok()
                && let Some(index) = shared.upgrade()
            {
                let mut index = index.lock().expect("no holder panics");
                index.synced = index.synced.max(last);
            }
            flushed.io_completed(result);
        });
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let first_removed = last.map_or(0, |last| last.index + 1);
        {
            let mut index = self.index();
            index.journal.append(&LogRecord { entry: None, void_from: Some(first_removed) });
            index.offsets.split_off(&first_removed);
            index.forget_recent(|index| *index >= first_removed);
        }
        self.sync().await
    }

    /// Raft purges only entries that a snapshot covers, so their effects are already saved. This method does not wait
    /// for the disk, because Raft sends no heartbeat until it returns.
    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        let index = &mut *self.index();
        index.offsets = index.offsets.split_off(&(last.index + 1));
        index.purged = Some(last);
        index.forget_recent(|index| *index <= last.index);
        index.journal.purge(last.into(), index.offsets.values().next().map(|offset| offset.file));
        Ok(())
    }
}
