//! The one order in which values are added over shards.
//!
//! The tree over `n` leaves splits them at the largest power of two below `n`. Floating-point
//! addition is not associative, so this order is part of what a recipe means.

use std::ops::Range;

/// Partial sums of consecutive shards, merged as soon as the tree allows.
#[derive(Debug)]
pub struct TreeStack<T> {
    leaves: usize,
    subtrees: Vec<(Range<usize>, T)>,
}

impl<T> TreeStack<T> {
    /// An empty stack for a tree of `leaves` leaves.
    pub fn new(leaves: usize) -> Self {
        Self { leaves, subtrees: Vec::new() }
    }

    /// Adds the sum of the subtree that follows those pushed so far.
    ///
    /// `merge` gets the sums of a node's left and right children, and returns the node's.
    pub fn push(&mut self, mut leaves: Range<usize>, mut sum: T, mut merge: impl FnMut(T, T) -> T) {
        let total = self.leaves;
        while let Some((left_leaves, left)) =
            self.subtrees.pop_if(|(left, _)| is_node(&(left.start..leaves.end), total))
        {
            leaves.start = left_leaves.start;
            sum = merge(left, sum);
        }
        self.subtrees.push((leaves, sum));
    }

    /// The subtrees that could not be merged further, in order, with their sums.
    pub fn into_subtrees(self) -> impl Iterator<Item = (Range<usize>, T)> {
        self.subtrees.into_iter()
    }
}

fn is_node(leaves: &Range<usize>, total: usize) -> bool {
    let span = leaves.len().next_power_of_two();
    leaves.start.is_multiple_of(span) && (leaves.len() == span || leaves.end == total)
}

/// Adds one value a shard in the tree's order. The sum of nothing is zero.
pub fn tree_sum(values: &[f64]) -> f64 {
    match values {
        [] => 0.0,
        [only] => *only,
        _ => {
            let (left, right) = values.split_at(values.len().next_power_of_two() / 2);
            tree_sum(left) + tree_sum(right)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Shards;

    fn brackets(leaves: Range<usize>) -> String {
        if leaves.len() == 1 {
            return leaves.start.to_string();
        }
        let left = (0..).map(|power| 1 << power).take_while(|&n| n < leaves.len()).last().unwrap();
        let middle = leaves.start + left;
        join(brackets(leaves.start..middle), brackets(middle..leaves.end))
    }

    fn join(left: String, right: String) -> String {
        format!("({left}+{right})")
    }

    #[test]
    fn seven_shards_split_at_four() {
        assert_eq!(brackets(0..7), "(((0+1)+(2+3))+((4+5)+6))");
        let v = [1e16, 1.0, -1e16, 1.0, 0.1, 0.2, 0.3];
        assert_eq!(tree_sum(&v), ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + v[6]));
    }

    #[test]
    fn every_rank_count_builds_the_same_tree() {
        for count in 1..=40 {
            for world_size in 1..=count {
                let shards = Shards::new(count, 0, world_size).unwrap();
                let mut whole = TreeStack::new(count);
                for rank in 0..world_size {
                    let mut local = TreeStack::new(count);
                    for shard in shards.of_rank(rank) {
                        local.push(shard..shard + 1, shard.to_string(), join);
                    }
                    let (ranges, sums): (Vec<_>, Vec<_>) = local.into_subtrees().unzip();
                    assert_eq!(ranges, shards.subtrees(rank));
                    for (range, sum) in ranges.into_iter().zip(sums) {
                        whole.push(range, sum, join);
                    }
                }
                let roots: Vec<_> = whole.into_subtrees().collect();
                assert_eq!(roots, [(0..count, brackets(0..count))], "{world_size} ranks");
            }
        }
    }
}
