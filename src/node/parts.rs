//! Builds the parts of a node that callers' requests, queues and sagas share. Each part gets only the dependencies
//! that it uses.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Result;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::actor::States;
use crate::config::{Config, Name};
use crate::dispatch::{
    Actors, AppErrors, Breakers, CurrentPlan, DestinationFactory, Directory, Dispatcher, Holders, Leaders,
    OwnCalls, PeerRequests, Sender, TurnContext,
};
use crate::events::Events;
use crate::gossip::{AppHealth, Membership};
use crate::idempotency::IdempotencyKeys;
use crate::mailbox::{ActiveKeys, ConcurrentRequests, Mailboxes, RosterOwnership};
use crate::peer::Links;
use crate::process::spawn_forever;
use crate::proxy::{watch_for_hang, watch_health};
use crate::release::Releaser;
use crate::resilience::BodyMemory;
use crate::role::Roles;
use crate::roster::{KeyAssignment, Roster};
use crate::runtime::Handle;
use crate::session::Lease;
use crate::store::Store;
use crate::telemetry::{Counters, Metrics, Throttle};

/// This node's handles on the rest of the cluster.
pub struct Cluster {
    pub me: Name,
    pub membership: Membership,
    pub links: Arc<Links>,
    pub store: Store,
    pub lease: Lease,
    pub roles: Arc<Roles>,
    pub roster: Arc<Roster>,
}

/// Everything that sends requests to apps and services.
pub struct Dispatch {
    pub directory: Arc<Directory>,
    pub plan: Arc<CurrentPlan>,
    pub breakers: Breakers,
    pub body_memory: Arc<BodyMemory>,
    pub dispatcher: Arc<Dispatcher>,
    pub peer_requests: Arc<PeerRequests>,
    pub own_calls: Arc<OwnCalls>,
    pub states: States,
    /// Cancelling this token closes every WebSocket and event stream, so that their clients reconnect elsewhere.
    pub stop_streams: CancellationToken,
}

impl Dispatch {
    /// `descriptors` limits the connections to apps, peers and services together.
    pub fn start(
        config: &Config,
        cluster: &Cluster,
        descriptors: Arc<Semaphore>,
        events: &Events,
        metrics: &Metrics,
    ) -> Result<Self> {
        let Cluster { me, membership, links, store, lease, roles, roster } = cluster;
        let replay_size = config.limits.replay_size;
        let stop_streams = CancellationToken::new();

        let factory = DestinationFactory::new(config, events.clone(), descriptors);
        let plan = CurrentPlan::new(config, factory.clone(), membership.clone())?;
        let directory = Directory::start(me, &config.app, factory, links.clone(), membership.view(), metrics);
        let body_memory = BodyMemory::new(config.limits.body_memory);
        let ownership = RosterOwnership { roster: roster.clone(), lease: lease.clone() };
        let states = States::start(store.clone(), ownership.clone(), directory.clone());
        let turns = TurnContext {
            roster: roster.clone(),
            transactions: Arc::new(states.clone()),
            reply_memory: body_memory.account(&Arc::default()),
        };
        let (mailboxes, concurrent_requests) = start_mailboxes(config, cluster, ownership, metrics);
        let holders = Arc::new(Holders {
            directory: directory.clone(),
            leaders: Leaders::new(directory.clone(), roles.clone(), replay_size, events.clone(), metrics),
            actors: Actors::new(
                config,
                directory.clone(),
                turns,
                mailboxes,
                concurrent_requests,
                plan.clone(),
            ),
            store: store.clone(),
            lease: lease.clone(),
            max_wait: config.store.leader_wait,
        });
        let sender = Sender::new(
            config,
            directory.clone(),
            membership.clone(),
            holders.clone(),
            stop_streams.clone(),
            metrics,
        );

        let measured = body_memory.clone();
        metrics.register_reader("body_memory_bytes", "What bodies take of `limits.body_memory`", move || {
            vec![(Vec::new(), measured.used() as i64)]
        });
        let app_errors = Arc::new(AppErrors::new(membership.clone()));
        watch_app(config, &directory, membership, app_errors.clone());

        let idempotency_keys = IdempotencyKeys::new(store.clone(), lease.clone());
        Ok(Self {
            dispatcher: Dispatcher::new(
                plan.clone(),
                sender.clone(),
                idempotency_keys,
                body_memory.clone(),
                replay_size,
            ),
            peer_requests: Arc::new(PeerRequests {
                plan: plan.clone(),
                directory: directory.clone(),
                holders: holders.clone(),
                body_memory: body_memory.clone(),
                limits: config.limits,
                stop_streams: stop_streams.clone(),
            }),
            own_calls: Arc::new(OwnCalls {
                plan: plan.clone(),
                directory: directory.clone(),
                sender,
                holders,
                app_errors,
            }),
            breakers: Breakers::start(directory.clone(), plan.clone(), metrics),
            directory,
            plan,
            body_memory,
            states,
            stop_streams,
        })
    }
}

/// Starts releasing the active keys of actors and those of sticky routes, on `thread`.
pub fn start_releasers(
    config: &Config,
    cluster: &Cluster,
    Dispatch { own_calls: calls, states, .. }: &Dispatch,
    thread: &Handle,
    metrics: &Metrics,
) -> [Arc<Releaser>; 2] {
    let tables = [(calls.holders.actors.active.clone(), true), (calls.directory.sticky_keys.clone(), false)];
    let counted = tables.clone();
    metrics.register_reader(
        "active_keys",
        "Keys that the app must be told about before it loses them",
        move || vec![(Vec::new(), counted.iter().map(|(keys, _)| keys.count() as i64).sum())],
    );
    let outcomes = metrics.register(
        "keys_released",
        "Keys that the app was told to release, by outcome",
        Counters::default(),
    );
    tables.map(|(keys, is_for_actors)| {
        let releaser = Releaser {
            keys,
            is_for_actors,
            calls: calls.clone(),
            store: cluster.store.clone(),
            states: states.clone(),
            roster: cluster.roster.clone(),
            timeout: config.store.leader_wait * 4 / 5,
            outcomes: outcomes.clone(),
            warning: Throttle::default(),
            large_reply: Default::default(),
        };
        releaser.start(thread)
    })
}

fn start_mailboxes(
    config: &Config,
    cluster: &Cluster,
    ownership: RosterOwnership,
    metrics: &Metrics,
) -> (Arc<Mailboxes>, Arc<ConcurrentRequests>) {
    let active = ActiveKeys::new(config.limits.active_keys);
    let mailboxes = Mailboxes::new(config.actors.mailbox_size, ownership.clone(), active.clone());
    let concurrent = ConcurrentRequests::new(ownership, active.clone());
    let stopping = concurrent.clone().keep_stopping(cluster.lease.clone());
    spawn_forever(&Handle::current(), "stopping the requests of keys that have moved", stopping);
    // A node with no app owns no keys, so it has nothing to report.
    if config.app.url.is_some() {
        let me = cluster.me.clone();
        let roster = cluster.roster.clone();
        let lease = cluster.lease.clone();
        let view = cluster.membership.view();
        let mailboxes = mailboxes.clone();
        let concurrent = concurrent.clone();
        let busy = active.clone();
        let running = move || [mailboxes.running(), concurrent.running(), busy.moved_in_use()].concat();
        let unreleased = move |assignment: &KeyAssignment| {
            let releasing =
                active.follow_roster(assignment.fence(), |key, fence| assignment.has_moved(key, fence));
            (releasing, active.not_released.load(SeqCst))
        };
        let reporting = async move { roster.keep_reporting(&me, &lease, view, running, unreleased).await };
        spawn_forever(&cluster.store.thread, "reporting to the roster", reporting);
    }
    let roster = cluster.roster.clone();
    metrics.register_reader("actor_owners", "Members that own the keys of actors and queues", move || {
        vec![(Vec::new(), roster.assignment().owner_count() as i64)]
    });
    let counted = mailboxes.clone();
    metrics.register_reader("mailboxes", "Actors with a turn running or waiting", move || {
        vec![(Vec::new(), counted.count() as i64)]
    });
    (mailboxes, concurrent)
}

/// Starts the tasks that check the local app's health and report the results through gossip.
fn watch_app(config: &Config, directory: &Directory, membership: &Membership, app_errors: Arc<AppErrors>) {
    let Some(app) = directory.app_upstream() else { return };
    let settings = &config.app;
    let has_health_path = settings.health_path.is_some();
    let gossip = membership.clone();
    let checking = watch_health(app.clone(), settings.clone(), move |error| {
        let health = if error.is_none() { AppHealth::Healthy } else { AppHealth::Unhealthy };
        app_errors.note_health(error, has_health_path);
        gossip.update_profile(move |me| me.app = health);
    });
    spawn_forever(&Handle::current(), "checking the app's health", checking);
    if let Some(hung_after) = settings.hung_after.filter(|_| !has_health_path) {
        let gossip = membership.clone();
        let report = move |is_hung| gossip.update_profile(move |me| me.is_app_hung = is_hung);
        let watching = watch_for_hang(app.clone(), settings.clone(), hung_after, report);
        spawn_forever(&Handle::current(), "watching for a hung app", watching);
    }
}
