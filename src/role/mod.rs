//! Roles: leader election among the app's instances, with a fence for each leader.
//!
//! No two nodes claim a role at the same time. The store grants a role to a session. This node acts on a grant only
//! while its own lease is valid, and checks the lease each time it uses the grant.

mod candidacy;
mod commands;
mod machine;
mod status;
mod tenure;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, RwLock};

use machine::RoleEntry;
pub use machine::{AllRoles, Change, Command, Refusal, is_granted, register};
pub use status::{RoleState, RoleStatus};
pub use tenure::LeaderPermit;
use tenure::Tenure;
use tokio::sync::watch;

use crate::config::{self, Config, Gate, Gates, Name, PRIMARY};
use crate::events::Events;
use crate::gossip::View;
use crate::problem::{Code, Problem};
use crate::process::spawn_forever;
use crate::runtime::{self, HashMap, Instant, JoinHandle};
use crate::session::Lease;
use crate::store::{Store, StoreError};

/// Every role with its ranked candidates, by role name.
pub type RoleTable = BTreeMap<String, RoleEntry>;

/// This node's part in all roles. The node offers itself as a candidate, and leads the roles that it is granted.
pub struct Roles {
    me: Name,
    /// The roles in this node's config. `primary` is always present.
    configured: BTreeMap<Name, config::Role>,
    store: Store,
    lease: Lease,
    view: watch::Receiver<View>,
    /// A recent copy of the store's table of roles, or `None` before the first read. The copy is used to route
    /// requests. It may be stale, so no safety guarantee depends on it.
    table: watch::Sender<Option<Arc<RoleTable>>>,
    /// The roles that this node has been promoted to.
    tenures: RwLock<HashMap<String, Arc<Tenure>>>,
    /// For each role whose `on_promote` has failed here, the time until which this node is not a candidate.
    cooldowns: Mutex<HashMap<String, Instant>>,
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
            table: watch::Sender::new(None),
            tenures: RwLock::default(),
            cooldowns: Mutex::default(),
            events,
        });
        spawn_forever(&roles.store.thread, "following the roles", roles.clone().follow());
        spawn_forever(&roles.store.thread, "standing for roles", roles.clone().keep_reporting_candidacy());
        roles
    }

    /// Returns a permit to act as the role's leader, if this node leads the role and its lease is valid at this
    /// moment.
    pub fn admit(&self, role: &str) -> Option<LeaderPermit> {
        self.tenure(role)?.admit()
    }

    /// Returns this node's tenure of the role while the lease is valid, even if a handover has begun.
    fn tenure(&self, role: &str) -> Option<Arc<Tenure>> {
        let tenures = self.tenures.read().expect("no holder panics");
        tenures.get(role).filter(|tenure| self.lease.live_session() == Some(tenure.session)).cloned()
    }

    pub fn is_leader(&self, role: &str) -> bool {
        self.admit(role).is_some()
    }

    pub fn watch_table(&self) -> watch::Receiver<Option<Arc<RoleTable>>> {
        self.table.subscribe()
    }

    /// Returns the gates that are in effect for the role.
    pub fn gates(&self, role: &str) -> Result<Gates, Problem> {
        // Fail until the table has been read, because a default could treat a closed gate as open.
        let table = self
            .table
            .borrow()
            .clone()
            .ok_or_else(|| StoreError::Unavailable(self.store.unavailable_reason()))?;
        Ok(table.get(role).ok_or(Refusal::NoSuchRole)?.role.effective_gates())
    }

    /// Whether the role's output gate drops a call from the app. `source` is the `Ringway-Source` of the request that
    /// caused the call.
    pub fn drops_output(&self, role: &str, source: Option<&[u8]>) -> Result<bool, Problem> {
        // This uses `tenure` instead of `is_leader`, because a leader that is handing over still has requests to
        // finish.
        let is_from_standby = source.map_or_else(|| self.tenure(role).is_none(), |source| source == b"copy");
        Ok(self.gates(role)?.output == Gate::Drop && is_from_standby)
    }

    /// Long-polls the table of roles, announces each change, and starts a tenure for each role that is granted to
    /// this node.
    async fn follow(self: Arc<Self>) {
        let mut watcher = self.store.watch::<AllRoles>();
        let mut tenure_tasks = HashMap::default();
        loop {
            let table = Arc::new(watcher.next().await);
            if self.table.borrow().as_ref() != Some(&table) {
                let before = self.table.send_replace(Some(table.clone()));
                self.announce(&before.unwrap_or_default(), &table);
            }
            self.start_new_tenures(&table, &mut tenure_tasks);
        }
    }

    /// Starts a task for each new grant to this node. `tenure_tasks` holds the fence and the task of each role's latest
    /// tenure.
    ///
    /// A tenure begins only after the role's previous tenure on this node has ended, so the role's commands run in
    /// order.
    fn start_new_tenures(
        self: &Arc<Self>,
        table: &RoleTable,
        tenure_tasks: &mut HashMap<String, (u64, JoinHandle<()>)>,
    ) {
        let session = self.lease.watch().borrow().id;
        tenure_tasks.retain(|role, (_, task)| table.contains_key(role) || !task.is_finished());
        for (name, RoleEntry { role, .. }) in table {
            let is_mine = role.holder.as_ref().is_some_and(|holder| holder.session == session);
            if is_mine && tenure_tasks.get(name).is_none_or(|(fence, _)| *fence < role.fence) {
                let roles = self.clone();
                let tenure = Tenure::new(name, role.fence, session);
                let earlier = tenure_tasks.remove(name);
                let task = runtime::spawn(async move {
                    if let Some((_, earlier)) = earlier {
                        let _ = earlier.await;
                    }
                    roles.serve(tenure).await;
                });
                tenure_tasks.insert(name.clone(), (role.fence, task));
            }
        }
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        let code = if refusal == Refusal::NoSuchRole { Code::NotFound } else { Code::Conflict };
        code.because(refusal.to_string())
    }
}
