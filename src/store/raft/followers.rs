//! What the leader knows of the other replicas beyond Raft's own progress: how far behind each is in time, what it
//! has acknowledged, and how much room its disk has.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use openraft::{Instant as _, RaftMetrics};

use super::records::{Types, Vote};
use crate::runtime::{HashMap, Instant};

/// A follower's report of its free space expires after this long.
const DISK_ROOM_COUNTS_FOR: Duration = Duration::from_secs(1);

/// The leader's record of each follower. Clones share their state.
#[derive(Clone, Default)]
pub struct Followers(Arc<Mutex<Tracked>>);

#[derive(Default)]
struct Tracked {
    /// The leader's vote, which identifies its term. `by_id` holds only what was learnt under this vote.
    vote: Option<Vote>,
    by_id: HashMap<u64, Follower>,
}

struct Follower {
    /// When the leader began to replicate to the follower.
    first_seen: Instant,
    /// The highest index that the follower has acknowledged as synced. It can lack that entry only by losing data.
    acknowledged: Option<u64>,
    /// The follower's free space above `store.min_free`, and when the follower reported it.
    disk_room: Option<(u64, Instant)>,
    /// A sample of the leader's last index, and when it was taken. Once the follower's match index reaches the sample,
    /// the sample's time becomes `current_as_of`.
    target: Option<(Option<u64>, Instant)>,
    /// The latest moment for which the follower is known to have every entry that the leader then had.
    current_as_of: Option<Instant>,
}

/// How far a replica is behind the leader, in time. Until the replica first responds or catches up, the durations count
/// from when the leader began to replicate to it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delay {
    /// The time since the replica last responded.
    pub silence: Duration,
    /// The age of the oldest entry that the replica may lack.
    pub lag: Duration,
    pub has_caught_up_once: bool,
}

impl Followers {
    /// Compares each follower's progress with the leader's log. Call it several times a second.
    pub fn observe(&self, metrics: &RaftMetrics<Types>) {
        let now = Instant::now();
        let mut tracked = self.lock_for_vote(metrics.vote);
        let matched_by_id = metrics.replication.clone().unwrap_or_default();
        tracked.by_id.retain(|id, _| matched_by_id.contains_key(id));
        for (id, matched) in matched_by_id {
            let follower = tracked.follower(id);
            let matched = matched.map(|matched| matched.index);
            // A replica that has stopped, as on a full disk, must not go on limiting the others.
            follower.disk_room.take_if(|(_, reported)| reported.elapsed() > DISK_ROOM_COUNTS_FOR);
            if matched >= metrics.last_log_index {
                follower.target = None;
                follower.current_as_of = Some(now);
                continue;
            }
            if let Some((_, set_at)) = follower.target.take_if(|(index, _)| matched >= *index) {
                follower.current_as_of = Some(set_at);
            }
            follower.target.get_or_insert((metrics.last_log_index, now));
        }
    }

    pub fn delay(&self, metrics: &RaftMetrics<Types>, id: u64) -> Delay {
        let tracked = self.lock();
        let Some(follower) = tracked.by_id.get(&id) else { return Delay::default() };
        let last_response = metrics.heartbeat.as_ref().and_then(|answers| *answers.get(&id)?);
        Delay {
            silence: last_response.map_or(follower.first_seen.elapsed(), |answer| answer.elapsed()),
            lag: follower.current_as_of.unwrap_or(follower.first_seen).elapsed(),
            has_caught_up_once: follower.current_as_of.is_some(),
        }
    }

    /// The highest index that the follower `id` has acknowledged to the leader with this `vote`.
    pub fn acknowledged(&self, vote: Vote, id: u64) -> Option<u64> {
        let tracked = self.lock();
        tracked.by_id.get(&id).filter(|_| tracked.vote == Some(vote))?.acknowledged
    }

    /// Records that the follower has accepted entries up to `index`.
    pub fn note_accepted(&self, vote: Vote, id: u64, index: Option<u64>, disk_room: Option<u64>) {
        let mut tracked = self.lock_for_vote(vote);
        if tracked.vote == Some(vote) {
            let follower = tracked.follower(id);
            follower.acknowledged = follower.acknowledged.max(index);
            follower.disk_room = disk_room.map(|room| (room, Instant::now()));
        }
    }

    pub fn least_disk_room(&self) -> Option<u64> {
        self.lock().by_id.values().filter_map(|follower| Some(follower.disk_room?.0)).min()
    }

    /// Locks the state, and resets it if `vote` is later than the vote that is tracked.
    fn lock_for_vote(&self, vote: Vote) -> MutexGuard<'_, Tracked> {
        let mut tracked = self.lock();
        if Some(vote) > tracked.vote {
            *tracked = Tracked { vote: Some(vote), by_id: HashMap::default() };
        }
        tracked
    }

    fn lock(&self) -> MutexGuard<'_, Tracked> {
        self.0.lock().expect("no holder panics")
    }
}

impl Tracked {
    fn follower(&mut self, id: u64) -> &mut Follower {
        self.by_id.entry(id).or_insert_with(|| Follower {
            first_seen: Instant::now(),
            acknowledged: None,
            disk_room: None,
            target: None,
            current_as_of: None,
        })
    }
}
