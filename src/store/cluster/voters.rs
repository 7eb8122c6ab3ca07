//! Keeps the store at its number of voters, and lets a voter leave only when the store can spare it. The leader does
//! this, one step at a time, as [`Seats`] decides.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use openraft::{ChangeMembers, RaftMetrics};
use tracing::{info, warn};

use super::seats::{ReplicaStatus, Seats, Step};
use crate::gossip::{Member, State};
use crate::runtime::{HashMap, Instant, sleep, timeout};
use crate::store::disk::health::STALL_LIMIT;
use crate::store::machine::retired;
use crate::store::raft::followers::Delay;
use crate::store::raft::records::Types;
use crate::store::raft::replica::Replica;
use crate::store::raft::wire::{ClientRequest, ClientResponse, Retirement, Shape};
use crate::store::{StoreError, encode};

const WATCH_INTERVAL: Duration = Duration::from_millis(100);
const STEP_INTERVAL: Duration = Duration::from_millis(250);
const STEP_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a new leader waits for a voter to catch up before it counts that voter as not working.
const TIME_TO_MEET: Duration = Duration::from_millis(500);
/// A replica counts as working only if it has responded within this time.
const RESPONSIVE: Duration = Duration::from_secs(1);
/// A replica counts as working only if it lacks no entry that is older than this.
const MAX_LAG: Duration = Duration::from_secs(2);
/// A learner that is silent for this long is dropped, if there is a spare that has not been tried.
const LEARNER_TIMEOUT: Duration = Duration::from_secs(3);
/// A learner whose disk is reported as slow for this long without a break is dropped.
const SLOW_LEARNER_TIMEOUT: Duration = Duration::from_secs(30);
/// For this long after it was dropped as the learner, a spare is tried after all other spares.
const TRIED_LAST_FOR: Duration = Duration::from_mins(10);
/// How long the leader remembers that a replica asked to pause or stop. After this time the replica either is back or
/// counts as silent.
const ABSENCE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a handover is delayed so that gossip can notice a voter that has just restarted.
const TIME_TO_REAPPEAR: Duration = Duration::from_secs(1);
/// How long a handover is delayed while a restarted voter catches up. With these delays, a rolling restart copies no
/// data to spares.
const TIME_TO_CATCH_UP: Duration = Duration::from_secs(15);

type Change = ChangeMembers<u64, String>;

/// The leader's record of the replicas that have asked to pause or stop, or have failed as learners.
#[derive(Default)]
pub struct Absences {
    /// The replica that was last allowed to pause, and when.
    paused: Option<(u64, Instant)>,
    /// For each replica that asked to stop: the gossip instance of its process, and when it last asked.
    stopping: HashMap<u64, (Option<u64>, Instant)>,
    /// When a stopping voter was first told to wait, and when a voter was last told to wait.
    waiting: Option<(Instant, Instant)>,
    /// When each spare was last dropped as the learner.
    dropped: HashMap<u64, Instant>,
    /// The learner, and since when its disk has been reported as slow.
    slow_learner: Option<(u64, Instant)>,
}

impl Replica {
    /// Makes the membership changes that [`Seats`] plans, while this replica is the leader.
    pub async fn maintain_voters(&self) -> Infallible {
        loop {
            sleep(STEP_INTERVAL).await;
            let _one_at_a_time = self.membership_change.lock().await;
            if let Some(change) = self.raft.is_leader().then(|| self.next_change()).flatten() {
                let _ = timeout(STEP_TIMEOUT, self.change_membership(change)).await;
            }
        }
    }

    /// Keeps the followers' lag up to date, and expires the leader's old records.
    pub async fn watch_followers(&self) -> Infallible {
        loop {
            self.followers.observe(&self.metrics());
            self.proposals.forget_old();
            self.forget_old_absences();
            sleep(WATCH_INTERVAL).await;
        }
    }

    fn forget_old_absences(&self) {
        let mut absences = self.absences();
        absences.waiting.take_if(|(_, last)| last.elapsed() >= RESPONSIVE);
        absences.dropped.retain(|_, when| when.elapsed() < TRIED_LAST_FOR);
        absences.stopping.retain(|replica, (instance, asked)| {
            let has_restarted = self.instance_holding(*replica).is_some_and(|now| Some(now) != *instance);
            asked.elapsed() < ABSENCE_TIMEOUT && !has_restarted
        });
    }

    /// Whether only a stall of its disk keeps the learner from being a spare, and the stall has not lasted long.
    fn is_stalling(&self, learner: Option<u64>, members: &[Arc<Member>]) -> bool {
        let is_slow = |member: &Arc<Member>| {
            let store = &member.profile.store;
            Some(store.replica) == learner && store.is_disk_slow && could_vote_on_a_fast_disk(member)
        };
        let learner = learner.filter(|_| members.iter().any(is_slow));
        let slow_learner = &mut self.absences().slow_learner;
        *slow_learner =
            learner.map(|id| slow_learner.filter(|(same, _)| *same == id).unwrap_or((id, Instant::now())));
        slow_learner.is_some_and(|(_, since)| since.elapsed() < SLOW_LEARNER_TIMEOUT)
    }

    /// The gossip instance of the process that holds the replica. It changes when the process restarts.
    fn instance_holding(&self, replica: u64) -> Option<u64> {
        let view = self.peers.view();
        view.members
            .iter()
            .find(|member| member.profile.store.replica == replica)
            .map(|member| member.instance)
    }

    /// Transfers the leadership when this node's disk hangs, or one of its threads is stuck so that it may accept no
    /// links. Such a leader still sends heartbeats, so the followers would never start an election.
    pub async fn step_down_when_stalled(&self) -> Infallible {
        loop {
            sleep(WATCH_INTERVAL).await;
            let is_disk_slow = self.state.disk.health.stall() >= STALL_LIMIT;
            if !(is_disk_slow || self.peers.is_stuck.load(Relaxed)) || !self.raft.is_leader() {
                continue;
            }
            // Step down only if a majority keeps up. If all disks stall together, no other voter would do better.
            let metrics = self.metrics();
            let seats = self.seats();
            let is_prompt = |voter: &&ReplicaStatus| {
                voter.is_working && self.delay(&metrics, voter.id).lag < STALL_LIMIT / 2
            };
            if seats.voters.iter().filter(is_prompt).count() > seats.voters.len() / 2 {
                let cause = if is_disk_slow { "this node's disk is slow" } else { "this node is stuck" };
                warn!("{cause}, so it gives up leading the store");
                self.hand_over().await;
            }
        }
    }

    fn next_change(&self) -> Option<Change> {
        if let [_, goal] = &self.metrics().membership_config.membership().get_joint_config()[..] {
            // An earlier leader stopped during joint consensus, so this leader completes the change.
            return Some(Change::ReplaceAllVoters(goal.clone()));
        }
        Some(match self.seats().next_step()? {
            Step::AddLearner(id, name) => Change::AddNodes(BTreeMap::from([(id, name)])),
            Step::RemoveLearner(id) => {
                self.absences().dropped.insert(id, Instant::now());
                Change::RemoveNodes([id].into())
            }
            Step::SetVoters(voters) => Change::ReplaceAllVoters(voters),
        })
    }

    /// Confirms that this replica leads, and waits briefly until it has seen each voter catch up.
    ///
    /// A leader that was elected a moment ago counts no follower as working yet. It would refuse to spare a replica
    /// that it can spare, and would let a voter stop because it sees no majority left to save.
    async fn confirm_and_meet_followers(&self) -> Option<()> {
        self.confirm().await?;
        let is_known = |delay: Delay| delay.has_caught_up_once || delay.lag >= TIME_TO_MEET;
        let meet = async {
            loop {
                let metrics = self.metrics();
                self.followers.observe(&metrics);
                if self.raft.voter_ids().all(|id| is_known(self.delay(&metrics, id))) {
                    return;
                }
                sleep(TIME_TO_MEET / 25).await;
            }
        };
        let _ = timeout(TIME_TO_MEET, meet).await;
        Some(())
    }

    /// Removes a member's replica from the voters, unless the remaining voters would have no working majority.
    pub async fn retire(&self, name: &str, step: Retirement) -> Option<ClientResponse> {
        let _one_at_a_time = self.membership_change.lock().await;
        self.confirm_and_meet_followers().await?;
        let seats = self.seats();
        if !seats.works_without(|voter| voter.name == name) {
            return Some(ClientResponse::Refused(StoreError::Refused(format!(
                "without {name}, most of the store's voters would not be working; bring one back or add a node first"
            ))));
        }
        let retiring_id = seats.voters.iter().find(|voter| voter.name == name).map(|voter| voter.id);
        let rest = seats.voters.iter().filter(|voter| voter.name != name).map(|voter| voter.id).collect();
        let is_done = retiring_id.is_none()
            || step == Retirement::Check
            || self.change_membership(Change::ReplaceAllVoters(rest)).await;
        is_done.then(|| ClientResponse::Done { value: encode(&retiring_id), shape: Some(self.shape()) })
    }

    /// Tells a replica whether its node may stop now. If the store needs the replica, the leader starts a handover to
    /// spares.
    pub async fn answer_departure(&self, replica: u64) -> Option<ClientResponse> {
        self.confirm_and_meet_followers().await?;
        let now = Instant::now();
        self.absences().stopping.insert(replica, (self.instance_holding(replica), now));
        // A membership change that is in progress may still need this replica.
        let metrics = self.metrics();
        let is_changing = metrics.committed_membership_config != metrics.membership_config
            || metrics.membership_config.membership().get_joint_config().len() > 1;
        let seats = self.seats();
        let is_needed = seats.voters.iter().any(|voter| voter.id == replica) && seats.must_hand_over();
        if is_needed {
            self.absences().waiting.get_or_insert((now, now)).1 = now;
        }
        Some(ClientResponse::Done { value: encode(&!(is_changing || is_needed)), shape: None })
    }

    /// Asks the leader whether this replica may pause. A leader first transfers its leadership, if the store can spare
    /// it.
    pub async fn request_pause(&self) -> bool {
        if self.raft.is_leader() && self.seats().can_spare(self.id) {
            self.hand_over().await;
        }
        let request = ClientRequest::Pause { replica: self.id };
        matches!(
            self.client.send_to_leader(&request, RESPONSIVE, Instant::now()).await,
            Ok(ClientResponse::Done { .. })
        )
    }

    /// Answers a replica's request to pause. One replica may pause at a time, and only if a working majority remains.
    pub async fn answer_pause(&self, replica: u64) -> Option<ClientResponse> {
        self.confirm_and_meet_followers().await?;
        let can_spare = replica != self.id && self.seats().can_spare(replica);
        let paused = &mut self.absences().paused;
        let is_other_away =
            paused.is_some_and(|(other, since)| other != replica && since.elapsed() < ABSENCE_TIMEOUT);
        // A lone voter may always pause, because a short outage is better than a full disk.
        let is_alone = self.raft.voter_ids().eq([replica]);
        Some(if is_alone || (can_spare && !is_other_away) {
            *paused = Some((replica, Instant::now()));
            ClientResponse::Done { value: Default::default(), shape: None }
        } else {
            ClientResponse::Refused(StoreError::Refused(
                "the store cannot spare this replica just now".into(),
            ))
        })
    }

    /// Transfers the leadership to the most suitable voter, so that the store need not wait for an election timeout.
    pub async fn hand_over(&self) {
        let metrics = self.metrics();
        let seats = self.seats();
        let others = seats.voters.iter().map(|voter| (voter, self.delay(&metrics, voter.id)));
        let successor = others
            .filter(|(voter, delay)| voter.id != self.id && delay.silence < RESPONSIVE)
            .min_by_key(|(voter, delay)| (!voter.is_working, voter.is_leaving, delay.lag));
        if let Some((ReplicaStatus { id, .. }, _)) = successor.filter(|_| self.raft.is_leader()) {
            let transfer = async {
                let _ = self.raft.trigger().transfer_leader(*id).await;
                let _ = self.raft.wait(None).current_leader(*id, "handing over").await;
            };
            let _ = timeout(RESPONSIVE, transfer).await;
        }
    }

    /// Describes the store's members for clients, with a warning about its most serious problem.
    pub fn shape(&self) -> Shape {
        let metrics = self.metrics();
        let wanted = self.settings.voters as usize;
        let membership = metrics.membership_config.membership();
        let names = |ids: &mut dyn Iterator<Item = u64>| {
            Vec::from_iter(ids.filter_map(|id| membership.get_node(&id).cloned()).collect::<BTreeSet<_>>())
        };
        let voters_where =
            |predicate: &dyn Fn(u64) -> bool| names(&mut membership.voter_ids().filter(|id| predicate(*id)));
        let voters = voters_where(&|_| true);
        let silent = voters_where(&|id| {
            self.delay(&metrics, id).silence > RESPONSIVE
                || self.is_disowned(&metrics, id, |member| member.state.is_live())
        });
        let lagging = voters_where(&|id| self.delay(&metrics, id).lag > MAX_LAG);
        let warning = match self.voter_low_on_disk() {
            Some(node) => Some(format!("{node} is low on disk space, so new data is refused")),
            None if self.is_lone_voter(&metrics) => Some(format!(
                "{} runs with --expect 1, so the store takes no second replica; restart it without the flag to grow",
                self.peers.me
            )),
            None if !silent.is_empty() => Some(format!("voters that do not answer: {}", silent.join(", "))),
            None if !lagging.is_empty() => {
                Some(format!("voters that do not keep up: {}", lagging.join(", ")))
            }
            None if voters.len() < wanted => Some(format!(
                "the store has {} of its {wanted} voters; add nodes that have a data directory",
                voters.len()
            )),
            None => None,
        };
        let learners = names(&mut membership.non_write_voter_ids());
        Shape { leader: self.peers.me.to_string(), voters, learners, warning }
    }

    /// The lowest match index among the replicas that respond.
    pub fn lowest_match_index(&self) -> Option<u64> {
        let metrics = self.metrics();
        let responding = metrics.replication.iter().flatten();
        let responding = responding.filter(|(id, _)| self.delay(&metrics, **id).silence < STEP_TIMEOUT);
        responding.map(|(_, matched)| matched.map_or(0, |matched| matched.index)).min()
    }

    pub fn voter_low_on_disk(&self) -> Option<String> {
        let view = self.peers.view();
        let voters = Vec::from_iter(self.raft.voter_ids());
        let mut live = view.members.iter().filter(|member| member.state.is_live());
        live.find(|member| member.profile.store.is_disk_low && voters.contains(&member.profile.store.replica))
            .map(|member| member.name.to_string())
    }

    /// Makes a membership change, and returns whether it succeeded.
    async fn change_membership(&self, change: Change) -> bool {
        let is_done = self.raft.change_membership(change, false).await.is_ok();
        if is_done {
            let Shape { voters, learners, .. } = self.shape();
            info!(?voters, ?learners, "the store's replicas have changed");
        }
        is_done
    }

    /// Gathers what Raft and gossip know of the voters, the learner and the spares.
    fn seats(&self) -> Seats {
        let metrics = self.metrics();
        let settings = &self.settings;
        let membership = metrics.membership_config.membership();
        let members = self.peers.view().members.clone();
        let live_member =
            |name: &str| members.iter().find(|member| member.name.as_str() == name && member.state.is_live());
        let stopping = self.absences().stopping.clone();
        let dropped = self.absences().dropped.clone();
        let status = |id: u64| {
            let name = membership.get_node(&id).cloned().unwrap_or_default();
            let Delay { silence, lag, has_caught_up_once } = self.delay(&metrics, id);
            // Lag does not count against a learner, which may need any amount of time to catch up.
            let unhealthy_for =
                if membership.voter_ids().any(|voter| voter == id) { silence.max(lag) } else { silence };
            ReplicaStatus {
                id,
                is_working: has_caught_up_once && silence < RESPONSIVE && lag < MAX_LAG,
                is_silent: silence > LEARNER_TIMEOUT,
                is_lost: unhealthy_for > settings.replace_after || self.is_disowned(&metrics, id, could_vote),
                is_leaving: stopping.contains_key(&id)
                    || live_member(&name).is_some_and(|member| member.profile.is_stopping),
                name,
            }
        };
        let voters: Vec<_> = membership.voter_ids().map(status).collect();
        let is_returning = |voter: &ReplicaStatus| {
            !voter.is_working && !voter.is_leaving && live_member(&voter.name).is_some()
        };
        let grace = if voters.iter().any(is_returning) { TIME_TO_CATCH_UP } else { TIME_TO_REAPPEAR };
        let is_lone_voter = self.is_lone_voter(&metrics);
        let is_free = |member: &Member| {
            let id = member.profile.store.replica;
            !is_lone_voter && !stopping.contains_key(&id) && voters.iter().all(|voter| voter.id != id)
        };
        let spares = members.iter().filter(|member| could_vote(member) && is_free(member));
        let mut spares: Vec<_> =
            spares.map(|member| (member.profile.store.replica, member.name.to_string())).collect();
        if !spares.is_empty() {
            // A node that was retired while it was down does not gossip that yet, so the store's list decides. A failed
            // read can be ignored, because a disk failure stops the replica anyway.
            let retired = retired::all(&*self.state.rows()).unwrap_or_default();
            spares.retain(|(id, name)| !retired.iter().any(|node| node.is(name, *id)));
        }
        let is_learner_stalling = self.is_stalling(membership.non_write_voter_ids().next(), &members);
        Seats {
            is_learner_stalling,
            leader: self.id,
            wanted: if is_lone_voter { 1 } else { settings.voters as usize },
            learner: membership.non_write_voter_ids().next().map(status),
            is_handover_due: self.absences().waiting.is_some_and(|(since, _)| since.elapsed() >= grace),
            voters,
            spares,
            dropped,
        }
    }

    /// Whether the replica's member satisfies `predicate` and no longer runs the replica, as after its disk was wiped.
    fn is_disowned(&self, metrics: &RaftMetrics<Types>, id: u64, predicate: fn(&Member) -> bool) -> bool {
        let name = metrics.membership_config.get_node(&id);
        let view = self.peers.view();
        let member = view.members.iter().find(|member| name.is_some_and(|name| member.name.as_str() == name));
        member.is_some_and(|member| predicate(member) && member.profile.store.replica != id)
    }

    /// Whether the store must stay at one voter. A wiped node with `--expect 1` founds a new store, which would split
    /// the cluster if the old store had another replica.
    fn is_lone_voter(&self, metrics: &RaftMetrics<Types>) -> bool {
        self.is_started_alone && metrics.membership_config.voter_ids().count() == 1
    }

    /// How far a replica is behind. The leader's own lag is the current stall of its disk.
    fn delay(&self, metrics: &RaftMetrics<Types>, id: u64) -> Delay {
        if id == self.id {
            return Delay {
                silence: Duration::ZERO,
                lag: self.state.disk.health.stall(),
                has_caught_up_once: true,
            };
        }
        self.followers.delay(metrics, id)
    }

    fn absences(&self) -> std::sync::MutexGuard<'_, Absences> {
        self.absences.lock().expect("no holder panics")
    }
}

/// Whether the member is alive, is not leaving, and has a replica on a healthy disk.
fn could_vote(member: &Member) -> bool {
    could_vote_on_a_fast_disk(member) && !member.profile.store.is_disk_slow
}

fn could_vote_on_a_fast_disk(member: &Member) -> bool {
    let profile = &member.profile;
    let store = &member.profile.store;
    member.state == State::Alive
        && store.replica != 0
        && !(profile.is_draining() || profile.is_stuck || store.is_disk_low)
}
