//! The `ringway actor` and `ringway idempotency` commands, which both act on data that is stored by key.

use anyhow::Result;
use bytesize::ByteSize;
use http::Method;
use serde_json::json;

use super::client::{self, Client, parameter, percent_encoded};
use super::output::{or_dash, print_table, printable};
use crate::api::{ActorPage, ActorState, ClearedKeys, IdempotencyRecords, IdempotencyUsagePage};
use crate::config::Name;
use crate::idempotency::{self, UsageStatus};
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
    /// List an actor's keys that have saved state
    List {
        /// The actor's name
        actor: Name,
        /// The maximum number of keys to list
        #[arg(long, default_value_t = 100)]
        limit: usize,
    },
    /// Show an actor's state for one key
    Show {
        /// The actor's name
        actor: Name,
        /// The key that the state is saved under
        key: String,
    },
    /// Delete an actor's state for one key
    Delete {
        /// The actor's name
        actor: Name,
        /// The key that the state is saved under
        key: String,
    },
}

pub async fn run_actor(ActorCommand { verb, client }: ActorCommand) -> Result<()> {
    let client = client.connect()?;
    match verb {
        ActorVerb::List { actor, limit } => {
            let keys = client
                .list(&format!("/v1/actors/{actor}?"), limit, |page: ActorPage| (page.keys, page.next))
                .await?;
            client.show(&keys, |keys| keys.iter().for_each(|key| print(printable(key))))
        }
        ActorVerb::Show { actor, key } => {
            let saved =
                client.call(Method::GET, &format!("/v1/actors/{actor}/{}", percent_encoded(key))).await?;
            client.show(&saved, |ActorState { state, version, fence }| {
                print(format_args!("Version {version}, fence {fence}\n{}", printable(&state.to_string())));
            })
        }
        ActorVerb::Delete { actor, key } => {
            client
                .send(Method::DELETE, &format!("/v1/actors/{actor}/{}", percent_encoded(&key)), &())
                .await?;
            client.show(&json!({ "deleted": key }), |_| {
                print(format_args!("The {actor} {key:?} now has no state."))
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
    /// List the space that each route's idempotency keys use in the store
    List,
    /// Show the state of the requests that used an idempotency key
    Show {
        #[command(flatten)]
        scope: Scope,
        /// The Idempotency-Key, without quotes
        key: String,
    },
    /// Clear an idempotency key, so that the next request with the key runs
    #[command(group = clap::ArgGroup::new("which").args(["key", "all"]).required(true))]
    Clear {
        #[command(flatten)]
        scope: Scope,
        /// The Idempotency-Key, without quotes
        key: Option<String>,
        /// Clear all the route's keys, except the keys of requests that are still running
        #[arg(long, conflicts_with = "routing_key")]
        all: bool,
    },
}

#[derive(clap::Args)]
struct Scope {
    /// The route's name in the config
    route: Name,
    /// Act only on the record under this routing key
    #[arg(long, value_name = "KEY")]
    routing_key: Option<String>,
}

impl Scope {
    fn target(&self, key: &str) -> String {
        format!(
            "/v1/idempotency/{}/{}?{}",
            self.route,
            percent_encoded(key),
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
            client.show(&json!({ "cleared": key }), |_| print("The key is cleared."))
        }
        IdempotencyVerb::Clear { scope: Scope { route, .. }, key: None, .. } => {
            let cleared =
                client.call_without_timeout(Method::DELETE, &format!("/v1/idempotency/{route}"), &()).await?;
            client.show(&cleared, |ClearedKeys { cleared }| print(format_args!("Keys cleared: {cleared}.")))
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
