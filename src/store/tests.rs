use std::io;
use std::sync::Arc;

use openraft::storage::{RaftLogStorage, RaftLogStorageExt, RaftStateMachine};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::vote::leader_id_adv::LeaderId;
use openraft::{EntryPayload, StorageError};
use proptest::prelude::*;
use tempfile::TempDir;

use super::disk::{Disk, STATE, failure};
use super::layers::Over;
use super::log::Log;
use super::records::{Entry, LogId, Order, Proposal, Sender, Types};
use super::state::State;
use super::*;

const COUNT: Table<u64> = Table::new("count");

#[derive(serde::Serialize, serde::Deserialize)]
struct Count;

impl Command for Count {
    const NAME: &'static str = "count";
    type Reply = ();

    fn apply(self, rows: &mut dyn RowsMut, _: Stamp) -> io::Result<()> {
        let count = COUNT.get(rows, "")?.unwrap_or(0);
        COUNT.put(rows, "", &(count + 1));
        Ok(())
    }
}

fn fresh() -> (TempDir, Log, State) {
    let directory = TempDir::new().unwrap();
    let (log, state) = open(&directory).unwrap();
    (directory, log, state)
}

fn open(directory: &TempDir) -> io::Result<(Log, State)> {
    let disk = Disk::open(&directory.path().join("replica.redb"))?;
    let mut machines = Machines::default();
    machines.command::<Count>();
    Ok((Log::open(directory.path(), &disk)?, State::open(&disk, Arc::new(machines), 0)?))
}

fn entry(index: u64, body: bytes::Bytes, sender: Option<Sender>, term: Option<u64>) -> Entry {
    let commands = vec![Order { name: "count".into(), body }];
    let payload = EntryPayload::Normal(Proposal { commands, sender, term, ..Proposal::default() });
    Entry { log_id: LogId::new(LeaderId { term: 2, node_id: 1 }, index), payload }
}

/// Applies a command in term 2, and returns the count.
async fn count(state: &mut State, sender: Option<Sender>, term: Option<u64>) -> io::Result<u64> {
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
        assert_eq!(count(&mut state, Some(Sender { client, number, floor }), None).await.unwrap(), expected);
    }
}

#[tokio::test]
async fn due_work_is_void_in_a_later_reign() {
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
    assert!(count(&mut state, None, None).await.is_err() && state.disk.damage.is_found());
    assert!(state.save().await.is_err(), "half an entry was applied");
}

/// Writes three entries of 2,000 bytes, harms the journal's file, and returns the last index that is then found.
async fn last_index_after(harm: fn(&mut Vec<u8>)) -> io::Result<u64> {
    let (directory, mut log, state) = fresh();
    log.blocking_append((0..3).map(|index| entry(index, vec![7; 2000].into(), None, None))).await.unwrap();
    drop((log, state));
    let file = directory.path().join("journal-0000000000");
    let mut bytes = std::fs::read(&file)?;
    harm(&mut bytes);
    std::fs::write(file, bytes)?;
    loop {
        match open(&directory) {
            // The journal's thread has yet to let go of the redb file.
            Err(error) if error.kind() == io::ErrorKind::Other => tokio::task::yield_now().await,
            opened => return Ok(opened?.0.get_log_state().await?.last_log_id.unwrap().index),
        }
    }
}

#[tokio::test]
async fn a_write_that_never_finished_is_undone_and_damage_never_passes_for_one() {
    assert_eq!(last_index_after(|_| {}).await.unwrap(), 2);
    assert_eq!(last_index_after(|file| file[5120..].fill(0)).await.unwrap(), 1);
    assert_eq!(last_index_after(|file| file[2560..3072].fill(0)).await.unwrap(), 0);
    let harms: [fn(&mut Vec<u8>); 4] =
        [|file| file[5500] ^= 1, |file| file[2] ^= 1, |file| file[100] ^= 1, |file| file.truncate(5120)];
    for harm in harms {
        assert_eq!(last_index_after(harm).await.unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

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
        prop_assert_eq!(scan(&Over(&changes, &base)), scan(&changed));
    }
}
