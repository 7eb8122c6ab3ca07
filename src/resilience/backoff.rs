//! Computes the delays between attempts at long-lived work: deliveries, a saga's calls, and a role's `run`.

use std::time::Duration;

use super::retry::backoff;
use crate::problem::Problem;
use crate::units::{Span, check_range};

#[derive(Clone, Copy)]
pub struct Backoff {
    pub initial_delay: Span,
    pub max_delay: Span,
}

impl Backoff {
    pub fn check(self) -> Result<(), Problem> {
        let day = Span::seconds(86_400);
        check_range("initial_delay", self.initial_delay, Span(1), day)?;
        check_range("max_delay", self.max_delay, self.initial_delay, day)
    }

    /// Returns the delay after `failures` failures in a row. The delay doubles with each failure, up to
    /// `max_delay`. `chance` is a random number from 0 to 1, which shortens the delay by up to half.
    pub fn after(self, failures: u32, chance: f64) -> Duration {
        backoff(self.initial_delay.duration()..self.max_delay.duration(), 2.0, failures)
            .mul_f64(1.0 - chance / 2.0)
    }
}
