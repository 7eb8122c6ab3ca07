//! Wires one node together, starts it and stops it.
//!
//! The main thread accepts connections, checks the app and handles signals. Workers, one per core,
//! carry requests. Gossip and the store each have a thread to themselves.

mod accept;
mod lifecycle;
mod ports;
mod threads;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use accept::PeerPort;
use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use ports::Ports;
use prometheus_client::metrics::gauge::Gauge;
use serde::{Deserialize, Serialize};
use threads::Workers;
use tokio::net::{TcpListener, UdpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::info;

use crate::api::Api;
use crate::config::{Config, Flags, Name, Secret, Tokens};
use crate::dispatch::{Dispatcher, Footing};
use crate::events::Events;
use crate::gateway::Gateway;
use crate::gossip::{AppHealth, Driver, Member, NameTaken, Profile, StoreProfile};
use crate::lease::{self, Lease};
use crate::peer::{Keys, Links};
use crate::process::Interrupts;
use crate::proxy::{Server, load_certificate, watch_health};
use crate::role::{self, Roles};
use crate::store::{DataDirectory, Machines, Store};
use crate::telemetry::Metrics;
use crate::{actor, idempotency, queue, roster, saga};

/// The longest that the first connections wait for the seeds to answer.
const JOIN_WAIT: Duration = Duration::from_secs(3);

/// The one line that a node prints on standard output, once it serves. It reveals ports given as 0.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Announcement {
    pub name: Name,
    pub gateway: SocketAddr,
    pub api: SocketAddr,
    pub peer: SocketAddr,
}

struct Node {
    /// As it was at the start.
    config: Config,
    reload_failed: Gauge,
    gateway: Arc<Gateway>,
    api: Arc<Api>,
}

/// Runs a node until it is told to stop.
pub async fn run(flags: Flags) -> Result<()> {
    let mut interrupts = Interrupts::new()?;
    let mut hangups = signal(SignalKind::hangup())?;
    let (node, mut gossip) = Node::start(&Config::load(&flags)?).await?;
    loop {
        tokio::select! {
            stopped = &mut gossip => return Ok(stopped.context("gossip stopped")??),
            _ = hangups.recv() => node.reload(&flags),
            () = interrupts.next() => break,
        }
    }
    info!("draining, and then stopping; signal again to exit at once");
    tokio::select! {
        () = node.stop() => Ok(()),
        () = interrupts.next() => bail!("stopped at once by a second signal"),
    }
}

impl Node {
    async fn start(config: &Config) -> Result<(Self, JoinHandle<Result<(), NameTaken>>)> {
        let (secrets, tokens) = credentials(config)?;
        let name = config.name.clone().map_or_else(host_name, Ok)?;
        allow_many_files();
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
        let mut me = Member::new(name.clone(), rand::random(), profile(config, &announcement)?);
        me.profile.store = StoreProfile {
            id: directory.as_ref().map_or(0, DataDirectory::store),
            expect: config.expect.unwrap_or(0),
            ..StoreProfile::default()
        };
        info!(%name, cluster = %config.cluster, peer = %me.profile.peer, "starting Ringway {}", crate::VERSION);

        let (metrics, events) = (Metrics::default(), Events::default());
        let keys = Keys::new(&config.cluster, &secrets);
        let links = Arc::new(Links::new(&config.cluster, &name, &keys)?);
        let (driver, membership) = Driver::new(me, config, keys, links.clone(), &metrics);
        let store = Store::start(
            &name,
            config,
            directory,
            machines(),
            membership.clone(),
            links.clone(),
            threads::start("store".into())?,
        );
        let lease = Lease::start(name.clone(), store.clone());
        let roles =
            Roles::start(&name, config, store.clone(), lease.clone(), membership.view(), events.clone());
        roles.register(&metrics);
        let footing = Footing {
            membership: membership.clone(),
            links: links.clone(),
            store: store.clone(),
            lease,
            roles,
        };
        let dispatcher = Dispatcher::start(&name, config, footing, events.clone(), &metrics)?;
        let gateway = Gateway::new(config, dispatcher.clone(), &metrics)?;
        let workers = Workers::start(config.workers)?;
        tokio::spawn(store.clone().announce_notices(events.clone()));
        tokio::spawn(queue::follow_catalog(dispatcher.clone(), events.clone(), workers.handles()));
        let sagas = saga::Runner::start(dispatcher.clone(), config.sagas);
        let peer_port =
            PeerPort::new(links, membership, store.clone(), gateway.clone(), workers.clone(), &metrics);
        let threads =
            [workers.handles(), vec![store.thread.clone(), tokio::runtime::Handle::current()]].concat();
        metrics.register_reader("tasks", "Tasks that have begun and not ended", move || {
            vec![(Vec::new(), threads.iter().map(|thread| thread.metrics().num_alive_tasks() as i64).sum())]
        });
        let reload_failed =
            metrics.register("config_reload_failed", "1 if the last reload was refused", Gauge::default());
        let server = Server::new("api", config.limits, &metrics);
        let dropped_calls =
            metrics.register("calls_dropped", "Calls that an output gate dropped", Default::default());
        let api = Arc::new(Api {
            dropped_calls,
            server,
            cluster: config.cluster.clone(),
            tokens: Arc::new(tokens).into(),
            certificate: config.api_tls.as_ref().map(load_certificate).transpose()?.into(),
            logs_access: config.access_log,
            dispatcher,
            sagas,
            events,
            metrics,
        });
        let node = Self { config: config.clone(), reload_failed, gateway, api };

        node.watch_app();
        let gossip_thread = threads::start("gossip".into())?;
        let (peer, datagrams) = {
            let _on_that_thread = gossip_thread.enter();
            (TcpListener::from_std(ports.peer)?, UdpSocket::from_std(ports.gossip)?)
        };
        gossip_thread.spawn(peer_port.run(peer));
        let mut gossip = gossip_thread.spawn(driver.run(datagrams));
        // Until the seeds have answered, this node would take every key for its own.
        tokio::select! {
            stopped = &mut gossip => stopped.context("gossip stopped")??,
            _ = timeout(JOIN_WAIT, node.api.dispatcher.directory.settled()) => {}
        }

        tokio::spawn(accept::callers(
            TcpListener::from_std(ports.gateway)?,
            node.gateway.clone(),
            workers.clone(),
        ));
        tokio::spawn(accept::api_callers(TcpListener::from_std(ports.api)?, node.api.clone(), workers));
        info!(gateway = %announcement.gateway, api = %announcement.api, "serving");
        crate::process::print(serde_json::to_string(&announcement)?);
        Ok((node, gossip))
    }

    fn watch_app(&self) {
        if let Some(app) = self.api.dispatcher.app() {
            let membership = self.api.dispatcher.membership.clone();
            tokio::spawn(watch_health(app.clone(), self.config.app.clone(), move |is_healthy| {
                membership.describe(move |me| {
                    me.app = if is_healthy { AppHealth::Healthy } else { AppHealth::Unhealthy }
                });
            }));
        }
    }
}

/// Everything that the store replicates.
pub fn machines() -> Machines {
    let mut machines = Machines::default();
    let features = [
        lease::register,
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

/// The cluster's secret and the API token. No port opens beyond loopback without the matching one.
fn credentials(config: &Config) -> Result<(Vec<Secret>, Tokens)> {
    let (secrets, tokens) = (Secret::of_cluster()?, Tokens::read()?);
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
    name.map_err(anyhow::Error::msg).context("the host name will not do; set --name")
}

fn profile(config: &Config, bound: &Announcement) -> Result<Profile> {
    let peer = ports::advertised(config.advertise.as_ref(), bound.peer)?;
    let reachable = |bound: SocketAddr| {
        if bound.ip().is_unspecified() { SocketAddr::new(peer.ip(), bound.port()) } else { bound }
    };
    let app = if config.app.url.is_some() { AppHealth::Unhealthy } else { AppHealth::None };
    Ok(Profile::new(peer, reachable(bound.gateway), reachable(bound.api), config.weight, app))
}

/// The usual soft limit of 1,024 is far below the limit on connections.
fn allow_many_files() {
    let raised = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    if let Err(error) = raised {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}
