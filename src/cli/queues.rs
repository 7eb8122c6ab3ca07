//! `ringway queue …`.

use anyhow::Result;
use bytesize::ByteSize;
use http::Method;
use serde::Serialize;
use serde_json::json;

use super::client;
use super::client::{Client, parameter};
use super::output::{or_dash, plain, print_table, read_json};
use crate::api::{DeadLetterCount, EventPage, HoldChanged, Purged, ReplayRequest, Replayed};
use crate::config::Name;
use crate::problem::Code;
use crate::process::print;
use crate::queue::{NewEvent, QueueStatus, Receipt, State, StoredEvent};
use crate::units::Span;

#[derive(clap::Args)]
pub struct QueueCommand {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    client: client::Options,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Show every queue
    List,
    /// Show a queue, its holds and what is at its head
    Show { queue: Name },
    /// Declare a queue, or replace its settings. What is left out takes its default
    #[command(
        after_help = "Example:\n  ringway queue create receipts --path /internal/receipts --start-paused"
    )]
    Create {
        queue: Name,
        #[command(flatten)]
        settings: Box<Chosen>,
    },
    /// Publish one event
    #[command(after_help = "Example:\n  ringway queue publish receipts alice '{\"total\": 12}'")]
    Publish {
        queue: Name,
        key: String,
        /// JSON, or @FILE, or - for standard input
        #[arg(allow_negative_numbers = true)]
        data: String,
        /// An event whose id has been seen is stored once
        #[arg(long)]
        id: Option<String>,
        #[arg(long, value_name = "DURATION")]
        delay: Option<Span>,
    },
    /// Show the events that wait
    Peek(Look),
    /// Stop deliveries, and wait until none is in flight
    #[command(
        after_help = "Examples:\n  ringway queue pause receipts\n  ringway queue pause receipts --node n2"
    )]
    Pause(Scope),
    /// Lift the cluster's hold, or one member's
    Resume(Scope),
    /// Drop the events that wait or are delayed
    Purge { queue: Name },
    /// Deliver retained events again
    #[command(after_help = "Example:\n  ringway queue replay receipts --key alice")]
    Replay {
        queue: Name,
        #[command(flatten)]
        which: ReplayRequest,
    },
    /// Show the dead letters, or retry, discard or make one
    #[command(
        after_help = "Examples:\n  ringway queue dead-letters receipts\n  ringway queue dead-letters receipts --retry 42 43"
    )]
    DeadLetters {
        #[command(flatten)]
        look: Look,
        /// Deliver these again, or with none given, all
        #[arg(long, num_args = 0.., value_name = "SEQ", group = "action", conflicts_with = "key")]
        retry: Option<Vec<u64>>,
        /// Drop these, or with none given, all
        #[arg(long, num_args = 0.., value_name = "SEQ", group = "action", conflicts_with = "key")]
        discard: Option<Vec<u64>>,
        /// Make this waiting event a dead letter
        #[arg(long, value_name = "SEQ", group = "action", conflicts_with = "key")]
        add: Option<u64>,
    },
    /// Delete a queue
    Delete {
        queue: Name,
        /// Drop the events that it holds
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Args)]
struct Look {
    queue: Name,
    /// Only this key's
    #[arg(long)]
    key: Option<String>,
    /// The most to show
    #[arg(long, default_value_t = 20)]
    limit: usize,
}

#[derive(clap::Args)]
struct Scope {
    queue: Name,
    /// Only on this member, which may be `self`
    #[arg(long, value_name = "MEMBER")]
    node: Option<Name>,
}

#[derive(clap::Args, Serialize)]
struct Chosen {
    /// Where the app takes batches
    #[arg(long)]
    path: String,
    /// Each key's events in order to its owner, or all in order to a role's leader
    #[arg(long, value_parser = ["key", "serial"])]
    order: Option<String>,
    /// Create it paused
    #[arg(long)]
    start_paused: bool,
    /// Deliver nothing on a node until its app answers 200 here
    #[arg(long, value_name = "PATH")]
    ready_path: Option<String>,
    /// Attempts before a bad event is a dead letter
    #[arg(long, value_name = "N")]
    max_attempts: Option<u32>,
    /// Any other setting, such as batch_size=50 or retain=1h
    #[arg(long, value_name = "NAME=VALUE", value_parser = setting)]
    #[serde(skip)]
    set: Vec<(String, serde_json::Value)>,
}

fn setting(text: &str) -> Result<(String, serde_json::Value), String> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.into(), value.parse().unwrap_or_else(|_| value.into())))
}

pub async fn run(QueueCommand { verb, client }: QueueCommand) -> Result<()> {
    let (client, at) = (client.connect()?, |queue: &Name, rest: &str| format!("/v1/queues/{queue}{rest}"));
    match verb {
        Verb::List => client.show(&client.queues().await?, |queues| print_queues(queues)),
        Verb::Show { queue } => client.show(&client.call(Method::GET, &at(&queue, "")).await?, describe),
        Verb::Create { queue, settings } => {
            let mut body: serde_json::Map<_, _> = serde_json::from_value(json!(settings))?;
            body.retain(|_, value| !value.is_null());
            body.extend(settings.set);
            client.show(&client.order(Method::PUT, &at(&queue, ""), &body).await?, describe)
        }
        Verb::Publish { queue, key, data, id, delay } => {
            let event = NewEvent { key, data: read_json(&data)?, id, delay };
            client.show(
                &client.order(Method::POST, &at(&queue, "/events"), &event).await?,
                |receipt: &Receipt| {
                    let verb = if receipt.duplicate { "Had already stored" } else { "Stored" };
                    let place = receipt.seq.map_or("for later".into(), |seq| format!("as seq {seq}"));
                    print(format_args!("{verb} {} {place}.", plain(&receipt.id)));
                },
            )
        }
        Verb::Peek(look) => peek(&client, look, "events").await,
        Verb::Pause(scope) => hold(&client, scope, "pause").await,
        Verb::Resume(scope) => hold(&client, scope, "resume").await,
        Verb::Purge { queue } => {
            client.show(&client.call(Method::POST, &at(&queue, "/purge")).await?, |Purged { purged }| {
                print(format_args!("Events dropped: {purged}."));
            })
        }
        Verb::Replay { queue, which } => client.show(
            &client.order(Method::POST, &at(&queue, "/replay"), &which).await?,
            |Replayed { replayed }| {
                print(format_args!("Events put back so far: {replayed}."));
            },
        ),
        Verb::DeadLetters { look, retry, discard, add } => {
            let seqs = |seqs: Vec<u64>| if seqs.is_empty() { json!({}) } else { json!({ "seqs": seqs }) };
            let (action, body, done) = match (retry, discard, add) {
                (Some(chosen), ..) => ("/dead-letters/retry", seqs(chosen), "put back"),
                (_, Some(chosen), _) => ("/dead-letters/discard", seqs(chosen), "discarded"),
                (.., Some(seq)) => ("/dead-letters", json!({ "seq": seq }), "made"),
                _ => return peek(&client, look, "dead-letters").await,
            };
            client.show(
                &client.order(Method::POST, &at(&look.queue, action), &body).await?,
                |DeadLetterCount { count }| {
                    print(format_args!("Dead letters {done}: {count}."));
                },
            )
        }
        Verb::Delete { queue, force } => {
            client.send(Method::DELETE, &at(&queue, &format!("?force={force}")), &()).await?;
            client.show(&json!({ "deleted": queue }), |_| print(format_args!("Deleted the queue {queue}.")))
        }
    }
}

async fn hold(client: &Client, Scope { queue, node }: Scope, verb: &str) -> Result<()> {
    let target = format!("/v1/queues/{queue}/{verb}?{}", parameter("node", node.as_ref()));
    let mut reply: HoldChanged = client.call(Method::POST, &target).await?;
    while reply.state == State::Pausing {
        eprintln!("Pausing. Events still in flight: {}.", reply.queue.in_flight);
        let again: HoldChanged = client.call(Method::POST, &target).await?;
        if again.changed {
            return Err(Code::Conflict
                .because("someone resumed the queue meanwhile; it is being paused again")
                .into());
        }
        reply = HoldChanged { changed: reply.changed, ..again };
    }
    client.show(&reply, |reply| {
        let (was, place) =
            (if reply.changed { "is now" } else { "was already" }, node.map(|node| format!(" on {node}")));
        print(format_args!("{queue} {was} {verb}d{}.", place.unwrap_or_default()));
        print_holds(&reply.queue);
    })
}

async fn peek(client: &Client, Look { queue, key, limit }: Look, pile: &str) -> Result<()> {
    let target = format!("/v1/queues/{queue}/{pile}?{}", parameter("key", key));
    let row = |event: &StoredEvent| {
        let StoredEvent { id, key, seq, time, data, attempts, error } = event.clone();
        [seq.to_string(), id, key, time.to_string(), attempts.to_string(), data.to_string(), or_dash(error)]
    };
    client.show(&client.list(&target, limit, |page: EventPage| (page.events, page.next)).await?, |events| {
        print_table(["SEQ", "ID", "KEY", "TIME", "ATTEMPTS", "DATA", "ERROR"], events.iter().map(row));
    })
}

pub fn print_queues(queues: &[QueueStatus]) {
    let row = |queue: &QueueStatus| {
        [
            queue.name.clone(),
            queue.state.to_string(),
            queue.depth.to_string(),
            queue.delayed.to_string(),
            queue.dead_letters.to_string(),
            ByteSize(queue.bytes).to_string(),
            or_dash(queue.head.as_ref().map(|_| Span::seconds(queue.oldest_age.0 / 1000))),
            format!("{:.1}", queue.publish_rate),
            format!("{:.1}", queue.delivery_rate),
            queue.holds.len().to_string(),
        ]
    };
    print_table(
        ["QUEUE", "STATE", "DEPTH", "DELAYED", "DEAD", "SIZE", "OLDEST", "IN/S", "OUT/S", "HOLDS"],
        queues.iter().map(row),
    );
}

fn describe(queue: &QueueStatus) {
    print_queues(std::slice::from_ref(queue));
    print(format_args!("\nSettings: {}\nTotals: {}", json!(queue.settings), json!(queue.totals)));
    if let Some(head) = &queue.head {
        let why = if head.blocked { ", behind a dead letter" } else { "" };
        print(format_args!("At the head: seq {}, id {:?}, key {:?}{why}", head.seq, head.id, head.key));
    }
    if let Some(error) = &queue.last_error {
        print(format_args!("The last delivery failed: {}", plain(error)));
    }
    print_holds(queue);
}

fn print_holds(queue: &QueueStatus) {
    if !queue.holds.is_empty() {
        print("");
        print_table(
            ["HOLD", "NODE", "SINCE"],
            queue
                .holds
                .iter()
                .map(|hold| [hold.kind.to_string(), or_dash(hold.node.as_ref()), hold.since.to_string()]),
        );
    }
}
