//! Keeps this node's replica running: opens it, restarts it after a failure, and replaces it if it is damaged.
//!
//! A replica's id is stored in the same file as its vote and the list of its log's files. A node that loses its vote
//! therefore loses its id too. It rejoins as a new replica, and never as an old voter that has forgotten its promises.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::{Raft, SnapshotPolicy};
use tokio_util::sync::CancellationToken;
use tracing::{error, info};

use super::current::CurrentReplica;
use super::followers::Followers;
use super::log::Log;
use super::network::Network;
use super::proposals::Proposals;
use super::records::{Membership, MembershipRecord};
use super::replica::Replica;
use super::state::State;
use crate::config;
use crate::runtime::{self, Instant, select, sleep};
use crate::store::client::Client;
use crate::store::cluster::founder::Founder;
use crate::store::disk::Disk;
use crate::store::disk::health::{DiskFailure, DiskHealth, Severity};
use crate::store::disk::volume::Volume;
use crate::store::peers::Peers;
use crate::store::{DataDirectory, Machines};
use crate::telemetry::Throttle;

/// The range of the election timeout. It is long enough to ride out a slow sync, and short enough that a new leader is
/// elected before any lease ends.
const ELECTION_MS: std::ops::Range<u64> = 400..700;
const HEARTBEAT_MS: u64 = 100;
const RESTART_PAUSE: Duration = Duration::from_millis(500);
/// A replica counts as damaged once failed reads have stopped it this many times within [`READ_FAILURES_COUNT_FOR`].
const MAX_READ_FAILURES: usize = 5;
const READ_FAILURES_COUNT_FOR: Duration = Duration::from_hours(1);

pub struct Supervisor {
    pub current: Arc<CurrentReplica>,
    pub founder: Founder,
    pub peers: Arc<Peers>,
    pub volume: Arc<Volume>,
    pub client: Arc<Client>,
    pub machines: Arc<Machines>,
    pub settings: config::Store,
    /// Whether the node was started with `--expect 1`.
    pub is_started_alone: bool,
}

impl Supervisor {
    pub async fn run(self) {
        let warning = Throttle::default();
        let mut should_compact = false;
        let mut read_failures = Vec::<Instant>::new();
        loop {
            let health = self.volume.health.without_failures();
            let ended = self.run_replica(&health, &mut should_compact).await;
            should_compact |= ended.is_ok();
            if let Err(error) = ended {
                health.record(&error);
            }
            if let Some(DiskFailure { severity, cause }) = health.failure() {
                self.peers.membership.update_profile(|me| (me.store.replica, me.store.is_voter) = (0, false));
                self.current.id.send_replace(0);
                read_failures.retain(|at| at.elapsed() < READ_FAILURES_COUNT_FOR);
                read_failures.extend((severity == Severity::Unreadable).then(Instant::now));
                // If the whole store is down, failed reads more likely mean an outage of shared storage than damage.
                let is_unreadable =
                    read_failures.len() >= MAX_READ_FAILURES && self.client.is_store_working();
                if severity == Severity::Damage || (severity == Severity::Unreadable && is_unreadable) {
                    read_failures.clear();
                    self.set_replica_aside(&cause).await;
                } else {
                    self.current
                        .failure
                        .store(Some(format!("This node's replica has stopped: {cause}").into()));
                    if warning.allows() {
                        error!(%cause, "this node's replica has stopped; will keep trying to restart it");
                    }
                }
            }
            // The pause lets the tasks that still hold the replica's file end.
            sleep(RESTART_PAUSE).await;
        }
    }

    /// Moves a damaged replica's files out of the way, so that the next run starts as a new replica.
    async fn set_replica_aside(&self, cause: &str) {
        let message = "This node's replica was damaged and set aside. If most voters are lost, so is the store: stop every node, and use `ringway restore` on a backup or an undamaged data directory";
        self.current.failure.store(Some(message.to_owned().into()));
        match self.volume.on_directory(DataDirectory::set_replica_aside).await {
            Ok(aside) => {
                error!(%cause, "this node's replica is damaged; moved it to {}, and rejoining as a new replica", aside.display())
            }
            Err(error) => error!(%cause, %error, "this node's replica is damaged, and cannot be set aside"),
        }
    }

    /// Opens the replica and runs it. Returns an error when the replica fails, and `Ok` when it has stopped so that its
    /// file can be compacted. If `should_compact` is set, the file is compacted first and the flag is cleared.
    async fn run_replica(&self, health: &DiskHealth, should_compact: &mut bool) -> io::Result<()> {
        let health = health.clone();
        let mut disk =
            self.volume.on_directory(|directory| Disk::open(&directory.replica_file()?, health)).await?;
        let machines = self.machines.clone();
        let should_compact = std::mem::take(should_compact);
        let open = move |directory: &DataDirectory| {
            if should_compact {
                info!(
                    "the disk is low, so this node's replica pauses to give back the space that it no longer uses"
                );
                disk.compact()?;
            }
            crate::store::migrate::upgrade(&directory.path, &disk, &machines)?;
            Log::open(&directory.path, &disk).map(|log| (disk, log))
        };
        let (disk, log) = self.volume.on_directory(open).await?;
        let id = match disk.meta("replica")? {
            Some(id) => id,
            None => {
                let id = runtime::random_range(1..=u64::MAX);
                disk.set_meta("replica", id).await.map(|()| id)?
            }
        };
        self.current.id.send_replace(id);
        self.peers.membership.update_profile(move |me| me.store.replica = id);
        let store = self.founder.await_store(&disk).await?;

        let state = State::open(&disk, self.machines.clone(), store)?;
        let followers = Followers::default();
        let network = Network { peers: self.peers.clone(), followers: followers.clone() };
        let raft = Raft::new(id, self.raft_config(), network, log.clone(), state.clone()).await;
        let raft = raft.map_err(io::Error::other)?;
        let replica = Arc::new(Replica {
            id,
            raft,
            log,
            state,
            peers: self.peers.clone(),
            volume: self.volume.clone(),
            client: self.client.clone(),
            machines: self.machines.clone(),
            settings: self.settings,
            is_started_alone: self.is_started_alone,
            clock: Mutex::default(),
            membership_change: Default::default(),
            followers,
            proposals: Proposals::default(),
            absences: Mutex::default(),
            stopped: CancellationToken::new(),
        });
        // This node may have crashed after it decided to found the store, and before it wrote the first entry.
        if let Some(founders) =
            disk.meta::<MembershipRecord>("founders")?.filter(|_| self.volume.is_bound_to(store))
            && !replica.raft.is_initialized().await.map_err(io::Error::other)?
        {
            replica.raft.initialize(Membership::try_from(founders)?).await.map_err(io::Error::other)?;
        }
        self.current.running.store(Some(replica.clone()));
        let ended = select! {
            failure = self.publish_voter_status(&replica) => Err(failure),
            Err(failure) = replica.run_due_work() => Err(failure),
            Err(failure) = replica.maintain_disk() => Err(failure),
            never = replica.maintain_voters() => match never {},
            never = replica.watch_followers() => match never {},
            never = replica.step_down_when_stalled() => match never {},
            due = replica.until_compaction_is_due() => due,
        };
        self.current.running.store(None);
        replica.stopped.cancel();
        let _ = replica.raft.shutdown().await;
        ended
    }

    /// Gossips whether this replica is a voter, so that clients know where to look for the leader. Returns the cause
    /// once Raft has stopped or the disk has failed.
    async fn publish_voter_status(&self, replica: &Replica) -> io::Error {
        let mut metrics = replica.raft.metrics();
        let mut was_voter = None;
        loop {
            let is_voter = replica.raft.voter_ids().any(|id| id == replica.id);
            if is_voter {
                self.current.failure.store(None);
            }
            if was_voter.replace(is_voter) != Some(is_voter) {
                self.peers.membership.update_profile(move |me| me.store.is_voter = is_voter);
            }
            if let Err(fatal) = metrics.borrow_and_update().running_state.clone() {
                return io::Error::other(fatal);
            }
            if let Some(failure) = replica.state.disk.health.failure() {
                return io::Error::other(failure.cause);
            }
            sleep(Duration::from_millis(200)).await;
        }
    }

    fn raft_config(&self) -> Arc<openraft::Config> {
        Arc::new(openraft::Config {
            election_timeout_min: ELECTION_MS.start,
            election_timeout_max: ELECTION_MS.end,
            heartbeat_interval: HEARTBEAT_MS,
            enable_pre_vote: Some(true),
            // A leader whose disk has just failed should not resume its leadership when it restarts.
            enable_leader_restore: Some(self.current.failure.load().is_none()),
            quorum_loss_probe_interval: Some(2 * ELECTION_MS.end),
            install_snapshot_timeout: 3_600_000,
            // `maintenance` triggers snapshots and trims the log, because it also considers the log's size in bytes.
            snapshot_policy: SnapshotPolicy::Never,
            max_in_snapshot_log_to_keep: u64::MAX,
            ..openraft::Config::default()
        })
    }
}
