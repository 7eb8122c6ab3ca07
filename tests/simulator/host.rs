//! One machine of the cluster, with its node, the node's supervisor and its app.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::path::Path;
use std::rc::{Rc, Weak};
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::app::App;
use crate::config::{Config, Tokens};
use crate::node::Node;
use crate::plan::Plan;
use crate::runtime::{self, select};
use crate::trace::{self, WORK_FINISHES, check};
use crate::world::{Machine, Process, clock, disk, now, random, wait};

/// The name that resolves to the cluster's nodes.
pub const SEEDS: &str = "nodes.test";
pub const GATEWAY_PORT: u16 = 8080;
pub const API_PORT: u16 = 8081;
pub const APP_PORT: u16 = 3000;

pub struct Host {
    pub machine: Machine,
    pub name: String,
    pub config: Config,
    pub app: App,
    process: RefCell<Option<NodeProcess>>,
    /// Whether the supervisor starts the node whenever it is not running.
    pub should_run: Cell<bool>,
    /// Whether a fault has begun to remove the machine.
    pub is_leaving: Cell<bool>,
    /// Whether the machine has left the cluster for good.
    pub is_removed: Cell<bool>,
    /// The replica whose files a fault has damaged or made unreadable. It is forgotten once the node runs another.
    pub damaged_replica: Cell<Option<u64>>,
    /// Whether the disk holds an old copy of the replica, which the leader has yet to detect.
    pub has_old_copy: Cell<bool>,
    /// When the node was last seen to have a lease.
    pub had_lease_at: Cell<Duration>,
    /// When some of the node's threads last resumed, after they had been suspended until the node lost its lease.
    pub thawed_at: Cell<Option<Duration>>,
}

struct NodeProcess {
    process: Process,
    /// The node, once it serves.
    node: Weak<Node>,
    /// Cancelling this token stands for SIGTERM.
    terminate: CancellationToken,
}

impl Host {
    /// Sets up the machine and starts its app. Only a founder gets `--expect`.
    pub fn new(number: u8, plan: &Plan, is_founder: bool, has_app: bool) -> Rc<Self> {
        let machine = Machine(number);
        let (name, address) = (format!("n{number}"), machine.address());
        let expect = if is_founder { "expect = 3" } else { "" };
        let url = if has_app { format!(r#"url = "http://{address}:{APP_PORT}""#) } else { String::new() };
        let text = format!(
            r#"name = "{name}"
            listen = "{address}:{GATEWAY_PORT}"
            api_listen = "{address}:{API_PORT}"
            peer_listen = "{address}:7946"
            join = ["{SEEDS}"]
            data_dir = "/data"
            workers = {}
            {expect}
            [app]
            {url}
            {}"#,
            random::within(1..=2),
            plan.settings(),
        );
        let rate = random::one_of([1000 - plan.drift, 1000, 1000 + plan.drift]);
        clock::of(machine, |clock| clock.rate = rate);
        disk::of(machine, |disk| disk.latency = plan.disk_latency);
        disk::of(machine, |disk| disk.time_per_byte = Duration::from_secs(1) / plan.disk_bytes_per_second);
        Rc::new(Self {
            machine,
            config: Config::parse(&text, Path::new("ringway.toml")).expect("the config is valid"),
            name,
            app: App::default(),
            process: RefCell::default(),
            should_run: Cell::new(true),
            is_leaving: Cell::new(false),
            is_removed: Cell::new(false),
            damaged_replica: Cell::default(),
            has_old_copy: Cell::new(false),
            had_lease_at: Cell::default(),
            thawed_at: Cell::default(),
        })
    }

    pub fn address(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.machine.address(), port)
    }

    pub fn has_app(&self) -> bool {
        self.config.app.url.is_some()
    }

    /// The node's process, if it is running.
    pub fn process(&self) -> Option<Process> {
        self.process.borrow().as_ref().map(|running| running.process).filter(|process| process.is_alive())
    }

    /// Looks at the node by its own clock, if it is serving.
    pub fn look<T>(&self, look: impl FnOnce(&Node) -> T) -> Option<T> {
        let process = self.process()?;
        let node = self.process.borrow().as_ref()?.node.upgrade()?;
        Some(process.enter(|| look(&node)))
    }

    pub fn session(&self) -> Option<u64> {
        self.look(|node| node.cluster.lease.live_session()).flatten()
    }

    /// Whether the node has a lease, or had one so recently that it may have sent what is reaching the app now.
    pub fn has_recent_lease(&self) -> bool {
        let lately = Duration::from_millis(60);
        // A renewal that arrives late may give a lease that is too short for `had_lease_at` to have noticed.
        let is_recent =
            |node: &Node| runtime::uptime() < node.cluster.lease.watch().borrow().good_until + lately;
        self.look(is_recent) == Some(true) || now() - self.had_lease_at.get() < lately
    }

    pub fn may_be_damaged(&self) -> bool {
        self.damaged_replica.get().is_some()
            || disk::of(self.machine, |disk| disk.sickness.failed_reads > 0.0)
    }

    pub fn replica_id(&self) -> Option<u64> {
        self.look(|node| node.cluster.store.replica_id()).flatten()
    }

    /// Whether a request that reaches the app now may be late. A node can freeze after it has checked its lease, and
    /// then sends the request when it thaws.
    pub fn has_just_thawed(&self) -> bool {
        self.thawed_at.get().is_some_and(|at| now() - at < Duration::from_millis(5))
    }

    pub fn start(self: &Rc<Self>) {
        let process = Process::start(self.machine, &self.name);
        // The runtime expects a process's first thread to be the one for blocking work.
        process.start_thread("blocking");
        let terminate = CancellationToken::new();
        self.process.replace(Some(NodeProcess { process, node: Weak::new(), terminate: terminate.clone() }));
        let host = self.clone();
        process.start_thread("main").spawn(async move {
            let result = host.run_node(terminate).await;
            if process.is_alive() {
                trace::note(format_args!("the node exits: {result:?}"));
                let sickness = disk::of(host.machine, |disk| disk.sickness);
                let is_disk_to_blame =
                    sickness.failed_syncs + sickness.failed_reads > 0.0 || sickness.capacity.is_some();
                check!(
                    WORK_FINISHES,
                    result.is_ok() || is_disk_to_blame,
                    "{} exited with {result:?}",
                    host.name
                );
                process.kill();
            }
        });
    }

    async fn run_node(&self, terminate: CancellationToken) -> Result<(), String> {
        let tokens = Tokens { full: Vec::new(), read_only: Vec::new() };
        let (node, gossip) =
            Node::start(&self.config, &[], tokens).await.map_err(|error| format!("{error:#}"))?;
        let node = Rc::new(node);
        self.process.borrow_mut().iter_mut().for_each(|running| running.node = Rc::downgrade(&node));
        select! {
            stopped = gossip => return Err(format!("gossip ended with {stopped:?}")),
            () = terminate.cancelled() => node.stop().await,
        }
        Ok(())
    }

    /// Kills the node, and keeps it down until [`Self::should_run`] is set again.
    pub fn kill(&self) {
        self.should_run.set(false);
        self.process().into_iter().for_each(Process::kill);
    }

    pub fn power_off(&self) {
        self.should_run.set(false);
        self.machine.power_off();
    }

    /// Sends the node SIGTERM, and waits until it has exited. It stays down until [`Self::should_run`] is set again.
    pub async fn stop(&self) {
        self.should_run.set(false);
        self.process.borrow().iter().for_each(|running| running.terminate.cancel());
        while self.process().is_some() {
            wait(Duration::from_millis(20)).await;
        }
    }

    /// Turns the machine on if it is off, and lets the supervisor start the node.
    pub fn boot(&self) {
        self.machine.power_on();
        self.should_run.set(true);
    }
}
