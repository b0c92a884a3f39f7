//! Which rank updates which parameters, when the optimizer is split over the ranks (ZeRO-1).

use std::ops::Range;

use super::{Layout, Span};

/// A multiple of the elements that a vectorised loop of torch takes at a time.
const BLOCK: i64 = 128;

/// Gives each rank whole parameters that are neighbours in memory.
#[derive(Debug, Clone, PartialEq)]
pub struct Split {
    /// Each slot's rank.
    pub owners: Vec<usize>,
    rank: usize,
    /// This rank's elements in each bucket.
    own: Vec<Option<Range<i64>>>,
}

impl Split {
    /// The ranks get about equal shares of the `trained` slots' bytes.
    pub fn new<K>(
        layout: &Layout<K>,
        trained: impl Fn(usize) -> bool,
        rank: usize,
        ranks: usize,
    ) -> Self {
        let bytes = |index: usize| {
            let slot = &layout.slots[index];
            let elements = (slot.elements.end - slot.elements.start) as usize;
            usize::from(trained(index)) * elements * layout.buckets[slot.bucket].element_bytes
        };
        let total = (0..layout.slots.len()).map(bytes).sum::<usize>().max(1);
        let (mut owners, mut own) = (vec![0; layout.slots.len()], vec![None; layout.buckets.len()]);
        let mut before = 0;
        for &index in layout.buckets.iter().flat_map(|bucket| &bucket.slots) {
            owners[index] = ((before + bytes(index) / 2) * ranks / total).min(ranks - 1);
            before += bytes(index);
            let slot = &layout.slots[index];
            if owners[index] == rank {
                own[slot.bucket].get_or_insert(slot.elements.clone()).end = slot.elements.end;
            }
        }
        Self { owners, rank, own }
    }

    /// True if this rank updates the parameter.
    pub fn is_own(&self, slot: usize) -> bool {
        self.owners[slot] == self.rank
    }

    /// The elements of each bucket for which this rank needs the optimizer's state.
    pub fn windows<K>(&self, layout: &Layout<K>) -> Vec<Range<i64>> {
        let widened = |own: &Option<Range<i64>>, length: i64| match own {
            Some(own) => (own.start - BLOCK).max(0)..(own.end + BLOCK).min(length),
            None => 0..0,
        };
        self.own.iter().zip(&layout.buckets).map(|(own, all)| widened(own, all.length)).collect()
    }

    /// What this rank updates of a piece that one process would update in one call.
    ///
    /// torch may round the end of a loop differently from its vectorised part. The piece is cut
    /// only between blocks, so each element stays in the part that it was in. The few elements of
    /// other ranks that this takes in get their owners' values afterwards.
    pub fn own_part(&self, piece: &Span) -> Option<Span> {
        let (own, Range { start, end }) =
            (self.own[piece.bucket].as_ref()?, piece.elements.clone());
        let first = start + (own.start - start).max(0) / BLOCK * BLOCK;
        let last = end.min(start + (own.end - start + BLOCK - 1) / BLOCK * BLOCK);
        (own.start < end && start < own.end)
            .then_some(Span { bucket: piece.bucket, elements: first..last })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::step::TensorSpec;

    fn layout(lengths: &[i64]) -> Layout<()> {
        let spec = |&length: &i64| TensorSpec {
            names: vec![String::new()],
            shape: vec![length],
            strides: vec![1],
            kind: (),
            element_bytes: 4,
        };
        Layout::new(lengths.iter().map(spec), 8000)
    }

    #[test]
    fn only_trained_parameters_count_towards_a_share() {
        let layout = layout(&[160; 8]);
        assert_eq!(Split::new(&layout, |_| true, 0, 4).owners, [0, 0, 1, 1, 2, 2, 3, 3]);
        assert_eq!(Split::new(&layout, |slot| slot > 3, 0, 4).owners, [0, 0, 0, 0, 0, 1, 2, 3]);
        assert_eq!(Split::new(&layout, |_| false, 0, 4).owners, [0; 8]);
    }

    #[test]
    fn a_ranks_parts_cover_its_parameters_in_whole_blocks_within_its_windows() {
        let layout = layout(&[3, 700, 17, 1, 2500, 48, 333, 90, 1000, 5]);
        let covers = |outer: &Range<i64>, inner: &Range<i64>| {
            outer.start <= inner.start && inner.end <= outer.end
        };
        for (rank, ranks) in (1..12).flat_map(|ranks| (0..ranks).map(move |rank| (rank, ranks))) {
            let split = Split::new(&layout, |_| true, rank, ranks);
            for piece in layout.spans(|slot| slot != 2) {
                let part = split.own_part(&piece).map(|part| part.elements);
                for (index, slot) in layout.slots.iter().enumerate() {
                    let is_in =
                        slot.bucket == piece.bucket && covers(&piece.elements, &slot.elements);
                    let is_updated = part.as_ref().is_some_and(|own| covers(own, &slot.elements));
                    assert!(is_updated || !(is_in && split.is_own(index)));
                }
                let Some(part) = part else { continue };
                assert!(covers(&split.windows(&layout)[piece.bucket], &part));
                assert_eq!((part.start - piece.elements.start) % BLOCK, 0);
                assert!(part.end == piece.elements.end || (part.end - part.start) % BLOCK == 0);
            }
        }
    }
}
