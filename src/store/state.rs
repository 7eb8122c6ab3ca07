//! Applies the log to the machines' rows, and makes and installs snapshots of them.
//!
//! A snapshot is a read transaction, so it costs nothing until a replica needs one, and then streams.

use std::collections::BTreeMap;
use std::io;

use futures_util::{Stream, TryStreamExt};
use openraft::EntryPayload;
use openraft::storage::{EntryResponder, RaftSnapshotBuilder, RaftStateMachine};
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use redb::WriteTransaction;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::disk::{Checksums, Disk, META, STATE, Sync, failure, put_meta};
use super::records::{Entry, LogId, Progress, Proposal, Row, Types};
use super::{Machines, RowsMut, Stamp, Table};

/// For each machine, the index of its last command.
pub const VERSIONS: Table<u64> = Table::new("store/version/");
/// One row, with an empty key: the latest log time.
pub const CLOCK: Table<u64> = Table::new("store/clock");
const CLIENTS: Table<Client> = Table::new("store/client/");
/// In log time. A client resends for a few seconds.
const REMEMBER_CLIENTS_MS: u64 = 24 * 3600 * 1000;

pub type SnapshotRows = Box<dyn Iterator<Item = io::Result<Row>> + Send>;
type Snapshot = SnapshotOf<Types, SnapshotRows>;

/// The replies that a client may still ask for again.
#[derive(Default, Serialize, Deserialize)]
struct Client {
    floor: u64,
    replies: BTreeMap<u64, Value>,
    last_seen: u64,
}

#[derive(Clone)]
pub struct State {
    pub disk: Disk,
    pub machines: Machines,
    /// The store's id, which is the wall clock in microseconds at its founding.
    pub fence_base: u64,
}

impl State {
    fn apply_entries(&self, tables: &WriteTransaction, entries: Vec<Entry>) -> io::Result<Vec<Value>> {
        let meta = self.disk.checksums.on(tables.open_table(META).map_err(failure)?);
        let mut progress: Progress = meta.message("progress")?.unwrap_or_default();
        drop(meta);
        let mut rows = self.disk.checksums.on(tables.open_table(STATE).map_err(failure)?);
        let mut replies = Vec::new();
        for Entry { log_id, payload } in entries {
            progress.applied = Some(log_id.into());
            if let EntryPayload::Membership(membership) = &payload {
                (progress.membership_at, progress.membership) = (progress.applied, Some(membership.into()));
            }
            replies.push(match payload {
                EntryPayload::Normal(proposal) => self.apply_once(&mut rows, log_id, &proposal)?,
                _ => Value::Null,
            });
        }
        put_meta(tables, "progress", &progress)?;
        Ok(replies)
    }

    fn apply_once(&self, rows: &mut dyn RowsMut, id: LogId, proposal: &Proposal) -> io::Result<Value> {
        let now = CLOCK.get(rows, "")?.unwrap_or(0).max(proposal.time);
        CLOCK.put(rows, "", &now)?;
        let apply = |rows: &mut dyn RowsMut| {
            VERSIONS.put(rows, &proposal.machine, &id.index)?;
            self.machines.named(&proposal.machine)?.apply(
                rows,
                Stamp { fence: self.fence_base + id.index },
                &proposal.command,
            )
        };
        let Some(sender) = proposal.sender else {
            return if proposal.term.is_none_or(|term| term == id.leader_id.term) {
                apply(rows)
            } else {
                Ok(Value::Null)
            };
        };
        let known = CLIENTS.get(rows, sender.client)?;
        if known.is_none() {
            for (gone, _) in
                CLIENTS.all(rows)?.iter().filter(|(_, client)| client.last_seen + REMEMBER_CLIENTS_MS < now)
            {
                CLIENTS.remove(rows, gone)?;
            }
        }
        let mut client = known.unwrap_or_default();
        if sender.number < client.floor || client.replies.contains_key(&sender.number) {
            return Ok(client.replies.remove(&sender.number).unwrap_or_default());
        }
        let reply = apply(rows)?;
        (client.floor, client.last_seen) = (client.floor.max(sender.floor), now);
        client.replies = client.replies.split_off(&client.floor);
        client.replies.insert(sender.number, reply.clone());
        CLIENTS.put(rows, sender.client, &client)?;
        Ok(reply)
    }

    /// Each row is checked as it is read, so damage is never passed on.
    fn snapshot(&self) -> io::Result<Snapshot> {
        let (view, checksums) = (self.disk.view()?, self.disk.checksums.clone());
        let progress =
            checksums.on(view.open_table(META).map_err(failure)?).message::<Progress>("progress")?;
        let (last_log_id, last_membership) = progress.unwrap_or_default().into_parts()?;
        let rows =
            view.open_table(STATE).map_err(failure)?.range_owned(..).map_err(failure)?.map(move |row| {
                let (key, sealed) = row.map_err(failure)?;
                checksums.unseal(key.value().as_bytes(), sealed.value())?;
                Ok(Row { key: key.value().into(), sealed: sealed.value().into() })
            });
        Ok(Snapshot {
            meta: SnapshotMetaOf::<Types> { last_log_id, last_membership },
            snapshot: Box::new(rows),
        })
    }
}

impl RaftStateMachine<Types> for State {
    type SnapshotData = SnapshotRows;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembershipOf<Types>)> {
        self.disk.meta::<Progress>("progress")?.unwrap_or_default().into_parts()
    }

    /// The log is already synced on a majority, so the replies wait for no second sync.
    async fn apply<S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send>(
        &mut self,
        entries: S,
    ) -> io::Result<()> {
        let mut batches = entries.try_ready_chunks(256);
        while let Some(batch) = batches.try_next().await.map_err(|failed| failed.1)? {
            let ((entries, responders), state) =
                (batch.into_iter().unzip::<_, _, Vec<_>, Vec<_>>(), self.clone());
            let replies =
                self.disk.write(Sync::Later, move |tables| state.apply_entries(tables, entries)).await?;
            for (responder, reply) in responders.into_iter().zip(replies) {
                if let Some(responder) = responder {
                    responder.send(reply);
                }
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMetaOf<Types>, rows: SnapshotRows) -> io::Result<()> {
        let progress = Progress::new(meta.last_log_id, &meta.last_membership);
        let install = move |tables: &WriteTransaction| {
            tables.delete_table(STATE).map_err(failure)?;
            let mut table = tables.open_table(STATE).map_err(failure)?;
            for row in rows {
                let Row { key, sealed } = row?;
                Checksums::default().unseal(key.as_bytes(), &sealed)?;
                table.insert(key.as_str(), sealed.as_slice()).map_err(failure)?;
            }
            put_meta(tables, "has_snapshot", &true)?;
            put_meta(tables, "progress", &progress)
        };
        self.disk.write(Sync::Now, install).await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        self.disk.meta::<bool>("has_snapshot")?.map(|_| self.snapshot()).transpose()
    }
}

impl RaftSnapshotBuilder<Types> for State {
    type SnapshotData = SnapshotRows;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        self.disk.write(Sync::Now, |tables| put_meta(tables, "has_snapshot", &true)).await?;
        self.snapshot()
    }
}
