use std::io;
use std::sync::Arc;

use openraft::storage::{RaftLogStorage, RaftLogStorageExt, RaftStateMachine};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::vote::leader_id_adv::LeaderId;
use openraft::{EntryPayload, StorageError};
use proptest::prelude::*;
use redb::StorageBackend;
use tempfile::TempDir;

use super::disk::bulk::{put_in_order, remove_in_order};
use super::disk::file::ShrinkingFile;
use super::disk::health::{DiskHealth, Severity};
use super::disk::journal::format::{record_space, sync_mark};
use super::disk::layers::Overlay;
use super::disk::{Disk, STATE, failure};
use super::raft::log::Log;
use super::raft::records::{EncodedCommand, Entry, EntryId, LogId, Proposal, Types};
use super::raft::state::State;
use super::*;

const COUNT: Table<u64> = Table::new("count");

#[derive(serde::Serialize, serde::Deserialize)]
struct Count;

impl Command for Count {
    const NAME: &'static str = "count";
    type Reply = ();

    fn apply(self, rows: &mut dyn RowsMut, _: ApplyContext) -> io::Result<()> {
        let count = COUNT.get(rows, "")?.unwrap_or(0);
        COUNT.put(rows, "", &(count + 1));
        Ok(())
    }
}

/// A command that increments the count, and then fails or returns a long reply.
#[derive(serde::Serialize, serde::Deserialize)]
enum Misbehave {
    Fail,
    ReplyAtLength,
}

impl Command for Misbehave {
    const NAME: &'static str = "misbehave";
    type Reply = String;

    fn apply(self, rows: &mut dyn RowsMut, context: ApplyContext) -> io::Result<String> {
        Count.apply(rows, context)?;
        match self {
            Self::Fail => {
                COUNT.remove(rows, "");
                COUNT.put(rows, "stray", &0);
                Err(io::Error::other("a bug"))
            }
            Self::ReplyAtLength => Ok("x".repeat(300_000)),
        }
    }
}

fn fresh() -> (TempDir, Log, State) {
    let directory = TempDir::new().unwrap();
    let (log, state) = open(&directory).unwrap();
    (directory, log, state)
}

fn open(directory: &TempDir) -> io::Result<(Log, State)> {
    let disk = Disk::open(&directory.path().join("replica.redb"), DiskHealth::default())?;
    let mut machines = Machines::default();
    register_commands!(machines, Count, Misbehave);
    Ok((Log::open(directory.path(), &disk)?, State::open(&disk, Arc::new(machines), 0)?))
}

fn entry(index: u64, body: bytes::Bytes, sender: Option<EntryId>, term: Option<u64>) -> Entry {
    let commands = vec![EncodedCommand { name: "count".into(), body }];
    let payload = EntryPayload::Normal(Proposal { commands, sender, term, ..Proposal::default() });
    Entry { log_id: LogId::new(LeaderId { term: 2, node_id: 1 }, index), payload }
}

/// Applies a command in term 2, and returns the count.
async fn count(state: &mut State, sender: Option<EntryId>, term: Option<u64>) -> io::Result<u64> {
    state.apply(futures_util::stream::iter([Ok((entry(1, encode(&Count), sender, term), None))])).await?;
    Ok(COUNT.get(&*state.rows(), "")?.unwrap_or(0))
}

#[tokio::test]
async fn openrafts_storage_suite_passes() {
    struct Builder;
    impl StoreBuilder<Types, Log, State, TempDir> for Builder {
        async fn build(&self) -> Result<(TempDir, Log, State), StorageError<Types>> {
            Ok(fresh())
        }
    }
    Suite::test_all(Builder).await.unwrap();
}

#[tokio::test]
async fn a_resent_command_applies_once() {
    let (_directory, _, mut state) = fresh();
    for (client, number, floor, expected) in
        [(1, 2, 1, 1), (1, 2, 1, 1), (1, 1, 1, 2), (2, 1, 1, 3), (1, 3, 3, 4), (1, 2, 1, 4)]
    {
        assert_eq!(count(&mut state, Some(EntryId { client, number, floor }), None).await.unwrap(), expected);
    }
}

fn apply(state: &State, proposal: Proposal) -> io::Result<raft::records::Replies> {
    let log_id = LogId::new(LeaderId { term: 2, node_id: 1 }, 1);
    state.apply_entry(Entry { log_id, payload: EntryPayload::Normal(proposal) })
}

fn proposal(commands: Vec<EncodedCommand>) -> Proposal {
    Proposal { commands, format: disk::directory::FORMAT, ..Proposal::default() }
}

#[test]
fn a_command_or_timer_that_fails_is_undone_and_the_log_goes_on() {
    let (_directory, _, state) = fresh();
    set_timer(&mut *state.rows(), 0, "timer", &Misbehave::Fail);
    let garbled = EncodedCommand { name: "misbehave".into(), body: "nonsense".into() };
    let unknown = EncodedCommand { name: "no such command".into(), body: "".into() };
    let commands = vec![
        EncodedCommand::of(&Count),
        EncodedCommand::of(&Misbehave::Fail),
        garbled,
        unknown,
        EncodedCommand::of(&Count),
    ];
    let replies = apply(&state, proposal(commands)).unwrap();
    assert_eq!(Vec::from_iter(replies.iter().map(Result::is_ok)), [true, false, false, false, true]);
    assert_eq!(COUNT.all(&*state.rows()).unwrap(), [(String::new(), 2)]);
    assert_eq!(machine::timers::earliest(&*state.rows()).unwrap(), None);
    state.save_blocking().unwrap();

    let from_the_future = Proposal { format: disk::directory::FORMAT + 1, ..Proposal::default() };
    assert!(apply(&state, from_the_future).unwrap_err().to_string().contains("upgrade this node"));
}

#[test]
fn an_entry_stops_at_its_limit_on_replies_unless_it_is_of_an_earlier_format() {
    let (_directory, _, state) = fresh();
    let commands = vec![EncodedCommand::of(&Misbehave::ReplyAtLength); 5];
    assert_eq!(apply(&state, proposal(commands.clone())).unwrap().len(), 2);
    assert_eq!(COUNT.get(&*state.rows(), "").unwrap(), Some(2));
    assert_eq!(apply(&state, Proposal { commands, ..Proposal::default() }).unwrap().len(), 5);
}

#[test]
fn an_entry_that_was_given_up_cannot_apply_after_a_later_one_of_another_lane() {
    let (_directory, _, state) = fresh();
    let [given_up, later] = [1, 2].map(|client| EntryId { client, number: 7, floor: 7 });
    let count = |sender, abandoned| Proposal {
        sender: Some(sender),
        abandoned,
        ..proposal(vec![EncodedCommand::of(&Count)])
    };
    apply(&state, count(later, vec![given_up])).unwrap();
    apply(&state, count(given_up, Vec::new())).unwrap();
    assert_eq!(COUNT.get(&*state.rows(), "").unwrap(), Some(1));
}

#[test]
fn the_leaders_own_entries_are_limited_by_size_and_by_count() {
    let command = |size| EncodedCommand { name: String::new(), body: vec![0; size].into() };
    assert_eq!(raft::leader::one_entry_of(std::iter::repeat(command(1))).len(), 1000);
    assert_eq!(raft::leader::one_entry_of(std::iter::repeat(command(300_000))).len(), 2);
}

#[tokio::test]
async fn due_work_is_skipped_in_a_later_term() {
    let (_directory, _, mut state) = fresh();
    assert_eq!(count(&mut state, None, Some(1)).await.unwrap(), 0);
    assert_eq!(count(&mut state, None, Some(2)).await.unwrap(), 1);
}

#[tokio::test]
async fn a_damaged_row_is_neither_used_nor_put_in_a_snapshot() {
    let (_directory, _, mut state) = fresh();
    count(&mut state, None, None).await.unwrap();
    state.save().await.unwrap();
    let damage = |tables: &redb::WriteTransaction| {
        tables.open_table(STATE).unwrap().insert("count", &b"7abcd"[..]).map(drop).map_err(failure)
    };
    state.disk.write(damage).unwrap();

    let snapshot = openraft::storage::RaftSnapshotBuilder::build_snapshot(&mut state).await.unwrap();
    assert!(snapshot.snapshot.collect::<io::Result<Vec<_>>>().is_err());
    assert!(count(&mut state, None, None).await.is_err());
    assert_eq!(state.disk.health.failure().unwrap().severity, Severity::Damage);
    assert!(state.save().await.is_err(), "half an entry was applied");
}

#[test]
fn a_file_shrinks_in_steps_and_opens_whole_after_any_of_them() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("a");
    let copy = directory.path().join("b");
    let mut disk = Disk::open(&path, DiskHealth::default()).unwrap();
    let keys = Vec::from_iter((10..90).map(|key| key.to_string()));
    let keys = Vec::from_iter(keys.iter().map(String::as_str));
    let value = vec![7; 1_000_000];
    let rows = keys.iter().map(|key| (*key, &value[..]));
    disk.write(|tables| put_in_order(&mut tables.open_table(STATE).unwrap(), rows)).unwrap();
    assert!(!disk.is_mostly_empty().unwrap());
    disk.write(|tables| remove_in_order(&mut tables.open_table(STATE).unwrap(), &keys[..79])).unwrap();
    assert!(disk.is_mostly_empty().unwrap());
    disk.compact().unwrap();
    assert!(!disk.is_mostly_empty().unwrap());

    let mut lengths = Vec::new();
    while disk.file.has_excess().unwrap() {
        disk.file.shrink().unwrap();
        // The copy is the file as a crash at this moment would leave it.
        lengths.push(std::fs::copy(&path, &copy).unwrap());
        assert_eq!(
            Disk::open(&copy, DiskHealth::default()).unwrap().saved().unwrap().read("89").unwrap().unwrap(),
            value
        );
    }
    assert!(lengths.len() > 3 && lengths.last() < Some(&(8 << 20)), "{lengths:?}");
}

#[test]
fn a_file_that_grows_again_before_it_has_shrunk_is_blank_there() {
    let directory = TempDir::new().unwrap();
    let file = ShrinkingFile::open(&directory.path().join("a"), DiskHealth::default()).unwrap();
    let mut found = [9; 8];
    file.set_len(8).and_then(|()| file.write(0, &[7; 8])).unwrap();
    file.set_len(2).and_then(|()| file.set_len(4)).unwrap();
    assert!(file.has_excess().unwrap());
    file.set_len(8).and_then(|()| file.read(0, &mut found)).unwrap();
    assert_eq!(found, [7, 7, 0, 0, 0, 0, 0, 0]);

    for length in [256 << 20, 1 << 20, 256 << 20] {
        file.set_len(length).unwrap();
    }
    assert!(file.space_taken().unwrap() < 1 << 20, "a hole stays a hole");
}

/// Writes three entries of 2,000 bytes, damages the journal's file, and returns the last index of the reopened log.
async fn last_index_after(damage: impl FnOnce(&mut Vec<u8>)) -> io::Result<u64> {
    let (directory, mut log, state) = fresh();
    log.blocking_append((0..3).map(|index| entry(index, vec![7; 2000].into(), None, None))).await.unwrap();
    drop((log, state));
    let file = directory.path().join("journal-0000000000");
    let mut bytes = std::fs::read(&file)?;
    damage(&mut bytes);
    std::fs::write(file, bytes)?;
    loop {
        match open(&directory) {
            // The journal's thread has yet to let go of the redb file.
            Err(error) if error.kind() == io::ErrorKind::Other => tokio::task::yield_now().await,
            opened => return Ok(opened?.0.get_log_state().await?.last_log_id.unwrap().index),
        }
    }
}

/// openraft collects the whole stream, errors included, so a stream that repeated its error would fill the memory.
#[tokio::test]
async fn the_stream_of_entries_ends_at_an_entry_that_cannot_be_read() {
    let (directory, mut log, _state) = fresh();
    // The second entry is so large that it pushes the first one out of the cache.
    for (index, size) in [(0, 2000), (1, 5 << 20)] {
        log.blocking_append([entry(index, vec![7; size].into(), None, None)]).await.unwrap();
    }
    let file =
        std::fs::File::options().write(true).open(directory.path().join("journal-0000000000")).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, &[0; 512], 512).unwrap();
    let stream = openraft::storage::RaftLogReader::entries_stream(&mut log, 0..2).await;
    let read: Vec<_> = futures_util::StreamExt::collect(futures_util::StreamExt::take(stream, 10)).await;
    assert!(matches!(&read[..], [Err(error)] if error.kind() == io::ErrorKind::InvalidData));
}

/// Rewinds the sync mark, as if the power had failed when only the first entry was known to be synced.
fn move_mark_back(file: &mut [u8]) {
    file[record_space()..][..16].copy_from_slice(&sync_mark(0, 2016));
}

#[tokio::test]
async fn a_torn_write_after_the_sync_mark_is_undone() {
    assert_eq!(last_index_after(|_| {}).await.unwrap(), 2);
    for (torn, last_index) in [(5120..record_space(), 1), (2560..3072, 0)] {
        let tear = |file: &mut Vec<u8>| {
            move_mark_back(file);
            file[torn].fill(0);
        };
        assert_eq!(last_index_after(tear).await.unwrap(), last_index);
    }
}

#[tokio::test]
async fn damage_never_passes_for_a_torn_write() {
    let damages: [fn(&mut Vec<u8>); 10] = [
        |file| file[5120..record_space()].fill(0),
        |file| file[2560..3072].fill(0),
        |file| file[..record_space()].fill(0),
        |file| file[record_space()..].fill(0),
        |file| file[record_space() + 1] ^= 1,
        |file| file[5500] ^= 1,
        |file| file[2] ^= 1,
        |file| file.truncate(5120),
        |file| file.truncate(record_space()),
        |file| {
            move_mark_back(file);
            file[5500] ^= 1;
        },
    ];
    for damage in damages {
        assert_eq!(last_index_after(damage).await.unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn removing_in_runs_removes_just_the_rows_named(
        sizes in prop::collection::btree_map("[a-e]{1,2}", prop::sample::select(vec![1, 3000, 9000]), 0..30),
        removed in prop::collection::btree_set("[a-e]{1,2}", 0..20),
    ) {
        let database = redb::Builder::new().create_with_backend(redb::backends::InMemoryBackend::new()).unwrap();
        let (tables, filler) = (database.begin_write().unwrap(), [0; 9000]);
        let mut table = tables.open_table(STATE).unwrap();
        put_in_order(&mut table, sizes.iter().map(|(key, size)| (key.as_str(), &filler[..*size]))).unwrap();
        remove_in_order(&mut table, &Vec::from_iter(removed.iter().map(String::as_str))).unwrap();
        let left = redb::ReadableTable::iter(&table).unwrap().map(|row| row.unwrap().0.value().to_owned());
        prop_assert!(left.eq(sizes.into_keys().filter(|key| !removed.contains(key))));
    }

    #[test]
    fn rows_under_changes_read_as_if_the_changes_were_made(
        base in prop::collection::btree_map("[ab]{1,3}", Just(bytes::Bytes::from("old")), 0..10),
        changes in prop::collection::btree_map("[ab]{1,3}", prop::option::of(Just(bytes::Bytes::from("new"))), 0..10),
        from in "a[ab]{0,2}",
        limit in 1..8_usize,
    ) {
        let mut changed = base.clone();
        changes.iter().for_each(|(key, value)| changed.write(key.clone(), value.clone()));
        let scan = |rows: &dyn Rows| {
            let mut found = Vec::new();
            rows.scan("a", &from, &mut |key, row| {
                found.push((key.to_string(), row.to_vec()));
                Ok(found.len() < limit)
            }).unwrap();
            (found, rows.read(&from).unwrap())
        };
        prop_assert_eq!(scan(&Overlay(&changes, &base)), scan(&changed));
    }
}
