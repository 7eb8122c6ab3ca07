//! Faults of apps, and floods of callers.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;

use super::Fault;
use crate::client::Call;
use crate::cluster::cluster;
use crate::host::{GATEWAY_PORT, Host};
use crate::runtime;
use crate::trace::{self, Milestone};
use crate::workloads::{FLOODED_QUEUE, check_reply_budget, count_flooded_events};
use crate::world::{now, random, wait};

const FLOODING_CALLERS: usize = 48;
/// The longest pause between two calls of one of those callers. A simulated node has no limit of CPU, so callers that
/// never paused would only make the run slow.
const MAX_PAUSE: Duration = Duration::from_millis(500);

pub async fn sicken(fault: Fault, host: &Rc<Host>, duration: Duration) -> bool {
    if !host.has_app() {
        return false;
    }
    let app = &host.app;
    match fault {
        Fault::SlowApp => app.delay.set(random::seconds(0.1..=5.0)),
        Fault::HungApp => {
            app.is_hung.set(true);
            // Without a health path, an app counts as hung only once a request has waited for it.
            runtime::spawn(Call::new(host, GATEWAY_PORT, "POST", "/any").send());
        }
        Fault::FailingKeys => app.failure_status.set(Some(random::one_of([500, 502, 503]))),
        _ => {
            app.is_kept_down.set(true);
            app.kill();
        }
    }
    trace::count(fault, format_args!("on {} for {duration:.2?}", host.name));
    wait(duration).await;
    app.delay.take();
    app.is_hung.take();
    app.failure_status.take();
    app.is_kept_down.take();
    trace::note(format_args!("the {fault} on {} ends", host.name));
    true
}

#[derive(Clone, Copy, Debug)]
enum Flood {
    LargeBatches,
    OneActor,
    NewIdempotencyKeys,
    OneIdempotencyKey,
}

pub async fn flood(duration: Duration) -> bool {
    let kind = random::one_of([
        Flood::LargeBatches,
        Flood::OneActor,
        Flood::NewIdempotencyKeys,
        Flood::OneIdempotencyKey,
    ]);
    trace::count(Fault::Flood, format_args!("{kind:?} for {duration:.2?}"));
    let end = now() + duration;
    join_all((0..FLOODING_CALLERS).map(|_| runtime::spawn(keep_calling_until(kind, end)))).await;
    check_reply_budget().await;
    true
}

async fn keep_calling_until(kind: Flood, end: Duration) {
    while now() < end {
        kind.call().await;
        wait(MAX_PAUSE.mul_f64(runtime::random())).await;
    }
}

impl Flood {
    async fn call(self) {
        let call = match self {
            Self::LargeBatches => {
                let event = json!({ "key": "flood", "data": "x".repeat(10_000) });
                let target = format!("/v1/queues/{FLOODED_QUEUE}/batch");
                Call::api(&cluster().any_host(), "POST", &target).body(json!({ "events": [event, event] }))
            }
            Self::OneActor => Call::post("/crowded/1"),
            Self::NewIdempotencyKeys => {
                Call::post("/uploads").header("Idempotency-Key", runtime::random::<u64>())
            }
            Self::OneIdempotencyKey => Call::post("/uploads").header("Idempotency-Key", "repeated"),
        };
        let answer = call.send().await;
        count_flooded_events(answer.json["events"].as_array().map_or(0, Vec::len) as u64);
        trace::reach_if(answer.status == 429, Milestone::LoadRefused);
    }
}
