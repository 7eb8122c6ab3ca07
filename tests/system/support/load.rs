//! Steady traffic from a few callers, each request marked so that apps can be asked what they saw.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::app::App;
use super::http::{Answer, get};
use super::until;

const MAX_REQUESTS_PER_CALLER: usize = 20_000;

pub struct Load {
    done: Arc<Mutex<Vec<Exchange>>>,
    stop: CancellationToken,
    callers: JoinSet<()>,
}

#[derive(Debug)]
pub struct Exchange {
    pub id: String,
    pub method: &'static str,
    pub answer: Answer,
}

impl Load {
    pub fn start(gateways: &[SocketAddr]) -> Self {
        let mut load = Self { done: Arc::default(), stop: CancellationToken::new(), callers: JoinSet::new() };
        for (gateway, method) in gateways.iter().flat_map(|gateway| [(*gateway, "GET"), (*gateway, "POST")]) {
            let (done, stop) = (load.done.clone(), load.stop.clone());
            load.callers.spawn(async move {
                for number in (0..MAX_REQUESTS_PER_CALLER).take_while(|_| !stop.is_cancelled()) {
                    let id = format!("{gateway} {method} {number}");
                    let call =
                        get(gateway, "/").method(method).key(&format!("key-{number}")).header("x-id", &id);
                    let answer = call.body(if method == "POST" { "pay" } else { "" }).await;
                    done.lock().unwrap().push(Exchange { id, method, answer });
                }
            });
        }
        load
    }

    /// Waits until this many more requests have been answered.
    pub async fn advance(&self, count: usize) {
        let goal = self.done.lock().unwrap().len() + count;
        until("the load goes on", async || self.done.lock().unwrap().len() >= goal).await;
    }

    /// Checks that no POST ran twice, and that each was answered truthfully. Returns those that failed.
    pub async fn finish(self, apps: &[App]) -> Vec<Exchange> {
        self.advance(100).await;
        self.stop.cancel();
        self.callers.join_all().await;
        let mut posts = HashSet::new();
        for seen in apps.iter().flat_map(App::seen).filter(|seen| seen.method == "POST") {
            assert!(posts.insert(seen.headers["x-id"].to_str().unwrap().to_owned()), "{seen:?} ran twice");
        }
        let mut failed = std::mem::take(&mut *self.done.lock().unwrap());
        failed.retain(|exchange| exchange.answer.status != 200);
        for exchange in failed.iter().filter(|exchange| posts.contains(&exchange.id)) {
            assert_eq!(exchange.answer.json()["outcome"], "unknown", "{exchange:?}");
        }
        failed
    }
}
