//! The `ringway queue` commands.

use anyhow::Result;
use bytesize::ByteSize;
use http::Method;
use serde::Serialize;
use serde_json::json;

use super::client::{self, Client, parameter};
use super::output::{or_dash, print_table, printable, read_json};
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
    /// List the queues
    List,
    /// Show a queue, its holds and the event at its head
    Show {
        /// The queue's name
        queue: Name,
    },
    /// Create a queue, or replace its settings. A setting that you leave out takes its default value
    #[command(
        after_help = "Example:\n  ringway queue create receipts --path /internal/receipts --start-paused"
    )]
    Create {
        /// The queue's name
        queue: Name,
        #[command(flatten)]
        settings: Box<SettingsArgs>,
    },
    /// Publish one event
    #[command(after_help = "Example:\n  ringway queue publish receipts alice '{\"total\": 12}'")]
    Publish {
        /// The queue's name
        queue: Name,
        /// The event's key
        key: String,
        /// The event's data as JSON. Use @FILE to read a file, or - to read standard input
        #[arg(allow_negative_numbers = true)]
        data: String,
        /// The event's id. If the queue has already seen this id, the event is not stored again
        #[arg(long)]
        id: Option<String>,
        /// How long to wait before the event can be delivered
        #[arg(long, value_name = "DURATION")]
        delay: Option<Span>,
    },
    /// Peek at the events that are waiting for delivery
    Peek(PeekArgs),
    /// Pause a queue, and wait until no batch is in flight
    #[command(
        after_help = "Examples:\n  ringway queue pause receipts\n  ringway queue pause receipts --node n2"
    )]
    Pause(Scope),
    /// Resume a queue, by lifting the cluster's hold or one member's hold
    Resume(Scope),
    /// Purge a queue of its waiting and delayed events
    Purge {
        /// The queue's name
        queue: Name,
    },
    /// Replay retained events, so that they are delivered again
    #[command(after_help = "Example:\n  ringway queue replay receipts --key alice")]
    Replay {
        /// The queue's name
        queue: Name,
        #[command(flatten)]
        selection: ReplayRequest,
    },
    /// List, retry, discard or add dead letters
    #[command(
        after_help = "Examples:\n  ringway queue dead-letters receipts\n  ringway queue dead-letters receipts --retry 42 43"
    )]
    DeadLetters {
        #[command(flatten)]
        args: PeekArgs,
        /// Retry the dead letters with these sequence numbers. If you give no number, all are retried
        #[arg(long, num_args = 0.., value_name = "SEQ", group = "action", conflicts_with = "key")]
        retry: Option<Vec<u64>>,
        /// Discard the dead letters with these sequence numbers. If you give no number, all are discarded
        #[arg(long, num_args = 0.., value_name = "SEQ", group = "action", conflicts_with = "key")]
        discard: Option<Vec<u64>>,
        /// Add the waiting event with this sequence number to the dead letters
        #[arg(long, value_name = "SEQ", group = "action", conflicts_with = "key")]
        add: Option<u64>,
    },
    /// Delete a queue
    Delete {
        /// The queue's name
        queue: Name,
        /// Delete the queue even if it holds events. The events are lost
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Args)]
struct PeekArgs {
    /// The queue's name
    queue: Name,
    /// List only the events with this key
    #[arg(long)]
    key: Option<String>,
    /// The maximum number of events to list
    #[arg(long, default_value_t = 20)]
    limit: usize,
}

#[derive(clap::Args)]
struct Scope {
    /// The queue's name
    queue: Name,
    /// Act only on this member. Use `self` for the node that --api names
    #[arg(long, value_name = "MEMBER")]
    node: Option<Name>,
}

#[derive(clap::Args, Serialize)]
struct SettingsArgs {
    /// The path at which the app receives batches
    #[arg(long)]
    path: String,
    /// The delivery order. `key` delivers each key's events in order to the key's owner. `serial` delivers all events
    /// in order to a role's leader
    #[arg(long, value_parser = ["key", "serial"])]
    order: Option<String>,
    /// Create the queue in the paused state
    #[arg(long)]
    start_paused: bool,
    /// Deliver nothing on a node until the node's app answers 200 at this path
    #[arg(long, value_name = "PATH")]
    ready_path: Option<String>,
    /// The number of failed attempts after which an event becomes a dead letter
    #[arg(long, value_name = "N")]
    max_attempts: Option<u32>,
    /// Set any other setting, such as batch_size=50 or retain=1h
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_setting)]
    #[serde(skip)]
    set: Vec<(String, serde_json::Value)>,
}

/// Parses `NAME=VALUE`. A value that is not valid JSON is taken as a string.
fn parse_setting(text: &str) -> Result<(String, serde_json::Value), String> {
    let (name, value) = text.split_once('=').ok_or("write the setting as NAME=VALUE")?;
    Ok((name.into(), value.parse().unwrap_or_else(|_| value.into())))
}

pub async fn run(QueueCommand { verb, client }: QueueCommand) -> Result<()> {
    let client = client.connect()?;
    let target = |queue: &Name, rest: &str| format!("/v1/queues/{queue}{rest}");
    match verb {
        Verb::List => client.show(&client.queues().await?, |queues| print_queues(queues)),
        Verb::Show { queue } => client.show(&client.call(Method::GET, &target(&queue, "")).await?, describe),
        Verb::Create { queue, settings } => {
            let mut body: serde_json::Map<_, _> = serde_json::from_value(json!(settings))?;
            body.retain(|_, value| !value.is_null());
            body.extend(settings.set);
            client
                .show(&client.call_without_timeout(Method::PUT, &target(&queue, ""), &body).await?, describe)
        }
        Verb::Publish { queue, key, data, id, delay } => {
            let event = NewEvent { key, data: read_json(&data)?, id, delay };
            client.show(
                &client.call_without_timeout(Method::POST, &target(&queue, "/events"), &event).await?,
                |receipt: &Receipt| {
                    let verb =
                        if receipt.duplicate { "The queue had already stored" } else { "The queue stored" };
                    let place =
                        receipt.seq.map_or("for later delivery".into(), |seq| format!("as seq {seq}"));
                    print(format_args!("{verb} the event {} {place}.", printable(&receipt.id)));
                },
            )
        }
        Verb::Peek(args) => peek(&client, args, "events").await,
        Verb::Pause(scope) => hold(&client, scope, "pause").await,
        Verb::Resume(scope) => hold(&client, scope, "resume").await,
        Verb::Purge { queue } => {
            client.show(&client.call(Method::POST, &target(&queue, "/purge")).await?, |Purged { purged }| {
                print(format_args!("Events purged: {purged}."));
            })
        }
        Verb::Replay { queue, selection } => client.show(
            &client.call_without_timeout(Method::POST, &target(&queue, "/replay"), &selection).await?,
            |Replayed { replayed }| {
                print(format_args!("Events replayed so far: {replayed}."));
            },
        ),
        Verb::DeadLetters { args, retry, discard, add } => {
            let seqs = |seqs: Vec<u64>| if seqs.is_empty() { json!({}) } else { json!({ "seqs": seqs }) };
            let (action, body, done) = match (retry, discard, add) {
                (Some(chosen), ..) => ("/dead-letters/retry", seqs(chosen), "retried"),
                (_, Some(chosen), _) => ("/dead-letters/discard", seqs(chosen), "discarded"),
                (.., Some(seq)) => ("/dead-letters", json!({ "seq": seq }), "added"),
                _ => return peek(&client, args, "dead-letters").await,
            };
            client.show(
                &client.call_without_timeout(Method::POST, &target(&args.queue, action), &body).await?,
                |DeadLetterCount { count }| {
                    print(format_args!("Dead letters {done}: {count}."));
                },
            )
        }
        Verb::Delete { queue, force } => {
            client.send(Method::DELETE, &target(&queue, &format!("?force={force}")), &()).await?;
            client.show(&json!({ "deleted": queue }), |_| print(format_args!("Deleted the queue {queue}.")))
        }
    }
}

/// Pauses or resumes a queue, as `verb` says. A pause is repeated until no batch is in flight.
async fn hold(client: &Client, Scope { queue, node }: Scope, verb: &str) -> Result<()> {
    let target = format!("/v1/queues/{queue}/{verb}?{}", parameter("node", node.as_ref()));
    let mut reply: HoldChanged = client.call(Method::POST, &target).await?;
    while reply.state == State::Pausing {
        eprintln!("The queue is pausing. Events still in flight: {}.", reply.queue.in_flight);
        let again: HoldChanged = client.call(Method::POST, &target).await?;
        if again.changed {
            return Err(Code::Conflict
                .because("someone resumed the queue while this command waited, and this command has paused it again")
                .into());
        }
        reply = HoldChanged { changed: reply.changed, ..again };
    }
    client.show(&reply, |reply| {
        let tense = if reply.changed { "is now" } else { "was already" };
        let place = node.map(|node| format!(" on {node}"));
        print(format_args!("{queue} {tense} {verb}d{}.", place.unwrap_or_default()));
        print_holds(&reply.queue);
    })
}

/// Prints the events in one of the queue's collections, which is `events` or `dead-letters`.
async fn peek(client: &Client, PeekArgs { queue, key, limit }: PeekArgs, collection: &str) -> Result<()> {
    let target = format!("/v1/queues/{queue}/{collection}?{}", parameter("key", key));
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
        let why = if head.blocked { ". A dead letter blocks this event." } else { "" };
        print(format_args!("At the head: seq {}, id {:?}, key {:?}{why}", head.seq, head.id, head.key));
    }
    if let Some(error) = &queue.last_error {
        print(format_args!("The last delivery failed: {}", printable(error)));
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
