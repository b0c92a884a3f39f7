use std::ops::Range;

use crate::{Error, Result, TreeStack};

/// Part `index` of `total` items cut into `parts`. The first `total % parts` take one more.
///
/// ```
/// assert_eq!(isotrain_comm::even_cut(10, 4, 1), 3..6);
/// assert_eq!(isotrain_comm::even_cut(10, 4, 2), 6..8);
/// ```
pub fn even_cut(total: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (total / parts) + index.min(total % parts);
    start(index)..start(index + 1)
}

/// The logical replicas of a job, and the contiguous run of them that this rank works through.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shards {
    count: usize,
    rank: usize,
    world_size: usize,
}

impl Shards {
    /// The most shards that a job can have.
    pub const MAX: usize = 65_536;

    /// Deals `count` shards to `world_size` ranks, as seen from `rank`.
    pub fn new(count: usize, rank: usize, world_size: usize) -> Result<Self> {
        if !(1..=Self::MAX).contains(&count) {
            let most = Self::MAX;
            return Err(Error::Argument(format!("shards must be from 1 to {most}, not {count}")));
        }
        if rank >= world_size {
            return Err(Error::Argument(format!("there is no rank {rank} among {world_size}")));
        }
        if world_size > count {
            return Err(Error::TooManyRanks { ranks: world_size, shards: count });
        }
        Ok(Self { count, rank, world_size })
    }

    pub(crate) fn one_each(ranks: usize) -> Self {
        Self { count: ranks, rank: 0, world_size: ranks }
    }

    /// The number of shards on all ranks together.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The shards of this rank.
    pub fn local(&self) -> Range<usize> {
        self.of_rank(self.rank)
    }

    /// The shards of any rank.
    pub fn of_rank(&self, rank: usize) -> Range<usize> {
        even_cut(self.count, self.world_size, rank)
    }

    /// The samples of a global batch that belong to `shard`.
    pub fn samples(&self, batch_size: usize, shard: usize) -> Range<usize> {
        even_cut(batch_size, self.count, shard)
    }

    /// The largest subtrees of the sum that `rank` holds whole, as ranges of shards.
    #[doc(hidden)]
    pub fn subtrees(&self, rank: usize) -> Vec<Range<usize>> {
        let mut stack = TreeStack::new(self.count);
        for shard in self.of_rank(rank) {
            stack.push(shard..shard + 1, (), |(), ()| ());
        }
        stack.into_subtrees().map(|(shards, ())| shards).collect()
    }
}
