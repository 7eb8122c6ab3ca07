//! One node of a `dev` cluster, with the app beside it.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::config::Name;
use crate::node::Announcement;
use crate::process;
use crate::process::{Group, NO_DEADLINE, Reach, Signal};

/// Node 1 has the ports after these when they are free, node 2 the next, and so on.
const GATEWAY_PORTS: u16 = 7100;
const API_PORTS: u16 = 7200;

/// What all instances of one cluster share.
pub struct Recipe {
    pub ringway: PathBuf,
    pub app: Vec<OsString>,
    pub config: Option<PathBuf>,
    /// Made up for each run, so that two `dev` clusters never meet.
    pub secret: String,
    pub scheme: &'static str,
    pub nodes: u16,
    /// Holds each node's data directory.
    pub data: tempfile::TempDir,
}

pub struct Instance {
    pub addresses: Announcement,
    pub is_frozen: bool,
    /// The node and its app, unless they were killed.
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

    pub fn gateway_url(&self, recipe: &Recipe) -> String {
        format!("{}://{}", recipe.scheme, self.addresses.gateway)
    }

    pub fn api_url(&self) -> String {
        format!("http://{}", self.addresses.api)
    }

    /// Starts both processes, on the ports they had before where those are free.
    pub async fn start(&mut self, recipe: &Recipe, seeds: &[SocketAddr]) -> Result<()> {
        // Held until the node has bound its ports, so that it is not given this one.
        let reserved = tokio::net::TcpSocket::new_v4()?;
        reserved.bind(loopback(0))?;
        let app_address = reserved.local_addr()?;
        let node = self.start_node(recipe, app_address, seeds).await?;
        drop(reserved);

        let mut app = process::command(&recipe.app, Reach::ProcessGroup, NO_DEADLINE)?;
        app.env("PORT", app_address.port().to_string())
            .env("RINGWAY_NAME", self.name().as_str())
            .env("RINGWAY_GATEWAY_URL", self.gateway_url(recipe))
            .env("RINGWAY_API_URL", self.api_url());
        let app = Group::spawn(app)
            .await
            .with_context(|| format!("cannot run the app, {}", recipe.app[0].display()))?;
        self.processes = Some([node, app]);
        Ok(())
    }

    async fn start_node(&mut self, recipe: &Recipe, app: SocketAddr, seeds: &[SocketAddr]) -> Result<Group> {
        let Announcement { name, gateway, api, peer } = self.addresses.clone();
        let mut command = process::command(&[&recipe.ringway], Reach::ProcessGroup, NO_DEADLINE)?;
        command.args(["serve", "--cluster", "dev", "--advertise", "127.0.0.1", "--name", name.as_str()]);
        command.arg(format!("--app=http://{app}")).args(seeds.iter().map(|seed| format!("--join={seed}")));
        command
            .arg(format!("--expect={}", recipe.nodes))
            .arg("--data-dir")
            .arg(recipe.data.path().join(name.as_str()));
        for (flag, address) in [("listen", gateway), ("api-listen", api), ("peer-listen", peer)] {
            let address = if TcpListener::bind(address).is_ok() { address } else { loopback(0) };
            command.arg(format!("--{flag}={address}"));
        }
        command
            .envs(recipe.config.iter().map(|file| ("RINGWAY_CONFIG", file)))
            .env("RINGWAY_SECRET", &recipe.secret);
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

    /// Returns false if there is nothing to signal.
    pub fn signal(&mut self, signal: Signal) -> bool {
        self.processes.iter_mut().flatten().for_each(|group| group.signal(signal));
        self.processes.is_some()
    }

    /// Whether the node and its app both still exist, frozen or not.
    pub fn is_whole(&mut self) -> bool {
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
