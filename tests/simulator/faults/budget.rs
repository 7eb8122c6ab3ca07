//! Keeps the replicas that have lost data, or have gone for good, to a minority. No store survives more.
//!
//! Damage may lie unnoticed in a spare that later becomes a voter. So a damaged replica counts wherever it is, until its
//! node has given it up and the store has all its voters without it.

use std::cell::RefCell;
use std::rc::Rc;

use crate::cluster::cluster;
use crate::host::Host;

thread_local! {
    static LOST: RefCell<Vec<(Rc<Host>, u64)>> = RefCell::default();
    /// Whether the store has ever had all its voters. A smaller store can spare no replica.
    static HAS_BEEN_WHOLE: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Returns whether the store can spare the host's replica, and if so counts that replica as lost.
pub fn spend(host: &Rc<Host>) -> bool {
    let voters = cluster().settled_voters();
    HAS_BEEN_WHOLE.set(HAS_BEEN_WHOLE.get() || voters.is_some());
    let Some(replica) = host.replica_id().filter(|_| HAS_BEEN_WHOLE.get()) else { return false };
    LOST.with_borrow_mut(|lost| {
        lost.retain(|(host, replica)| {
            let is_given_up = host.is_removed.get() || host.replica_id().is_some_and(|now| now != *replica);
            !(is_given_up
                && host_knows_store(host)
                && voters.as_ref().is_some_and(|voters| !voters.contains(replica)))
        });
        if lost.iter().any(|(_, other)| *other == replica) {
            return true;
        }
        let can_spare = lost.len() < cluster().plan.minority();
        lost.extend(can_spare.then(|| (host.clone(), replica)));
        can_spare
    })
}

/// Counts the host's replica as lost, whether or not the store can spare it.
pub fn overspend(host: &Rc<Host>) {
    LOST.with_borrow_mut(|lost| lost.extend(host.replica_id().map(|replica| (host.clone(), replica))));
}

/// Three wiped nodes that have not heard of the store would be right to found another.
fn host_knows_store(host: &Host) -> bool {
    host.is_removed.get() || host.session().is_some()
}
