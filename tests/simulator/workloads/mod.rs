//! One workload for each feature. A workload has the feature's callers, its part of the app, and its checks.
//!
//! A workload checks each request and each answer as it happens, so a run stops at the step that breaks a promise.

mod actors;
mod grants;
mod keyed;
mod leader;
mod ledger;
mod once;
mod pauses;
mod queues;
mod rooms;
mod sagas;
mod sticky;

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio_util::sync::CancellationToken;

use crate::app::{Reply, Visit, reply};
use crate::client::{Answer, Call};
use crate::cluster::cluster;
use crate::run::TIME_TO_HEAL;
use crate::runtime;
use crate::trace::WORK_FINISHES;
use crate::world::{random, wait};

pub use keyed::check_reply_budget;
pub use queues::{FLOODED_QUEUE, count_flooded_events};

/// Each workload's part of the config file.
pub const ROUTES: [&str; 5] = [actors::ROUTES, ledger::ROUTES, rooms::ROUTES, keyed::ROUTES, leader::ROUTES];

#[derive(Default)]
pub struct Workloads {
    sticky: sticky::Sticky,
    actors: actors::Actors,
    ledger: ledger::Ledger,
    rooms: rooms::Rooms,
    leader: leader::Leader,
    keyed: keyed::Keyed,
    queues: queues::Queues,
    sagas: sagas::Sagas,
}

/// One kind of call. Each run chooses a rate for each kind.
#[derive(Clone, Copy, Debug, PartialEq, strum::VariantArray)]
enum Kind {
    Sticky,
    Owners,
    Turn,
    Ledger,
    Room,
    Leader,
    Keyed,
    Publish,
    Saga,
}

impl Workloads {
    pub async fn set_up(&self) {
        self.queues.declare().await;
        self.ledger.declare().await;
    }

    /// Calls every feature until `stop` is cancelled, and then waits for the last answers.
    pub async fn keep_calling(&'static self, stop: &CancellationToken) {
        let callers =
            join_all(<Kind as strum::VariantArray>::VARIANTS.iter().map(|kind| self.repeat(*kind, stop)));
        tokio::join!(callers, self.queues.keep_operating(stop));
    }

    /// Starts calls at a steady rate, so that a node that hangs holds up no other node's callers.
    async fn repeat(&'static self, kind: Kind, stop: &CancellationToken) {
        // Every run publishes, because an idle store would not notice a sick disk.
        let rates = if kind == Kind::Publish { [2.0, 2.0, 4.0, 12.0] } else { [0.0, 1.0, 2.0, 8.0] };
        let rate: f64 = random::one_of(rates)
            / if matches!(kind, Kind::Saga | Kind::Owners | Kind::Ledger) { 3.0 } else { 1.0 };
        let calls = FuturesUnordered::new();
        while rate > 0.0 && !stop.is_cancelled() {
            calls.push(runtime::spawn(self.call(kind)));
            stop.run_until_cancelled(wait(Duration::from_secs_f64(2.0 * runtime::random::<f64>() / rate)))
                .await;
        }
        calls.count().await;
    }

    /// Makes one call, and returns whether it was served.
    async fn call(&self, kind: Kind) -> bool {
        match kind {
            Kind::Sticky => self.sticky.call().await,
            Kind::Owners => self.sticky.look_up_owners().await,
            Kind::Turn => self.actors.call().await,
            Kind::Ledger => self.ledger.call().await,
            Kind::Room => self.rooms.call().await,
            Kind::Leader => self.leader.call().await,
            Kind::Keyed => self.keyed.call().await,
            Kind::Publish => self.queues.publish().await,
            Kind::Saga => self.sagas.start().await,
        }
    }

    /// Handles a request in the app.
    pub async fn serve(&self, visit: Visit) -> Reply {
        match visit.route.as_str() {
            "sticky" => self.sticky.serve(&visit).await,
            "counter" => self.actors.serve(&visit).await,
            "watch" => self.actors.watch(&visit).await,
            "account" | "hasty" => self.ledger.serve_account(&visit).await,
            "statement" => self.ledger.serve_statement(&visit).await,
            "room" => self.rooms.serve(&visit, &self.actors).await,
            "release" => self.rooms.serve_release(&visit).await,
            "leader" => self.leader.serve(&visit).await,
            "pay" => self.keyed.serve(&visit).await,
            "do" | "undo" => self.sagas.serve(&visit).await,
            "keyed" => self.queues.serve(&visit).await,
            "serial" => {
                self.leader.check_grant(&visit);
                self.queues.serve(&visit).await
            }
            "mailbox" => {
                let _turn = self
                    .actors
                    .begin_turn(visit.json()["events"][0]["key"].as_str().unwrap_or_default(), &visit);
                self.queues.serve(&visit).await
            }
            // Floods go to these routes.
            _ => {
                visit.host.app.work().await;
                reply(200, "x".repeat(20_000))
            }
        }
    }

    /// Checks that every feature serves again and finishes its work, and that the store has lost nothing.
    pub async fn finish(&self) {
        let serves_again = async |kind: Kind| {
            let what = format!("a call of the kind {kind:?} is served");
            cluster().until(WORK_FINISHES, &what, TIME_TO_HEAL, async || self.call(kind).await).await;
        };
        join_all(<Kind as strum::VariantArray>::VARIANTS.iter().copied().map(serves_again)).await;
        self.sagas.finish().await;
        self.keyed.finish().await;
        self.queues.finish().await;
        self.actors.finish(&self.queues).await;
        self.ledger.finish(&self.queues).await;
    }
}

/// Repeats an API call through any node until it gets one of `statuses`, which a healthy cluster must give.
pub async fn call_until(statuses: &[u16], method: &str, target: &str, body: &str) -> Answer {
    let mut answer = Answer::default();
    let succeeds = async || {
        answer = Call::api(&cluster().any_host(), method, target).body(body).send().await;
        statuses.iter().any(|status| answer.is(*status))
    };
    cluster().until(WORK_FINISHES, &format!("{method} {target} succeeds"), TIME_TO_HEAL, succeeds).await;
    answer
}
