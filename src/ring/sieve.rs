//! Rules out most positions at a glance, for a search through millions.

use super::{Position, Ring};

/// The ring is cut into this many slices, with a bit for each.
const SLICES: usize = 1 << 16;

/// It passes every position that it was made from, and those near them.
pub struct Sieve(Box<[u64; SLICES / 64]>);

impl Sieve {
    pub fn of(positions: impl IntoIterator<Item = Position>) -> Self {
        Self::of_slices(positions.into_iter().map(slice))
    }

    /// For the positions that one member owns.
    pub fn of_member(ring: &Ring, member: usize) -> Self {
        let points = &ring.points;
        let owned = (0..points.len()).filter(|place| points[*place].1 as usize == member);
        let slice_at = |place: usize| slice(Position(points[place].0));
        // A point owns the arc that ends at it, and the first one's comes round from the last.
        let arcs = owned.flat_map(|place| match place {
            0 => slice_at(points.len() - 1)..=slice_at(0) + SLICES,
            _ => slice_at(place - 1)..=slice_at(place),
        });
        Self::of_slices(arcs.map(|slice| slice % SLICES))
    }

    pub fn passes(&self, position: Position) -> bool {
        self.0[slice(position) / 64] & 1 << (slice(position) % 64) != 0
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
