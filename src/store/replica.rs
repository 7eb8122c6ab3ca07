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
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{error, info};

use super::Context;
use super::disk::Disk;
use super::leader::Clock;
use super::log::Log;
use super::network::Network;
use super::records::{Membership, MembershipRecord, Types};
use super::state::State;

/// Long enough to ride out a slow sync, and short enough that a new leader stands before any lease ends.
const ELECTION_MS: std::ops::Range<u64> = 400..700;
const HEARTBEAT_MS: u64 = 100;
const RESTART_PAUSE: Duration = Duration::from_millis(500);

pub struct Replica {
    pub id: u64,
    pub raft: Raft<Types, State>,
    pub log: Log,
    pub state: State,
    pub context: Arc<Context>,
    pub clock: Mutex<Option<Clock>>,
    /// Held while the voters change, so that one change is planned on the result of the last.
    pub reshaping: tokio::sync::Mutex<()>,
    /// The replica that this one, as leader, last allowed to pause.
    pub excused: Mutex<Option<(u64, Instant)>>,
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
            let is_disk_low = self.context.is_disk_low();
            if was.replace((is_voter, is_disk_low)) != Some((is_voter, is_disk_low)) {
                self.context
                    .membership
                    .describe(move |me| (me.store.is_voter, me.store.is_disk_low) = (is_voter, is_disk_low));
            }
            if let Err(fatal) = metrics.borrow_and_update().running_state.clone() {
                return io::Error::other(fatal);
            }
            if self.state.disk.damage.is_found() {
                return io::ErrorKind::InvalidData.into();
            }
            sleep(Duration::from_millis(200)).await;
        }
    }
}

impl Context {
    pub(super) async fn keep_replica(self: Arc<Self>) {
        let warning = crate::telemetry::Throttle::default();
        let mut compacts = false;
        loop {
            let ended = self.run_replica(&mut compacts).await;
            let Err(failure) = ended else {
                compacts = true;
                // For the tasks that still hold the file to end.
                sleep(RESTART_PAUSE).await;
                continue;
            };
            self.membership.describe(|me| (me.store.replica, me.store.is_voter) = (0, false));
            let trouble = if failure.kind() == io::ErrorKind::InvalidData {
                "This node's replica was damaged and set aside. If most voters are lost, so is the store: stop every node, and use `ringway restore` on a backup or a sound data directory".into()
            } else {
                format!("This node's replica has stopped: {failure}")
            };
            self.replica_trouble.store(Some(trouble.into()));
            if failure.kind() == io::ErrorKind::InvalidData {
                match self.directory().and_then(|directory| directory.set_replica_aside()) {
                    Ok(aside) => {
                        error!(cause = %failure, "this node's replica is damaged; moved it to {}, and rejoining as a new replica", aside.display())
                    }
                    Err(cause) => error!(%cause, "this node's replica is damaged, and cannot be set aside"),
                }
            } else if warning.allows() {
                error!(cause = %failure, "this node's replica has stopped; will keep trying to restart it");
            }
            sleep(RESTART_PAUSE).await;
        }
    }

    /// Returns when its file should be compacted. The error is of the kind `InvalidData` if it is damaged.
    async fn run_replica(self: &Arc<Self>, compacts: &mut bool) -> io::Result<()> {
        let (file, directory) = {
            let directory = self.directory()?;
            (directory.replica_file()?, directory.path.clone())
        };
        let mut disk = spawn_blocking(move || Disk::open(&file)).await??;
        let compacts = std::mem::take(compacts);
        let open = move || {
            if compacts {
                info!(
                    "the disk is low, so this node's replica pauses to give back the space that it no longer uses"
                );
                disk.compact()?;
            }
            super::upgrade::upgrade(&directory, &disk)?;
            Log::open(&directory, &disk).map(|log| (disk, log))
        };
        let (disk, log) = spawn_blocking(open).await??;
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
        let classify = |error: io::Error| {
            if disk.damage.is_found() { io::Error::new(io::ErrorKind::InvalidData, error) } else { error }
        };
        let raft = Raft::new(id, self.raft_config(), Network(self.clone()), log.clone(), state.clone()).await;
        let raft = raft.map_err(|error| classify(io::Error::other(error)))?;
        let replica = Arc::new(Replica {
            id,
            raft,
            log,
            state,
            context: self.clone(),
            clock: Mutex::default(),
            reshaping: Default::default(),
            excused: Mutex::default(),
            stopped: CancellationToken::new(),
        });
        // A crash may have come between the decision to found and the first entry.
        if let Some(founders) = disk
            .meta::<MembershipRecord>("founders")?
            .filter(|_| self.directory().is_ok_and(|directory| directory.store() == store))
            && !replica.raft.is_initialized().await.map_err(io::Error::other)?
        {
            replica.raft.initialize(Membership::try_from(founders)?).await.map_err(io::Error::other)?;
        }
        self.replica.store(Some(replica.clone()));
        let ended = tokio::select! {
            failure = replica.publish_standing() => Err(failure),
            Err(failure) = replica.run_due_work() => Err(failure),
            Err(failure) = replica.keep_disk() => Err(failure),
            never = replica.keep_voters() => Err(never),
            due = replica.until_compaction_is_due() => due,
        };
        self.replica.store(None);
        replica.stopped.cancel();
        let _ = replica.raft.shutdown().await;
        ended.map_err(classify)
    }

    /// The replica that a Raft call names. The directory is bound to the store before it holds anything.
    pub(super) fn replica_for(&self, id: u64) -> io::Result<Arc<Replica>> {
        let replica = self.replica.load_full().filter(|replica| replica.id == id);
        let replica = replica.ok_or_else(|| io::Error::other("this node does not hold that replica"))?;
        self.directory()?.bind(self.store_id())?;
        Ok(replica)
    }

    fn raft_config(&self) -> Arc<openraft::Config> {
        Arc::new(openraft::Config {
            election_timeout_min: ELECTION_MS.start,
            election_timeout_max: ELECTION_MS.end,
            heartbeat_interval: HEARTBEAT_MS,
            enable_pre_vote: Some(true),
            quorum_loss_probe_interval: Some(2 * ELECTION_MS.end),
            install_snapshot_timeout: 3_600_000,
            // The log is trimmed in `upkeep`, which also goes by its size.
            snapshot_policy: SnapshotPolicy::Never,
            max_in_snapshot_log_to_keep: u64::MAX,
            ..openraft::Config::default()
        })
    }
}
