//! A bitmap filter that cheaply rules out most positions, for searches through millions of them.

use super::{Position, Ring};

/// The number of equal slices into which the ring is divided. A sieve has one bit for each slice.
const SLICES: usize = 1 << 16;

/// An approximate set of positions. Every position in the set passes. Other positions pass only if they share a
/// slice with a position in the set.
pub struct Sieve(Box<[u64; SLICES / 64]>);

impl Sieve {
    pub fn of(positions: impl IntoIterator<Item = Position>) -> Self {
        Self::of_slices(positions.into_iter().map(slice))
    }

    /// Makes a sieve for the positions that one member owns. `member` is an index into [`Ring::members`].
    pub fn of_member(ring: &Ring, member: usize) -> Self {
        let points = &ring.points;
        let owned = (0..points.len()).filter(|index| points[*index].1 as usize == member);
        let slice_at = |index: usize| slice(Position(points[index].0));
        // A point owns the arc that ends at that point. The first point's arc wraps around from the last point.
        let arcs = owned.flat_map(|index| match index {
            0 => slice_at(points.len() - 1)..=slice_at(0) + SLICES,
            _ => slice_at(index - 1)..=slice_at(index),
        });
        Self::of_slices(arcs.map(|slice| slice % SLICES))
    }

    pub fn passes(&self, position: Position) -> bool {
        let slice = slice(position);
        self.0[slice / 64] & (1 << (slice % 64)) != 0
    }

    fn of_slices(slices: impl Iterator<Item = usize>) -> Self {
        let mut bits = Box::new([0; _]);
        slices.for_each(|slice| bits[slice / 64] |= 1 << (slice % 64));
        Self(bits)
    }
}

fn slice(Position(position): Position) -> usize {
    (position >> 16) as usize
}
