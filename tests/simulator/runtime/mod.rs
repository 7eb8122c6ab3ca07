//! The replacement for `src/runtime`. It has the same items, and gives Ringway the simulated [world](crate::world).

pub mod fs;
pub mod net;
mod raft;
mod task;
mod time;

use std::cell::Cell;
use std::hash::{BuildHasher, DefaultHasher, Hasher};

pub use raft::RaftRuntime;
use rand::RngExt;
use rand::distr::uniform::{SampleRange, SampleUniform};
use rand::distr::{Distribution, StandardUniform};
pub use task::*;
pub use time::*;

use crate::world::Machine;
use crate::world::random::Generator;

pub mod process {
    pub fn raise_open_files_limit() -> std::io::Result<u64> {
        Ok(1 << 20)
    }

    /// A node calls this only when it has found a bug in itself.
    pub fn exit(code: i32) -> ! {
        panic!("the node exits with the code {code}")
    }
}

pub fn rng() -> Generator {
    Generator
}

pub fn random<T>() -> T
where
    StandardUniform: Distribution<T>,
{
    Generator.random()
}

pub fn random_range<T: SampleUniform>(range: impl SampleRange<T>) -> T {
    Generator.random_range(range)
}

/// tokio's `select!`, with the seed choosing the branch that is polled first. tokio can seed that choice only in a
/// build with `tokio_unstable`, so this macro calls the rule to which tokio's own entry points expand.
macro_rules! seeded_select {
    (biased; $($branches:tt)*) => { tokio::select! { biased; $($branches)* } };
    ($($branches:tt)*) => { tokio::select!(@{ start={ u32::from($crate::runtime::random::<u16>()) }; () } $($branches)*) };
}
pub(crate) use seeded_select as select;

pub type HashMap<K, V> = std::collections::HashMap<K, V, SeededState>;
pub type HashSet<T> = std::collections::HashSet<T, SeededState>;

/// Makes the seed decide the order of a collection. Each machine has another order.
#[derive(Clone)]
pub struct SeededState(u64);

impl Default for SeededState {
    fn default() -> Self {
        Self(crate::world::random::seed() << 8 | u64::from(Machine::current().0))
    }
}

impl BuildHasher for SeededState {
    type Hasher = DefaultHasher;

    fn build_hasher(&self) -> DefaultHasher {
        let mut hasher = DefaultHasher::new();
        hasher.write_u64(self.0);
        hasher
    }
}

thread_local! {
    /// The number by which the store's limits in bytes are divided.
    pub static LIMIT_DIVISOR: Cell<usize> = const { Cell::new(1) };
}

pub fn scaled(size: usize) -> usize {
    size / LIMIT_DIVISOR.get()
}
