//! Each machine's clocks. They run at their own rate, and the wall clock can jump.

use std::cell::RefCell;
use std::time::Duration;

use super::{Machine, now};

/// A machine's uptime when the run begins. Code may subtract from the time, so it must not start at zero.
const FIRST_UPTIME: Duration = Duration::from_hours(24);
/// The wall clock when the run begins, which is the start of 2027.
const FIRST_WALL_CLOCK: Duration = Duration::from_secs(1_798_761_600);
/// A time that no run reaches.
pub const NEVER: Duration = Duration::from_hours(24 * 365);

#[derive(Clone, Copy)]
pub struct Clock {
    /// How many seconds this clock counts in 1,000 true seconds. Set it only before the machine's first process starts.
    pub rate: u32,
    /// How many seconds the wall clock is ahead.
    pub wall_error: i64,
}

thread_local! {
    static CLOCKS: RefCell<[Clock; 256]> = const { RefCell::new([Clock { rate: 1000, wall_error: 0 }; 256]) };
}

pub fn of<T>(machine: Machine, act: impl FnOnce(&mut Clock) -> T) -> T {
    CLOCKS.with_borrow_mut(|clocks| act(&mut clocks[usize::from(machine.0)]))
}

pub fn current() -> Clock {
    of(Machine::current(), |clock| *clock)
}

impl Clock {
    pub fn uptime(self) -> Duration {
        FIRST_UPTIME + self.elapsed()
    }

    pub fn since_epoch(self) -> Duration {
        Duration::from_secs(FIRST_WALL_CLOCK.as_secs().saturating_add_signed(self.wall_error))
            + self.elapsed()
    }

    /// The first true time at which [`Self::uptime`] has reached `uptime`.
    pub fn true_time_of(self, uptime: Duration) -> Duration {
        let elapsed = uptime.saturating_sub(FIRST_UPTIME).min(NEVER).as_micros() as u64;
        Duration::from_micros(((elapsed + 1) * 1000).div_ceil(self.rate.into()))
    }

    fn elapsed(self) -> Duration {
        Duration::from_micros(now().as_micros() as u64 * u64::from(self.rate) / 1000)
    }
}
