//! Reports this node's candidacy, which tells the store whether the node is fit to lead.

use std::sync::Arc;
use std::time::Duration;

use super::Roles;
use super::machine::{Candidacy, Command, Offer};
use crate::config::{Name, Role};
use crate::runtime::{Instant, select, sleep, timeout};

/// How long a node delays its first candidacy if a live member has a higher priority. When nodes start together, the
/// delay lets the preferred node get the role.
const OUTRANKED_DELAY: Duration = Duration::from_secs(1);

impl Roles {
    /// Reports this node's candidacy whenever the candidacy or the session changes.
    pub(super) async fn keep_reporting_candidacy(self: Arc<Self>) {
        let mut view = self.view.clone();
        let mut session = self.lease.watch();
        let _ = session.wait_for(|session| session.id != 0).await;
        if self.is_outranked() {
            sleep(OUTRANKED_DELAY).await;
        }
        let mut last_reported = None;
        loop {
            self.report_candidacy(&mut last_reported).await;
            // Every renewal wakes this loop, so the end of a cooldown needs no timer.
            select! {
                Ok(()) = view.changed() => {}
                Ok(()) = session.changed() => {}
            }
        }
    }

    /// Withdraws this node as a candidate for the role for `span`. The function waits until the store has recorded
    /// the withdrawal, so that the role is not granted straight back after its release.
    pub(super) async fn cool_down(&self, role: &str, span: Duration) {
        self.cooldowns.lock().expect("no holder panics").insert(role.into(), Instant::now() + span);
        let mut table = self.table.subscribe();
        let withdrawal_recorded = table.wait_for(|all| {
            all.as_ref()
                .and_then(|all| all.get(role))
                .is_none_or(|role| role.candidates.iter().all(|node| node != self.me.as_str()))
        });
        let _ = timeout(span, withdrawal_recorded).await;
    }

    /// Writes the candidacy to the store, unless `last_reported` shows that the store already has it for this session.
    async fn report_candidacy(&self, last_reported: &mut Option<(u64, Candidacy)>) {
        let Some(session) = self.lease.live_session() else { return };
        let candidacy = self.candidacy();
        let current = Some((session, candidacy.clone()));
        if current != *last_reported {
            let written = self.store.write(&Command::Stand { session, candidacy }).await;
            *last_reported = if written.is_ok() { current } else { None };
        }
    }

    fn candidacy(&self) -> Candidacy {
        let view = self.view.borrow();
        let cooldowns = self.cooldowns.lock().expect("no holder panics");
        let offer = |(name, role): (&Name, &Role)| {
            let offer = Offer {
                priority: role.priorities.get(&self.me).copied().unwrap_or(0),
                gates: role.gates,
                has_commands: [&role.on_promote, &role.on_demote, &role.run]
                    .iter()
                    .any(|command| !command.is_empty()),
                is_resting: cooldowns.get(name.as_str()).is_some_and(|until| *until > Instant::now()),
            };
            (name.to_string(), offer)
        };
        Candidacy {
            node: self.me.to_string(),
            is_fit: view.is_fit(&self.me),
            configured: self.configured.iter().map(offer).collect(),
        }
    }

    /// Whether this node's config gives any live member a higher priority than this node, for any role.
    fn is_outranked(&self) -> bool {
        let view = self.view.borrow();
        self.configured.values().any(|role| {
            let priority = |name| role.priorities.get(name).copied().unwrap_or(0);
            view.members
                .iter()
                .any(|member| member.state.is_live() && priority(&member.name) > priority(&self.me))
        })
    }
}
