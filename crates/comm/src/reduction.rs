//! Finishes the tree over the partial sums that the ranks hold.

use std::ops::Range;

use crate::{DType, ReduceOp, Shards, TreeStack, even_cut, kernels};

/// Slices of a reduction end on multiples of this many elements, whatever the rank count.
pub(crate) const BLOCK: usize = 4096;

/// A partial sum: the `index`th subtree of `rank`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Partial {
    pub rank: usize,
    pub index: usize,
}

#[derive(Debug)]
enum Node {
    Leaf(Partial),
    Pair(Box<[Node; 2]>),
}

/// The part of the tree that lies above the ranks' partial sums.
#[derive(Debug)]
pub(crate) struct Plan {
    root: Node,
    /// The largest number of partial sums on one rank.
    pub most_partials: usize,
}

impl Plan {
    pub fn new(shards: &Shards, world_size: usize) -> Self {
        let mut stack = TreeStack::new(shards.count());
        let mut most_partials = 1;
        for rank in 0..world_size {
            for (index, subtree) in shards.subtrees(rank).into_iter().enumerate() {
                most_partials = most_partials.max(index + 1);
                let leaf = Node::Leaf(Partial { rank, index });
                stack.push(subtree, leaf, |left, right| Node::Pair(Box::new([left, right])));
            }
        }
        let (_, root) = stack.into_subtrees().next().expect("there is at least one shard");
        Self { root, most_partials }
    }

    /// The tree with one leaf a rank.
    pub fn over_ranks(ranks: usize) -> Self {
        Self::new(&Shards::one_each(ranks), ranks)
    }

    pub fn partials_of(&self, rank: usize) -> usize {
        self.root.leaves().iter().filter(|leaf| leaf.rank == rank).count()
    }

    /// Cuts the tree where it leaves a node. `locations` has each rank's node and its place there.
    pub fn split(&self, locations: &[(usize, usize)], nodes: usize) -> Split {
        let mut inner = Vec::from_iter((0..nodes).map(|_| Vec::new()));
        let root = self.root.above_nodes(locations, &mut inner);
        let most_partials = inner.iter().map(Vec::len).max().unwrap_or(1);
        Split { inner, outer: Self { root, most_partials } }
    }
}

/// A plan in two levels.
pub(crate) struct Split {
    /// For each node, the subtrees that it holds whole. Their ranks are places in the node.
    pub inner: Vec<Vec<Plan>>,
    /// The tree above those. Its ranks are the nodes.
    pub outer: Plan,
}

impl Node {
    fn leaves(&self) -> Vec<Partial> {
        match self {
            Self::Leaf(leaf) => vec![*leaf],
            Self::Pair(children) => children.iter().flat_map(Self::leaves).collect(),
        }
    }

    fn above_nodes(&self, locations: &[(usize, usize)], inner: &mut [Vec<Plan>]) -> Self {
        let leaves = self.leaves();
        let node = locations[leaves[0].rank].0;
        if let Self::Pair(children) = self
            && leaves.iter().any(|leaf| locations[leaf.rank].0 != node)
        {
            return Self::Pair(Box::new(
                children.each_ref().map(|child| child.above_nodes(locations, inner)),
            ));
        }
        // A rank's partial sums are counted from its first in this subtree.
        let renumber = |Partial { rank, index }| {
            let first = leaves.iter().find(|leaf| leaf.rank == rank).map_or(0, |leaf| leaf.index);
            Partial { rank: locations[rank].1, index: index - first }
        };
        let most_partials = leaves.iter().map(|leaf| renumber(*leaf).index + 1).max().unwrap_or(1);
        inner[node].push(Plan { root: self.with_leaves(&renumber), most_partials });
        Self::Leaf(Partial { rank: node, index: inner[node].len() - 1 })
    }

    fn with_leaves(&self, change: &impl Fn(Partial) -> Partial) -> Self {
        match self {
            Self::Leaf(leaf) => Self::Leaf(change(*leaf)),
            Self::Pair(children) => {
                Self::Pair(Box::new(children.each_ref().map(|child| child.with_leaves(change))))
            }
        }
    }
}

/// What to compute from the partial sums.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Reduction<'a> {
    pub plan: &'a Plan,
    pub dtype: DType,
    pub op: ReduceOp,
    pub divisor: Option<f64>,
}

impl Reduction<'_> {
    pub fn block_bytes(&self) -> usize {
        BLOCK * self.dtype.size()
    }

    /// The whole blocks of `length` bytes that `owner` finishes, among so many `owners`.
    pub fn slice(&self, length: usize, owners: usize, owner: usize) -> Range<usize> {
        let blocks = even_cut(length.div_ceil(self.block_bytes()), owners, owner);
        let byte = |block: usize| length.min(block * self.block_bytes());
        byte(blocks.start)..byte(blocks.end)
    }

    /// Fills `out` from inputs of its length, a block at a time so that inner sums stay in cache.
    pub fn evaluate<'i>(
        &self,
        out: &mut [u8],
        input: impl Fn(Partial) -> &'i [u8],
        spare: &mut SpareBlocks,
    ) {
        for bytes in chunks(out.len(), self.block_bytes()) {
            let out = &mut out[bytes.clone()];
            self.subtree(&self.plan.root, out, &|partial| &input(partial)[bytes.clone()], spare);
            self.divide(out);
        }
    }

    pub fn divide(&self, values: &mut [u8]) {
        if let Some(divisor) = self.divisor {
            kernels::divide(self.dtype, values, divisor);
        }
    }

    fn subtree<'i>(
        &self,
        node: &Node,
        out: &mut [u8],
        input: &impl Fn(Partial) -> &'i [u8],
        spare: &mut SpareBlocks,
    ) {
        let combine = |out: &mut [u8], left: Option<&[u8]>, right: &[u8]| {
            kernels::combine(self.dtype, self.op, out, left, right);
        };
        let children = match node {
            Node::Leaf(only) => return out.copy_from_slice(input(*only)),
            Node::Pair(children) => &**children,
        };
        match children {
            [Node::Leaf(left), Node::Leaf(right)] => {
                combine(out, Some(input(*left)), input(*right))
            }
            // The operations commute, so the deeper side can go first.
            [deep, Node::Leaf(leaf)] | [Node::Leaf(leaf), deep] => {
                self.subtree(deep, out, input, spare);
                combine(out, None, input(*leaf));
            }
            [left, right] => {
                self.subtree(left, out, input, spare);
                let mut block = spare.0.pop().unwrap_or_else(|| vec![0; BLOCK]);
                let right_sum = &mut bytemuck::cast_slice_mut(&mut block)[..out.len()];
                self.subtree(right, right_sum, input, spare);
                combine(out, None, right_sum);
                spare.0.push(block);
            }
        }
    }
}

/// Room for the sums of inner nodes, aligned for every element type.
#[derive(Debug, Default)]
pub(crate) struct SpareBlocks(Vec<Vec<u64>>);

/// `0..total` in pieces of at most `size`.
pub(crate) fn chunks(total: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..total).step_by(size).map(move |start| start..total.min(start + size))
}
