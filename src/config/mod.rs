//! Every setting, with its default and its bounds.
//!
//! A flag overrides a `RINGWAY_*` variable, and a variable overrides the file. Settings are validated as they are
//! loaded, and an unknown setting in the file is an error.

mod file;
mod flags;
mod resilience;
mod roles;
mod routes;
mod secret;
mod sections;
mod services;
#[cfg(test)]
mod tests;
mod values;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

pub use flags::Flags;
pub use resilience::{Breaker, Damping, FailureKind, Jitter, Overload, Policy, RetryBudget, Shutdown};
pub use roles::{ChosenGates, Gate, Gates, PRIMARY, Role, Store};
pub use routes::{Actors, Idempotency, KeySource, Mode, PathPattern, Route, Sagas, Segment, fold_case};
pub use secret::{CLUSTER_SECRET_VARIABLES, Secret, Tokens};
pub use sections::{App, Gossip, Limits, Protocol, Tls};
use serde::Deserialize;
pub use services::{Service, ServiceUrl};
use toml::Spanned;
pub use values::{AppAddress, HostPort, Name, Network};
use values::{count, socket_address};

pub const DEFAULT_PEER_PORT: u16 = 7946;
const DEFAULT_POLICY: &str = "default";
pub const MAX_WEIGHT: u32 = 100;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The node's name. The default is the host name.
    pub name: Option<Name>,
    pub cluster: Name,
    /// The gateway's address.
    #[serde(deserialize_with = "socket_address")]
    pub listen: SocketAddr,
    #[serde(deserialize_with = "socket_address")]
    pub api_listen: SocketAddr,
    #[serde(deserialize_with = "socket_address")]
    pub peer_listen: SocketAddr,
    /// The address at which other nodes reach the peer port.
    pub advertise: Option<HostPort>,
    /// The seeds.
    pub join: Vec<HostPort>,
    #[serde(deserialize_with = "count::<_, 1, MAX_WEIGHT>")]
    pub weight: u32,
    #[serde(deserialize_with = "count::<_, 1, 1024>")]
    pub workers: u32,
    /// Whether the node never holds a replica of the store.
    pub no_store: bool,
    pub data_dir: PathBuf,
    /// The node founds the store once this many nodes that know no store have met.
    #[serde(deserialize_with = "expected_nodes")]
    pub expect: Option<u32>,
    /// The callers whose forwarding headers the gateway trusts.
    pub trusted_proxies: Vec<Network>,
    pub app: App,
    pub tls: Option<Tls>,
    pub api_tls: Option<Tls>,
    /// Whether to log every request.
    pub access_log: bool,
    pub limits: Limits,
    pub gossip: Gossip,
    pub store: Store,
    pub roles: BTreeMap<Name, Role>,
    pub actors: Actors,
    pub sagas: Sagas,
    pub damping: Damping,
    pub breaker: Breaker,
    pub overload: Overload,
    pub retry_budget: RetryBudget,
    pub shutdown: Shutdown,
    pub policies: BTreeMap<Name, Policy>,
    pub services: BTreeMap<Name, Service>,
    pub routes: BTreeMap<Name, Route>,
}

impl Default for Config {
    fn default() -> Self {
        let loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        Self {
            name: None,
            cluster: "ringway".parse().expect("a valid name"),
            listen: loopback(8080),
            api_listen: loopback(8081),
            peer_listen: loopback(DEFAULT_PEER_PORT),
            advertise: None,
            join: Vec::new(),
            weight: 1,
            workers: std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32),
            no_store: false,
            data_dir: "ringway-data".into(),
            expect: None,
            store: Store::default(),
            roles: BTreeMap::new(),
            trusted_proxies: Vec::new(),
            app: App::default(),
            tls: None,
            api_tls: None,
            access_log: false,
            limits: Limits::default(),
            gossip: Gossip::default(),
            actors: Actors::default(),
            sagas: Sagas::default(),
            damping: Damping::default(),
            breaker: Breaker::default(),
            overload: Overload::default(),
            retry_budget: RetryBudget::default(),
            shutdown: Shutdown::default(),
            policies: BTreeMap::new(),
            services: BTreeMap::new(),
            routes: BTreeMap::new(),
        }
    }
}

impl Config {
    pub fn load(flags: &Flags) -> anyhow::Result<Self> {
        let file = flags.config.as_deref().map(Self::read).transpose()?;
        let config = flags.clone().apply_to(file.unwrap_or_default());
        anyhow::ensure!(
            !config.no_store || config.expect.is_none(),
            "a node with --no-store cannot found the store; drop --expect"
        );
        Ok(config)
    }

    /// Returns the named policy. With no name, the result is the policy named `default`, or the built-in defaults
    /// if the file has no such policy.
    pub fn policy(&self, name: Option<&Spanned<Name>>) -> Policy {
        let name = name.map_or(DEFAULT_POLICY, |name| name.get_ref().as_str());
        self.policies.get(name).cloned().unwrap_or_default()
    }
}

fn expected_nodes<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<u32>, D::Error> {
    count::<_, 1, 1000>(input).map(Some)
}
