//! One real `ringway serve` process.

use std::net::SocketAddr;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::http::{Call, get};
use super::{SECRET, soon, until};

/// The binary, untouched by the variables of whoever runs the tests.
pub fn ringway() -> Command {
    clean_command(env!("CARGO_BIN_EXE_ringway"))
}

fn clean_command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name == "PATH")).kill_on_drop(true);
    command
}

/// What a command printed: its output if it succeeded, and its complaint if not.
pub async fn run(arguments: &[&str]) -> Result<String, String> {
    let output = soon("a command", ringway().args(arguments).output()).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

/// How to start a node. It has a secret, free ports and no store unless it is told otherwise.
#[derive(Clone)]
pub struct Launch {
    name: String,
    config: String,
    flags: Vec<String>,
    variables: Vec<(String, Option<String>)>,
    /// Shared by clones, so that a node restarts on the same disk.
    disk: Option<Arc<TempDir>>,
    max_open_files: Option<u32>,
    is_log_unread: bool,
}

pub struct Node {
    pub name: String,
    pub gateway: SocketAddr,
    pub api: SocketAddr,
    pub peer: SocketAddr,
    pub launch: Launch,
    process: Child,
    files: TempDir,
}

impl Launch {
    pub fn named(name: &str) -> Self {
        Self {
            name: name.into(),
            config: String::new(),
            flags: Vec::new(),
            variables: Vec::new(),
            disk: None,
            max_open_files: None,
            is_log_unread: false,
        }
        .env("RINGWAY_SECRET", SECRET)
        .env("RINGWAY_WORKERS", "2")
        .env("RINGWAY_LISTEN", "127.0.0.1:0")
        .env("RINGWAY_API_LISTEN", "127.0.0.1:0")
        .env("RINGWAY_PEER_LISTEN", "127.0.0.1:0")
    }

    pub fn config(self, config: &str) -> Self {
        Self { config: config.into(), ..self }
    }

    pub fn flag(mut self, flag: &str, value: impl ToString) -> Self {
        self.flags.extend([flag.into(), value.to_string()]);
        self
    }

    pub fn with_disk(self) -> Self {
        Self { disk: Some(TempDir::new().unwrap().into()), ..self }
    }

    /// Lowers the hard limit on the node's file descriptors.
    pub fn with_open_files(self, limit: u32) -> Self {
        Self { max_open_files: Some(limit), ..self }
    }

    /// Sends the node's log into a pipe that nobody reads.
    pub fn with_unread_log(self) -> Self {
        Self { is_log_unread: true, ..self }
    }

    /// Drops the seeds that earlier starts were given.
    pub fn without_seeds(mut self) -> Self {
        self.flags = self.flags.chunks(2).filter(|pair| pair[0] != "--join").flatten().cloned().collect();
        self
    }

    pub fn data_dir(&self) -> std::path::PathBuf {
        self.disk.as_ref().unwrap().path().join("data")
    }

    pub fn join(self, seed: &Node) -> Self {
        self.flag("--join", seed.peer)
    }

    pub fn env(mut self, variable: &str, value: impl ToString) -> Self {
        self.variables.push((variable.into(), Some(value.to_string())));
        self
    }

    pub fn without(mut self, variable: &str) -> Self {
        self.variables.push((variable.into(), None));
        self
    }

    pub async fn start(self) -> Node {
        self.try_start().await.unwrap_or_else(|log| panic!("the node did not start:\n{log}"))
    }

    /// The error is the log of a node that refused to start.
    pub async fn try_start(self) -> Result<Node, String> {
        let files = TempDir::new().unwrap();
        let (config, log) = (files.path().join("ringway.toml"), files.path().join("log"));
        std::fs::write(&config, &self.config).unwrap();
        let mut command = ringway();
        if let Some(limit) = self.max_open_files {
            let script = format!(r#"ulimit -n {limit} && exec "$0" "$@""#);
            command = clean_command("/bin/sh");
            command.args(["-c", &script, env!("CARGO_BIN_EXE_ringway")]);
        }
        command.args(["serve", "--name", &self.name, "--config"]).arg(config).args(&self.flags);
        match &self.disk {
            Some(_) => command.arg("--data-dir").arg(self.data_dir()),
            None => command.arg("--no-store"),
        };
        for (variable, value) in &self.variables {
            match value {
                Some(value) => command.env(variable, value),
                None => command.env_remove(variable),
            };
        }
        command.stdout(Stdio::piped()).stderr(std::fs::File::create(&log).unwrap());
        if self.is_log_unread {
            command.stderr(Stdio::piped());
        }
        let mut process = command.spawn().unwrap();
        let mut output = BufReader::new(process.stdout.take().unwrap()).lines();
        let Some(line) = soon("the node's addresses", output.next_line()).await.unwrap() else {
            assert!(!process.wait().await.unwrap().success());
            return Err(std::fs::read_to_string(log).unwrap());
        };
        let announcement: Value = serde_json::from_str(&line).unwrap();
        let [gateway, api, peer] = ["gateway", "api", "peer"].map(|port| {
            let bound: SocketAddr = announcement[port].as_str().unwrap().parse().unwrap();
            SocketAddr::from(([127, 0, 0, 1], bound.port()))
        });
        Ok(Node { name: self.name.clone(), gateway, api, peer, launch: self, process, files })
    }
}

impl Node {
    /// A request to the gateway.
    pub fn get(&self, target: &str) -> Call {
        get(self.gateway, target)
    }

    pub fn post(&self, target: &str) -> Call {
        self.get(target).method("POST")
    }

    /// What the API says.
    pub async fn ask(&self, target: &str) -> Value {
        get(self.api, target).await.expect(200).json()
    }

    pub fn call(&self, method: &str, target: &str, body: &str) -> Call {
        get(self.api, target).method(method).body(body.to_owned())
    }

    pub fn send(&self, method: &str, target: &str, body: Value) -> Call {
        self.call(method, target, &body.to_string())
    }

    /// What a command printed, with this node as its API.
    pub async fn cli(&self, words: &str) -> Result<String, String> {
        run(&[words.split(' ').collect(), vec!["--api", &self.api.to_string()]].concat()).await
    }

    /// Waits until what the API says at `pointer` is `expected`, and returns all that it said.
    pub async fn await_value(&self, target: &str, pointer: &str, expected: impl Into<Value>) -> Value {
        let (expected, mut said) = (expected.into(), Value::Null);
        until(&format!("{target} has {expected} at {pointer}"), async || {
            said = get(self.api, target).await.json();
            said.pointer(pointer) == Some(&expected)
        })
        .await;
        said
    }

    pub async fn store(&self) -> Value {
        self.ask("/v1/cluster").await["store"].take()
    }

    pub async fn await_voters(&self, voters: &[&str]) {
        until(&format!("the voters are {voters:?}"), async || {
            let store = self.store().await;
            store["available"] == true && store["voters"] == json!(voters) && store["learners"] == json!([])
        })
        .await;
    }

    /// Waits until the store's `problem` contains this text.
    pub async fn await_problem(&self, text: &str) {
        until(&format!("{} reports {text:?}", self.name), async || {
            self.store().await["problem"].as_str().is_some_and(|problem| problem.contains(text))
        })
        .await;
    }

    pub async fn await_no_problem(&self) {
        self.await_value("/v1/cluster", "/store/problem", Value::Null).await;
    }

    /// Declares a queue that keeps whatever is published to it.
    pub async fn declare_paused(&self, queue: &str) {
        let settings = json!({ "path": "/internal", "start_paused": true });
        self.send("PUT", &format!("/v1/queues/{queue}"), settings).await.expect(201);
    }

    pub fn publish_to(&self, queue: &str, data: impl Into<Value>) -> Call {
        self.send("POST", &format!("/v1/queues/{queue}/events"), json!({ "key": "k", "data": data.into() }))
    }

    /// How often this text stands in the first file of the node's journal.
    pub fn count_in_journal(&self, text: &str) -> usize {
        let journal = std::fs::read(self.launch.data_dir().join("journal-0000000000")).unwrap();
        String::from_utf8_lossy(&journal).matches(text).count()
    }

    pub async fn role(&self, role: &str) -> Value {
        get(self.api, &format!("/v1/roles/{role}")).await.json()
    }

    pub async fn member(&self, name: &str) -> Value {
        get(self.api, &format!("/v1/members/{name}")).await.json()
    }

    /// The names in its ring.
    pub async fn ring(&self) -> Vec<String> {
        let members = self.ask("/v1/members").await["members"].as_array().unwrap().clone();
        members
            .iter()
            .filter(|member| member["in_ring"] == true)
            .map(|member| member["name"].as_str().unwrap().into())
            .collect()
    }

    pub async fn await_ring(&self, names: &[&str]) {
        until(&format!("{}'s ring is {names:?}", self.name), async || self.ring().await == names).await;
    }

    /// The value of one series, such as `requests_total{status="2xx"}`, or 0 if it is absent.
    pub async fn metric(&self, series: &str) -> f64 {
        let text = get(self.api, "/metrics").await.text();
        let value = text.lines().find_map(|line| line.strip_prefix(&format!("ringway_{series} ")));
        value.map_or(0.0, |value| value.parse().unwrap())
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.files.path().join("log")).unwrap()
    }

    pub async fn await_log(&self, text: &str) {
        until(&format!("{} logs {text:?}", self.name), async || self.log().contains(text)).await;
    }

    /// Replaces the config file, and waits until the node has taken or refused it.
    pub async fn reload(&self, config: &str) {
        let reloads =
            || self.log().matches("reloaded").count() + self.log().matches("old config stays").count();
        let before = reloads();
        std::fs::write(self.files.path().join("ringway.toml"), config).unwrap();
        self.signal(Signal::SIGHUP);
        until("the reload", async || reloads() > before).await;
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.process.id().unwrap().cast_signed()), signal).unwrap();
    }

    pub async fn kill(&mut self) {
        self.process.kill().await.unwrap();
    }

    pub async fn exit(&mut self) -> ExitStatus {
        soon("the node's exit", self.process.wait()).await.unwrap()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("---- the log of {} ----\n{}", self.name, self.log());
        }
    }
}
