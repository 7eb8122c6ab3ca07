//! The app that `dev` runs by default. The app counts requests in memory, so a count is right only if all the
//! requests for a key reach one instance.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use axum::Json;
use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, Uri};
use serde::Deserialize;
use serde_json::json;
use tokio::net::TcpListener;

use crate::cli::output::printable;
use crate::json::RawJson;
use crate::process::print;
use crate::proxy::headers::RINGWAY_KEY;

pub const QUEUE: &str = "demo";
pub const QUEUE_PATH: &str = "/internal/demo";
/// The maximum number of keys to count. At this limit, all the counts are reset.
const MAX_KEYS: usize = 100_000;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, env = "PORT")]
    port: u16,
    #[arg(long, env = "RINGWAY_NAME")]
    name: String,
}

struct Counter {
    name: String,
    counts: Mutex<HashMap<String, u64>>,
}

pub async fn run(Options { port, name }: Options) -> Result<()> {
    let app = Router::new()
        .route(QUEUE_PATH, post(print_batch).layer(DefaultBodyLimit::disable()))
        .fallback(count)
        .with_state(Arc::new(Counter { name, counts: Mutex::default() }));
    Ok(axum::serve(TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?, app).await?)
}

/// Counts a request under its `Ringway-Key`, or under its path if it has no such header.
async fn count(
    State(counter): State<Arc<Counter>>,
    uri: Uri,
    headers: HeaderMap,
) -> impl axum::response::IntoResponse {
    let key =
        headers.get(RINGWAY_KEY).map_or(uri.path().into(), |key| String::from_utf8_lossy(key.as_bytes()));
    let mut counts = counter.counts.lock().expect("no holder panics");
    if counts.len() >= MAX_KEYS {
        counts.clear();
    }
    let count = *counts.entry(key.to_string()).and_modify(|count| *count += 1).or_insert(1);
    (
        [(CONTENT_TYPE, "application/json")],
        format!("{}\n", json!({ "app": counter.name, "key": key, "count": count })),
    )
}

#[derive(Deserialize)]
struct Batch {
    events: Vec<Event>,
}

#[derive(Deserialize)]
struct Event {
    seq: u64,
    key: String,
    data: RawJson,
}

async fn print_batch(State(counter): State<Arc<Counter>>, Json(batch): Json<Batch>) {
    for Event { seq, key, data } in batch.events {
        print(printable(&format!("{}'s app | event {seq} for {key}: {data}", counter.name)));
    }
}
