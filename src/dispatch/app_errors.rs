//! Gossips the error with which the app refuses Ringway's own calls, so that `ringway status` can quote the error
//! on any node.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use http::StatusCode;
use tracing::warn;

use crate::gossip::Membership;
use crate::proxy::{describe_refusal, may_refuse_host};

pub struct AppErrors {
    membership: Membership,
    /// Whether the app has accepted any of Ringway's own calls. If so, a later refusal cannot be caused by `Host`.
    has_succeeded: AtomicBool,
    /// The reported refusal of a batch, a saga's call or a `ready_path`. Only the first refusal is reported.
    refusal: Mutex<Option<String>>,
}

impl AppErrors {
    pub fn new(membership: Membership) -> Self {
        Self { membership, has_succeeded: false.into(), refusal: Mutex::default() }
    }

    /// Records a change in the app's health. `error` is why the health check fails, or `None` if it passes.
    pub fn note_health(&self, error: Option<String>, has_health_path: bool) {
        self.has_succeeded.fetch_or(error.is_none() && has_health_path, Relaxed);
        self.refusal.lock().expect("no holder panics").take();
        self.report(error);
    }

    /// Records the app's answer to a call other than the health check.
    pub fn note_answer(&self, path: &str, status: StatusCode, body: &[u8]) {
        if self.has_succeeded.load(Relaxed) {
            return;
        }
        let mut refusal = self.refusal.lock().expect("no holder panics");
        if status.is_success() {
            self.has_succeeded.store(true, Relaxed);
            if refusal.take().is_some() {
                self.report(None);
            }
        } else if may_refuse_host(status) && refusal.is_none() {
            let error = refusal.insert(describe_refusal(path, status, body));
            warn!(%error, "the app has accepted none of Ringway's own calls");
            self.report(Some(error.clone()));
        }
    }

    fn report(&self, error: Option<String>) {
        self.membership.update_profile(move |me| me.set_app_error(error.as_deref()));
    }
}
