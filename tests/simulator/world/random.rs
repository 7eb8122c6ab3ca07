//! The world's only random number generator.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::ops::RangeInclusive;
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::{IteratorRandom, SliceRandom};
use rand::{RngExt, SeedableRng, TryRng};

thread_local! {
    static SEED: Cell<u64> = const { Cell::new(0) };
    static GENERATOR: RefCell<Xoshiro256PlusPlus> = RefCell::new(Xoshiro256PlusPlus::seed_from_u64(0));
}

pub fn seed() -> u64 {
    SEED.get()
}

pub fn set_seed(seed: u64) {
    SEED.set(seed);
    GENERATOR.set(Xoshiro256PlusPlus::seed_from_u64(seed));
}

/// A handle on the generator.
pub struct Generator;

impl TryRng for Generator {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        GENERATOR.with_borrow_mut(TryRng::try_next_u32)
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        GENERATOR.with_borrow_mut(TryRng::try_next_u64)
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        GENERATOR.with_borrow_mut(|generator| generator.try_fill_bytes(bytes))
    }
}

pub fn chance(probability: f64) -> bool {
    probability > 0.0 && Generator.random_bool(probability)
}

pub fn within(range: RangeInclusive<usize>) -> usize {
    Generator.random_range(range)
}

/// Picks one of `choices`, which must not be empty.
pub fn one_of<T>(choices: impl IntoIterator<Item = T>) -> T {
    any_of(choices).expect("there is a choice")
}

pub fn any_of<T>(choices: impl IntoIterator<Item = T>) -> Option<T> {
    Vec::from_iter(choices).into_iter().choose(&mut Generator)
}

pub fn shuffled<T>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.shuffle(&mut Generator);
    items
}

/// Picks a duration from a range of seconds. Each order of magnitude is equally likely.
pub fn seconds(range: RangeInclusive<f64>) -> Duration {
    Duration::from_secs_f64(Generator.random_range(range.start().ln()..=range.end().ln()).exp())
}
