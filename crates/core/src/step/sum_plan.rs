//! Where each of a rank's gradients goes, so that they are added along the fixed tree.

use isotrain_comm::{Shards, TreeStack};

use super::Reduce;

/// What to do with one shard's gradient, given a stack of partial sums.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Placement {
    /// True if an empty sum is pushed first. Either way the gradient is added to the top sum.
    pub pushes: bool,
    /// How many times the top sum is then popped and added to the one below it.
    pub folds: usize,
}

impl Placement {
    /// How many of the stack's sums the shard's own value is added to, one after another.
    pub fn merges(self) -> usize {
        usize::from(!self.pushes) + self.folds
    }
}

/// A [`Placement`] for each of a rank's shards, in order.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SumPlan(pub Vec<Placement>);

impl SumPlan {
    /// With the tree, the sums that remain are the rank's [`Shards::subtrees`]. Otherwise one does.
    pub fn new(shards: Shards, reduce: Reduce) -> Self {
        let mut tree = TreeStack::new(shards.count());
        let place = |shard: usize| {
            let mut merges: usize = 0;
            match reduce {
                Reduce::Tree => tree.push(shard..shard + 1, (), |(), ()| merges += 1),
                Reduce::Native => merges = usize::from(shard != shards.local().start),
            }
            // A right child goes straight into its sibling, and needs no memory of its own.
            Placement { pushes: merges == 0, folds: merges.saturating_sub(1) }
        };
        Self(shards.local().map(place).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sums(count: usize, rank: usize, ranks: usize, reduce: Reduce) -> Vec<String> {
        let shards = Shards::new(count, rank, ranks).unwrap();
        let mut stack: Vec<String> = Vec::new();
        for (shard, placement) in shards.local().zip(SumPlan::new(shards, reduce).0) {
            let mut sum = shard.to_string();
            for _ in 0..placement.merges() {
                sum = format!("({}+{sum})", stack.pop().unwrap());
            }
            stack.push(sum);
        }
        stack
    }

    #[test]
    fn placements_build_the_tree_or_a_chain() {
        assert_eq!(sums(7, 0, 1, Reduce::Tree), ["(((0+1)+(2+3))+((4+5)+6))"]);
        assert_eq!(sums(7, 0, 3, Reduce::Tree), ["(0+1)", "2"]);
        assert_eq!(sums(7, 1, 3, Reduce::Tree), ["3", "4"]);
        assert_eq!(sums(7, 1, 2, Reduce::Native), ["((4+5)+6)"]);
    }
}
