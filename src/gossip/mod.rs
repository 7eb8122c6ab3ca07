//! Membership: who seems alive and ready. Gossip only ever suggests, and no safety promise rests on it.
//!
//! [`swim`] is the protocol, with no I/O. The driver gives it sockets and a clock, on a thread that
//! users' requests never share, so that load cannot make a healthy node look dead.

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
pub use packet::{Body, Damping, Packet, Rumor};
use tokio::sync::{mpsc, oneshot, watch};

use crate::config::Name;
pub use crate::peer::SEAL_OVERHEAD;
use crate::peer::{LinkError, Stream};

/// Neither node's membership changed.
#[derive(Debug, thiserror::Error)]
#[error("a live node at {holder} is already named `{name}`; start this one with another --name")]
pub struct NameTaken {
    name: Name,
    holder: SocketAddr,
}

/// What this node believes of the cluster.
#[derive(Clone, Debug, Default)]
pub struct View {
    /// Sorted by name, this node included.
    pub members: Vec<Arc<Member>>,
    /// Those to keep out of the ring for flapping.
    pub damped: Vec<Name>,
    /// The seeds have had their first chance to answer.
    pub is_settled: bool,
    /// Every seed has resolved, and every address of theirs has answered.
    pub have_seeds_answered: bool,
}

/// Shows each hung app as unhealthy, unless that would leave no member ready. Every node works this out from the
/// same records, so apps that hang together, as when their database does, are never all removed.
fn mark_hung_apps(members: &mut [Arc<Member>]) {
    let is_sound = |member: &Arc<Member>| {
        member.is_ready() && !member.profile.is_app_hung && !member.profile.is_stopping
    };
    if members.iter().any(is_sound) {
        for member in members.iter_mut().filter(|member| member.profile.is_app_hung) {
            Arc::make_mut(member).profile.app = AppHealth::Unhealthy;
        }
    }
}

impl View {
    /// Whether this node may be granted roles and keys. Like the ring, the last members standing serve
    /// even if they are damped.
    pub fn is_fit(&self, me: &Name) -> bool {
        let is_steady = |name| !self.damped.contains(name);
        let has_steady_member =
            self.members.iter().any(|member| member.is_ready() && is_steady(&member.name));
        self.me(me).is_ready() && !self.me(me).profile.is_draining() && (is_steady(me) || !has_steady_member)
    }

    /// The record of the node whose view this is.
    pub fn me(&self, name: &Name) -> &Member {
        &self.members
            [self.members.binary_search_by(|member| member.name.cmp(name)).expect("a node lists itself")]
    }
}

/// The rest of the node's handle on gossip.
#[derive(Clone)]
pub struct Membership {
    view: watch::Receiver<View>,
    changes: mpsc::UnboundedSender<driver::Change>,
    requests: mpsc::Sender<driver::Request>,
    doubts: mpsc::Sender<Name>,
}

impl Membership {
    pub fn view(&self) -> watch::Receiver<View> {
        self.view.clone()
    }

    /// Changes what this node says of itself.
    pub fn describe(&self, change: impl FnOnce(&mut Profile) + Send + 'static) {
        // It fails only once this node has left.
        let _ = self.changes.send(Box::new(change));
    }

    /// Drains or undrains a live member, and returns when the member has taken the order.
    pub async fn drain(&self, member: &Member, is_drained: bool) -> Result<(), LinkError> {
        let (reply_to, reply) = oneshot::channel();
        let _ = self
            .requests
            .send(driver::Request::Drain { member: member.contact(), is_drained, reply_to })
            .await;
        reply.await.unwrap_or_else(|_| Err(std::io::Error::other("this node has left the cluster").into()))
    }

    pub async fn undamp(&self, name: &Name) {
        let _ = self.requests.send(driver::Request::Input(swim::Input::Undamp(name.clone()))).await;
    }

    pub async fn forget(&self, name: &Name) {
        let _ = self.requests.send(driver::Request::Input(swim::Input::Forget(name.clone()))).await;
    }

    /// Has a member probed at once, because a link to it broke.
    pub fn doubt(&self, name: &Name) {
        // A full queue already holds doubts enough.
        let _ = self.doubts.try_send(name.clone());
    }

    /// Serves a link that another node opened for gossip.
    pub async fn answer(&self, link: Stream) -> std::io::Result<()> {
        calls::answer(link, &self.requests).await
    }

    /// Says goodbye, and returns when gossip has stopped.
    pub async fn leave(&self) {
        if self.requests.send(driver::Request::Leave).await.is_ok() {
            self.requests.closed().await;
        }
    }
}
