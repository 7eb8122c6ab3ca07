//! Keeps the current [`Topology`], following gossip.

use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use tokio::sync::watch;

use super::report::Reporter;
use super::{Destination, Topology};
use crate::config::Name;
use crate::gossip::{AppHealth, Member, View};
use crate::peer::Links;

pub struct Directory {
    pub me: Name,
    pub(super) app: Option<Arc<Destination>>,
    links: Arc<Links>,
    current: ArcSwap<Topology>,
    /// Sent with each new topology: whether gossip had settled by then.
    changes: watch::Sender<bool>,
}

impl Directory {
    pub(super) fn new(me: Name, app: Option<Arc<Destination>>, links: Arc<Links>) -> Arc<Self> {
        Arc::new(Self { me, app, links, current: ArcSwap::default(), changes: watch::Sender::new(false) })
    }

    /// Takes no lock. Hold it only briefly.
    pub fn topology(&self) -> Guard<Arc<Topology>> {
        self.current.load()
    }

    /// Waits until the topology shows what the seeds had to say.
    pub async fn settled(&self) {
        self.changes().wait_for(|is_settled| *is_settled).await.expect("the sender is in `self`");
    }

    pub(super) fn changes(&self) -> watch::Receiver<bool> {
        self.changes.subscribe()
    }

    /// A large ring takes a while to build, so that happens on a thread of its own, and skips views
    /// that were overtaken meanwhile.
    pub(super) async fn follow(self: Arc<Self>, mut views: watch::Receiver<View>, reporter: Reporter) {
        loop {
            let View { members, is_settled } = views.borrow_and_update().clone();
            let (directory, old) = (self.clone(), self.current.load_full());
            let build = move || directory.topology().succeeded_by(members, |member| directory.reach(member));
            let Ok(new) = tokio::task::spawn_blocking(build).await.map(Arc::new) else { return };
            self.current.store(new.clone());
            old.failed_in(&new).for_each(|destination| destination.upstream.abandon());
            self.changes.send_replace(is_settled);
            reporter.report(&old, &new);
            if views.changed().await.is_err() {
                return;
            }
        }
    }

    fn reach(&self, member: &Member) -> Option<Arc<Destination>> {
        if member.name == self.me {
            return self.app.clone();
        }
        (member.profile.app != AppHealth::None).then(|| Destination::peer(member, &self.links))
    }
}
