//! The Raft log and vote. An append is acknowledged only once it has been synced.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use futures_util::{Stream, TryStreamExt, stream};
use openraft::storage::{IOFlushed, LogState, RaftLogReader, RaftLogStorage};
use prost::Message;
use tokio::sync::oneshot;

use super::records::{Entry, LogId, LogIdRecord, LogRecord, Types, Vote, VoteRecord};
use crate::store::disk::Disk;
use crate::store::disk::health::damaged;
use crate::store::disk::journal::{Journal, JournalOffset};

/// The latest entries stay in memory, since they are about to be sent and applied.
const RECENT_SIZE: usize = 4 << 20;
/// What is read at once, unless one entry is larger.
const READ_SIZE: usize = 1 << 20;

#[derive(Clone)]
pub struct Log {
    disk: Disk,
    index: Arc<Mutex<Index>>,
}

struct Index {
    journal: Journal,
    places: BTreeMap<u64, JournalOffset>,
    recent: BTreeMap<u64, (JournalOffset, Entry)>,
    recent_size: usize,
    synced: JournalOffset,
    vote: Option<Vote>,
    purged: Option<LogId>,
}

impl Log {
    /// It reads the whole journal. The error is of the kind `InvalidData` if that is damaged.
    pub fn open(directory: &Path, disk: &Disk) -> io::Result<Self> {
        let mut places = BTreeMap::new();
        let journal = Journal::open(directory, disk, |place, record| {
            let LogRecord { entry, void_from } = LogRecord::decode(record)?;
            void_from.map(|index| places.split_off(&index));
            places.extend(entry.map(|entry| (LogId::from(entry.id).index, place)));
            Ok(())
        })?;
        let purged = disk.meta::<LogIdRecord>("purged")?.map(LogId::from);
        let first = purged.map_or(0, |purged| purged.index + 1);
        let places = places.split_off(&first);
        if !places.keys().copied().eq(first..first + places.len() as u64) {
            return Err(damaged("the log has a hole"));
        }
        let (vote, recent) = (disk.meta::<VoteRecord>("vote")?.map(Into::into), BTreeMap::new());
        let index =
            Index { journal, places, recent, recent_size: 0, synced: JournalOffset::default(), vote, purged };
        Ok(Self { disk: disk.clone(), index: Arc::new(Mutex::new(index)) })
    }

    /// The last entry that must go for the log to hold no more than this.
    pub fn excess_over(&self, entries: u64, size: u64) -> Option<u64> {
        let index = self.index();
        let ((first, oldest), (last, newest)) =
            (index.places.first_key_value()?, index.places.last_key_value()?);
        let oldest_file = u64::from(newest.file)
            .saturating_sub(size / crate::store::disk::journal::format::RECORD_SPACE as u64);
        let too_old = index.places.iter().take_while(|(_, place)| u64::from(place.file) < oldest_file);
        let by_size = if u64::from(oldest.file) < oldest_file { too_old.last() } else { None };
        by_size.map(|(index, _)| *index).max(last.checked_sub(entries).filter(|excess| excess >= first))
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
    /// Stops after `size` bytes.
    fn read(&self, range: (Bound<u64>, Bound<u64>), size: usize) -> io::Result<Vec<Entry>> {
        let (mut entries, mut read) = (Vec::new(), 0);
        for (index, place) in self.places.range((range.0, Bound::Unbounded)) {
            if !range.contains(index) || read >= size {
                break;
            }
            read += place.size as usize;
            entries.push(match self.recent.get(index) {
                Some((_, entry)) => entry.clone(),
                None => {
                    let record = LogRecord::decode(bytes::Bytes::from(self.journal.read(*place)?))?;
                    record.entry.unwrap_or_default().into_entry()?
                }
            });
        }
        Ok(entries)
    }

    fn forget_recent(&mut self, is_unwanted: impl Fn(&u64) -> bool) {
        self.recent.retain(|index, _| !is_unwanted(index));
        self.recent_size = self.recent.values().map(|(place, _)| cost(*place)).sum();
    }
}

fn cost(place: JournalOffset) -> usize {
    place.size as usize + 512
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
        self.index().read(bounds(&(start..end)), READ_SIZE)
    }

    /// A piece at a time, since a replica may have far more to apply than fits in memory.
    async fn entries_stream<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> impl Stream<Item = io::Result<Entry>> + Send {
        let (log, (mut start, end)) = (self.clone(), bounds(&range));
        let pieces = std::iter::from_fn(move || match log.index().read((start, end), READ_SIZE) {
            Ok(entries) => {
                start = Bound::Excluded(entries.last()?.log_id.index);
                Some(Ok(stream::iter(entries.into_iter().map(Ok))))
            }
            Err(error) => Some(Err(error)),
        });
        stream::iter(pieces).try_flatten()
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.index().vote)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let index = self.index();
        let last = index.places.last_key_value().map_or(0, |(last, _)| *last);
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
        let (index, mut last) = (&mut *self.index(), JournalOffset::default());
        for entry in entries {
            last = index.journal.append(&LogRecord { entry: Some(entry.clone().into()), void_from: None });
            index.places.insert(entry.log_id.index, last);
            index.recent.insert(entry.log_id.index, (last, entry));
            index.recent_size += cost(last);
        }
        while index.recent_size > RECENT_SIZE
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
        let first_to_go = last.map_or(0, |last| last.index + 1);
        {
            let mut index = self.index();
            index.journal.append(&LogRecord { entry: None, void_from: Some(first_to_go) });
            index.places.split_off(&first_to_go);
            index.forget_recent(|index| *index >= first_to_go);
        }
        self.sync().await
    }

    /// Raft asks for this only once a snapshot covers these entries, and by then they are saved. It waits for no
    /// disk, since Raft sends no heartbeat meanwhile.
    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        let index = &mut *self.index();
        (index.purged, index.places) = (Some(last), index.places.split_off(&(last.index + 1)));
        index.forget_recent(|index| *index <= last.index);
        index.journal.purge(last.into(), index.places.values().next().map(|place| place.file));
        Ok(())
    }
}
