//! What an operator can do to a member: drain, undrain, undamp and retire it. Each action spans gossip and the store.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::Name;
use crate::dispatch::{Directory, MemberStatus, Topology, Unfinished};
use crate::gossip::{Member, Membership};
use crate::problem::{Code, Problem};
use crate::runtime::{Instant, sleep, timeout};
use crate::store::{Machines, Query, Retirement, Store};
use crate::{queue, roster};

/// How long a call waits for its change to appear in this node's topology. The timeout is reached only if an opposite
/// change overtakes the call's own.
const VISIBILITY_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a drain waits for the member to finish its work, before it answers with what is left.
const DRAIN_WAIT: Duration = Duration::from_secs(5);
const DRAIN_POLL: Duration = Duration::from_millis(20);

/// Asks what a drained node has yet to finish.
#[derive(Serialize, Deserialize)]
struct WorkLeft(Name);

#[derive(Default, Serialize, Deserialize)]
struct Progress {
    /// The work that is left, or `None` once the node has given up all its keys and has finished its work.
    unfinished: Option<Unfinished>,
    not_released: u64,
}

impl Query for WorkLeft {
    const NAME: &'static str = "work_left";
    type Answer = Progress;
}

pub fn register(machines: &mut Machines) {
    machines.query(|WorkLeft(node), rows, _| {
        let reports = roster::reports_of(rows, &node)?;
        let version = roster::current_fence(rows)?;
        let keys = reports.iter().flat_map(|report| &report.releasing).map(|releasing| releasing.keys).sum();
        let requests = reports.iter().map(|report| report.running.len() as u64).sum();
        let batches = queue::batches_in_flight_on(rows, &node)?;
        let has_let_go = reports.iter().all(|report| !report.is_fit && report.adopted >= version);
        let is_done = has_let_go && [keys, requests, batches] == [0; 3];
        Ok(Progress {
            unfinished: (!is_done).then_some(Unfinished { keys, requests, batches }),
            not_released: reports.iter().map(|report| report.not_released).sum(),
        })
    });
}

pub struct Members {
    pub store: Store,
    pub membership: Membership,
    pub directory: Arc<Directory>,
}

impl Members {
    /// Drains the member, and waits a while for its releases, turns and deliveries to end. The status says what is left.
    pub async fn drain(&self, name: &str) -> Result<MemberStatus, Problem> {
        let deadline = Instant::now() + DRAIN_WAIT;
        let work_left = WorkLeft(self.member(name)?.0.name.clone());
        let status = self.set_drained(name, true).await?;
        loop {
            let Progress { unfinished, not_released } = self.work_left(&work_left).await?;
            if unfinished.is_none() || Instant::now() >= deadline {
                let keys_not_released = Some(not_released).filter(|count| *count > 0);
                return Ok(MemberStatus { unfinished, keys_not_released, ..status });
            }
            sleep(DRAIN_POLL).await;
        }
    }

    async fn work_left(&self, query: &WorkLeft) -> Result<Progress, Problem> {
        if !self.store.is_founded() {
            return Ok(Progress::default());
        }
        self.store.read(query).await.map_err(|error| {
            let name = &query.0;
            Code::StoreUnavailable
                .because(format!("{name} is draining, but may not have finished its work, because {error}"))
        })
    }

    /// Undrains the member, and also reinstates it if it was retired.
    pub async fn undrain(&self, name: &str) -> Result<MemberStatus, Problem> {
        if self.member(name)?.0.profile.is_retired {
            self.store.reinstate(name).await?;
        }
        self.set_drained(name, false).await
    }

    pub async fn undamp(&self, name: &str) -> Result<MemberStatus, Problem> {
        let (member, _) = self.member(name)?;
        self.membership.undamp(&member.name).await;
        self.await_status(name, |topology, member| !topology.status_of(member).damped).await
    }

    /// Removes the member's replica from the store. A live member stays drained, and a dead one is forgotten.
    pub async fn retire(&self, name: &str) -> Result<(), Problem> {
        let store = &self.store;
        let listed = self.member(name);
        // Drain the member first, so that the store does not take it straight back as a spare.
        let mut undo_drain = false;
        if listed.as_ref().is_ok_and(|(member, _)| member.state.is_live() && !member.profile.is_drained) {
            if store.is_founded() {
                store.retire(name, Retirement::Check).await?;
            }
            // A member that cannot be reached has just died, and does not need to be drained.
            undo_drain = self.set_drained(name, true).await.is_ok();
        }
        let voter = if store.is_founded() { store.retire(name, Retirement::Do).await } else { Ok(None) };
        if voter.is_err() && undo_drain {
            self.set_drained(name, false).await.map(drop)?;
        }
        let replica = match voter? {
            Some(replica) => replica,
            None => listed.as_ref().map_err(Problem::clone)?.0.profile.store.replica,
        };
        if store.is_founded() {
            store.remember_retired(name, replica).await?;
        }
        if let Some((member, _)) = listed.ok().filter(|(member, _)| !member.state.is_live()) {
            self.membership.forget(&member.name).await;
        }
        let is_visible = |topology: &Topology| {
            topology.member(name).is_none_or(|member| {
                member.state.is_live() && (member.profile.is_retired || !store.is_founded())
            })
        };
        let _ = timeout(VISIBILITY_TIMEOUT, self.directory.until(is_visible)).await;
        Ok(())
    }

    pub fn member(&self, name: &str) -> Result<(Arc<Member>, MemberStatus), Problem> {
        let topology = self.directory.topology();
        let member = topology
            .member(name)
            .ok_or_else(|| Code::NotFound.because(format!("no member is named {name:?}")))?;
        Ok((member.clone(), topology.status_of(member)))
    }

    async fn set_drained(&self, name: &str, is_drained: bool) -> Result<MemberStatus, Problem> {
        let (member, _) = self.member(name)?;
        if !member.state.is_live() {
            return Err(Code::Unreachable
                .because(format!("{name} is {}, so it cannot be drained or undrained", member.state)));
        }
        let sent = self.membership.drain(&member, is_drained).await;
        sent.map_err(|error| Code::Unreachable.because(format!("cannot reach {name}: {error}")))?;
        self.await_status(name, |_, member| member.profile.is_drained == is_drained).await
    }

    /// Waits until a change to the member is visible on this node, and returns the member's status. A caller that
    /// reads from this node next then sees the change.
    async fn await_status(
        &self,
        name: &str,
        is_visible: impl Fn(&Topology, &Member) -> bool,
    ) -> Result<MemberStatus, Problem> {
        let visible = self
            .directory
            .until(|topology| topology.member(name).is_none_or(|member| is_visible(topology, member)));
        let _ = timeout(VISIBILITY_TIMEOUT, visible).await;
        Ok(self.member(name)?.1)
    }
}
