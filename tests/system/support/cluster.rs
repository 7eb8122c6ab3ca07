//! Clusters in the shapes that tests need.

use std::sync::Arc;

use serde_json::Value;

use super::app::{App, Requests, Seen};
use super::relay::Network;
use super::{Launch, Node, Relay, Udp, until};

/// Nodes named `n1`, `n2` and so on, each beside an app.
pub struct Cluster {
    pub nodes: Vec<Node>,
    pub apps: Vec<App>,
    config: String,
}

impl Cluster {
    pub async fn of(size: usize) -> Self {
        Self::configured(size, "").await
    }

    pub async fn configured(size: usize, config: &str) -> Self {
        let mut cluster = Self { nodes: Vec::new(), apps: Vec::new(), config: config.into() };
        for _ in 0..size {
            cluster.add(App::start().await).await;
        }
        cluster
    }

    pub async fn with_store(size: usize, config: &str) -> Self {
        Self::founded(size, |launch| launch.config(config)).await
    }

    pub async fn founded(size: usize, prepare: impl Fn(Launch) -> Launch) -> Self {
        Self::found(size, async |launch| prepare(launch).start().await).await
    }

    /// With a store, and links that can be cut.
    pub async fn behind_relays(size: usize, config: &str) -> (Self, Arc<Network>) {
        let network = Arc::<Network>::default();
        let start = async |launch: Launch| {
            Relay::start_in(network.clone(), launch.config(config).without("RINGWAY_SECRET"), Udp::Passed)
                .await
                .1
        };
        (Self::found(size, start).await, network)
    }

    /// Waits until every node has a session, owns actors and stands for `primary`.
    async fn found(size: usize, start: impl AsyncFn(Launch) -> Node) -> Self {
        let mut cluster = Self::configured(0, "").await;
        for number in 1..=size {
            let app = App::start().await;
            let mut launch = Launch::named(&format!("n{number}"))
                .flag("--app", app.url())
                .with_disk()
                .flag("--expect", size);
            if let Some(first) = cluster.nodes.first() {
                launch = launch.flag("--join", first.member("n1").await["peer_address"].as_str().unwrap());
            }
            cluster.nodes.push(start(launch).await);
            cluster.apps.push(app);
        }
        cluster.await_whole_ring().await;
        cluster.await_candidates("primary", size).await;
        for node in &cluster.nodes {
            until("every node owns actors", async || node.metric("actor_owners").await == size as f64).await;
        }
        cluster
    }

    pub async fn await_candidates(&self, role: &str, count: usize) {
        let has_them = async || {
            self.nodes[0].role(role).await["candidates"].as_array().is_some_and(|all| all.len() == count)
        };
        until(&format!("{role} has {count} candidates"), has_them).await;
    }

    /// The index of the node that claims the role, and its fence.
    pub async fn await_leader(&self, role: &str) -> (usize, u64) {
        let mut found = None;
        until(&format!("{role} has a leader"), async || {
            for (index, node) in self.nodes.iter().enumerate() {
                let role = node.role(role).await;
                found = found.or(role["fence"]
                    .as_u64()
                    .filter(|_| role["is_leader"] == true)
                    .map(|fence| (index, fence)));
            }
            found.is_some()
        })
        .await;
        found.unwrap()
    }

    pub async fn transfer(&self, role: &str, to: usize) -> Value {
        let body = serde_json::json!({ "to": self.nodes[to].name }).to_string();
        self.nodes[to].call("POST", &format!("/v1/roles/{role}/transfer"), &body).await.expect(200).json()
    }

    /// The indexes of the store's leader and its two followers, once all three voters work.
    pub async fn await_store_leader(&self) -> [usize; 3] {
        self.nodes[0].await_no_problem().await;
        let leader = self.index_of(&self.nodes[0].store().await["leader"]);
        [0, 1, 2].map(|step| (leader + step) % 3)
    }

    /// Starts a node with a disk and no app, and waits until it has a session.
    pub async fn start_spare(&self, name: &str) -> Node {
        let launch = Launch::named(name).with_disk().config("shutdown.grace = '1ms'");
        let spare = self.nodes.iter().fold(launch, Launch::join).start().await;
        spare.await_value("/v1/cluster", "/store/available", true).await;
        spare
    }

    pub fn index_of(&self, name: &Value) -> usize {
        self.nodes.iter().position(|node| *name == node.name).unwrap()
    }

    /// Adds a node beside this app, and waits until every ring has every node.
    pub async fn add(&mut self, app: App) {
        let launch = Launch::named(&format!("n{}", self.nodes.len() + 1))
            .config(&self.config)
            .flag("--app", app.url());
        self.nodes.push(self.nodes.iter().fold(launch, Launch::join).start().await);
        self.apps.push(app);
        self.await_whole_ring().await;
    }

    /// Starts a dead node again, on new ports.
    pub async fn restart(&mut self, index: usize) {
        let others = self.nodes.iter().filter(|node| node.name != self.nodes[index].name);
        self.nodes[index] = others.fold(self.nodes[index].launch.clone(), Launch::join).start().await;
    }

    /// Kills every node, and then starts them all again.
    pub async fn crash_and_restart(&mut self) {
        for node in &mut self.nodes {
            node.kill().await;
        }
        for index in 0..self.nodes.len() {
            self.nodes[index] =
                self.nodes[..index].iter().fold(self.nodes[index].launch.clone(), Launch::join).start().await;
        }
        self.await_store().await;
    }

    pub async fn await_store(&self) {
        for node in &self.nodes {
            until("the store is available", async || node.store().await["available"] == true).await;
        }
    }

    /// Has every app run `script`, which is also given the app's index.
    pub fn play<F: Future<Output = (u16, String)> + Send + 'static>(
        &self,
        script: impl Fn(usize, Seen) -> F + Clone + Send + Sync + 'static,
    ) {
        for (index, app) in self.apps.iter().enumerate() {
            let script = script.clone();
            app.play(move |seen| script(index, seen));
        }
    }

    pub async fn await_whole_ring(&self) {
        let names: Vec<_> = self.nodes.iter().map(|node| node.name.as_str()).collect();
        for node in &self.nodes {
            node.await_ring(&names).await;
        }
    }

    /// Keys whose preference list starts with these members.
    pub async fn keys_of(&self, owners: &[&str], count: usize) -> Vec<String> {
        let mut keys = Vec::new();
        for key in (0..10_000).map(|number| format!("key-{number}")) {
            let found = self.nodes[0].ask(&format!("/v1/owners?key={key}&n={}", owners.len())).await;
            if found["owners"] == serde_json::json!(owners) {
                keys.push(key);
            }
            if keys.len() == count {
                return keys;
            }
        }
        panic!("no keys belong to {owners:?}");
    }

    pub async fn key_of(&self, owners: &[&str]) -> String {
        self.keys_of(owners, 1).await.remove(0)
    }
}

/// A node with no app in front of one with an app, so that every request is forwarded.
pub struct TwoHops {
    pub front: Node,
    pub owner: Node,
}

impl TwoHops {
    pub async fn start(config: &str) -> (Self, App) {
        let app = App::start().await;
        (Self::before(&app, config).await, app)
    }

    pub async fn by_hand(config: &str) -> (Self, Requests) {
        let (app, requests) = App::by_hand().await;
        (Self::before(&app, config).await, requests)
    }

    pub async fn before(app: &App, config: &str) -> Self {
        let owner = Launch::named("owner").config(config).flag("--app", app.url()).start().await;
        let front = Launch::named("front").config(config).join(&owner).start().await;
        front.await_ring(&["owner"]).await;
        owner.await_ring(&["owner"]).await;
        Self { front, owner }
    }
}
