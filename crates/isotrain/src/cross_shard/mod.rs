//! Layers that look at the samples of all shards. See `docs/cross-shard.md`.
//!
//! [`ParallelOptions::cross_shard`](crate::ParallelOptions::cross_shard) gives a [`CrossShard`],
//! whose sum and gather are differentiable. [`SyncBatchNorm`] and [`MinibatchStdDev`] are built on
//! those.

mod batch_norm;
mod stddev;

use std::ops::Range;

pub use batch_norm::{Norm, SyncBatchNorm};
pub use stddev::MinibatchStdDev;
use tch::Tensor;

use crate::{Device, Error, ProcessGroup, ReduceOp, Result};
use isotrain_core::agreement::exchange;

/// Collectives for use inside a step, with derivatives of any order.
///
/// Each call has a `name`. All ranks must make the same calls, and each rank's loss must depend on
/// their results; if not, the job ends with an error that gives the name.
#[derive(Debug, Clone)]
pub struct CrossShard {
    pub(crate) group: ProcessGroup,
}

/// The rows of all ranks.
#[derive(Debug)]
#[non_exhaustive]
pub struct Gathered {
    /// One rank's rows after another's.
    pub all: Tensor,
    /// Where each rank's are.
    pub rows: Vec<Range<i64>>,
}

impl CrossShard {
    /// The ranks, each of which runs one shard.
    pub fn group(&self) -> &ProcessGroup {
        &self.group
    }

    /// The sum of all ranks' tensors, which must have one shape.
    pub fn sum(&self, name: &str, tensor: &Tensor) -> Result<Tensor> {
        let (group, name) = (self.group.clone(), name.to_owned());
        let add_up = move |tensor: &mut Tensor, order| {
            let pass =
                ["", "the backward pass of "].get(order).unwrap_or(&"a further backward pass of ");
            group.host().meet(&format!("{pass}the layer `{name}`"))?;
            group.all_reduce(tensor, ReduceOp::Sum)
        };
        Ok(isotrain_torch::self_adjoint(tensor, add_up)?)
    }

    /// Joins all ranks' tensors along their first dimension, whose lengths may differ.
    ///
    /// A rank's rows get the sum of every rank's gradient for them.
    pub fn all_gather(&self, name: &str, tensor: &Tensor) -> Result<Gathered> {
        self.group.host().meet(&format!("the layer `{name}`"))?;
        let shapes = exchange(self.group.host(), &tensor.size())?;
        let fits = |shape: &Vec<i64>| !shape.is_empty() && shape.get(1..) == shapes[0].get(1..);
        if let Some(rank) = shapes.iter().position(|shape| !fits(shape)) {
            let (first, other) = (&shapes[0], &shapes[rank]);
            return Err(Error::invalid(format!(
                "`{name}` cannot join the rows of {first:?} on rank 0 and {other:?} on rank {rank}"
            )));
        }
        let mut total = 0;
        let mut place = |shape: &Vec<i64>| {
            total += shape[0];
            total - shape[0]..total
        };
        let rows: Vec<_> = shapes.iter().map(&mut place).collect();
        // Adding zeros is exact, and the sum's backward pass is the one that a gather needs.
        let own = &rows[self.group.rank()];
        let zeros = |count| {
            Device::of(tensor).zeros(&[&[count], &shapes[0][1..]].concat(), tensor.f_kind()?)
        };
        let spread = Tensor::f_cat(&[&zeros(own.start)?, tensor, &zeros(total - own.end)?], 0)?;
        Ok(Gathered { all: self.sum(name, &spread)?, rows })
    }
}
