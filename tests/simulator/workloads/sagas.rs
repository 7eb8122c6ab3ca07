//! Sagas of three steps, some of which the app refuses or a caller cancels.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use futures_util::future::join_all;
use serde_json::json;

use super::call_until;
use crate::app::{Reply, Visit, reply};
use crate::client::Call;
use crate::cluster::cluster;
use crate::run::TIME_TO_HEAL;
use crate::trace::{self, DURABLE, Milestone, NO_UNSAFE_REPEAT, SAGAS_END, WORK_FINISHES, check};
use crate::world::{random, wait};

const STEPS: usize = 3;

#[derive(Default)]
pub struct Sagas(RefCell<Vec<Saga>>);

/// What the callers and the apps have seen of one saga. A step is known by its number.
#[derive(Debug, Default)]
struct Saga {
    is_acknowledged: bool,
    /// The steps whose actions have reached an app, which did not refuse them.
    attempted: BTreeSet<usize>,
    done: BTreeSet<usize>,
    /// The steps whose compensations have succeeded, in the order of their first success.
    undone: Vec<usize>,
    /// The `Idempotency-Key` and the body of each call, by its route and step.
    calls: BTreeMap<(String, usize), (String, Bytes)>,
}

impl Sagas {
    pub async fn start(&self) -> bool {
        let id = self.0.borrow().len();
        self.0.borrow_mut().push(Saga::default());
        let step = |number: usize| {
            let call =
                |route| json!({ "path": format!("/internal/{route}/{id}"), "key": format!("{id}-{number}") });
            json!({
                "name": number.to_string(),
                "input": if random::chance(0.15) { "refuse" } else { "agree" },
                "action": call("do"),
                "compensation": call("undo"),
                "timeout": "2s",
                "retry": { "max_attempts": 3 },
                "compensation_retry": { "max_delay": "1s" },
            })
        };
        let plan = json!({ "steps": Vec::from_iter((0..STEPS).map(step)), "deadline": random::chance(0.2).then_some("2s") });
        let answer =
            Call::api(&cluster().any_host(), "PUT", &format!("/v1/sagas/{id}")).body(plan).send().await;
        self.0.borrow_mut()[id].is_acknowledged = answer.status == 201;
        let is_served = answer.expect_service(&[201]);
        if random::chance(0.1) {
            wait(random::seconds(0.001..=0.5)).await;
            Call::api(&cluster().any_host(), "POST", &format!("/v1/sagas/{id}/cancel")).send().await;
        }
        is_served
    }

    pub async fn serve(&self, visit: &Visit) -> Reply {
        let call = visit.json();
        let id: usize = visit.subject.parse().expect("the path has the saga's id");
        let step: usize =
            call["step"].as_str().and_then(|name| name.parse().ok()).expect("the call names its step");
        let is_action = visit.route == "do";
        let is_refused = is_action && call["input"] == "refuse";
        self.0.borrow_mut()[id].see(id, step, visit, is_refused);
        visit.host.app.work().await;
        if is_refused {
            return reply(422, "");
        }
        if let Some(status) = visit.host.app.fails(&format!("{id}-{step}")) {
            return reply(status, "");
        }
        let saga = &mut self.0.borrow_mut()[id];
        if is_action {
            saga.done.insert(step);
        } else if !saga.undone.contains(&step) {
            saga.undone.push(step);
        }
        reply(200, json!({ "step": step }))
    }

    /// Waits until every saga has ended, and checks that its state is true.
    pub async fn finish(&self) {
        let count = self.0.borrow().len();
        join_all((0..count).map(|id| self.finish_one(id))).await;
    }

    async fn finish_one(&self, id: usize) {
        let mut state = String::new();
        let has_ended = async || {
            let answer = call_until(&[200, 404], "GET", &format!("/v1/sagas/{id}"), "").await;
            state = answer.json["state"].as_str().unwrap_or("missing").into();
            !matches!(state.as_str(), "running" | "compensating")
        };
        cluster().until(WORK_FINISHES, &format!("the saga {id} has ended"), TIME_TO_HEAL, has_ended).await;
        let Saga { is_acknowledged, attempted, done, undone, calls } = &self.0.borrow()[id];
        let is_true = match state.as_str() {
            "missing" => {
                check!(DURABLE, !is_acknowledged && calls.is_empty(), "the saga {id} has disappeared");
                true
            }
            "completed" => done.len() == STEPS && undone.is_empty(),
            "compensated" => {
                attempted.iter().all(|step| undone.contains(step)) && undone.iter().rev().is_sorted()
            }
            _ => false,
        };
        trace::reach_if(!undone.is_empty(), Milestone::SagaCompensated);
        check!(
            SAGAS_END,
            is_true,
            "the saga {id} is {state}: attempted {attempted:?}, done {done:?}, undone {undone:?}"
        );
    }
}

impl Saga {
    /// Checks a call that has just reached an app.
    fn see(&mut self, id: usize, step: usize, visit: &Visit, is_refused: bool) {
        let call = (visit.header("Idempotency-Key").to_owned(), visit.body.clone());
        let is_shared = self
            .calls
            .iter()
            .any(|((route, other), (key, _))| *key == call.0 && (route, *other) != (&visit.route, step));
        check!(
            NO_UNSAFE_REPEAT,
            !call.0.is_empty() && !is_shared,
            "a call of the saga {id} has no key of its own"
        );
        if let Some(earlier) = self.calls.insert((visit.route.clone(), step), call.clone()) {
            trace::reach(Milestone::SagaCallRepeated);
            check!(
                NO_UNSAFE_REPEAT,
                earlier == call,
                "the saga {id} sent {earlier:?}, and repeated it as {call:?}"
            );
        }
        if visit.route == "do" {
            let is_due = step == 0 || self.done.contains(&(step - 1));
            check!(SAGAS_END, is_due, "the saga {id} began step {step} before the step before it was done");
            self.attempted.extend((!is_refused).then_some(step));
        }
    }
}
