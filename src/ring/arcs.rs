//! A compact set of equal arcs of the ring, which stands for any number of keys.

use serde::{Deserialize, Serialize};

use super::Position;

const ARC_BITS: u32 = 12;

/// One bit for each of the ring's 4,096 arcs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Arcs(Vec<u64>);

impl Arcs {
    pub const COUNT: usize = 1 << ARC_BITS;

    /// Returns the number of the arc that holds the key.
    pub fn number_of(key: Position) -> u32 {
        key.0 >> (u32::BITS - ARC_BITS)
    }

    /// Returns the first position of an arc.
    pub fn start_of(number: u32) -> Position {
        Position(number << (u32::BITS - ARC_BITS))
    }

    pub fn contains(&self, key: Position) -> bool {
        let number = Self::number_of(key) as usize;
        self.0.get(number / 64).is_some_and(|word| word >> (number % 64) & 1 == 1)
    }
}

impl FromIterator<u32> for Arcs {
    fn from_iter<I: IntoIterator<Item = u32>>(numbers: I) -> Self {
        let mut words = vec![0; Self::COUNT / 64];
        numbers.into_iter().for_each(|number| words[number as usize / 64] |= 1 << (number % 64));
        Self(words)
    }
}
