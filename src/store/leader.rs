//! What only the store's leader does: take commands, answer queries, and run the work that falls due.

use std::io;
use std::time::{Duration, Instant};

use openraft::ReadPolicy;
use openraft::async_runtime::WatchReceiver;
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::Reign;
use super::records::{Proposal, Sender};
use super::replica::Replica;
use super::state::{CLOCK, VERSIONS};
use super::wire::{Ask, Told};

/// How long a read with `after` waits for a change.
pub const LONG_POLL: Duration = Duration::from_secs(1);
const DUE_INTERVAL: Duration = Duration::from_millis(50);
/// Without a majority nothing completes, and the client has long since asked elsewhere.
const WORK_TIMEOUT: Duration = Duration::from_secs(5);

/// Log time carries on from the last entry when a reign begins, so no wall clock can move it.
#[derive(Clone, Copy)]
pub struct Clock {
    term: u64,
    pub began: Instant,
    time_then: u64,
}

impl Replica {
    pub(super) async fn lead(&self, ask: Ask) -> io::Result<Told> {
        let work = async {
            match ask {
                _ if !self.raft.is_leader() => Ok(None),
                Ask::Write { machine, command, sender } => self.write(machine, &command, sender).await,
                Ask::Read { machine, query, after } => self.read(&machine, &query, after).await,
                Ask::Retire { name, step } => self.retire(&name, step).await,
                Ask::Found { .. } => Ok(None),
            }
        };
        Ok(timeout(WORK_TIMEOUT, work).await.unwrap_or(Ok(None))?.unwrap_or_else(|| {
            let metrics = self.metrics();
            Told::NotLeader {
                hint: metrics.current_leader.and_then(|id| metrics.membership_config.get_node(&id).cloned()),
            }
        }))
    }

    /// `None`, here and below, means that this replica does not lead.
    async fn write(&self, machine: String, command: &Value, sender: Sender) -> io::Result<Option<Told>> {
        match self.context.machines.named(&machine).and_then(|machine| machine.vet(command)) {
            Err(error) => {
                return Ok(Some(Told::Refused {
                    reason: format!("the store's leader does not know this command: {error}"),
                }));
            }
            Ok(true) if let Some(node) = self.voter_low_on_disk() => return Ok(Some(Told::DiskLow { node })),
            Ok(_) => {}
        }
        Ok(self.propose(machine, command, Some(sender), None).await?.map(|value| self.done(value, 0)))
    }

    async fn read(&self, machine: &str, query: &Value, after: Option<u64>) -> io::Result<Option<Told>> {
        let version = |rows: &dyn super::Rows| VERSIONS.get(rows, machine).map(Option::unwrap_or_default);
        if let Some(after) = after {
            let mut applied = self.raft.watch_apply_progress();
            let change = async {
                while self.disk.rows().and_then(|rows| version(&rows)).is_ok_and(|now| now <= after)
                    && applied.changed().await.is_ok()
                {}
            };
            let _ = timeout(LONG_POLL, change).await;
        }
        let Some(reign) = self.confirm().await else { return Ok(None) };
        let rows = self.disk.rows()?;
        Ok(Some(
            self.done(self.context.machines.named(machine)?.answer(&rows, reign, query)?, version(&rows)?),
        ))
    }

    pub(super) fn done(&self, value: Value, version: u64) -> Told {
        Told::Done { value, version, shape: self.shape() }
    }

    /// Asks a majority whether this replica still leads, and waits until it has applied all that is committed.
    pub(super) async fn confirm(&self) -> Option<Reign> {
        let read_at = self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.ok()?;
        Some(Reign { term: read_at.committed_leader_id().term, now: Instant::now() })
    }

    /// The clock of this reign, once the replica has applied an entry of its own term.
    pub(super) fn reign_clock(&self) -> io::Result<Option<Clock>> {
        let metrics = self.raft.metrics();
        let (term, applied) = {
            let metrics = metrics.borrow_watched();
            (metrics.current_term, metrics.last_applied)
        };
        if !self.raft.is_leader() || applied.is_none_or(|applied| applied.leader_id.term != term) {
            return Ok(None);
        }
        let mut clock = self.clock.lock().expect("no holder panics");
        if clock.is_none_or(|clock| clock.term != term) {
            *clock = Some(Clock {
                term,
                began: Instant::now(),
                time_then: CLOCK.get(&self.disk.rows()?, "")?.unwrap_or(0),
            });
        }
        Ok(*clock)
    }

    async fn propose(
        &self,
        machine: String,
        command: &Value,
        sender: Option<Sender>,
        term: Option<u64>,
    ) -> io::Result<Option<Value>> {
        let Some(clock) = self.reign_clock()? else { return Ok(None) };
        let time = clock.time_then + clock.began.elapsed().as_millis() as u64;
        let proposal = Proposal { machine, command: serde_json::to_vec(command)?, time, sender, term };
        Ok(self.raft.client_write(proposal).await.ok().map(|written| written.data))
    }

    /// The one driver of everything that falls due. It returns only if the disk fails.
    pub(super) async fn run_due_work(&self) -> io::Error {
        loop {
            sleep(DUE_INTERVAL).await;
            if let Ok(Err(error)) = timeout(WORK_TIMEOUT, self.run_due_once()).await {
                return io::Error::other(error);
            }
        }
    }

    async fn run_due_once(&self) -> io::Result<()> {
        let Some(Clock { term, .. }) = self.reign_clock()? else { return Ok(()) };
        for machine in &self.context.machines.0 {
            let commands = machine.due(&self.disk.rows()?, Reign { term, now: Instant::now() })?;
            let proposals =
                commands.iter().map(|command| self.propose(machine.name().into(), command, None, Some(term)));
            futures_util::future::try_join_all(proposals).await?;
        }
        Ok(())
    }
}
