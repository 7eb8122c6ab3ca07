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
