//! Renews and expires sessions on the store's leader. The leader keeps the renewal times in memory, so a renewal
//! writes nothing.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::machine::{Command, OPEN, is_open};
use crate::runtime::{HashMap, Instant};
use crate::store::{LeaderTerm, Machines, Query, Rows};

/// The leader closes a session that has not been renewed for this long.
const EXPIRY: Duration = Duration::from_secs(3);

/// Renews the session with this id. The answer is `false` if the session is closed or is being closed.
#[derive(Serialize, Deserialize)]
pub struct Renew(pub u64);

#[derive(Default)]
struct SessionExpiry(Mutex<Renewals>);

/// The renewal times that the leader has recorded in one Raft term. The times are not replicated.
#[derive(Default)]
struct Renewals {
    term: u64,
    /// The time of each session's latest renewal. An entry becomes `None` once the leader has proposed closing the
    /// session, and the session then cannot be renewed in this term.
    latest: HashMap<u64, Option<Instant>>,
}

pub fn register(machines: &mut Machines) {
    let sessions = Arc::new(SessionExpiry::default());
    let expiring = sessions.clone();
    machines
        .query(move |Renew(session), rows, leader_term| sessions.renew(rows, leader_term, session))
        .due(move |rows, leader_term| expiring.due(rows, leader_term));
}

impl Query for Renew {
    const NAME: &'static str = "renew";
    const IS_URGENT: bool = true;
    type Answer = bool;
}

impl SessionExpiry {
    /// Runs `act` on the renewal times, after discarding any times from an earlier term.
    fn in_term<T>(
        &self,
        leader_term: LeaderTerm,
        act: impl FnOnce(&mut HashMap<u64, Option<Instant>>) -> T,
    ) -> T {
        let mut renewals = self.0.lock().expect("no holder panics");
        if leader_term.term > renewals.term {
            *renewals = Renewals { term: leader_term.term, latest: HashMap::default() };
        }
        act(&mut renewals.latest)
    }

    fn renew(&self, rows: &dyn Rows, leader_term: LeaderTerm, session: u64) -> io::Result<bool> {
        let renew = |latest: &mut HashMap<_, Option<Instant>>| {
            let Some(renewed_at) = latest.entry(session).or_insert(Some(leader_term.now)) else {
                return false;
            };
            *renewed_at = leader_term.now.max(*renewed_at);
            true
        };
        Ok(is_open(rows, session)? && self.in_term(leader_term, renew))
    }

    /// Returns a command to close each expired session. A session that the leader has not yet seen in this term
    /// counts as just renewed, because the previous leader may have just renewed it.
    fn due(&self, rows: &dyn Rows, leader_term: LeaderTerm) -> io::Result<Vec<Command>> {
        let open: Vec<u64> = OPEN.all(rows)?.iter().filter_map(|(session, _)| session.parse().ok()).collect();
        Ok(self.in_term(leader_term, |latest| {
            let is_recent = |at: &Instant| leader_term.now.saturating_duration_since(*at) < EXPIRY;
            *latest = open
                .iter()
                .map(|id| {
                    let renewed_at = latest.get(id).copied().unwrap_or(Some(leader_term.now));
                    (*id, renewed_at.filter(is_recent))
                })
                .collect();
            open.into_iter()
                .filter(|id| latest[id].is_none())
                .map(|session| Command::Close { session })
                .collect()
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::store::{ApplyContext, Command as _};

    #[test]
    fn a_session_expires_unrenewed_and_then_only_a_new_leader_can_save_it() {
        let sessions = SessionExpiry::default();
        let mut rows = BTreeMap::new();
        let start = Instant::now();
        let at = |term, ms| LeaderTerm {
            term,
            now: start + Duration::from_millis(ms),
            context: ApplyContext::default(),
        };
        let id = Command::Open { node: "n1".into() }
            .apply(&mut rows, ApplyContext { fence: 7, ..ApplyContext::default() })
            .unwrap();
        let is_due = |leader_term| !sessions.due(&rows, leader_term).unwrap().is_empty();

        assert!(!is_due(at(1, 0)) && sessions.renew(&rows, at(1, 2000), id).unwrap());
        assert!(!is_due(at(1, 4999)) && is_due(at(1, 5000)));
        assert!(!sessions.renew(&rows, at(1, 5001), id).unwrap(), "closing has been proposed");
        assert!(!is_due(at(2, 9000)) && !is_due(at(2, 11_999)) && is_due(at(2, 12_000)));

        Command::Close { session: id }.apply(&mut rows, ApplyContext::default()).unwrap();
        assert!(!sessions.renew(&rows, at(3, 13_000), id).unwrap());
    }
}
