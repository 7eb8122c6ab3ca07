//! Idempotency keys. Each payment is sent three times, through any nodes.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;

use super::once::AtMostOnce;
use crate::app::{Reply, Visit, reply};
use crate::client::{Answer, Call};
use crate::cluster::cluster;
use crate::run::TIME_TO_HEAL;
use crate::runtime;
use crate::trace::{self, BOUNDED, DURABLE, Milestone, NO_UNSAFE_REPEAT, WORK_FINISHES, check};
use crate::world::{random, wait};

pub const ROUTES: &str = r#"
    [routes.pay]
    path = "/pay/{id}"
    key = "path:id"
    idempotency = { caller = "none" }
    [routes.uploads]
    path = "/uploads"
    idempotency = { caller = "none", max_bytes = "1MiB" }
"#;
/// The `max_bytes` of the route `uploads`, which only floods use.
const MAX_REPLY_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct Keyed {
    requests: AtMostOnce,
    /// The random receipt with which the app answered each payment.
    receipts: RefCell<BTreeMap<usize, u64>>,
    /// Whether a caller has got each payment's receipt.
    confirmed: RefCell<BTreeMap<usize, bool>>,
}

impl Keyed {
    pub async fn call(&self) -> bool {
        let number = self.requests.begin();
        self.confirmed.borrow_mut().insert(number, false);
        let repeat = async |delay: Duration| {
            wait(delay).await;
            self.send(number).await
        };
        let delays = [Duration::ZERO, random::seconds(0.001..=0.1), random::seconds(0.1..=2.0)];
        let [first, second, third] = delays.map(repeat);
        let (first, second, third) = tokio::join!(first, second, third);
        // Of the three calls, one runs. The others may find it still running, or lost before a guarantee began.
        let is_served = [&first, &second, &third].iter().any(|answer| answer.is(200));
        first.expect_service(if is_served || second.has_hung_up || third.has_hung_up {
            &[200, 409]
        } else {
            &[200]
        });
        second.expect_service(&[200, 409, 502]);
        third.expect_service(&[200, 409, 502]);
        is_served
    }

    async fn send(&self, number: usize) -> Answer {
        let was_confirmed = self.confirmed.borrow()[&number];
        let call = Call::post(&format!("/pay/{number}"))
            .header("Idempotency-Key", number)
            .header("X-Number", number);
        let answer = call.body(number).send().await;
        if answer.is(200) {
            let receipt = self.receipts.borrow().get(&number).copied();
            check!(
                NO_UNSAFE_REPEAT,
                answer.json.as_u64() == receipt,
                "the receipt is {receipt:?}, yet {answer}"
            );
            self.confirmed.borrow_mut().insert(number, true);
        }
        let is_unknown = answer.code() == "outcome_unknown";
        check!(DURABLE, !(was_confirmed && is_unknown), "a caller has had the reply, yet {answer}");
        trace::reach_if(is_unknown, Milestone::KeyLeftUnknown);
        trace::reach_if(answer.headers.contains_key("Idempotent-Replayed"), Milestone::ReplyReplayed);
        answer
    }

    pub async fn serve(&self, visit: &Visit) -> Reply {
        let receipt = u64::from(runtime::random::<u32>());
        self.receipts.borrow_mut().insert(self.requests.run(visit), receipt);
        visit.host.app.work().await;
        reply(200, receipt)
    }

    /// Repeats some payments once more. No key may stay in use, and no repeat may run again.
    pub async fn finish(&self) {
        let numbers = random::shuffled(self.confirmed.borrow().keys().copied());
        let repeat = async |number: usize| {
            let is_settled = async || matches!(self.send(number).await.status, 200 | 410 | 502);
            cluster()
                .until(WORK_FINISHES, &format!("the key {number} is settled"), TIME_TO_HEAL, is_settled)
                .await;
        };
        join_all(numbers.into_iter().take(30).map(repeat)).await;
    }
}

/// Checks that the route which floods use has stayed within its budget.
pub async fn check_reply_budget() {
    let usage = Call::api(&cluster().any_host(), "GET", "/v1/idempotency/uploads").send().await;
    let is_within_budget =
        !usage.is(200) || usage.json["reply_bytes"].as_u64().is_some_and(|bytes| bytes <= MAX_REPLY_BYTES);
    check!(BOUNDED, is_within_budget, "a route keeps too many replies: {usage}");
}
