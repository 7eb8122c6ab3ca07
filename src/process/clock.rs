//! A clock that every process on the machine shares, and that counts time spent suspended.

use std::time::Duration;

use nix::time::ClockId;

#[cfg(target_os = "linux")]
const CLOCK: ClockId = ClockId::CLOCK_BOOTTIME;
#[cfg(not(target_os = "linux"))]
const CLOCK: ClockId = ClockId::CLOCK_MONOTONIC;

/// The time since the machine started.
pub fn uptime() -> Duration {
    CLOCK.now().expect("the clock exists").into()
}

/// Milliseconds since 1970. It can jump, so it is only ever shown.
pub fn wall_clock() -> u64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
