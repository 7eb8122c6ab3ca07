//! Tells the store whether this node is fit to lead.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::Roles;
use super::machine::{Candidacy, Command, Offer};
use crate::config::{Name, Role};

/// When nodes start together, one with a lower priority gives the others this long to stand first.
const COURTESY: Duration = Duration::from_secs(1);

impl Roles {
    pub(super) async fn keep_standing(self: Arc<Self>) {
        let (mut view, mut session) = (self.view.clone(), self.lease.watch());
        let _ = session.wait_for(|session| session.id != 0).await;
        if self.is_outranked() {
            sleep(COURTESY).await;
        }
        let mut told = None;
        loop {
            self.stand(&mut told).await;
            // Renewals come often, and so also notice the end of a rest.
            tokio::select! {
                Ok(()) = view.changed() => {}
                Ok(()) = session.changed() => {}
            }
        }
    }

    /// Stays out of the running for a while. The store hears of it before the role is released.
    pub(super) async fn rest_from(&self, role: &str, span: Duration) {
        self.resting.lock().expect("no holder panics").insert(role.into(), Instant::now() + span);
        let mut standings = self.standings.subscribe();
        let is_out = standings.wait_for(|all| {
            all.as_ref()
                .and_then(|all| all.get(role))
                .is_none_or(|role| role.candidates.iter().all(|node| node != self.me.as_str()))
        });
        let _ = timeout(span, is_out).await;
    }

    async fn stand(&self, told: &mut Option<(u64, Candidacy)>) {
        let Some(session) = self.lease.live_session() else { return };
        let now = Some((session, self.candidacy()));
        if let Some((_, candidacy)) = now.clone().filter(|_| now != *told) {
            *told = self.store.write(&Command::Stand { session, candidacy }).await.ok().and(now);
        }
    }

    fn candidacy(&self) -> Candidacy {
        let (view, resting) = (self.view.borrow(), self.resting.lock().expect("no holder panics"));
        let offer = |(name, role): (&Name, &Role)| {
            let offer = Offer {
                priority: role.priorities.get(&self.me).copied().unwrap_or(0),
                gates: role.gates,
                has_commands: [&role.on_promote, &role.on_demote, &role.run]
                    .iter()
                    .any(|command| !command.is_empty()),
                is_resting: resting.get(name.as_str()).is_some_and(|until| *until > Instant::now()),
            };
            (name.to_string(), offer)
        };
        Candidacy {
            node: self.me.to_string(),
            is_fit: view.is_fit(&self.me),
            configured: self.configured.iter().map(offer).collect(),
        }
    }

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
