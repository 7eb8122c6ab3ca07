//! Roles: one fenced leader among the app's instances.
//!
//! No two nodes claim a role at the same time. The store grants it to a session, and this node acts on
//! a grant only while its own lease is good, judged at each use.

mod candidacy;
mod commands;
mod machine;
mod status;
mod tenure;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, RwLock};

use machine::Standing;
pub use machine::{AllRoles, Change, Command, Refusal, is_granted, register};
pub use status::{RoleState, RoleStatus};
pub use tenure::LeaderPermit;
use tenure::Tenure;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::config;
use crate::config::{Config, Gate, Gates, Name, PRIMARY};
use crate::events::Events;
use crate::gossip::View;
use crate::problem::{Code, Problem};
use crate::process::spawn_forever;
use crate::session::Lease;
use crate::store::{Store, StoreError};

pub type Standings = BTreeMap<String, Standing>;

pub struct Roles {
    me: Name,
    configured: BTreeMap<Name, config::Role>,
    store: Store,
    lease: Lease,
    view: watch::Receiver<View>,
    /// A recent copy of the store's table. It routes requests, and no promise rests on it.
    standings: watch::Sender<Option<Arc<Standings>>>,
    /// The roles that this node has been promoted to.
    tenures: RwLock<HashMap<String, Arc<Tenure>>>,
    resting: Mutex<HashMap<String, Instant>>,
    events: Events,
}

impl Roles {
    pub fn start(
        me: &Name,
        config: &Config,
        store: Store,
        lease: Lease,
        view: watch::Receiver<View>,
        events: Events,
    ) -> Arc<Self> {
        let mut configured = config.roles.clone();
        configured.entry(PRIMARY.parse().expect("a valid name")).or_default();
        let roles = Arc::new(Self {
            me: me.clone(),
            configured,
            store,
            lease,
            view,
            standings: watch::Sender::new(None),
            tenures: RwLock::default(),
            resting: Mutex::default(),
            events,
        });
        spawn_forever(&roles.store.thread, "following the roles", roles.clone().follow());
        spawn_forever(&roles.store.thread, "standing for roles", roles.clone().keep_standing());
        roles
    }

    /// Leave to act for the role, if this node leads it and its lease is good at this very moment.
    pub fn admit(&self, role: &str) -> Option<LeaderPermit> {
        self.tenure(role)?.admit()
    }

    fn tenure(&self, role: &str) -> Option<Arc<Tenure>> {
        let tenures = self.tenures.read().expect("no holder panics");
        tenures.get(role).filter(|tenure| self.lease.live_session() == Some(tenure.session)).cloned()
    }

    pub fn is_leader(&self, role: &str) -> bool {
        self.admit(role).is_some()
    }

    pub fn standings(&self) -> watch::Receiver<Option<Arc<Standings>>> {
        self.standings.subscribe()
    }

    pub fn gates(&self, role: &str) -> Result<Gates, Problem> {
        // A gate that the cluster has closed must not be taken for open.
        let standings =
            self.standings.borrow().clone().ok_or_else(|| StoreError::Unavailable(self.store.trouble()))?;
        Ok(standings.get(role).ok_or(Refusal::NoSuchRole)?.role.effective_gates())
    }

    /// Whether the output gate drops a call. `source` is the `Ringway-Source` of the request that caused it.
    pub fn drops_output(&self, role: &str, source: Option<&[u8]>) -> Result<bool, Problem> {
        // A leader that is handing over still has requests to finish.
        let is_standbys = source.map_or_else(|| self.tenure(role).is_none(), |source| source == b"copy");
        Ok(self.gates(role)?.output == Gate::Drop && is_standbys)
    }

    async fn follow(self: Arc<Self>) {
        let (mut version, mut served) = (None, HashMap::new());
        loop {
            let (standings, latest) = self.store.long_poll(&AllRoles(version)).await;
            version = Some(latest);
            let standings = Arc::new(standings);
            if self.standings.borrow().as_ref() != Some(&standings) {
                let before = self.standings.send_replace(Some(standings.clone()));
                self.announce(&before.unwrap_or_default(), &standings);
            }
            self.take_up_grants(&standings, &mut served);
        }
    }

    /// A tenure begins only after the one before it has ended, so commands run in order.
    fn take_up_grants(
        self: &Arc<Self>,
        standings: &Standings,
        served: &mut HashMap<String, (u64, JoinHandle<()>)>,
    ) {
        let session = self.lease.watch().borrow().id;
        served.retain(|role, (_, task)| standings.contains_key(role) || !task.is_finished());
        for (name, Standing { role, .. }) in standings {
            let is_mine = role.holder.as_ref().is_some_and(|holder| holder.session == session);
            if is_mine && served.get(name).is_none_or(|(fence, _)| *fence < role.fence) {
                let (roles, tenure, earlier) =
                    (self.clone(), Tenure::new(name, role.fence, session), served.remove(name));
                let task = tokio::spawn(async move {
                    if let Some((_, earlier)) = earlier {
                        let _ = earlier.await;
                    }
                    roles.serve(tenure).await;
                });
                served.insert(name.clone(), (role.fence, task));
            }
        }
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        if refusal == Refusal::NoSuchRole { Code::NotFound } else { Code::Conflict }
            .because(refusal.to_string())
    }
}
