use std::time::Duration;

use super::breaker::{Breaker, Ticket};
use super::{BreakerState, Cause, IfUnreachable, Reading, Subject, Verdict};
use crate::config;
use crate::runtime::Instant;

const OPEN_FOR: Duration = Duration::from_secs(2);

/// A breaker with a simulated clock.
struct Bench {
    breaker: Breaker,
    now: Instant,
}

fn request(key: u32, path: u32) -> Subject {
    Subject([Some(key), Some(path), None, None])
}

impl Bench {
    fn new(probes: u32) -> Self {
        Self {
            breaker: Breaker::new(config::Breaker { failures: 3, open_for: OPEN_FOR, probes }),
            now: Instant::now(),
        }
    }

    fn half_open(probes: u32) -> Self {
        let mut bench = Self::new(probes);
        (1..4).for_each(|id| bench.run(request(id, id), Verdict::Failed));
        bench.now += OPEN_FOR;
        bench
    }

    fn admit(&mut self, subject: Subject) -> Option<Ticket> {
        self.try_admit(subject, IfUnreachable::Leaves).ok()
    }

    fn try_admit(&mut self, subject: Subject, if_unreachable: IfUnreachable) -> Result<Ticket, Cause> {
        self.breaker.admit(subject, if_unreachable, self.now)
    }

    fn finish(&mut self, ticket: Ticket, verdict: Verdict) {
        self.breaker.record(ticket, request(0, 0), verdict, self.now);
    }

    fn run(&mut self, subject: Subject, verdict: Verdict) {
        let ticket = self.admit(subject).expect("it is admitted");
        self.breaker.record(ticket, subject, verdict, self.now);
    }

    fn state(&mut self) -> BreakerState {
        self.breaker.read(self.now).state
    }
}

#[test]
fn only_failures_in_a_row_open_it() {
    let mut bench = Bench::new(1);
    for (index, verdict) in (0..).zip([
        Verdict::Failed,
        Verdict::Failed,
        Verdict::Healthy,
        Verdict::Failed,
        Verdict::Inconclusive,
        Verdict::Failed,
    ]) {
        bench.run(request(index, index), verdict);
    }
    assert_eq!(bench.state(), BreakerState::Closed);
    bench.run(request(7, 7), Verdict::Failed);
    assert_eq!(bench.breaker.read(bench.now), Reading { state: BreakerState::Open, partial: false });
    assert_eq!(bench.admit(request(8, 8)), None);
}

#[test]
fn one_bad_key_and_one_bad_path_shut_out_only_themselves() {
    let mut bench = Bench::new(1);
    (1..4).for_each(|path| bench.run(request(13, path), Verdict::Failed));
    (1..4).for_each(|key| bench.run(request(key, 66), Verdict::Failed));
    bench.run(request(1, 1), Verdict::Healthy);
    assert_eq!([bench.admit(request(13, 9)), bench.admit(request(9, 66))], [None, None]);
    assert_eq!(bench.breaker.read(bench.now), Reading { state: BreakerState::Open, partial: true });

    for _ in 0..10 {
        bench.now += OPEN_FOR;
        bench.run(request(13, 9), Verdict::Failed);
        bench.run(request(9, 66), Verdict::Failed);
    }
    bench.run(request(1, 1), Verdict::Healthy);
    bench.now += Duration::from_secs(120);
    assert_eq!(bench.state(), BreakerState::Closed);
}

#[test]
fn an_unreachable_upstream_is_shut_out_for_everyone_even_after_one_key() {
    let mut bench = Bench::new(1);
    (0..3).for_each(|_| bench.run(request(1, 1), Verdict::Unreachable));
    assert_eq!(bench.admit(request(2, 2)), None);
}

#[test]
fn half_open_admits_its_probes_and_closes_when_all_succeed() {
    let mut bench = Bench::half_open(2);
    let probes = [(); 3].map(|()| bench.admit(request(0, 0)));
    assert_eq!(probes.map(|probe| probe.is_some()), [true, true, false]);
    bench.finish(probes[0].unwrap(), Verdict::Healthy);
    assert_eq!((bench.state(), bench.admit(request(0, 0))), (BreakerState::HalfOpen, None));
    bench.finish(probes[1].unwrap(), Verdict::Healthy);
    assert!(bench.breaker.is_calm());
}

#[test]
fn a_failed_probe_opens_it_again() {
    let mut bench = Bench::half_open(2);
    bench.run(request(0, 0), Verdict::Failed);
    assert_eq!(bench.state(), BreakerState::Open);
}

#[test]
fn a_probe_that_is_cancelled_or_hangs_gives_its_place_back() {
    let mut bench = Bench::half_open(1);
    bench.run(request(0, 0), Verdict::Inconclusive);
    let slow = bench.admit(request(0, 0)).unwrap();
    assert_eq!(bench.admit(request(0, 0)), None);
    bench.now += OPEN_FOR;
    assert!(bench.admit(request(0, 0)).is_some());
    bench.finish(slow, Verdict::Healthy);
    assert_eq!(
        bench.state(),
        BreakerState::Closed,
        "an upstream whose every reply is slow can still recover"
    );
}

#[test]
fn a_request_from_before_it_opened_is_no_probe() {
    let mut bench = Bench::new(1);
    let straggler = bench.admit(request(0, 0)).unwrap();
    (0..3).for_each(|_| bench.run(request(0, 0), Verdict::Unreachable));
    bench.finish(straggler, Verdict::Healthy);
    assert_eq!(bench.state(), BreakerState::Open);
}

#[test]
fn two_requests_that_fail_again_and_again_shut_out_only_themselves() {
    let mut bench = Bench::new(1);
    for _ in 0..3 {
        bench.run(request(1, 1), Verdict::Failed);
        bench.run(request(2, 2), Verdict::Failed);
    }
    assert_eq!([1, 2, 3].map(|id| bench.admit(request(id, id)).is_some()), [false, false, true]);
}

#[test]
fn a_bad_key_that_spoiled_a_probe_leaves_the_next_to_others() {
    let mut bench = Bench::half_open(1);
    bench.run(request(13, 13), Verdict::Failed);
    bench.now += OPEN_FOR;
    assert_eq!(bench.admit(request(13, 1)), None);
    bench.run(request(1, 1), Verdict::Healthy);
    assert_eq!(bench.state(), BreakerState::Closed);
}

#[test]
fn a_refusal_says_whether_the_upstream_can_be_reached() {
    let mut bench = Bench::new(1);
    let subject = request(1, 1);
    (0..3).for_each(|_| bench.run(subject, Verdict::Failed));
    assert_eq!(bench.try_admit(subject, IfUnreachable::Leaves), Err(Cause::Failing));
    bench.now += OPEN_FOR;
    bench.run(subject, Verdict::Unreachable);
    assert_eq!(bench.try_admit(subject, IfUnreachable::Leaves), Err(Cause::Unreachable));
    bench.now += OPEN_FOR;
    bench.run(subject, Verdict::Failed);
    assert!(bench.admit(subject).is_some(), "an error is an answer");
}

#[test]
fn one_crash_counts_as_one_failure_however_many_connections_it_breaks() {
    let mut bench = Bench::new(1);
    for ticket in [(); 10].map(|()| bench.admit(request(0, 0)).unwrap()) {
        bench.finish(ticket, Verdict::ConnectionLost);
    }
    assert_eq!(bench.state(), BreakerState::Closed);
    (0..2).for_each(|_| bench.run(request(0, 0), Verdict::ConnectionLost));
    assert_eq!(bench.try_admit(request(0, 0), IfUnreachable::Leaves), Err(Cause::Failing));
}

#[test]
fn requests_that_wait_probe_an_unreachable_upstream_early_and_one_at_a_time() {
    let mut bench = Bench::new(1);
    let subject = request(0, 0);
    (0..3).for_each(|_| bench.run(subject, Verdict::Unreachable));
    bench.now += Duration::from_millis(50);
    assert_eq!(bench.admit(subject), None);
    let probe = bench.try_admit(subject, IfUnreachable::Waits).unwrap();
    assert_eq!(bench.try_admit(subject, IfUnreachable::Waits), Err(Cause::Unreachable));
    bench.finish(probe, Verdict::Healthy);
    assert!(bench.breaker.is_calm());

    (0..3).for_each(|_| bench.run(subject, Verdict::Failed));
    bench.now += Duration::from_millis(50);
    assert_eq!(bench.try_admit(subject, IfUnreachable::Waits), Err(Cause::Failing));
}
