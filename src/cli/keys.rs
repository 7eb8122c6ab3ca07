//! What is stored by key: `ringway actor …` and `ringway idempotency …`.

use anyhow::Result;
use bytesize::ByteSize;
use http::Method;
use serde_json::json;

use super::client;
use super::client::{Client, escaped, parameter};
use super::output::{or_dash, plain, print_table};
use crate::api::{ActorPage, ActorState, ClearedKeys, IdempotencyRecords, IdempotencyUsagePage};
use crate::config::Name;
use crate::idempotency;
use crate::idempotency::UsageStatus;
use crate::process::print;
use crate::units::Span;

#[derive(clap::Args)]
pub struct ActorCommand {
    #[command(subcommand)]
    verb: ActorVerb,
    #[command(flatten)]
    client: client::Options,
}

#[derive(clap::Subcommand)]
enum ActorVerb {
    /// Show the keys that have state
    List {
        actor: Name,
        /// The most to show
        #[arg(long, default_value_t = 100)]
        limit: usize,
    },
    /// Show one key's state
    Show { actor: Name, key: String },
    /// Delete one key's state
    Delete { actor: Name, key: String },
}

pub async fn run_actor(ActorCommand { verb, client }: ActorCommand) -> Result<()> {
    let client = client.connect()?;
    match verb {
        ActorVerb::List { actor, limit } => {
            let keys = client
                .list(&format!("/v1/actors/{actor}?"), limit, |page: ActorPage| (page.keys, page.next))
                .await?;
            client.show(&keys, |keys| keys.iter().for_each(|key| print(plain(key))))
        }
        ActorVerb::Show { actor, key } => {
            let saved = client.call(Method::GET, &format!("/v1/actors/{actor}/{}", escaped(key))).await?;
            client.show(&saved, |ActorState { state, version, fence }| {
                print(format_args!("Version {version}, fence {fence}\n{}", plain(&state.to_string())));
            })
        }
        ActorVerb::Delete { actor, key } => {
            client.send(Method::DELETE, &format!("/v1/actors/{actor}/{}", escaped(&key)), &()).await?;
            client.show(&json!({ "deleted": key }), |_| {
                print(format_args!("The {actor} {key:?} has no state."))
            })
        }
    }
}

#[derive(clap::Args)]
pub struct IdempotencyCommand {
    #[command(subcommand)]
    verb: IdempotencyVerb,
    #[command(flatten)]
    client: client::Options,
}

#[derive(clap::Subcommand)]
enum IdempotencyVerb {
    /// Show what each route's keys take in the store
    List,
    /// Show what became of the requests with a key
    Show {
        #[command(flatten)]
        scope: Scope,
        /// The Idempotency-Key, without quotes
        key: String,
    },
    /// Free a key, so that the next request with it runs
    #[command(group = clap::ArgGroup::new("which").args(["key", "all"]).required(true))]
    Clear {
        #[command(flatten)]
        scope: Scope,
        /// The Idempotency-Key, without quotes
        key: Option<String>,
        /// Free every key of the route, apart from those whose requests are running
        #[arg(long, conflicts_with = "routing_key")]
        all: bool,
    },
}

#[derive(clap::Args)]
struct Scope {
    /// The route's name in the config
    route: Name,
    /// Only under this routing key
    #[arg(long, value_name = "KEY")]
    routing_key: Option<String>,
}

impl Scope {
    fn target(&self, key: &str) -> String {
        format!(
            "/v1/idempotency/{}/{}?{}",
            self.route,
            escaped(key),
            parameter("routing_key", self.routing_key.as_ref())
        )
    }
}

impl Client {
    pub async fn idempotency_usage(&self) -> Result<Vec<UsageStatus>> {
        self.list("/v1/idempotency?", usize::MAX, |page: IdempotencyUsagePage| (page.routes, page.next)).await
    }
}

pub async fn run_idempotency(IdempotencyCommand { verb, client }: IdempotencyCommand) -> Result<()> {
    let client = client.connect()?;
    match verb {
        IdempotencyVerb::List => {
            client.show(&client.idempotency_usage().await?, |routes| print_usage(routes))
        }
        IdempotencyVerb::Show { scope, key } => {
            client.show(&client.call(Method::GET, &scope.target(&key)).await?, print_records)
        }
        IdempotencyVerb::Clear { scope, key: Some(key), .. } => {
            client.send(Method::DELETE, &scope.target(&key), &()).await?;
            client.show(&json!({ "cleared": key }), |_| print("The key is free."))
        }
        IdempotencyVerb::Clear { scope: Scope { route, .. }, key: None, .. } => {
            let cleared = client.order(Method::DELETE, &format!("/v1/idempotency/{route}"), &()).await?;
            client.show(&cleared, |ClearedKeys { cleared }| {
                print(format_args!("Keys that are free again: {cleared}."))
            })
        }
    }
}

fn print_usage(routes: &[UsageStatus]) {
    let row = |usage: &UsageStatus| {
        [
            usage.route.clone(),
            usage.keys.to_string(),
            or_dash(usage.max_keys),
            ByteSize(usage.reply_bytes).to_string(),
            or_dash(usage.max_bytes.map(ByteSize)),
            usage.replies_not_kept.to_string(),
            usage.keys_refused.to_string(),
        ]
    };
    let heading = ["ROUTE", "KEYS", "MAX KEYS", "REPLIES", "MAX BYTES", "REPLIES NOT KEPT", "KEYS REFUSED"];
    print_table(heading, routes.iter().map(row));
}

fn print_records(IdempotencyRecords { records }: &IdempotencyRecords) {
    let row = |record: &idempotency::Status| {
        let expires_in = Span::seconds(record.expires_in.0 / 1000).to_string();
        [
            record.routing_key.clone(),
            record.state.to_string(),
            or_dash(record.status),
            record.started.to_string(),
            expires_in,
        ]
    };
    print_table(["ROUTING KEY", "STATE", "STATUS", "STARTED", "EXPIRES IN"], records.iter().map(row));
}
