//! Keeps the store at its number of voters. The leader does this, one step at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

use openraft::{ChangeMembers, Instant as _, RaftMetrics};

use tokio::time::{sleep, timeout};
use tracing::info;

use super::records::Types;
use super::replica::Replica;
use super::wire::{Ask, Retirement, Shape, Told};
use crate::gossip::State;

const STEP_INTERVAL: Duration = Duration::from_millis(250);
const STEP_TIMEOUT: Duration = Duration::from_secs(10);
/// A replica that has answered within this long counts towards a majority.
const RESPONSIVE: Duration = Duration::from_secs(1);
/// By now a replica that was allowed to pause shows as silent, unless it is back.
const EXCUSE_LASTS: Duration = Duration::from_secs(3);
/// A learner within this many entries of the leader is caught up.
const MAX_LAG: u64 = 256;

type Change = ChangeMembers<u64, String>;

impl Replica {
    pub(super) async fn keep_voters(&self) -> io::Error {
        loop {
            sleep(STEP_INTERVAL).await;
            let _one_at_a_time = self.reshaping.lock().await;
            if let Some(change) = self.raft.is_leader().then(|| self.next_step()).flatten() {
                let _ = timeout(STEP_TIMEOUT, self.reshape(change)).await;
            }
        }
    }

    fn next_step(&self) -> Option<Change> {
        let (metrics, settings) = (self.metrics(), &self.context.settings);
        let membership = metrics.membership_config.membership();
        if let [_, goal] = &membership.get_joint_config()[..] {
            // An earlier leader stopped halfway.
            return Some(Change::ReplaceAllVoters(goal.clone()));
        }
        let mut voters: BTreeSet<_> = membership.voter_ids().collect();
        let is_gone = |id: &u64| {
            self.silence(&metrics, *id) > settings.replace_after || self.is_superseded(&metrics, *id)
        };
        let gone = voters.iter().copied().find(is_gone);
        let wanted =
            if self.lone_voter(&metrics).is_some() { voters.len() } else { settings.voters as usize };
        if voters.len() > wanted {
            voters.remove(&gone.or_else(|| voters.iter().copied().find(|id| *id != self.id))?);
            return self.has_majority(&metrics, &voters).then_some(Change::ReplaceAllVoters(voters));
        }
        let needs_one = voters.len() < wanted || gone.is_some();
        match membership.non_write_voter_ids().next() {
            Some(learner)
                if !needs_one
                    || self.is_superseded(&metrics, learner)
                    || self.spares().all(|(id, _)| id != learner) =>
            {
                Some(Change::RemoveNodes([learner].into()))
            }
            Some(learner) => {
                let matched = metrics.replication.as_ref()?.get(&learner).copied()??.index;
                let is_caught_up = matched + MAX_LAG >= metrics.last_log_index?
                    && self.silence(&metrics, learner) < RESPONSIVE;
                // A wiped node takes its own old seat.
                let namesake = voters
                    .iter()
                    .copied()
                    .find(|id| membership.get_node(id) == membership.get_node(&learner));
                voters.retain(|id| Some(*id) != namesake.or(gone));
                voters.insert(learner);
                is_caught_up.then_some(Change::ReplaceAllVoters(voters))
            }
            None if needs_one => {
                let is_new_name = |name: &String| membership.nodes().all(|(_, held_by)| held_by != name);
                let spare = self
                    .spares()
                    .filter(|(id, _)| !voters.contains(id))
                    .min_by_key(|(_, name)| is_new_name(name))?;
                Some(Change::AddNodes(BTreeMap::from([spare])))
            }
            None => None,
        }
    }

    /// Takes a member's replica out of the store, unless the rest would have no working majority.
    pub(super) async fn retire(&self, name: &str, step: Retirement) -> io::Result<Option<Told>> {
        let _one_at_a_time = self.reshaping.lock().await;
        if self.confirm().await.is_none() {
            return Ok(None);
        }
        let metrics = self.metrics();
        let is_theirs =
            |id: &u64| metrics.membership_config.get_node(id).is_some_and(|held_by| held_by == name);
        let (theirs, rest): (BTreeSet<_>, BTreeSet<_>) =
            metrics.membership_config.voter_ids().partition(is_theirs);
        if !self.has_majority(&metrics, &rest) {
            let reason = format!(
                "without {name}, most of the store's voters would not be working; bring one back or add a node first"
            );
            return Ok(Some(Told::Refused { reason }));
        }
        let is_done = theirs.is_empty()
            || step == Retirement::Check
            || self.reshape(Change::ReplaceAllVoters(rest)).await;
        Ok(is_done
            .then(|| Told::Done { value: super::encode(&!theirs.is_empty()), shape: Some(self.shape()) }))
    }

    /// Whether this replica may pause. The leader allows one at a time, and only if the store goes on.
    pub(super) async fn ask_to_pause(&self) -> bool {
        if self.raft.is_leader() && self.can_spare(self.id) {
            self.hand_over().await;
        }
        let ask = Ask::Pause { replica: self.id };
        matches!(
            self.context.ask_leader(&ask, RESPONSIVE, Instant::now().into()).await,
            Ok(Told::Done { .. })
        )
    }

    pub(super) async fn excuse(&self, replica: u64) -> Option<Told> {
        self.confirm().await?;
        let mut excused = self.excused.lock().expect("no holder panics");
        let is_other_away =
            excused.is_some_and(|(other, since)| other != replica && since.elapsed() < EXCUSE_LASTS);
        // A lone voter has nobody to wait for, and a short outage is better than a full disk.
        let is_alone = self.raft.voter_ids().eq([replica]);
        Some(if is_alone || (replica != self.id && !is_other_away && self.can_spare(replica)) {
            *excused = Some((replica, Instant::now()));
            Told::Done { value: Default::default(), shape: None }
        } else {
            Told::Refused { reason: "the store needs it just now".into() }
        })
    }

    fn can_spare(&self, replica: u64) -> bool {
        let metrics = self.metrics();
        let others = self.raft.voter_ids().filter(|id| *id != replica && self.is_working(&metrics, *id));
        others.count() > self.raft.voter_ids().count() / 2
    }

    /// Spares the cluster an election when this node stops.
    pub(super) async fn hand_over(&self) {
        let metrics = self.metrics();
        let is_staying = |id: &u64| self.spares().any(|(spare, _)| spare == *id);
        let others = metrics
            .membership_config
            .voter_ids()
            .filter(|id| *id != self.id && self.silence(&metrics, *id) < RESPONSIVE);
        if let Some(successor) = others.max_by_key(is_staying).filter(|_| self.raft.is_leader()) {
            let _ = self.raft.trigger().transfer_leader(successor).await;
            let _ = self.raft.wait(Some(RESPONSIVE)).current_leader(successor, "handing over").await;
        }
    }

    pub(super) fn shape(&self) -> Shape {
        let metrics = self.metrics();
        let membership = metrics.membership_config.membership();
        let names = |ids: &mut dyn Iterator<Item = u64>| {
            Vec::from_iter(ids.filter_map(|id| membership.get_node(&id).cloned()).collect::<BTreeSet<_>>())
        };
        let (voters, wanted) = (names(&mut membership.voter_ids()), self.context.settings.voters as usize);
        let silent = names(
            &mut membership
                .voter_ids()
                .filter(|id| self.silence(&metrics, *id) > RESPONSIVE || self.is_superseded(&metrics, *id)),
        );
        let warning = match self.lone_voter(&metrics) {
            _ if let Some(node) = self.voter_low_on_disk() => {
                Some(format!("{node} is low on disk space, so new data is refused"))
            }
            Some(node) => Some(format!(
                "{node} runs with --expect 1, so the store takes no second replica; restart it without the flag to grow"
            )),
            None if !silent.is_empty() => Some(format!("voters that do not answer: {}", silent.join(", "))),
            None if voters.len() < wanted => Some(format!(
                "the store has {} of its {wanted} voters; add nodes that have a data directory",
                voters.len()
            )),
            None => None,
        };
        Shape {
            leader: self.context.me.to_string(),
            voters,
            learners: names(&mut membership.non_write_voter_ids()),
            warning,
        }
    }

    /// The least that any replica which is answering has of the log.
    pub(super) fn laggards_progress(&self) -> Option<u64> {
        let metrics = self.metrics();
        let is_answering =
            |id: u64| self.has_answered(&metrics, id) && self.silence(&metrics, id) < STEP_TIMEOUT;
        let answering = metrics.replication.iter().flatten().filter(|(id, _)| is_answering(**id));
        answering.map(|(_, matched)| matched.map_or(0, |matched| matched.index)).min()
    }

    pub(super) fn voter_low_on_disk(&self) -> Option<String> {
        let (view, voters) = (self.context.view.borrow(), Vec::from_iter(self.raft.voter_ids()));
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

    /// The replicas of members that are alive and staying. A retired member is drained, so it is not one.
    fn spares(&self) -> impl Iterator<Item = (u64, String)> + use<> {
        let members = self.context.view.borrow().members.clone().into_iter();
        let able = members.filter(|member| {
            member.state == State::Alive && !member.profile.is_draining() && !member.profile.store.is_disk_low
        });
        able.map(|member| (member.profile.store.replica, member.name.to_string())).filter(|(id, _)| *id != 0)
    }

    /// Whether the replica's member now holds another, as after its disk was wiped.
    fn is_superseded(&self, metrics: &RaftMetrics<Types>, id: u64) -> bool {
        self.spares()
            .any(|(spare, name)| spare != id && metrics.membership_config.get_node(&id) == Some(&name))
    }

    /// With `--expect 1` a wiped node would found a second store, so there must be no other replica to split from.
    fn lone_voter(&self, metrics: &RaftMetrics<Types>) -> Option<&crate::config::Name> {
        (self.context.expect == 1 && metrics.membership_config.voter_ids().count() == 1)
            .then_some(&self.context.me)
    }

    fn has_majority(&self, metrics: &RaftMetrics<Types>, voters: &BTreeSet<u64>) -> bool {
        voters.iter().filter(|id| self.is_working(metrics, **id)).count() > voters.len() / 2
    }

    fn is_working(&self, metrics: &RaftMetrics<Types>, id: u64) -> bool {
        self.silence(metrics, id) < RESPONSIVE && self.has_answered(metrics, id)
    }

    fn has_answered(&self, metrics: &RaftMetrics<Types>, id: u64) -> bool {
        id == self.id
            || metrics.heartbeat.as_ref().and_then(|acks| acks.get(&id)).is_some_and(Option::is_some)
    }

    /// How long a replica has not answered, counted at most from the start of this reign.
    fn silence(&self, metrics: &RaftMetrics<Types>, id: u64) -> Duration {
        match metrics.heartbeat.as_ref().and_then(|acks| *acks.get(&id)?) {
            _ if id == self.id => Duration::ZERO,
            Some(ack) => ack.elapsed(),
            None => self.reign_clock().ok().flatten().map_or(Duration::ZERO, |clock| clock.began.elapsed()),
        }
    }
}
