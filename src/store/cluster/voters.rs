//! Keeps the store at its number of voters, and lets a voter leave only when the store can spare it. The leader does
//! this, one step at a time, as [`Seats`] decides.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use openraft::{ChangeMembers, RaftMetrics};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::seats::{Seat, Seats, Step};
use crate::gossip::{Member, State};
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
/// A replica is working while it has answered within the first of these, and lacks no entry older than the second.
const RESPONSIVE: Duration = Duration::from_secs(1);
const MAX_LAG: Duration = Duration::from_secs(2);
/// A learner that is silent for this long makes way for another spare, and is tried last for the longer time.
const LEARNER_PATIENCE: Duration = Duration::from_secs(3);
const TRIED_LAST_FOR: Duration = Duration::from_mins(10);
/// By now a replica that was allowed to pause or stop shows as silent, unless it is back.
const EXCUSE_LASTS: Duration = Duration::from_secs(3);
/// Before seats are handed over, a voter that has just restarted gets this long to be seen by gossip. Once it is
/// seen, it gets the longer time to catch up. So a rolling restart copies no data.
const TIME_TO_REAPPEAR: Duration = Duration::from_secs(1);
const TIME_TO_CATCH_UP: Duration = Duration::from_secs(15);

type Change = ChangeMembers<u64, String>;

/// The replicas that the leader does without, because they have asked or have failed.
#[derive(Default)]
pub struct Absences {
    /// The replica that was last allowed to pause, and when.
    paused: Option<(u64, Instant)>,
    /// By replica: the gossip instance of the process that asked to stop, and when it last asked.
    stopping: HashMap<u64, (Option<u64>, Instant)>,
    /// Since when some voter has been waiting to stop, and when one was last told to wait.
    waiting: Option<(Instant, Instant)>,
    /// When each spare was last dropped as the learner.
    dropped: HashMap<u64, Instant>,
}

impl Replica {
    pub async fn keep_voters(&self) -> Infallible {
        loop {
            sleep(STEP_INTERVAL).await;
            let _one_at_a_time = self.reshaping.lock().await;
            if let Some(change) = self.raft.is_leader().then(|| self.next_change()).flatten() {
                let _ = timeout(STEP_TIMEOUT, self.reshape(change)).await;
            }
        }
    }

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
            asked.elapsed() < EXCUSE_LASTS && !has_restarted
        });
    }

    fn instance_holding(&self, replica: u64) -> Option<u64> {
        let view = self.peers.view();
        view.members
            .iter()
            .find(|member| member.profile.store.replica == replica)
            .map(|member| member.instance)
    }

    /// A leader whose disk hangs still sends heartbeats, so the others would never replace it.
    pub async fn step_down_when_stalled(&self) -> Infallible {
        loop {
            sleep(WATCH_INTERVAL).await;
            if self.state.disk.health.stall() < STALL_LIMIT || !self.raft.is_leader() {
                continue;
            }
            // Where all disks stall together, no other voter would do better.
            let (metrics, seats) = (self.metrics(), self.seats());
            let is_prompt =
                |voter: &&Seat| voter.is_working && self.delay(&metrics, voter.id).lag < STALL_LIMIT / 2;
            if seats.voters.iter().filter(is_prompt).count() > seats.voters.len() / 2 {
                warn!("this node's disk is slow, so it gives up leading the store");
                self.hand_over().await;
            }
        }
    }

    fn next_change(&self) -> Option<Change> {
        if let [_, goal] = &self.metrics().membership_config.membership().get_joint_config()[..] {
            // An earlier leader stopped halfway.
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

    /// Takes a member's replica out of the store, unless the rest would have no working majority.
    pub async fn retire(&self, name: &str, step: Retirement) -> Option<ClientResponse> {
        let _one_at_a_time = self.reshaping.lock().await;
        self.confirm().await?;
        let seats = self.seats();
        if !seats.works_without(|voter| voter.name == name) {
            return Some(ClientResponse::Refused(StoreError::Refused(format!(
                "without {name}, most of the store's voters would not be working; bring one back or add a node first"
            ))));
        }
        let theirs = seats.voters.iter().find(|voter| voter.name == name).map(|voter| voter.id);
        let rest = seats.voters.iter().filter(|voter| voter.name != name).map(|voter| voter.id).collect();
        let is_done = theirs.is_none()
            || step == Retirement::Check
            || self.reshape(Change::ReplaceAllVoters(rest)).await;
        is_done.then(|| ClientResponse::Done { value: encode(&theirs), shape: Some(self.shape()) })
    }

    /// Tells a replica whether its node may stop now. If not, the leader begins to hand over seats.
    pub async fn answer_departure(&self, replica: u64) -> Option<ClientResponse> {
        self.confirm().await?;
        let now = Instant::now();
        self.absences().stopping.insert(replica, (self.instance_holding(replica), now));
        // A change of voters that is under way may still need this one.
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

    /// Whether this replica may pause. The leader allows one at a time, and only if the store goes on.
    pub async fn ask_to_pause(&self) -> bool {
        if self.raft.is_leader() && self.seats().can_spare(self.id) {
            self.hand_over().await;
        }
        let ask = ClientRequest::Pause { replica: self.id };
        matches!(
            self.client.ask_leader(&ask, RESPONSIVE, Instant::now().into()).await,
            Ok(ClientResponse::Done { .. })
        )
    }

    pub async fn excuse(&self, replica: u64) -> Option<ClientResponse> {
        self.confirm().await?;
        let can_spare = replica != self.id && self.seats().can_spare(replica);
        let paused = &mut self.absences().paused;
        let is_other_away =
            paused.is_some_and(|(other, since)| other != replica && since.elapsed() < EXCUSE_LASTS);
        // A lone voter has nobody to wait for, and a short outage is better than a full disk.
        let is_alone = self.raft.voter_ids().eq([replica]);
        Some(if is_alone || (can_spare && !is_other_away) {
            *paused = Some((replica, Instant::now()));
            ClientResponse::Done { value: Default::default(), shape: None }
        } else {
            ClientResponse::Refused(StoreError::Refused("the store needs it just now".into()))
        })
    }

    /// Passes on the lead, which spares the cluster an election.
    pub async fn hand_over(&self) {
        let (metrics, seats) = (self.metrics(), self.seats());
        let others = seats.voters.iter().map(|voter| (voter, self.delay(&metrics, voter.id)));
        let successor = others
            .filter(|(voter, delay)| voter.id != self.id && delay.silence < RESPONSIVE)
            .min_by_key(|(voter, delay)| (!voter.is_working, voter.is_leaving, delay.lag));
        if let Some((Seat { id, .. }, _)) = successor.filter(|_| self.raft.is_leader()) {
            let transfer = async {
                let _ = self.raft.trigger().transfer_leader(*id).await;
                let _ = self.raft.wait(None).current_leader(*id, "handing over").await;
            };
            let _ = timeout(RESPONSIVE, transfer).await;
        }
    }

    pub fn shape(&self) -> Shape {
        let (metrics, wanted) = (self.metrics(), self.settings.voters as usize);
        let membership = metrics.membership_config.membership();
        let names = |ids: &mut dyn Iterator<Item = u64>| {
            Vec::from_iter(ids.filter_map(|id| membership.get_node(&id).cloned()).collect::<BTreeSet<_>>())
        };
        let voters_that =
            |is_so: &dyn Fn(u64) -> bool| names(&mut membership.voter_ids().filter(|id| is_so(*id)));
        let voters = voters_that(&|_| true);
        let silent = voters_that(&|id| {
            self.delay(&metrics, id).silence > RESPONSIVE
                || self.is_disowned(&metrics, id, |member| member.state.is_live())
        });
        let lagging = voters_that(&|id| self.delay(&metrics, id).lag > MAX_LAG);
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
    pub fn laggards_progress(&self) -> Option<u64> {
        let metrics = self.metrics();
        let responding = metrics.replication.iter().flatten();
        let responding = responding.filter(|(id, _)| self.delay(&metrics, **id).silence < STEP_TIMEOUT);
        responding.map(|(_, matched)| matched.map_or(0, |matched| matched.index)).min()
    }

    pub fn voter_low_on_disk(&self) -> Option<String> {
        let (view, voters) = (self.peers.view(), Vec::from_iter(self.raft.voter_ids()));
        let mut live = view.members.iter().filter(|member| member.state.is_live());
        live.find(|member| member.profile.store.is_disk_low && voters.contains(&member.profile.store.replica))
            .map(|member| member.name.to_string())
    }

    async fn reshape(&self, change: Change) -> bool {
        let is_done = self.raft.change_membership(change, false).await.is_ok();
        if is_done {
            let Shape { voters, learners, .. } = self.shape();
            info!(?voters, ?learners, "the store's replicas have changed");
        }
        is_done
    }

    fn seats(&self) -> Seats {
        let (metrics, settings) = (self.metrics(), &self.settings);
        let membership = metrics.membership_config.membership();
        let members = self.peers.view().members.clone();
        let live_member =
            |name: &str| members.iter().find(|member| member.name.as_str() == name && member.state.is_live());
        let stopping = self.absences().stopping.clone();
        let dropped = self.absences().dropped.clone();
        let seat = |id: u64| {
            let name = membership.get_node(&id).cloned().unwrap_or_default();
            let Delay { silence, lag, has_caught_up_once } = self.delay(&metrics, id);
            // A learner may need any time to catch up.
            let trouble =
                if membership.voter_ids().any(|voter| voter == id) { silence.max(lag) } else { silence };
            Seat {
                id,
                is_working: has_caught_up_once && silence < RESPONSIVE && lag < MAX_LAG,
                is_silent: silence > LEARNER_PATIENCE,
                is_lost: trouble > settings.replace_after || self.is_disowned(&metrics, id, could_vote),
                is_leaving: stopping.contains_key(&id)
                    || live_member(&name).is_some_and(|it| it.profile.is_stopping),
                name,
            }
        };
        let voters: Vec<_> = membership.voter_ids().map(seat).collect();
        let is_returning =
            |voter: &Seat| !voter.is_working && !voter.is_leaving && live_member(&voter.name).is_some();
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
            // A node that was retired while it was down has yet to say so. If the disk fails, the replica stops anyway.
            let retired = retired::all(&*self.state.rows()).unwrap_or_default();
            spares.retain(|(id, name)| !retired.iter().any(|node| node.is(name, *id)));
        }
        Seats {
            leader: self.id,
            wanted: if is_lone_voter { 1 } else { settings.voters as usize },
            learner: membership.non_write_voter_ids().next().map(seat),
            is_handover_due: self.absences().waiting.is_some_and(|(since, _)| since.elapsed() >= grace),
            voters,
            spares,
            dropped,
        }
    }

    /// Whether the replica's member is of this kind and no longer runs the replica, as after its disk was wiped.
    fn is_disowned(&self, metrics: &RaftMetrics<Types>, id: u64, is_of_kind: fn(&Member) -> bool) -> bool {
        let (name, view) = (metrics.membership_config.get_node(&id), self.peers.view());
        let member = view.members.iter().find(|member| name.is_some_and(|name| member.name.as_str() == name));
        member.is_some_and(|member| is_of_kind(member) && member.profile.store.replica != id)
    }

    /// With `--expect 1` a wiped node would found a second store, so there must be no other replica to split from.
    fn is_lone_voter(&self, metrics: &RaftMetrics<Types>) -> bool {
        self.is_started_alone && metrics.membership_config.voter_ids().count() == 1
    }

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

/// Whether the member is alive, is staying, and has a replica on a sound disk.
fn could_vote(member: &Member) -> bool {
    let (profile, store) = (&member.profile, &member.profile.store);
    member.state == State::Alive
        && store.replica != 0
        && !(profile.is_draining() || profile.is_stuck || store.is_disk_low || store.is_disk_slow)
}
