//! How much each shard's gradient counts in the mean.
//!
//! A backward pass starts from the shard's mean loss, as under DDP. Its gradient is then weighted by
//! what that is the mean over, in a unit that gives equal shards the weight 1.

use isotrain_comm::{Group, ReduceOp, tree_sum};

use crate::{Result, divisor};

/// The count of a shard whose weight is 1. It does not depend on the ranks.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct UnitCount(f64);

impl Default for UnitCount {
    fn default() -> Self {
        Self(1.0)
    }
}

impl UnitCount {
    /// The samples of the largest shard, given this rank's `most`. Every rank must call it.
    pub fn of_samples(group: &Group, most: usize) -> Result<Self> {
        let mut most = [most as i64];
        group.all_reduce(&mut most, ReduceOp::Max)?;
        Ok(Self(divisor(most[0] as f64)))
    }

    /// The mean of all shards' counts, for gradients that cross shards.
    ///
    /// Those must have their weights from the start of the backward pass, which is thus kept near 1.
    pub fn mean_of(counts: &[f64]) -> Self {
        Self(divisor(tree_sum(counts)) / counts.len() as f64)
    }

    /// The weight of a shard whose loss is the mean over `count` things.
    pub fn weight(self, count: f64) -> f64 {
        count / self.0
    }

    /// What the sum of the weighted gradients is divided by, given the `total` of all counts.
    pub fn divisor(self, total: f64) -> f64 {
        self.weight(divisor(total))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_shards_weigh_one_and_the_weights_add_up_to_the_divisor() {
        let unit = UnitCount::of_samples(&Group::single(), 48).unwrap();
        assert_eq!([unit.weight(48.0), unit.weight(12.0), unit.divisor(108.0)], [1.0, 0.25, 2.25]);
        let unit = UnitCount::mean_of(&[9.0, 1.0]);
        assert_eq!([unit.weight(9.0), unit.weight(1.0), unit.divisor(10.0)], [1.8, 0.2, 2.0]);
        assert_eq!(UnitCount::mean_of(&[0.0; 4]).divisor(0.0), 4.0);
    }
}
