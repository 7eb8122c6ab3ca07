//! Keeps a warning that outsiders can cause from flooding the log.

use std::sync::Mutex;
use std::time::{Duration, Instant};

const PAUSE: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    /// True the first time, and then at most every 30 seconds.
    pub fn allows(&self) -> bool {
        let mut last = self.0.lock().expect("no holder panics");
        let allowed = last.is_none_or(|last| last.elapsed() >= PAUSE);
        if allowed {
            *last = Some(Instant::now());
        }
        allowed
    }
}
