//! The store's view of the cluster: the members that gossip knows of, the store's id, and links to other nodes.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use tokio::sync::watch;

use crate::config::Name;
use crate::gossip::{Membership, StoreProfile, View};
use crate::peer::{Links, Purpose, Stream};
use crate::runtime::timeout;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Peers {
    /// This node's name.
    pub me: Name,
    /// Publishes this node's part in the store to the other nodes.
    pub membership: Membership,
    /// Whether one of this node's threads is stuck.
    pub is_stuck: Arc<AtomicBool>,
    view: watch::Receiver<View>,
    links: Arc<Links>,
}

impl Peers {
    pub fn new(me: Name, membership: Membership, links: Arc<Links>) -> Self {
        Self { me, view: membership.view(), membership, is_stuck: Arc::default(), links }
    }

    pub fn view(&self) -> watch::Ref<'_, View> {
        self.view.borrow()
    }

    /// The id of the store, or 0 while this node knows of no store. A node that did not found the store learns the id
    /// from gossip.
    pub fn store_id(&self) -> u64 {
        self.view().me(&self.me).profile.store.id
    }

    pub async fn until_store_id(&self, is_wanted: impl Fn(u64) -> bool) {
        let _ = self.view.clone().wait_for(|view| is_wanted(view.me(&self.me).profile.store.id)).await;
    }

    /// The names of the live members whose store profile satisfies `predicate`.
    pub fn members_whose(&self, predicate: impl Fn(&StoreProfile) -> bool) -> Vec<String> {
        let view = self.view();
        let members =
            view.members.iter().filter(|member| member.state.is_live() && predicate(&member.profile.store));
        members.map(|member| member.name.to_string()).collect()
    }

    /// Opens a link to the store server of the member called `name`.
    pub async fn connect(&self, name: &str) -> io::Result<Stream> {
        let member = self.view().members.iter().find(|member| member.name.as_str() == name).cloned();
        let member = member.ok_or_else(|| io::Error::other(format!("{name} has not been seen")))?;
        timeout(CONNECT_TIMEOUT, self.links.open(member.profile.peer, Some(&member.name), Purpose::Store))
            .await?
            .map_err(io::Error::other)
    }
}
