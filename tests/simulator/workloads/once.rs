//! The ledger of POSTs that must reach an app at most once.

use std::cell::RefCell;

use crate::app::Visit;
use crate::client::Answer;
use crate::trace::{self, Milestone, NO_UNSAFE_REPEAT, check};

#[derive(Clone, Copy, PartialEq)]
enum Request {
    Waiting,
    HasRun,
    /// The caller was told that the request was not sent, so it must never run.
    NotSent,
}

#[derive(Default)]
pub struct AtMostOnce(RefCell<Vec<Request>>);

impl AtMostOnce {
    /// Returns the number of a new request, which the caller puts in the header `X-Number`.
    pub fn begin(&self) -> usize {
        self.0.borrow_mut().push(Request::Waiting);
        self.0.borrow().len() - 1
    }

    /// Records that an app has received a request, and returns the request's number.
    pub fn run(&self, visit: &Visit) -> usize {
        self.run_or_repeat(visit, |_| false)
    }

    /// Works like [`Self::run`], but allows a repeat of a request whose number `may_repeat` selects.
    pub fn run_or_repeat(&self, visit: &Visit, may_repeat: fn(usize) -> bool) -> usize {
        let number: usize = visit.header("X-Number").parse().expect("the caller's header arrives");
        let before = std::mem::replace(&mut self.0.borrow_mut()[number], Request::HasRun);
        let Visit { route, host, .. } = visit;
        check!(
            NO_UNSAFE_REPEAT,
            before != Request::HasRun || may_repeat(number),
            "the {route} request {number} ran again, on {}",
            host.name
        );
        check!(
            NO_UNSAFE_REPEAT,
            before != Request::NotSent,
            "the {route} request {number} ran after `not_sent`"
        );
        number
    }

    pub fn end(&self, number: usize, answer: &Answer) {
        trace::reach_if(answer.json["outcome"] == "unknown", Milestone::OutcomeUnknown);
        if answer.was_not_sent() {
            let before = std::mem::replace(&mut self.0.borrow_mut()[number], Request::NotSent);
            check!(NO_UNSAFE_REPEAT, before != Request::HasRun, "the request {number} has run, yet {answer}");
        }
        check!(NO_UNSAFE_REPEAT, answer.status != 200 || self.has_run(number), "no app has seen {answer}");
    }

    pub fn has_run(&self, number: usize) -> bool {
        self.0.borrow()[number] == Request::HasRun
    }
}
