//! The settings that are also flags and `RINGWAY_*` variables.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::builder::FalseyValueParser;
use clap::value_parser;

use super::values::{CommaList, listen_address};
use super::{AppAddress, Config, HostPort, MAX_WEIGHT, Name, Network};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Flags {
    /// This node's name, which fixes its position on the ring [default: the host name]
    #[arg(long, env = "RINGWAY_NAME")]
    name: Option<Name>,
    /// Name of the cluster [default: ringway]
    #[arg(long, env = "RINGWAY_CLUSTER", value_name = "NAME")]
    cluster: Option<Name>,
    /// The local app, as http://HOST:PORT or unix:PATH. A node with no app owns no keys
    #[arg(long, env = "RINGWAY_APP", value_name = "URL")]
    app: Option<AppAddress>,
    /// The gateway, for the load balancer [default: 127.0.0.1:8080]
    #[arg(long, env = "RINGWAY_LISTEN", value_name = "HOST:PORT", value_parser = listen_address)]
    listen: Option<SocketAddr>,
    /// The REST API, metrics and docs [default: 127.0.0.1:8081]
    #[arg(long, env = "RINGWAY_API_LISTEN", value_name = "HOST:PORT", value_parser = listen_address)]
    api_listen: Option<SocketAddr>,
    /// Gossip (UDP) and peer links (TCP) [default: 127.0.0.1:7946]
    #[arg(long, env = "RINGWAY_PEER_LISTEN", value_name = "HOST:PORT", value_parser = listen_address)]
    peer_listen: Option<SocketAddr>,
    /// Where other nodes reach the peer port [default: --peer-listen, or this host's one address]
    #[arg(long, env = "RINGWAY_ADVERTISE", value_name = "HOST[:PORT]")]
    advertise: Option<HostPort>,
    /// A seed; repeat it or separate with commas. A DNS name stands for all its addresses
    #[arg(long, env = "RINGWAY_JOIN", value_name = "HOST[:PORT]")]
    join: Vec<CommaList<HostPort>>,
    /// A load balancer whose forwarding headers are trusted, as an address or network; repeat it or separate with commas
    #[arg(long, env = "RINGWAY_TRUSTED_PROXIES", value_name = "NETWORK")]
    trusted_proxies: Vec<CommaList<Network>>,
    /// This member's share of the keys, relative to the others [default: 1]
    #[arg(long, env = "RINGWAY_WEIGHT", value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_WEIGHT)))]
    weight: Option<u32>,
    /// Threads that serve requests [default: one per core]
    #[arg(long, env = "RINGWAY_WORKERS", value_name = "N", value_parser = value_parser!(u32).range(1..=1024))]
    workers: Option<u32>,
    /// Found the store once this many fresh nodes with this flag have met. Use 3, or 1 for a lone node
    #[arg(long, env = "RINGWAY_EXPECT", value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    expect: Option<u32>,
    /// Where this node's replica of the store lives [default: ./ringway-data]
    #[arg(long, env = "RINGWAY_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Never hold a replica of the store. The node still has every feature
    #[arg(long, env = "RINGWAY_NO_STORE", value_parser = FalseyValueParser::new())]
    no_store: bool,
    /// Log every request
    #[arg(long, env = "RINGWAY_ACCESS_LOG", value_parser = FalseyValueParser::new())]
    access_log: bool,
    /// `text` for people, or `json` with one object a line
    #[arg(long, env = "RINGWAY_LOG_FORMAT", value_name = "FORMAT", default_value = "text", value_parser = ["text", "json"])]
    pub log_format: String,
    /// A TOML config file. Flags override RINGWAY_* variables, which override the file
    #[arg(long, env = "RINGWAY_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
}

impl Flags {
    /// Returns the file's settings, with each flag that was given in place of its setting.
    pub(super) fn apply_to(self, file: Config) -> Config {
        Config {
            name: self.name.or(file.name),
            cluster: self.cluster.unwrap_or(file.cluster),
            app: super::App { url: self.app.or(file.app.url), ..file.app },
            listen: self.listen.unwrap_or(file.listen),
            api_listen: self.api_listen.unwrap_or(file.api_listen),
            peer_listen: self.peer_listen.unwrap_or(file.peer_listen),
            advertise: self.advertise.or(file.advertise),
            join: flatten_lists(self.join).unwrap_or(file.join),
            trusted_proxies: flatten_lists(self.trusted_proxies).unwrap_or(file.trusted_proxies),
            weight: self.weight.unwrap_or(file.weight),
            workers: self.workers.unwrap_or(file.workers),
            expect: self.expect.or(file.expect),
            data_dir: self.data_dir.unwrap_or(file.data_dir),
            no_store: self.no_store || file.no_store,
            access_log: self.access_log || file.access_log,
            ..file
        }
    }
}

/// Joins the values of a repeated flag. Returns `None` if there are no values.
fn flatten_lists<T>(lists: Vec<CommaList<T>>) -> Option<Vec<T>> {
    let values: Vec<_> = lists.into_iter().flat_map(|list| list.0).collect();
    (!values.is_empty()).then_some(values)
}
