//! Wires one node together, starts it and stops it.
//!
//! The main thread accepts connections, checks the app's health and handles signals. Worker threads, by default one
//! per core, serve requests. Gossip and the store each have a dedicated thread.

mod accept;
mod lifecycle;
mod monitor;
mod parts;
mod ports;
mod threads;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use accept::PeerPort;
use anyhow::{Context, Result, bail, ensure};
use parts::{Cluster, Dispatch};
use ports::Ports;
use prometheus_client::metrics::gauge::Gauge;
use serde::{Deserialize, Serialize};
use threads::Workers;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::api::{Api, ApiMemory, HEALTH_PATHS};
use crate::config::{Config, Flags, Name, Secret, Tokens};
use crate::events::Events;
use crate::gateway::{Gateway, HealthChecks};
use crate::gossip::{AppHealth, Driver, Member, Membership, NameTaken, Profile, StoreProfile};
use crate::members::Members;
use crate::peer::{Keys, Links};
use crate::process::{Interrupts, PANICS, spawn_forever};
use crate::proxy::{Descriptors, Server, load_certificate};
use crate::queue::{self, ConsumerContext};
use crate::release::Releaser;
use crate::role::{self, Roles};
use crate::roster::{self, Roster};
use crate::runtime::net::{TcpListener, UdpSocket};
use crate::runtime::{self, Handle, JoinHandle, select, timeout};
use crate::session::{self, Lease};
use crate::store::{self, DataDirectory, Machines, Store};
use crate::telemetry::Metrics;
use crate::{actor, idempotency, saga};

/// The longest time for which a starting node waits for its seeds before it accepts callers.
const JOIN_WAIT: Duration = Duration::from_secs(3);

/// The line that a node prints on standard output when it starts serving. The line shows the real numbers of ports
/// that were given as 0.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Announcement {
    pub name: Name,
    pub gateway: SocketAddr,
    pub api: SocketAddr,
    pub peer: SocketAddr,
}

pub struct Node {
    pub announcement: Announcement,
    /// The config at start-up. A reload does not change this field.
    config: Config,
    reload_failed: Gauge,
    pub cluster: Cluster,
    dispatch: Dispatch,
    releasers: [Arc<Releaser>; 2],
    /// Cancelled when the node begins to stop.
    stopping: CancellationToken,
    gateway: Arc<Gateway>,
    api: Arc<Api>,
}

/// Runs a node until it is told to stop.
pub async fn run(flags: Flags) -> Result<()> {
    let mut interrupts = Interrupts::new()?;
    let mut hangups = signal(SignalKind::hangup())?;
    let config = Config::load(&flags)?;
    let (secrets, tokens) = credentials(&config)?;
    let (node, mut gossip) = Node::start(&config, &secrets, tokens).await?;
    // Print on a blocking thread, because standard output may be a pipe that nobody reads.
    let line = serde_json::to_string(&node.announcement)?;
    runtime::spawn_blocking(|| crate::process::print(line));
    loop {
        select! {
            stopped = &mut gossip => return Ok(stopped.context("gossip stopped")??),
            _ = hangups.recv() => node.reload(&flags),
            () = interrupts.next() => break,
        }
    }
    info!("draining, and then stopping; signal again to exit at once");
    select! {
        () = node.stop() => Ok(()),
        () = interrupts.next() => bail!("stopped at once by a second signal"),
    }
}

impl Node {
    /// Starts a node, and returns once it serves. The second result is the task that runs gossip, which ends when the
    /// node has left the cluster or must exit.
    pub async fn start(
        config: &Config,
        secrets: &[Secret],
        tokens: Tokens,
    ) -> Result<(Self, JoinHandle<Result<(), NameTaken>>)> {
        let name = config.name.clone().map_or_else(host_name, Ok)?;
        let descriptors = divide_descriptors(config)?;
        let ports = Ports::bind(config)?;
        let announcement = Announcement {
            name: name.clone(),
            gateway: ports.gateway.local_addr()?,
            api: ports.api.local_addr()?,
            peer: ports.peer.local_addr()?,
        };
        let directory = (!config.no_store)
            .then(|| DataDirectory::open(&config.data_dir, &config.cluster, &name))
            .transpose()?;
        let instance = runtime::random();
        let mut me = Member::new(name.clone(), instance, profile(config, &announcement)?);
        me.profile.store = StoreProfile {
            id: directory.as_ref().map_or(0, DataDirectory::known_store),
            expect: config.expect.unwrap_or(0),
            ..StoreProfile::default()
        };
        me.profile.is_retired = directory.as_ref().is_some_and(DataDirectory::is_retired);
        me.profile.is_drained = me.profile.is_retired;
        info!(%name, cluster = %config.cluster, peer = %me.profile.peer, "starting Ringway {}", crate::VERSION);

        let metrics = Metrics::default();
        let events = Events::default();
        let keys = Keys::new(&config.cluster, secrets);
        let links = Arc::new(Links::new(&config.cluster, &name, &keys)?);
        let (driver, membership) = Driver::new(me, config, keys, links.clone(), &metrics);
        let store = Store::start(
            &name,
            config,
            directory,
            machines(),
            membership.clone(),
            links.clone(),
            threads::start("store")?,
        );
        let is_stuck = store.stuck_flag();
        let lease = Lease::start(name.clone(), store.clone(), is_stuck.clone());
        let roles =
            Roles::start(&name, config, store.clone(), lease.clone(), membership.view(), events.clone());
        roles.register(&metrics);
        let cluster = Cluster {
            me: name.clone(),
            membership: membership.clone(),
            links: links.clone(),
            roster: Roster::start(&store),
            store: store.clone(),
            lease: lease.clone(),
            roles: roles.clone(),
        };
        let dispatch =
            Dispatch::start(config, &cluster, descriptors.for_requests.clone(), &events, &metrics)?;
        let stopping = CancellationToken::new();
        let checks = HealthChecks {
            directory: dispatch.directory.clone(),
            plan: dispatch.plan.clone(),
            roles: roles.clone(),
            is_stuck: is_stuck.clone(),
            stopping: stopping.clone(),
        };
        let gateway = Gateway::new(
            config,
            dispatch.dispatcher.clone(),
            dispatch.peer_requests.clone(),
            checks,
            membership.clone(),
            &descriptors,
            &metrics,
        )?;
        let workers = Workers::start(config.workers)?;
        let main_thread = Handle::current();
        let gossip_thread = threads::start("gossip")?;
        spawn_forever(&main_thread, "announcing notices", store.clone().announce_notices(events.clone()));
        let releasers = parts::start_releasers(config, &cluster, &dispatch, &workers.handles()[0], &metrics);
        let consumers = Arc::new(ConsumerContext {
            me: name.clone(),
            instance,
            store: store.clone(),
            lease: lease.clone(),
            roster: cluster.roster.clone(),
            roles: roles.clone(),
            calls: dispatch.own_calls.clone(),
        });
        main_thread.spawn(queue::index_old_queues(store.clone()));
        let following_queues =
            queue::follow_catalog(consumers, dispatch.directory.clone(), events.clone(), workers.handles());
        spawn_forever(&main_thread, "following the queues", following_queues);
        let sagas = saga::Runner::start(
            config.sagas,
            store.clone(),
            lease.clone(),
            dispatch.own_calls.clone(),
            stopping.clone(),
        );
        let peer_port = PeerPort::new(
            links,
            membership.clone(),
            store.clone(),
            gateway.clone(),
            workers.clone(),
            &metrics,
        );
        let others =
            [("main", main_thread), ("store", store.thread.clone()), ("gossip", gossip_thread.clone())];
        let threads = workers.named().chain(others.map(|(name, thread)| (name.into(), thread)));
        watch_threads(threads.collect(), is_stuck, membership.clone(), &metrics)?;
        let reload_failed =
            metrics.register("config_reload_failed", "1 if the last reload was refused", Gauge::default());
        let server = Server::for_api(config.limits, &descriptors, &metrics).with_health_paths(HEALTH_PATHS);
        let dropped_calls =
            metrics.register("calls_dropped", "Calls that an output gate dropped", Default::default());
        let api = Arc::new(Api {
            dropped_calls,
            memory: ApiMemory::new(&dispatch.body_memory),
            server,
            cluster: config.cluster.clone(),
            tokens: Arc::new(tokens).into(),
            certificate: config.api_tls.as_ref().map(load_certificate).transpose()?.into(),
            logs_access: config.access_log,
            members: Members { store: store.clone(), membership, directory: dispatch.directory.clone() },
            store,
            lease,
            roles,
            directory: dispatch.directory.clone(),
            plan: dispatch.plan.clone(),
            breakers: dispatch.breakers.clone(),
            states: dispatch.states.clone(),
            dispatcher: dispatch.dispatcher.clone(),
            own_calls: dispatch.own_calls.clone(),
            sagas,
            events,
            metrics,
        });
        let node = Self {
            announcement,
            config: config.clone(),
            reload_failed,
            cluster,
            dispatch,
            releasers,
            stopping,
            gateway,
            api,
        };

        let (peer, datagrams) = {
            let _on_that_thread = gossip_thread.enter();
            (TcpListener::from_std(ports.peer)?, UdpSocket::from_std(ports.gossip)?)
        };
        spawn_forever(&gossip_thread, "accepting peer links", peer_port.run(peer, descriptors.pending_links));
        let mut gossip = gossip_thread.spawn(driver.run(datagrams));
        // Wait for the seeds before serving. Until they answer, this node sees itself as the owner of every key.
        select! {
            stopped = &mut gossip => stopped.context("gossip stopped")??,
            _ = timeout(JOIN_WAIT, node.dispatch.directory.settled()) => {}
        }

        runtime::spawn(accept::callers(
            TcpListener::from_std(ports.gateway)?,
            node.gateway.clone(),
            workers.clone(),
        ));
        runtime::spawn(accept::api_callers(TcpListener::from_std(ports.api)?, node.api.clone(), workers));
        info!(gateway = %node.announcement.gateway, api = %node.announcement.api, "serving");
        Ok((node, gossip))
    }
}

/// Starts the monitor for stuck threads, and registers the metrics for panics and tasks.
fn watch_threads(
    threads: Vec<(String, Handle)>,
    is_stuck: Arc<AtomicBool>,
    membership: Membership,
    metrics: &Metrics,
) -> Result<()> {
    monitor::start(threads.clone(), is_stuck, membership)?;
    metrics.register(
        "panics",
        "Panics that the node survived, because they ended only one request or revealed a damaged file",
        PANICS.clone(),
    );
    metrics.register_reader("tasks", "Tasks that have begun and not ended", move || {
        let tasks = threads.iter().map(|(_, thread)| thread.metrics().num_alive_tasks() as i64).sum();
        vec![(Vec::new(), tasks)]
    });
    Ok(())
}

/// Builds the registry of all the state machines that the store replicates.
pub fn machines() -> Machines {
    let mut machines = Machines::default();
    let features = [
        store::register,
        session::register,
        crate::members::register,
        role::register,
        roster::register,
        idempotency::register,
        queue::register,
        actor::register,
        saga::register,
    ];
    features.iter().for_each(|register| register(&mut machines));
    machines
}

/// Reads the cluster's secrets and the API's tokens. Fails if the peer port or the API port would listen beyond
/// loopback without its credential.
fn credentials(config: &Config) -> Result<(Vec<Secret>, Tokens)> {
    let secrets = Secret::read_cluster_secrets()?;
    let tokens = Tokens::read()?;
    for (address, credentials, variable) in [
        (config.peer_listen, &secrets, "RINGWAY_SECRET"),
        (config.api_listen, &tokens.full, "RINGWAY_API_TOKEN"),
    ] {
        ensure!(
            !credentials.is_empty() || ports::is_loopback(address),
            "refusing to open {address} to other hosts without {variable}; \
             set it or {variable}_FILE, for example to the output of `openssl rand -hex 32`"
        );
    }
    Ok((secrets, tokens))
}

pub fn host_name() -> Result<Name> {
    let name = nix::unistd::gethostname()?.to_string_lossy().parse();
    name.map_err(anyhow::Error::msg).context("the host name is not a valid name for a node; set --name")
}

/// Builds this node's first gossip profile. An app counts as unhealthy until it passes a health check.
fn profile(config: &Config, bound: &Announcement) -> Result<Profile> {
    let peer = ports::advertised(config.advertise.as_ref(), bound.peer)?;
    let reachable = |bound: SocketAddr| {
        if bound.ip().is_unspecified() { SocketAddr::new(peer.ip(), bound.port()) } else { bound }
    };
    let app = if config.app.url.is_some() { AppHealth::Unhealthy } else { AppHealth::None };
    Ok(Profile::new(peer, reachable(bound.gateway), reachable(bound.api), config.weight, app))
}

/// Raises the soft limit on open files to the hard limit, and divides the descriptors among their uses. The soft
/// limit is usually far below `limits.connections`.
fn divide_descriptors(config: &Config) -> Result<Descriptors> {
    let open_files =
        runtime::process::raise_open_files_limit().context("cannot read the limit on open files")?;
    let descriptors = Descriptors::divide(open_files, &config.limits);
    if descriptors.gateway < config.limits.connections as usize {
        tracing::warn!(
            "with a limit of {open_files} open files, connections are limited to {} on the gateway and {} on the API; raise the hard limit for more",
            descriptors.gateway,
            descriptors.api
        );
    }
    Ok(descriptors)
}
