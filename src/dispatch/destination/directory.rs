//! Keeps the current [`Topology`], and rebuilds it whenever gossip's view changes.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use tokio::sync::watch;

use super::epochs::Epochs;
use super::report::Reporter;
use super::topology::Topology;
use super::{Destination, DestinationFactory};
use crate::config::{self, Name};
use crate::gossip::{AppHealth, Member, View};
use crate::mailbox::ActiveKeys;
use crate::peer::Links;
use crate::process::spawn_forever;
use crate::proxy::Upstream;
use crate::ring::Position;
use crate::runtime::{self, Handle, timeout};
use crate::telemetry::Metrics;

/// How long a stand-in may serve a stream before it must own the key. Otherwise the stream is cut.
const STAND_IN_TIME: Duration = Duration::from_secs(10);

pub struct Directory {
    pub me: Name,
    pub app: Option<Arc<Destination>>,
    pub epochs: Epochs,
    /// The active keys of sticky routes.
    pub sticky_keys: Arc<ActiveKeys>,
    factory: DestinationFactory,
    links: Arc<Links>,
    current: ArcSwap<Topology>,
    /// A signal for each new topology. Its value is whether gossip had settled when the topology was built.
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
            epochs: Epochs::default(),
            sticky_keys: ActiveKeys::new(factory.limits.active_keys),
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

    /// Returns the current topology without taking a lock. Hold the guard only briefly.
    pub fn topology(&self) -> Guard<Arc<Topology>> {
        self.current.load()
    }

    /// Waits until the topology includes what gossip learned from the seeds.
    pub async fn settled(&self) {
        self.changes.subscribe().wait_for(|is_settled| *is_settled).await.expect("the sender is in `self`");
    }

    /// Waits until the topology satisfies `condition`.
    pub async fn until(&self, condition: impl Fn(&Topology) -> bool) {
        self.changes
            .subscribe()
            .wait_for(|_| condition(&self.topology()))
            .await
            .expect("the sender is in `self`");
    }

    /// Completes when `key` is owned by a member other than `holder`, so that a stream for the key should be cut. A
    /// `holder` that is a stand-in first gets [`STAND_IN_TIME`] to become the owner.
    pub fn moved_from(
        self: &Arc<Self>,
        holder: &Name,
        key: Option<Position>,
    ) -> impl Future<Output = ()> + use<> {
        let directory = self.clone();
        let holder = holder.clone();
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

    /// Builds a topology for each new view. A large ring is slow to build, so that work runs on a blocking thread.
    /// Of the views that arrive meanwhile, only the latest is used.
    async fn follow(self: Arc<Self>, mut views: watch::Receiver<View>, reporter: Reporter) {
        loop {
            let view = views.borrow_and_update().clone();
            let is_settled = view.is_settled;
            let directory = self.clone();
            let old = self.current.load_full();
            let build = move || {
                directory
                    .topology()
                    .succeeded_by(view, directory.epochs.next(), |member| directory.reach(member))
            };
            let began = runtime::Instant::now();
            let Ok(new) = runtime::spawn_blocking(build).await.map(Arc::new) else { return };
            self.current.store(new.clone());
            if new.ring.members() != old.ring.members() {
                reporter.build_time.set(began.elapsed().as_secs_f64());
                self.sticky_keys.mark_moved(|key, _| new.ring.owners(key).next() != Some(&self.me));
            }
            old.failed_in(&new).for_each(|destination| destination.upstream.abandon());
            old.unhealthy_in(&new).for_each(|destination| destination.upstream.give_up_on_repeatable());
            self.changes.send_replace(is_settled);
            reporter.report(&self.me, &old, &new);
            if views.changed().await.is_err() {
                // Gossip has stopped, so the process is about to exit.
                return std::future::pending().await;
            }
        }
    }

    /// Returns a destination for a member, or `None` if the member has no app.
    fn reach(&self, member: &Member) -> Option<Arc<Destination>> {
        if member.name == self.me {
            return self.app.clone();
        }
        (member.profile.app != AppHealth::None).then(|| self.factory.peer(member, &self.links))
    }
}
