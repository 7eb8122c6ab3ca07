//! The clocks, and waiting for them.

use std::time::Duration;

use nix::time::ClockId;
pub use tokio::time::{Instant, Sleep, sleep, sleep_until, timeout, timeout_at};

#[cfg(target_os = "linux")]
const CLOCK: ClockId = ClockId::CLOCK_BOOTTIME;
#[cfg(not(target_os = "linux"))]
const CLOCK: ClockId = ClockId::CLOCK_MONOTONIC;

/// Returns the time since the machine started. All processes on the machine share this clock, and it includes time
/// spent suspended.
pub fn uptime() -> Duration {
    CLOCK.now().expect("the clock exists").into()
}

/// Returns the milliseconds since 1970. This clock can jump, so it must not decide any deadline.
pub fn wall_clock() -> u64 {
    since_epoch().as_millis() as u64
}

/// The wall clock at its full precision.
pub fn since_epoch() -> Duration {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
