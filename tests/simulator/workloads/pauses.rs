//! An operator who keeps pausing and resuming a queue, for the whole cluster or for one member.

use std::cell::RefCell;

use tokio_util::sync::CancellationToken;

use crate::app::Visit;
use crate::client::Call;
use crate::cluster::cluster;
use crate::trace::{self, Milestone, PAUSE_HOLDS};
use crate::world::{now, random, wait};

#[derive(Default)]
pub struct Pauses(RefCell<State>);

#[derive(Default)]
struct State {
    /// The queue that is paused, and the member if the hold is on only one.
    hold: Option<(&'static str, Option<String>)>,
    /// Whether a resume with an unknown outcome has been sent. It may take effect at any later time.
    has_stray_resume: bool,
    /// A delivery during the current hold, which breaks the promise unless a stray resume explains it.
    suspect: Option<String>,
}

impl Pauses {
    pub async fn keep_pausing(&self, queues: [&'static str; 2], stop: &CancellationToken) {
        while stop.run_until_cancelled(wait(random::seconds(0.3..=3.0))).await.is_some() {
            let queue = random::one_of(queues);
            let node = random::chance(0.3).then(|| cluster().any_host().name.clone());
            let scope = node.as_ref().map(|name| format!("?node={name}")).unwrap_or_default();
            let call = |action| {
                Call::api(&cluster().any_host(), "POST", &format!("/v1/queues/{queue}/{action}{scope}"))
                    .send()
            };
            if call("pause").await.is(200) {
                trace::reach(Milestone::QueuePaused);
                self.0.borrow_mut().hold = Some((queue, node));
                stop.run_until_cancelled(wait(random::seconds(0.1..=4.0))).await;
                self.0.borrow_mut().hold = None;
            }
            loop {
                let answer = call("resume").await;
                let is_resumed = answer.is(200) || answer.is(404);
                self.0.borrow_mut().has_stray_resume |= !is_resumed && !answer.was_not_sent();
                // Only the first resume that may have been sent can tell whether a stray resume had ended the hold.
                let suspect = self.0.borrow_mut().suspect.take_if(|_| !answer.was_not_sent());
                if let Some(suspect) = suspect.filter(|_| answer.json["changed"] == true) {
                    trace::fail(PAUSE_HOLDS, suspect);
                }
                if is_resumed {
                    break;
                }
                wait(random::seconds(0.1..=0.5)).await;
            }
        }
    }

    pub fn check_delivery(&self, visit: &Visit) {
        let mut state = self.0.borrow_mut();
        let Some((queue, node)) = &state.hold else { return };
        if *queue == visit.route
            && node.as_ref().is_none_or(|node| *node == visit.host.name)
            && !visit.may_be_late
        {
            let breach =
                format!("{} delivered a batch of the paused queue {queue} at {:.6?}", visit.host.name, now());
            if state.has_stray_resume {
                state.suspect = Some(breach)
            } else {
                trace::fail(PAUSE_HOLDS, breach)
            }
        }
    }
}
