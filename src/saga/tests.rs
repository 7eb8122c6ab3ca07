//! Tests of sagas on a simulated store, with a node that dies at chosen moments.

use serde_json::json;

use super::machine::commands::{Claim, RecordAttempt, Start};
use super::machine::plan::Side;
use super::machine::progress::{AttemptResult, State, Task};
use super::machine::records::Claimant;
use super::*;
use crate::json::RawJson;
use crate::session;
use crate::store::Sandbox;
use crate::units::Span;

const ID: &str = "order/1";

/// The point at which a node dies.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Crash {
    BeforeCall,
    BeforeRecord,
}

struct Rig {
    store: Sandbox,
    /// Each call that was attempted, with its log time. `+0` is the action of step 0, and `-2` is the compensation of
    /// step 2.
    calls: Vec<(String, u64)>,
}

impl Rig {
    fn new(deadline: Option<&str>) -> Self {
        let step = |name| json!({ "name": name, "action": { "path": "/do" }, "compensation": { "path": "/undo" }, "retry": { "max_attempts": 3 }, "compensation_retry": { "max_attempts": 2 } });
        let plan: SagaPlan = serde_json::from_str(
            &json!({ "steps": (["a", "b", "c"].map(step)), "deadline": deadline }).to_string(),
        )
        .unwrap();
        let mut store = Sandbox::with(&[session::register, register]);
        store
            .apply(Start {
                id: ID.into(),
                nonce: "n".into(),
                plan: plan.into(),
                retain: Span::seconds(86_400),
                trace: None,
                claimant: None,
            })
            .unwrap();
        Self { store, calls: Vec::new() }
    }

    fn status(&self) -> SagaStatus {
        self.store.answer(Load(ID.into())).unwrap().status()
    }

    /// Runs the saga for a minute of log time. If `crash` is set, the node dies once, at the assignment with that
    /// number.
    fn run(&mut self, crash: Option<(usize, Crash)>, mut app: impl FnMut(&str) -> AttemptResult) -> State {
        let mut count = 0;
        for _ in 0..600 {
            let session = self.store.apply(session::Command::Open { node: String::new() });
            let claimant = Claimant { session, token: 1 };
            self.store.apply(Claim { claimant, count: 1 });
            let mut next = self.store.answer(Load(ID.into())).unwrap().saga.assignment(claimant);
            while let Some(assignment) = next {
                let dies = crash.filter(|(at, _)| *at == count).map(|(_, how)| how);
                let Task { step, side } = assignment.task;
                count += 1;
                if dies == Some(Crash::BeforeCall) {
                    break;
                }
                let call = format!("{}{step}", if side == Side::Action { '+' } else { '-' });
                let report = app(&call);
                self.calls.push((call, self.store.context.now));
                if dies.is_some() {
                    break;
                }
                let record = || RecordAttempt {
                    id: ID.into(),
                    claimant,
                    turn: Some(assignment.turn),
                    report: report.clone(),
                    chance: 0.0,
                    goes_on: true,
                };
                next = self.store.apply(record());
                assert_eq!(self.store.apply(record()), next, "a report that is sent twice counts once");
            }
            self.store.apply(session::Command::Close { session });
            self.store.pass(100);
        }
        self.status().state.into()
    }

    /// Returns all the calls in order, as in `+0+1-0`.
    fn call_history(&self) -> String {
        self.calls.iter().map(|(call, _)| call.as_str()).collect()
    }
}

fn ok() -> AttemptResult {
    AttemptResult::Succeeded(RawJson::default())
}

fn error() -> AttemptResult {
    AttemptResult::Failed { error: "500".into(), elapsed: Span(0), retry_after: Span(0) }
}

fn refusing(calls: &[&str]) -> impl Fn(&str) -> AttemptResult {
    move |call| if calls.contains(&call) { AttemptResult::Refused("422".into()) } else { ok() }
}

#[test]
fn a_crash_at_any_boundary_repeats_at_most_that_call() {
    for (refused, calls, end) in [
        (&[][..], &["+0", "+1", "+2"][..], State::Completed),
        (&["+2"], &["+0", "+1", "+2", "-1", "-0"], State::Compensated),
    ] {
        for (at, how) in (0..calls.len()).flat_map(|at| [(at, Crash::BeforeCall), (at, Crash::BeforeRecord)])
        {
            let mut rig = Rig::new(None);
            let mut expected = calls.to_vec();
            if refused.contains(&calls[at]) {
                // The app may have acted on the lost attempt, although it refused the next attempt.
                expected.insert(at + 1, "-2");
            }
            if how == Crash::BeforeRecord {
                expected.insert(at, calls[at]);
            }
            assert_eq!(
                (rig.run(Some((at, how)), refusing(refused)), rig.call_history()),
                (end, expected.concat()),
                "{at} {how:?}"
            );
        }
    }
}

#[test]
fn a_step_in_doubt_is_compensated_once_its_timeout_has_passed() {
    let mut rig = Rig::new(None);
    assert_eq!(rig.run(None, |call| if call == "+1" { error() } else { ok() }), State::Compensated);
    assert_eq!(rig.call_history(), "+0+1+1+1-1-0");
    assert_eq!(rig.calls[4].1 - rig.calls[3].1, 10_000);
}

#[test]
fn a_step_that_was_never_sent_is_not_compensated_and_being_held_back_uses_no_attempt() {
    let mut rig = Rig::new(None);
    let mut waits = 0..4;
    rig.run(None, |call| match call {
        "+1" if waits.next().is_some() => AttemptResult::HeldBack("breaker".into()),
        "+1" => AttemptResult::NotSent("refused".into()),
        _ => ok(),
    });
    assert_eq!((rig.call_history(), rig.status().steps[1].attempts), (format!("+0{}-0", "+1".repeat(7)), 3));
}

#[test]
fn a_deadline_turns_a_waiting_saga_back() {
    let mut rig = Rig::new(Some("1s"));
    let state =
        rig.run(None, |call| if call == "+1" { AttemptResult::HeldBack("breaker".into()) } else { ok() });
    assert_eq!((state, rig.calls.last()), (State::Compensated, Some(&("-0".into(), 1000))));
}

#[test]
fn a_compensation_that_cannot_succeed_is_stuck_until_it_is_retried_or_skipped() {
    let mut rig = Rig::new(None);
    assert_eq!(
        rig.run(None, |call| if call == "-1" { error() } else { refusing(&["+2"])(call) }),
        State::Stuck
    );
    rig.store.apply(OperatorCommand::Resume { id: ID.into(), skips: false }).unwrap();
    assert_eq!(rig.run(None, refusing(&["-1"])), State::Stuck);
    rig.store.apply(OperatorCommand::Resume { id: ID.into(), skips: true }).unwrap();
    assert_eq!(
        (rig.run(None, refusing(&[])), rig.call_history()),
        (State::Compensated, "+0+1+2-1-1-1-0".into())
    );
    assert_eq!(
        rig.status().steps.iter().map(|step| step.state.to_string()).collect::<Vec<_>>(),
        ["compensated", "skipped", "failed"]
    );
}

#[test]
fn a_finished_saga_expires_and_leaves_nothing() {
    let mut rig = Rig::new(Some("1h"));
    rig.run(None, |_| ok());
    assert!(rig.store.apply(OperatorCommand::Cancel(ID.into())).is_err());
    rig.store.pass(86_400_000);
    assert_eq!(rig.store.rows.keys().collect::<Vec<_>>(), ["saga/bell", "saga/counts"]);
    assert_eq!(rig.store.answer(Counts), [0; 5]);
}

#[test]
fn a_restored_saga_waits_with_no_deadline_and_undoes_every_step_that_it_may_have_run() {
    let mut rig = Rig::new(Some("1s"));
    machine::commands::after_restore(&mut rig.store.rows, rig.store.context).unwrap();
    assert_eq!((rig.run(None, |_| ok()), rig.call_history()), (State::Running, String::new()));
    rig.store.apply(OperatorCommand::Cancel(ID.into())).unwrap();
    rig.store.apply(OperatorCommand::Resume { id: ID.into(), skips: false }).unwrap();
    assert_eq!((rig.run(None, |_| ok()), rig.call_history()), (State::Compensated, "-2-1-0".into()));
}
