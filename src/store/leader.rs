//! What only the store's leader does: take commands, answer queries, and run the work that falls due.

use std::convert::Infallible;
use std::io;
use std::time::{Duration, Instant};

use openraft::ReadPolicy;
use openraft::async_runtime::WatchReceiver;
use tokio::time::{sleep, timeout, timeout_at};

use super::records::{Order, Proposal, Replies, Sender};
use super::replica::Replica;
use super::state::CLOCK;
use super::wire::{Ask, Read, Told};
use super::{Reign, Stamp, StoreError, encode, timers};
use crate::process::wall_clock;

const DUE_INTERVAL: Duration = Duration::from_millis(50);
/// While a timer is set, log time is written this often, so that a failover loses little of the wait.
const TICK_MS: u64 = 1000;
/// With the rest of its entry, it must fit a file of the journal.
const MAX_COMMAND_SIZE: usize = 12 << 20;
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
        let wait = if let Ask::Read(read) = &ask { read.wait } else { Duration::ZERO };
        let work = async {
            match ask {
                _ if !self.raft.is_leader() => Ok(None),
                Ask::Write { commands, sender } => self.write(commands, sender).await,
                Ask::Read(read) => self.read(&read).await,
                Ask::Retire { name, step } => self.retire(&name, step).await,
                Ask::Pause { replica } => Ok(self.excuse(replica).await),
                Ask::Found { .. } => Ok(None),
            }
        };
        let told = self.stopped.run_until_cancelled(timeout(WORK_TIMEOUT + wait, work)).await;
        Ok(told.and_then(Result::ok).unwrap_or(Ok(None))?.unwrap_or_else(|| {
            let metrics = self.metrics();
            Told::NotLeader {
                hint: metrics.current_leader.and_then(|id| metrics.membership_config.get_node(&id).cloned()),
            }
        }))
    }

    /// `None`, here and below, means that this replica does not lead.
    async fn write(&self, mut commands: Vec<Order>, sender: Sender) -> io::Result<Option<Told>> {
        let low_on_disk = self.voter_low_on_disk();
        for command in &mut commands {
            let refusal = match self
                .context
                .machines
                .command_named(&command.name)
                .and_then(|it| (it.vet)(&command.body))
            {
                Err(error) => {
                    StoreError::Refused(format!("the store's leader does not know this command: {error}"))
                }
                Ok(_) if command.body.len() > MAX_COMMAND_SIZE => {
                    StoreError::Refused("this is too large to store".into())
                }
                Ok(true) if let Some(node) = &low_on_disk => StoreError::DiskLow(node.clone()),
                Ok(_) => continue,
            };
            *command = Order { name: Order::REFUSED.into(), body: encode(&refusal) };
        }
        Ok(self.propose(commands, Some(sender), None).await?.map(Told::Written))
    }

    async fn read(&self, read: &Read) -> io::Result<Option<Told>> {
        let (query, deadline) = (self.context.machines.query_named(&read.name)?, Instant::now() + read.wait);
        while !read.wait.is_zero() {
            let written = {
                let rows = &mut *self.state.rows();
                let Some(row) = (query.awaits)(&read.query, rows)? else { break };
                rows.watch(row)
            };
            if timeout_at(deadline.into(), written).await.is_err() {
                break;
            }
        }
        let confirmed = if read.may_be_stale { None } else { Some(self.confirm().await) };
        let Some(reign) = self.reign()?.filter(|reign| confirmed.is_none_or(|term| term == Some(reign.term)))
        else {
            return Ok(None);
        };
        let value = (query.answer)(&read.query, &*self.state.rows(), reign)?;
        Ok(Some(Told::Done { value, shape: read.is_urgent.then(|| self.shape()) }))
    }

    /// Asks a majority whether this replica still leads, and waits until it has applied all that is
    /// committed. Returns the term.
    pub(super) async fn confirm(&self) -> Option<u64> {
        Some(self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.ok()?.committed_leader_id().term)
    }

    fn reign(&self) -> io::Result<Option<Reign>> {
        let Some(Clock { term, began, time_then }) = self.reign_clock()? else { return Ok(None) };
        let (now, next) = (Instant::now(), self.applied().map_or(0, |applied| applied.index + 1));
        let time = time_then + (now - began).as_millis() as u64;
        Ok(Some(Reign {
            term,
            now,
            stamp: Stamp { fence: self.state.fence_base + next, now: time, wall: wall_clock() },
        }))
    }

    fn applied(&self) -> Option<super::records::LogId> {
        self.state.rows().progress.applied.map(Into::into)
    }

    /// The clock of this reign, once the replica has applied an entry of its own term.
    pub(super) fn reign_clock(&self) -> io::Result<Option<Clock>> {
        let (term, applied) = (self.raft.metrics().borrow_watched().current_term, self.applied());
        if !self.raft.is_leader() || applied.is_none_or(|applied| applied.leader_id.term != term) {
            return Ok(None);
        }
        let mut clock = self.clock.lock().expect("no holder panics");
        if clock.is_none_or(|clock| clock.term != term) {
            *clock = Some(Clock {
                term,
                began: Instant::now(),
                time_then: CLOCK.get(&*self.state.rows(), "")?.unwrap_or(0),
            });
        }
        Ok(*clock)
    }

    async fn propose(
        &self,
        commands: Vec<Order>,
        sender: Option<Sender>,
        term: Option<u64>,
    ) -> io::Result<Option<Replies>> {
        let Some(Reign { stamp, .. }) = self.reign()? else { return Ok(None) };
        let proposal = Proposal { commands, time: stamp.now, wall: stamp.wall, sender, term };
        Ok(self.raft.client_write(proposal).await.ok().map(|written| written.data))
    }

    /// The one driver of everything that falls due. It returns only if the disk fails.
    pub(super) async fn run_due_work(&self) -> io::Result<Infallible> {
        loop {
            let pause = timeout(WORK_TIMEOUT, self.run_due_once()).await.unwrap_or(Ok(DUE_INTERVAL))?;
            sleep(pause).await;
        }
    }

    /// Returns how long nothing more is due.
    async fn run_due_once(&self) -> io::Result<Duration> {
        let Some(reign) = self.reign()? else { return Ok(DUE_INTERVAL) };
        let now = reign.stamp.now;
        let (commands, timer, written) = {
            let rows = &*self.state.rows();
            (
                self.context.machines.all_due(rows, reign)?,
                timers::earliest(rows)?,
                CLOCK.get(rows, "")?.unwrap_or(0),
            )
        };
        let until_timer =
            timer.map(|at| Duration::from_millis(at.min(written + TICK_MS).saturating_sub(now)));
        if commands.is_empty() && until_timer != Some(Duration::ZERO) {
            return Ok(until_timer.unwrap_or(DUE_INTERVAL).min(DUE_INTERVAL));
        }
        let is_done = self.propose(commands, None, Some(reign.term)).await?.is_some();
        Ok(if is_done { Duration::from_millis(2) } else { DUE_INTERVAL })
    }
}
