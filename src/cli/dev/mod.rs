//! `ringway dev`, which runs a cluster of real processes on loopback. The user can kill, freeze and revive its nodes.

pub mod counter;
mod instance;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use http::Method;
use instance::{ClusterSetup, Instance};
use rand::distr::{Alphanumeric, SampleString};
use serde_json::json;
use tokio::sync::mpsc;

use super::client::{self, Client};
use super::output::print_table;
use super::status;
use crate::api::Cluster;
use crate::config::Config;
use crate::process::{Interrupts, Signal, print};

const HELP: &str = "Type `kill n2`, `freeze n2`, `revive n2` or `status`. `quit` or Ctrl-C stops everything.";
const START_TIMEOUT: Duration = Duration::from_secs(120);
/// How long `dev` waits for the apps before it prints a hint about `$PORT`.
const HINT_AFTER: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Options {
    /// The number of nodes to start
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=50))]
    nodes: u16,
    /// Use any free ports. By default, gateways try the ports from 7101, and APIs try the ports from 7201
    #[arg(long)]
    any_ports: bool,
    /// A config file for every node. `dev` overrides the names and addresses in the file
    #[arg(long, env = "RINGWAY_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The command that runs your app beside each node, instead of the built-in counter. The app must listen on
    /// 127.0.0.1:$PORT. The app also gets the variables RINGWAY_NAME, RINGWAY_GATEWAY_URL and RINGWAY_API_URL
    #[arg(last = true, value_name = "COMMAND")]
    app: Vec<OsString>,
}

struct Dev {
    setup: ClusterSetup,
    instances: Vec<Instance>,
    runs_counter: bool,
}

pub async fn run(options: Options) -> Result<()> {
    let mut interrupts = Interrupts::new()?;
    let mut dev = Dev::new(options)?;
    let result = tokio::select! {
        result = dev.operate() => result,
        () = interrupts.next() => Ok(()),
    };
    for instance in &mut dev.instances {
        instance.kill().await;
    }
    result
}

impl Dev {
    fn new(Options { nodes, any_ports, config, app }: Options) -> Result<Self> {
        let settings = config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
        ensure!(settings.api_tls.is_none(), "`dev` calls its nodes' APIs in plain HTTP; remove `[api_tls]`");
        let runs_counter = app.is_empty();
        let ringway = std::env::current_exe()?;
        let setup = ClusterSetup {
            app: if runs_counter { vec![ringway.clone().into(), "counter".into()] } else { app },
            ringway,
            config,
            secret: Alphanumeric.sample_string(&mut rand::rng(), 40),
            nodes,
            data: tempfile::Builder::new().prefix("ringway-dev-").tempdir()?,
            scheme: if settings.tls.is_some() { "https" } else { "http" },
        };
        Ok(Self {
            setup,
            runs_counter,
            instances: (1..=nodes).map(|number| Instance::new(number, any_ports)).collect(),
        })
    }

    /// Starts the cluster, and then runs the commands that the user types.
    async fn operate(&mut self) -> Result<()> {
        for index in 0..self.instances.len() {
            self.start(index).await?;
        }
        self.await_ring().await?;
        if self.runs_counter {
            let target = format!("/v1/queues/{}", counter::QUEUE);
            let settings = json!({ "path": counter::QUEUE_PATH });
            Client::new(&self.instances[0].api_url())?.send(Method::PUT, &target, &settings).await?;
        }
        self.welcome();
        let mut lines = typed_lines();
        while let Some(line) = lines.recv().await {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["quit" | "exit"] => return Ok(()),
                ref words => self
                    .run_typed_command(words)
                    .await
                    .unwrap_or_else(|error| print(format_args!("{error:#}"))),
            }
        }
        // Standard input has ended, as it does under `nohup`. The cluster runs until a signal arrives.
        std::future::pending().await
    }

    async fn start(&mut self, index: usize) -> Result<()> {
        let running = self.instances.iter().filter(|instance| instance.node_id().is_some());
        let seeds: Vec<_> = running.map(|instance| instance.addresses.peer).collect();
        self.instances[index].start(&self.setup, &seeds).await
    }

    /// Waits until every node sees all the members in the ring, and can use the store.
    async fn await_ring(&mut self) -> Result<()> {
        let started = Instant::now();
        let size = self.instances.len();
        let mut has_hinted = false;
        for index in 0..size {
            let client = Client::new(&self.instances[index].api_url())?;
            let is_up = |cluster: Cluster| cluster.ring_members == size && cluster.store.available;
            while !is_up(client.call(Method::GET, "/v1/cluster").await?) {
                for instance in &mut self.instances {
                    if let Some(status) = instance.app_exit_status().filter(|status| !status.success()) {
                        bail!("the app beside {} ended ({status}) before it was healthy", instance.name());
                    }
                }
                ensure!(
                    started.elapsed() < START_TIMEOUT,
                    "the apps did not become healthy; they must listen on 127.0.0.1:$PORT"
                );
                if started.elapsed() > HINT_AFTER && !std::mem::replace(&mut has_hinted, true) {
                    print("Waiting for the apps to listen on 127.0.0.1:$PORT ...");
                }
                tokio::time::sleep(Duration::from_millis(25)).await;
            }
        }
        Ok(())
    }

    fn welcome(&self) {
        let row = |instance: &Instance| {
            let id = instance.node_id().unwrap_or_default();
            [
                instance.name().to_string(),
                instance.gateway_url(&self.setup),
                instance.api_url(),
                id.to_string(),
            ]
        };
        print_table(["NODE", "GATEWAY", "API", "PID"], self.instances.iter().map(row));
        print("\nRequests with the same key reach the same instance, through any node:\n");
        for instance in self.instances.iter().take(3) {
            print(format_args!("  curl -H 'Ringway-Key: alice' {}/", instance.gateway_url(&self.setup)));
        }
        let api = self.instances[0].api_url();
        print(format_args!(
            "\nAsk which member owns the key, and which member leads the role `primary`:\n\n  curl '{api}/v1/owners?key=alice&n=3'\n  curl {api}/v1/roles/primary"
        ));
        if self.runs_counter {
            let queue = format!("{api}/v1/queues/{}", counter::QUEUE);
            print(format_args!(
                "\nPause a queue, publish to it, and resume it. The key's owner prints the event here:\n\n  \
                 curl -X POST {queue}/pause\n  \
                 curl {queue}/events -d '{{\"key\": \"alice\", \"data\": \"hello\"}}'\n  \
                 curl -X POST {queue}/resume"
            ));
        }
        print(format_args!("\nThe console is at {api}/ and the API's docs are at {api}/docs\n\n{HELP}"));
    }

    async fn run_typed_command(&mut self, words: &[&str]) -> Result<()> {
        let (verb, name) = match *words {
            [] => return Ok(()),
            ["status"] => return self.status().await,
            [verb @ ("kill" | "freeze" | "revive"), name] => (verb, name),
            _ => bail!(HELP),
        };
        let index = self.instances.iter().position(|instance| instance.name().as_str() == name);
        let index = index.with_context(|| {
            format!("there is no node {name}; the nodes are n1 to n{}", self.instances.len())
        })?;
        let instance = &mut self.instances[index];
        match verb {
            "kill" => {
                instance.kill().await;
                print(format_args!("Killed {name} and its app."));
            }
            "freeze" => {
                ensure!(instance.signal(Signal::SIGSTOP), "{name} is dead; revive it first");
                instance.is_frozen = true;
                print(format_args!("Froze {name} and its app."));
            }
            _ => {
                if instance.has_both_processes() {
                    instance.signal(Signal::SIGCONT);
                } else {
                    instance.kill().await;
                    self.start(index).await?;
                }
                self.instances[index].is_frozen = false;
                print(format_args!("Revived {name} at {}.", self.instances[index].gateway_url(&self.setup)));
            }
        }
        Ok(())
    }

    async fn status(&mut self) -> Result<()> {
        let mut awake = self.instances.iter_mut().filter(|instance| !instance.is_frozen);
        let api = awake.find_map(|instance| instance.has_both_processes().then(|| instance.api_url()));
        status::run(client::Options { api: api.context("no node is running; revive one")?, json: false })
            .await
    }
}

/// Returns the lines that the user types. A separate thread reads them, because a read from a terminal cannot be
/// cancelled.
fn typed_lines() -> mpsc::Receiver<String> {
    let (sender, lines) = mpsc::channel(1);
    std::thread::spawn(move || {
        std::io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.blocking_send(line))
    });
    lines
}
