//! A shuffled order that takes no memory, for data sets with more samples than a list could hold.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Rng;

const ROUNDS: usize = 6;

/// A Feistel network over the next even power of two. A result that is too large goes in again.
pub(crate) struct Permutation {
    length: u64,
    half_bits: u32,
    keys: [u64; ROUNDS],
}

impl Permutation {
    pub fn new(length: usize, rng: &mut Rng) -> Self {
        let bits = usize::BITS - length.saturating_sub(1).leading_zeros();
        let keys = std::array::from_fn(|_| rng.below(usize::MAX) as u64);
        Self { length: length as u64, half_bits: bits.div_ceil(2), keys }
    }

    /// `position` is below the length.
    pub fn at(&self, position: usize) -> usize {
        let (mask, mut value) = ((1 << self.half_bits) - 1, position as u64);
        loop {
            let (mut left, mut right) = (value >> self.half_bits, value & mask);
            for key in self.keys {
                (left, right) =
                    (right, left ^ (xxh3_64_with_seed(&right.to_le_bytes(), key) & mask));
            }
            value = left << self.half_bits | right;
            if value < self.length {
                return value as usize;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rng::Purpose;

    fn permutation(length: usize, epoch: u64) -> Permutation {
        Permutation::new(length, &mut Rng::keyed(Purpose::Order, 0, epoch, 0))
    }

    #[test]
    fn every_index_comes_once() {
        for length in [1, 2, 3, 16, 17, 1000] {
            let order = permutation(length, 0);
            let mut indices = Vec::from_iter((0..length).map(|position| order.at(position)));
            indices.sort();
            assert_eq!(indices, Vec::from_iter(0..length));
        }
    }

    #[test]
    fn the_first_positions_spread_over_a_huge_data_set_and_differ_by_epoch() {
        let (first, second) = (permutation(10_000_000_000, 0), permutation(10_000_000_000, 1));
        let mut tenths = [0; 10];
        (0..10_000).for_each(|position| tenths[first.at(position) / 1_000_000_000] += 1);
        assert!(tenths.iter().all(|count| (880..1120).contains(count)), "{tenths:?}");
        assert!((0..100).all(|position| first.at(position) != second.at(position)));
    }
}
