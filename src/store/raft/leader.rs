//! What only the store's leader does: take commands, answer queries, and run the work that falls due.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use openraft::ReadPolicy;
use openraft::async_runtime::WatchReceiver;
use tracing::error;

use super::records::{EncodedCommand, Proposal, Replies};
use super::replica::Replica;
use super::wire::{ClientRequest, ClientResponse, MAX_ANSWER_SIZE, Read};
use crate::runtime::{Instant, scaled, sleep, timeout, timeout_at, wall_clock};
use crate::store::client::writes::{MAX_ENTRY_COMMANDS, MAX_ENTRY_SIZE};
use crate::store::disk::directory::FORMAT;
use crate::store::machine::apply::CLOCK;
use crate::store::machine::timers;
use crate::store::{ApplyContext, LeaderTerm, StoreError};
use crate::telemetry::Throttle;

/// The longest pause between two checks for work that is due.
const DUE_INTERVAL: Duration = Duration::from_millis(50);
/// While a timer is set, log time is written this often, so that a failover loses little of the wait.
const TICK_MS: u64 = 1000;
/// The limit on handling one request. Without a majority no request completes, and by this time the client has tried
/// another node.
const WORK_TIMEOUT: Duration = Duration::from_secs(5);

/// The source of log time during one leader's term. Log time resumes from the last applied entry and advances by the
/// monotonic clock, so a jump of the wall clock cannot move it.
#[derive(Clone, Copy)]
pub struct Clock {
    term: u64,
    /// When this clock was started.
    started_at: Instant,
    /// The log time at `started_at`, in milliseconds.
    log_time_at_start: u64,
}

impl Replica {
    /// Handles a client's request as the leader, or answers [`ClientResponse::NotLeader`].
    pub async fn handle_as_leader(self: &Arc<Self>, request: ClientRequest) -> ClientResponse {
        let limit = WORK_TIMEOUT + request.wait();
        // Here and in the handlers, `None` means that this replica is not the leader, or could not finish the request.
        let work = async {
            match request {
                _ if !self.raft.is_leader() => None,
                ClientRequest::Write(write) => self.write(write).await,
                ClientRequest::Outcome { sender, .. } => self.proposals.outcome(sender).await,
                ClientRequest::Read(read) => {
                    self.read(&read).await.unwrap_or_else(|error| self.refuse_failed(&read, &error))
                }
                ClientRequest::Retire { name, step } => self.retire(&name, step).await,
                ClientRequest::Pause { replica } => self.answer_pause(replica).await,
                ClientRequest::Depart { replica } => self.answer_departure(replica).await,
                ClientRequest::Found { .. } => None,
            }
        };
        let response = self.stopped.run_until_cancelled(timeout(limit, work)).await;
        response.and_then(Result::ok).flatten().unwrap_or_else(|| {
            let metrics = self.metrics();
            ClientResponse::NotLeader {
                hint: metrics.current_leader.and_then(|id| metrics.membership_config.get_node(&id).cloned()),
            }
        })
    }

    /// Waits for the change that a long poll awaits, confirms the leadership unless the query may be stale, and then
    /// answers the query.
    async fn read(&self, read: &Read) -> io::Result<Option<ClientResponse>> {
        let query = self.machines.query_named(&read.name)?;
        let deadline = Instant::now() + read.wait;
        while !read.wait.is_zero() {
            let written = {
                let rows = &mut *self.state.rows();
                let Some(row) = (query.watched_row)(&read.query, rows)? else { break };
                rows.watch(row)
            };
            if timeout_at(deadline, written).await.is_err() {
                break;
            }
        }
        let may_be_stale = (query.may_be_stale)(&read.query, &*self.state.rows())?;
        // This is `None` if no confirmation is needed, and `Some(None)` if the confirmation failed.
        let confirmed = if may_be_stale { None } else { Some(self.confirm().await) };
        let Some(leader_term) = self
            .leader_term()?
            .filter(|leader_term| confirmed.is_none_or(|term| term == Some(leader_term.term)))
        else {
            return Ok(None);
        };
        let value = (query.answer)(&read.query, &*self.state.rows(), leader_term)?;
        if value.len() > MAX_ANSWER_SIZE {
            return Err(io::Error::other(format!("its answer has {} bytes", value.len())));
        }
        Ok(Some(if may_be_stale {
            ClientResponse::Unconfirmed(value)
        } else {
            ClientResponse::Done { value, shape: read.is_urgent.then(|| self.shape()) }
        }))
    }

    /// Turns a failed query into an error for its caller alone. If the disk is the cause, it returns `None`, so that
    /// the client tries another leader.
    fn refuse_failed(&self, read: &Read, error: &io::Error) -> Option<ClientResponse> {
        let what = format!("the query `{}`: {error}", read.name);
        self.state.disk.health.failure().is_none().then(|| {
            report_failure(&what);
            ClientResponse::Refused(StoreError::Failed(what))
        })
    }

    /// Runs Raft's ReadIndex protocol: confirms with a majority that this replica is still the leader, and waits until
    /// it has applied every committed entry. Returns the term.
    pub async fn confirm(&self) -> Option<u64> {
        Some(self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.ok()?.committed_leader_id().term)
    }

    /// The current term, with the context that the next entry would get. It is `None` unless this replica is the leader
    /// and has applied an entry of its own term.
    fn leader_term(&self) -> io::Result<Option<LeaderTerm>> {
        let Some(Clock { term, started_at, log_time_at_start }) = self.term_clock()? else { return Ok(None) };
        let now = Instant::now();
        let next_index = self.applied().map_or(0, |applied| applied.index + 1);
        let time = log_time_at_start + (now - started_at).as_millis() as u64;
        let context = ApplyContext {
            fence: self.state.fence_base + next_index,
            now: time,
            wall: wall_clock(),
            disk_room: None,
        };
        Ok(Some(LeaderTerm { term, now, context }))
    }

    fn applied(&self) -> Option<super::records::LogId> {
        self.state.rows().progress.applied.map(Into::into)
    }

    /// The clock of the current term. It is `None` until this replica is the leader and has applied an entry of that
    /// term.
    fn term_clock(&self) -> io::Result<Option<Clock>> {
        let term = self.raft.metrics().borrow_watched().current_term;
        let applied = self.applied();
        if !self.raft.is_leader() || applied.is_none_or(|applied| applied.leader_id.term != term) {
            return Ok(None);
        }
        let mut clock = self.clock.lock().expect("no holder panics");
        if clock.is_none_or(|clock| clock.term != term) {
            *clock = Some(Clock {
                term,
                started_at: Instant::now(),
                log_time_at_start: CLOCK.get(&*self.state.rows(), "")?.unwrap_or(0),
            });
        }
        Ok(*clock)
    }

    /// Fills in the proposal's times, format and free space, and appends it to the log. Returns its replies once it is
    /// applied.
    pub async fn propose(&self, proposal: Proposal) -> Option<Replies> {
        let ApplyContext { now: time, wall, .. } = self.leader_term().ok()??.context;
        let rooms = [self.volume.disk_room(), self.followers.least_disk_room()];
        let disk_room = rooms.into_iter().flatten().min().unwrap_or(u64::MAX);
        let proposal = Proposal { time, wall, format: FORMAT, disk_room, ..proposal };
        self.raft.client_write(proposal).await.ok().map(|written| written.data)
    }

    /// Proposes timers and other work as they fall due, while this replica is the leader. Returns only if the disk
    /// fails.
    pub async fn run_due_work(&self) -> io::Result<Infallible> {
        loop {
            let pause = timeout(WORK_TIMEOUT, self.run_due_once()).await.unwrap_or(Ok(DUE_INTERVAL))?;
            sleep(pause).await;
        }
    }

    /// Proposes one entry if any work is due. Returns how long to sleep before the next check.
    async fn run_due_once(&self) -> io::Result<Duration> {
        let Some(leader_term) = self.leader_term()? else { return Ok(DUE_INTERVAL) };
        let (due, timer, last_written_time) = {
            let rows = &*self.state.rows();
            (
                self.machines.all_due(rows, leader_term),
                timers::earliest(rows)?,
                CLOCK.get(rows, "")?.unwrap_or(0),
            )
        };
        let due = due.into_iter().filter_map(|found| {
            found.inspect_err(|error| report_failure(&format!("looking for work that is due: {error}"))).ok()
        });
        let commands = one_entry_of(due.flatten());
        let until_timer = timer.map(|at| {
            Duration::from_millis(at.min(last_written_time + TICK_MS).saturating_sub(leader_term.context.now))
        });
        if commands.is_empty() && until_timer != Some(Duration::ZERO) {
            return Ok(until_timer.unwrap_or(DUE_INTERVAL).min(DUE_INTERVAL));
        }
        let is_done = self
            .propose(Proposal { commands, term: Some(leader_term.term), ..Proposal::default() })
            .await
            .is_some();
        Ok(if is_done { Duration::from_millis(2) } else { DUE_INTERVAL })
    }
}

/// Takes as many commands as fit in one entry. The remaining commands are still due in the next round.
pub fn one_entry_of(commands: impl Iterator<Item = EncodedCommand>) -> Vec<EncodedCommand> {
    let mut size = 0;
    let has_room = |command: &EncodedCommand| {
        let size_before = size;
        size += command.size();
        size_before < scaled(MAX_ENTRY_SIZE)
    };
    commands.take(MAX_ENTRY_COMMANDS).take_while(has_room).collect()
}

fn report_failure(what: &str) {
    static THROTTLE: LazyLock<Throttle> = LazyLock::new(Throttle::default);
    if THROTTLE.allows() {
        error!("the store's leader failed at {what}");
    }
}
