//! The machine's clocks: the uptime for deadlines, and the wall clock for display.

use std::time::Duration;

use nix::time::ClockId;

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
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
