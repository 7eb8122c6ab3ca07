use std::io;
use std::sync::Arc;

use openraft::storage::RaftStateMachine;
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::vote::leader_id_adv::LeaderId;
use openraft::{EntryPayload, StorageError};
use tempfile::TempDir;

use super::disk::{Disk, STATE, Sync, failure};
use super::log::Log;
use super::records::{Entry, LogId, Proposal, Sender, Types};
use super::state::State;
use super::*;

const COUNT: Table<u64> = Table::new("count");

struct Counter;

impl Machine for Counter {
    const NAME: &'static str = "counter";
    type Command = ();
    type Reply = ();
    type Query = ();
    type Answer = ();

    fn apply(rows: &mut dyn RowsMut, _: Stamp, (): ()) -> io::Result<()> {
        let count = COUNT.get(rows, "")?.unwrap_or(0);
        COUNT.put(rows, "", &(count + 1))
    }

    fn answer(&self, _: &dyn Rows, _: Reign, (): ()) -> io::Result<()> {
        Ok(())
    }

    fn due(&self, _: &dyn Rows, _: Reign) -> io::Result<Vec<()>> {
        Ok(Vec::new())
    }
}

fn fresh() -> (TempDir, Log, State) {
    let directory = TempDir::new().unwrap();
    let disk = Disk::open(&directory.path().join("replica.redb")).unwrap();
    (
        directory,
        Log::new(disk.clone()),
        State { disk, machines: Machines(vec![Arc::new(Counter)]), fence_base: 0 },
    )
}

/// Applies a command in term 2, and returns the count.
async fn count(state: &mut State, sender: Option<Sender>, term: Option<u64>) -> io::Result<u64> {
    let proposal = Proposal { machine: "counter".into(), command: b"null".into(), time: 0, sender, term };
    let entry = Entry {
        log_id: LogId::new(LeaderId { term: 2, node_id: 1 }, 1),
        payload: EntryPayload::Normal(proposal),
    };
    state.apply(futures_util::stream::iter([Ok((entry, None))])).await?;
    Ok(COUNT.get(&state.disk.rows()?, "")?.unwrap_or(0))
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
    let damage = |tables: &redb::WriteTransaction| {
        tables.open_table(STATE).unwrap().insert("count", &b"7abcd"[..]).map(drop).map_err(failure)
    };
    state.disk.write(Sync::Now, damage).await.unwrap();

    let snapshot = openraft::storage::RaftSnapshotBuilder::build_snapshot(&mut state).await.unwrap();
    assert!(snapshot.snapshot.collect::<io::Result<Vec<_>>>().is_err());
    assert!(count(&mut state, None, None).await.is_err() && state.disk.checksums.found_damage());
}
