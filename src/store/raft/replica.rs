//! Keeps this node's replica running: opens it, restarts it after a failure, and replaces it if damaged.
//!
//! A replica's id lives in the same file as its vote and the list of its log's files. Whatever loses those
//! loses the id too, so the node comes back as a new replica and never as an old voter that has forgotten
//! its promises.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use openraft::async_runtime::WatchReceiver;
use openraft::{Raft, RaftMetrics, SnapshotPolicy};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{error, info};

use super::followers::Followers;
use super::leader::Clock;
use super::log::Log;
use super::network::{Network, REPLY_TIMEOUT};
use super::proposals::Proposals;
use super::records::{Membership, MembershipRecord, Types};
use super::state::State;
use crate::store::cluster::voters::Absences;
use crate::store::disk::Disk;
use crate::store::disk::health::{DiskFailure, DiskHealth, Severity};
use crate::store::{Context, DataDirectory};

/// Long enough to ride out a slow sync, and short enough that a new leader stands before any lease ends.
const ELECTION_MS: std::ops::Range<u64> = 400..700;
const HEARTBEAT_MS: u64 = 100;
const RESTART_PAUSE: Duration = Duration::from_millis(500);
/// A replica is damaged once reads have stopped it this many times within this long.
const MAX_READ_FAILURES: usize = 5;
const READ_FAILURES_COUNT_FOR: Duration = Duration::from_hours(1);

pub struct Replica {
    pub id: u64,
    pub raft: Raft<Types, State>,
    pub log: Log,
    pub state: State,
    pub context: Arc<Context>,
    pub clock: Mutex<Option<Clock>>,
    /// Held while the voters change, so that one change is planned on the result of the last.
    pub reshaping: tokio::sync::Mutex<()>,
    pub followers: Followers,
    pub proposals: Proposals,
    pub absences: Mutex<Absences>,
    /// Ends the calls that hold it, since they keep its file from being opened again.
    pub stopped: CancellationToken,
}

impl Replica {
    pub fn metrics(&self) -> RaftMetrics<Types> {
        self.raft.metrics().borrow_watched().clone()
    }

    /// Tells the other nodes where to look for the leader. Returns when Raft has stopped, with the cause.
    async fn publish_standing(&self) -> io::Error {
        let (mut metrics, mut was) = (self.raft.metrics(), None);
        loop {
            let is_voter = self.raft.voter_ids().any(|id| id == self.id);
            if is_voter {
                self.context.replica_trouble.store(None);
            }
            if was.replace(is_voter) != Some(is_voter) {
                self.context.membership.describe(move |me| me.store.is_voter = is_voter);
            }
            if let Err(fatal) = metrics.borrow_and_update().running_state.clone() {
                return io::Error::other(fatal);
            }
            if let Some(failure) = self.state.disk.health.failure() {
                return io::Error::other(failure.cause);
            }
            sleep(Duration::from_millis(200)).await;
        }
    }
}

impl Context {
    pub async fn keep_replica(self: Arc<Self>) {
        let warning = crate::telemetry::Throttle::default();
        let (mut compacts, mut read_failures) = (false, Vec::<Instant>::new());
        loop {
            let health = self.disk_health.without_failures();
            let ended = self.run_replica(&health, &mut compacts).await;
            compacts |= ended.is_ok();
            if let Err(error) = ended {
                health.record(&error);
            }
            if let Some(DiskFailure { severity, cause }) = health.failure() {
                self.membership.describe(|me| (me.store.replica, me.store.is_voter) = (0, false));
                read_failures.retain(|at| at.elapsed() < READ_FAILURES_COUNT_FOR);
                read_failures.extend((severity == Severity::Unreadable).then(Instant::now));
                // Reads that fail on most voters at once are more likely an outage of their shared storage.
                let is_unreadable =
                    read_failures.len() >= MAX_READ_FAILURES && self.client.is_store_working();
                if severity == Severity::Damage || (severity == Severity::Unreadable && is_unreadable) {
                    read_failures.clear();
                    self.set_replica_aside(&cause).await;
                } else {
                    self.replica_trouble
                        .store(Some(format!("This node's replica has stopped: {cause}").into()));
                    if warning.allows() {
                        error!(%cause, "this node's replica has stopped; will keep trying to restart it");
                    }
                }
            }
            // For the tasks that still hold the file to end.
            sleep(RESTART_PAUSE).await;
        }
    }

    async fn set_replica_aside(&self, cause: &str) {
        let trouble = "This node's replica was damaged and set aside. If most voters are lost, so is the store: stop every node, and use `ringway restore` on a backup or a sound data directory";
        self.replica_trouble.store(Some(trouble.to_owned().into()));
        match self.on_directory(DataDirectory::set_replica_aside).await {
            Ok(aside) => {
                error!(%cause, "this node's replica is damaged; moved it to {}, and rejoining as a new replica", aside.display())
            }
            Err(error) => error!(%cause, %error, "this node's replica is damaged, and cannot be set aside"),
        }
    }

    /// Returns when its file should be compacted.
    async fn run_replica(self: &Arc<Self>, health: &DiskHealth, compacts: &mut bool) -> io::Result<()> {
        let health = health.clone();
        let mut disk = self.on_directory(|directory| Disk::open(&directory.replica_file()?, health)).await?;
        let machines = self.machines.clone();
        let compacts = std::mem::take(compacts);
        let open = move |directory: &DataDirectory| {
            if compacts {
                info!(
                    "the disk is low, so this node's replica pauses to give back the space that it no longer uses"
                );
                disk.compact()?;
            }
            crate::store::migrate::upgrade(&directory.path, &disk, &machines)?;
            Log::open(&directory.path, &disk).map(|log| (disk, log))
        };
        let (disk, log) = self.on_directory(open).await?;
        let id = match disk.meta("replica")? {
            Some(id) => id,
            None => {
                let id = rand::random_range(1..=u64::MAX);
                disk.set_meta("replica", id).await.map(|()| id)?
            }
        };
        self.membership.describe(move |me| me.store.replica = id);
        let store = self.await_store(&disk).await?;

        let state = State::open(&disk, self.machines.clone(), store)?;
        let followers = Followers::default();
        let network = Network { context: self.clone(), followers: followers.clone() };
        let raft = Raft::new(id, self.raft_config(), network, log.clone(), state.clone()).await;
        let raft = raft.map_err(io::Error::other)?;
        let replica = Arc::new(Replica {
            id,
            raft,
            log,
            state,
            context: self.clone(),
            clock: Mutex::default(),
            reshaping: Default::default(),
            followers,
            proposals: Proposals::default(),
            absences: Mutex::default(),
            stopped: CancellationToken::new(),
        });
        // A crash may have come between the decision to found and the first entry.
        if let Some(founders) = disk.meta::<MembershipRecord>("founders")?.filter(|_| self.is_bound_to(store))
            && !replica.raft.is_initialized().await.map_err(io::Error::other)?
        {
            replica.raft.initialize(Membership::try_from(founders)?).await.map_err(io::Error::other)?;
        }
        self.replica.store(Some(replica.clone()));
        let ended = tokio::select! {
            failure = replica.publish_standing() => Err(failure),
            Err(failure) = replica.run_due_work() => Err(failure),
            Err(failure) = replica.keep_disk() => Err(failure),
            never = replica.keep_voters() => match never {},
            never = replica.watch_followers() => match never {},
            never = replica.step_down_when_stalled() => match never {},
            due = replica.until_compaction_is_due() => due,
        };
        self.replica.store(None);
        replica.stopped.cancel();
        let _ = replica.raft.shutdown().await;
        ended
    }

    /// The replica that a Raft call names. The directory is bound to the store before it holds anything.
    pub async fn replica_for(&self, id: u64) -> io::Result<Arc<Replica>> {
        let replica = self.replica.load_full().filter(|replica| replica.id == id);
        let replica = replica.ok_or_else(|| io::Error::other("this node does not hold that replica"))?;
        // Raft would keep in memory whatever it is given meanwhile.
        if self.disk_health.stall() > REPLY_TIMEOUT {
            return Err(io::Error::other("this node's disk does not answer"));
        }
        let store = self.store_id();
        if !self.is_bound_to(store) {
            let bound = self.relabel(move |directory| directory.bind(store)).await;
            bound.inspect_err(|error| replica.state.disk.health.record(error))?;
        }
        Ok(replica)
    }

    fn is_bound_to(&self, store: u64) -> bool {
        self.directory.as_ref().is_some_and(|directory| directory.store() == store)
    }

    /// The id of this node's replica once that is open, or 0 if the node has no data directory.
    pub async fn await_replica_id(&self) -> u64 {
        let id = |view: &crate::gossip::View| view.me(&self.me).profile.store.replica;
        let mut view = self.view.clone();
        view.wait_for(|view| self.directory.is_none() || id(view) != 0).await.map_or(0, |view| id(&view))
    }

    fn raft_config(&self) -> Arc<openraft::Config> {
        Arc::new(openraft::Config {
            election_timeout_min: ELECTION_MS.start,
            election_timeout_max: ELECTION_MS.end,
            heartbeat_interval: HEARTBEAT_MS,
            enable_pre_vote: Some(true),
            // A leader whose disk has just failed should leave the lead to another.
            enable_leader_restore: Some(self.replica_trouble.load().is_none()),
            quorum_loss_probe_interval: Some(2 * ELECTION_MS.end),
            install_snapshot_timeout: 3_600_000,
            // The log is trimmed in `upkeep`, which also goes by its size.
            snapshot_policy: SnapshotPolicy::Never,
            max_in_snapshot_log_to_keep: u64::MAX,
            ..openraft::Config::default()
        })
    }
}
