//! Keeps the current [`Topology`], following gossip.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::timeout;

use super::report::Reporter;
use super::topology::Topology;
use super::{Destination, DestinationFactory};
use crate::config::{self, Name};
use crate::gossip::{AppHealth, Member, View};
use crate::peer::Links;
use crate::process::spawn_forever;
use crate::proxy::Upstream;
use crate::ring::Position;
use crate::telemetry::Metrics;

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
    /// Starts to follow the membership.
    pub fn start(
        me: &Name,
        app: &config::App,
        factory: DestinationFactory,
        links: Arc<Links>,
        views: watch::Receiver<View>,
        metrics: &Metrics,
    ) -> Arc<Self> {
        let reporter = Reporter::new(factory.events.clone(), metrics);
        let directory = Arc::new(Self {
            me: me.clone(),
            app: factory.app(me, app),
            factory,
            links,
            current: ArcSwap::default(),
            changes: watch::Sender::new(false),
        });
        spawn_forever(&Handle::current(), "following the members", directory.clone().follow(views, reporter));
        directory
    }

    /// The connections to this node's own app, if it has one.
    pub fn app_upstream(&self) -> Option<&Arc<Upstream>> {
        self.app.as_ref().map(|app| &app.upstream)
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
    async fn follow(self: Arc<Self>, mut views: watch::Receiver<View>, reporter: Reporter) {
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
