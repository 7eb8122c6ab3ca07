//! Keeps the current [`Topology`], following gossip.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use tokio::sync::watch;
use tokio::time::timeout;

use super::report::Reporter;
use crate::config::Name;
use crate::dispatch::{Destination, DestinationFactory, Topology};
use crate::gossip::{AppHealth, Member, View};
use crate::peer::Links;
use crate::ring::Position;

/// A member that took a stream because its owner was unreachable has this long to inherit the key.
const STAND_IN_TIME: Duration = Duration::from_secs(10);

pub struct Directory {
    pub me: Name,
    pub app: Option<Arc<Destination>>,
    factory: DestinationFactory,
    links: Arc<Links>,
    current: ArcSwap<Topology>,
    /// Sent with each new topology: whether gossip had settled by then.
    changes: watch::Sender<bool>,
}

impl Directory {
    pub fn new(
        me: Name,
        app: Option<Arc<Destination>>,
        factory: DestinationFactory,
        links: Arc<Links>,
    ) -> Arc<Self> {
        Arc::new(Self {
            me,
            app,
            factory,
            links,
            current: ArcSwap::default(),
            changes: watch::Sender::new(false),
        })
    }

    /// Takes no lock. Hold it only briefly.
    pub fn topology(&self) -> Guard<Arc<Topology>> {
        self.current.load()
    }

    /// Waits until the topology shows what the seeds had to say.
    pub async fn settled(&self) {
        self.changes.subscribe().wait_for(|is_settled| *is_settled).await.expect("the sender is in `self`");
    }

    /// Waits until the topology is as `condition` wants it.
    pub async fn until(&self, condition: impl Fn(&Topology) -> bool) {
        self.changes
            .subscribe()
            .wait_for(|_| condition(&self.topology()))
            .await
            .expect("the sender is in `self`");
    }

    /// Completes when a stream for `key` no longer belongs with `holder`.
    pub fn moved_from(
        self: &Arc<Self>,
        holder: &Name,
        key: Option<Position>,
    ) -> impl Future<Output = ()> + use<> {
        let (directory, holder) = (self.clone(), holder.clone());
        let is_elsewhere = move |topology: &Topology| {
            key.and_then(|key| topology.ring.owners(key).next()).is_some_and(|owner| *owner != holder)
        };
        let is_standing_in = is_elsewhere(&self.topology());
        async move {
            if is_standing_in {
                let _ = timeout(STAND_IN_TIME, directory.until(|topology| !is_elsewhere(topology))).await;
            }
            directory.until(is_elsewhere).await;
        }
    }

    /// A large ring takes a while to build, so that happens on a thread of its own, and skips views
    /// that were overtaken meanwhile.
    pub async fn follow(self: Arc<Self>, mut views: watch::Receiver<View>, reporter: Reporter) {
        loop {
            let view = views.borrow_and_update().clone();
            let is_settled = view.is_settled;
            let (directory, old) = (self.clone(), self.current.load_full());
            let build = move || directory.topology().succeeded_by(view, |member| directory.reach(member));
            let began = std::time::Instant::now();
            let Ok(new) = tokio::task::spawn_blocking(build).await.map(Arc::new) else { return };
            self.current.store(new.clone());
            if new.ring.members() != old.ring.members() {
                reporter.build_time.set(began.elapsed().as_secs_f64());
            }
            old.failed_in(&new).for_each(|destination| destination.upstream.abandon());
            old.sickened_in(&new).for_each(|destination| destination.upstream.give_up_on_repeatable());
            self.changes.send_replace(is_settled);
            reporter.report(&self.me, &old, &new);
            if views.changed().await.is_err() {
                // Gossip has stopped, and the process is about to.
                return std::future::pending().await;
            }
        }
    }

    fn reach(&self, member: &Member) -> Option<Arc<Destination>> {
        if member.name == self.me {
            return self.app.clone();
        }
        (member.profile.app != AppHealth::None).then(|| self.factory.peer(member, &self.links))
    }
}
