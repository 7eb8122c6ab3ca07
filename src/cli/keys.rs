//! What is stored by key: `ringway actor …` and `ringway idempotency …`.

use anyhow::Result;
use http::Method;
use serde_json::json;

use super::client::{self, escaped, parameter};
use super::output::{or_dash, plain, print_table};
use crate::api::{ActorPage, IdempotencyRecords};
use crate::config::Name;
use crate::process::print;
use crate::units::Span;
use crate::{actor, idempotency};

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
            client.show(&saved, |actor::State { state, version, fence }| {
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
    /// Show what became of the requests with a key
    Show(Which),
    /// Free a key, so that the next request with it runs
    Clear(Which),
}

#[derive(clap::Args)]
struct Which {
    /// The route's name in the config
    route: Name,
    /// The Idempotency-Key, without quotes
    key: String,
    /// Only under this routing key
    #[arg(long, value_name = "KEY")]
    routing_key: Option<String>,
}

pub async fn run_idempotency(IdempotencyCommand { verb, client }: IdempotencyCommand) -> Result<()> {
    let (IdempotencyVerb::Show(Which { route, key, routing_key })
    | IdempotencyVerb::Clear(Which { route, key, routing_key })) = &verb;
    let target = format!(
        "/v1/idempotency/{route}/{}?{}",
        escaped(key),
        parameter("routing_key", routing_key.as_ref())
    );
    let client = client.connect()?;
    if matches!(verb, IdempotencyVerb::Clear(_)) {
        client.send(Method::DELETE, &target, &()).await?;
        return client.show(&json!({ "cleared": key }), |_| print("The key is free."));
    }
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
    client.show(&client.call(Method::GET, &target).await?, |IdempotencyRecords { records }| {
        print_table(["ROUTING KEY", "STATE", "STATUS", "STARTED", "EXPIRES IN"], records.iter().map(row));
    })
}
