//! One node of a `dev` cluster, with the app beside it.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::config::Name;
use crate::node::Announcement;
use crate::process::{self, Group, KillScope, NO_DEADLINE, Signal};

/// Node N listens on these base ports plus N, if those ports are free. For example, n1 tries 7101 and 7201.
const GATEWAY_PORTS: u16 = 7100;
const API_PORTS: u16 = 7200;

/// The settings that all instances of one cluster share.
pub struct ClusterSetup {
    /// The path of the Ringway executable.
    pub ringway: PathBuf,
    /// The app's command line.
    pub app: Vec<OsString>,
    pub config: Option<PathBuf>,
    /// The cluster's secret. The secret is random for each run, so that two `dev` clusters never join each other.
    pub secret: String,
    /// The scheme of the gateways' URLs.
    pub scheme: &'static str,
    pub nodes: u16,
    /// The parent of the nodes' data directories.
    pub data: tempfile::TempDir,
}

pub struct Instance {
    pub addresses: Announcement,
    pub is_frozen: bool,
    /// The process groups of the node and its app, in that order. `None` before they start and after they are killed.
    processes: Option<[Group; 2]>,
}

impl Instance {
    pub fn new(number: u16, any_ports: bool) -> Self {
        let name: Name = format!("n{number}").parse().expect("a valid name");
        let [gateway, api] =
            [GATEWAY_PORTS, API_PORTS].map(|base| loopback(if any_ports { 0 } else { base + number }));
        Self {
            addresses: Announcement { name, gateway, api, peer: loopback(0) },
            is_frozen: false,
            processes: None,
        }
    }

    pub fn name(&self) -> &Name {
        &self.addresses.name
    }

    pub fn node_id(&self) -> Option<i32> {
        self.processes.as_ref().map(|[node, _]| node.id())
    }

    pub fn gateway_url(&self, setup: &ClusterSetup) -> String {
        format!("{}://{}", setup.scheme, self.addresses.gateway)
    }

    pub fn api_url(&self) -> String {
        format!("http://{}", self.addresses.api)
    }

    /// Starts the node and its app. The node reuses its previous ports if they are free.
    pub async fn start(&mut self, setup: &ClusterSetup, seeds: &[SocketAddr]) -> Result<()> {
        // Reserve the app's port until the node has bound its own ports, so that the node cannot be given the same
        // port.
        let reserved = tokio::net::TcpSocket::new_v4()?;
        reserved.bind(loopback(0))?;
        let app_address = reserved.local_addr()?;
        let node = self.start_node(setup, app_address, seeds).await?;
        drop(reserved);

        let mut app = process::command(&setup.app, KillScope::ProcessGroup, NO_DEADLINE)?;
        app.env("PORT", app_address.port().to_string())
            .env("RINGWAY_NAME", self.name().as_str())
            .env("RINGWAY_GATEWAY_URL", self.gateway_url(setup))
            .env("RINGWAY_API_URL", self.api_url());
        let app = Group::spawn(app)
            .await
            .with_context(|| format!("cannot run the app, {}", setup.app[0].display()))?;
        self.processes = Some([node, app]);
        Ok(())
    }

    async fn start_node(
        &mut self,
        setup: &ClusterSetup,
        app: SocketAddr,
        seeds: &[SocketAddr],
    ) -> Result<Group> {
        let Announcement { name, gateway, api, peer } = self.addresses.clone();
        let mut command = process::command(&[&setup.ringway], KillScope::ProcessGroup, NO_DEADLINE)?;
        command.args(["serve", "--cluster", "dev", "--advertise", "127.0.0.1", "--name", name.as_str()]);
        command.arg(format!("--app=http://{app}")).args(seeds.iter().map(|seed| format!("--join={seed}")));
        command
            .arg(format!("--expect={}", setup.nodes))
            .arg("--data-dir")
            .arg(setup.data.path().join(name.as_str()));
        for (flag, address) in [("listen", gateway), ("api-listen", api), ("peer-listen", peer)] {
            let address = if TcpListener::bind(address).is_ok() { address } else { loopback(0) };
            command.arg(format!("--{flag}={address}"));
        }
        command
            .envs(setup.config.iter().map(|file| ("RINGWAY_CONFIG", file)))
            .env("RINGWAY_SECRET", &setup.secret);
        command.env(
            "RINGWAY_LOG",
            std::env::var_os("RINGWAY_LOG")
                .filter(|level| !level.is_empty())
                .unwrap_or_else(|| "warn".into()),
        );
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut node = Group::spawn(command).await?;

        let (output, log) = node.take_output().expect("both are piped");
        let relay = tokio::spawn(async move {
            let mut lines = BufReader::new(log).lines();
            while let Ok(Some(line)) = lines.next_line().await {
                process::print(format_args!("{name} | {line}"));
            }
        });
        let Some(announcement) = BufReader::new(output).lines().next_line().await? else {
            relay.await?;
            bail!("{} did not start", self.name());
        };
        self.addresses = serde_json::from_str(&announcement)?;
        Ok(node)
    }

    /// Sends `signal` to the node and its app. Returns false if they have been killed.
    pub fn signal(&mut self, signal: Signal) -> bool {
        self.processes.iter_mut().flatten().for_each(|group| group.signal(signal));
        self.processes.is_some()
    }

    /// Whether the node and its app both still exist, frozen or not.
    pub fn has_both_processes(&mut self) -> bool {
        self.processes
            .as_mut()
            .is_some_and(|groups| groups.iter_mut().all(|group| group.exit_status().is_none()))
    }

    pub fn app_exit_status(&mut self) -> Option<std::process::ExitStatus> {
        self.processes.as_mut().and_then(|[_, app]| app.exit_status())
    }

    pub async fn kill(&mut self) {
        for group in self.processes.take().into_iter().flatten() {
            group.kill().await;
        }
    }
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}
