//! Membership: which nodes seem alive and ready. The member list is only a hint, and no safety promise depends on
//! it.
//!
//! [`swim`] is the protocol, and does no I/O. The driver gives the protocol its sockets and clock. The driver runs
//! on a thread that carries no user requests, so that load cannot make a healthy node look dead.

mod calls;
mod driver;
mod member;
mod packet;
mod seeds;
pub mod swim;
mod wire;

use std::net::SocketAddr;
use std::sync::Arc;

pub use driver::Driver;
pub use member::{AppHealth, Contact, Member, Profile, State, StoreProfile};
pub use packet::{Body, Damping, Packet, Update};
use tokio::sync::{mpsc, oneshot, watch};

use crate::config::Name;
pub use crate::peer::SEAL_OVERHEAD;
use crate::peer::{LinkError, Stream};

/// An older live process has this node's name, so this node must exit. The older process keeps its place in the
/// cluster.
#[derive(Debug, thiserror::Error)]
#[error("a live node at {holder} is already named `{name}`; start this one with another --name")]
pub struct NameTaken {
    name: Name,
    holder: SocketAddr,
}

/// A snapshot of the membership, as this node sees it.
#[derive(Clone, Debug, Default)]
pub struct View {
    /// The listed members, including this node, sorted by name.
    pub members: Vec<Arc<Member>>,
    /// The members that are kept out of the ring because they flap.
    pub damped: Vec<Name>,
    /// How often this node has had to refute that it was suspect or faulty.
    pub refutations: u64,
    /// This node has joined, or its first calls to the seeds have ended. Once true, the flag stays true.
    pub is_settled: bool,
    /// Every seed has resolved, and all the seeds' addresses have answered. Only a node that may found the store
    /// sets the flag. Once true, the flag stays true.
    pub have_seeds_answered: bool,
}

/// Marks each hung app as unhealthy, unless that would leave no member ready.
///
/// Every node computes the marks from the same records. So when all apps hang together, as when their database
/// hangs, they all stay in the ring.
fn mark_hung_apps(members: &mut [Arc<Member>]) {
    let can_serve = |member: &Arc<Member>| {
        member.is_ready() && !member.profile.is_app_hung && !member.profile.is_stopping
    };
    if members.iter().any(can_serve) {
        for member in members.iter_mut().filter(|member| member.profile.is_app_hung) {
            Arc::make_mut(member).profile.app = AppHealth::Unhealthy;
        }
    }
}

impl View {
    /// Whether this node may be granted roles and keys. The node must be ready, and neither draining nor damped. As
    /// in the ring, damping is ignored when every ready member is damped.
    pub fn is_fit(&self, me: &Name) -> bool {
        let is_steady = |name| !self.damped.contains(name);
        let has_steady_member =
            self.members.iter().any(|member| member.is_ready() && is_steady(&member.name));
        self.me(me).is_ready() && !self.me(me).profile.is_draining() && (is_steady(me) || !has_steady_member)
    }

    /// This node's own record. Panics if `name` is not listed.
    pub fn me(&self, name: &Name) -> &Member {
        &self.members
            [self.members.binary_search_by(|member| member.name.cmp(name)).expect("a node lists itself")]
    }
}

/// The handle through which the rest of the node uses gossip.
#[derive(Clone)]
pub struct Membership {
    view: watch::Receiver<View>,
    changes: mpsc::UnboundedSender<driver::ProfileChange>,
    requests: mpsc::Sender<driver::Request>,
    probe_requests: mpsc::Sender<Name>,
}

impl Membership {
    pub fn view(&self) -> watch::Receiver<View> {
        self.view.clone()
    }

    /// Edits this node's profile. Gossip then spreads the change.
    pub fn update_profile(&self, change: impl FnOnce(&mut Profile) + Send + 'static) {
        // Sending fails only after this node has left.
        let _ = self.changes.send(Box::new(change));
    }

    /// Drains or undrains a live member. Returns once that member has applied the change.
    pub async fn drain(&self, member: &Member, is_drained: bool) -> Result<(), LinkError> {
        let (reply_to, reply) = oneshot::channel();
        let _ = self
            .requests
            .send(driver::Request::Drain { member: member.contact(), is_drained, reply_to })
            .await;
        reply.await.unwrap_or_else(|_| Err(std::io::Error::other("this node has left the cluster").into()))
    }

    /// Lets a damped member back into the ring, on every node.
    pub async fn undamp(&self, name: &Name) {
        let _ = self.requests.send(driver::Request::Input(swim::Input::Undamp(name.clone()))).await;
    }

    /// Removes a dead member from the list, on every node.
    pub async fn forget(&self, name: &Name) {
        let _ = self.requests.send(driver::Request::Input(swim::Input::Forget(name.clone()))).await;
    }

    /// Requests an immediate probe of a member, because a link to that member broke.
    pub fn probe_now(&self, name: &Name) {
        // If the queue is full, the member is left to the periodic probes.
        let _ = self.probe_requests.try_send(name.clone());
    }

    /// Serves a link that another node opened for gossip.
    pub async fn answer(&self, link: Stream) -> std::io::Result<()> {
        calls::answer(link, &self.requests).await
    }

    /// Announces that this node is leaving, and returns once gossip has stopped.
    pub async fn leave(&self) {
        if self.requests.send(driver::Request::Leave).await.is_ok() {
            self.requests.closed().await;
        }
    }
}
