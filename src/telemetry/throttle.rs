//! Limits the rate of a warning, so that outsiders who can trigger the warning cannot flood the log.

use std::sync::Mutex;
use std::time::Duration;

use crate::runtime::Instant;

const INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    /// Returns true on the first call, and then at most once every 30 seconds.
    pub fn allows(&self) -> bool {
        let mut last = self.0.lock().expect("no holder panics");
        let allowed = last.is_none_or(|last| last.elapsed() >= INTERVAL);
        if allowed {
            *last = Some(Instant::now());
        }
        allowed
    }
}
