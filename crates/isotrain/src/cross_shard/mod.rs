//! Layers that look at the samples of all shards. See `docs/cross-shard.md`.
//!
//! [`ParallelOptions::cross_shard`](crate::ParallelOptions::cross_shard) gives a [`CrossShard`],
//! whose sum and gather are differentiable. [`SyncBatchNorm`] and [`MinibatchStdDev`] are built on
//! those.

mod batch_norm;
pub(crate) mod calls;
mod stddev;
pub(crate) mod transcript;

use std::ops::Range;

pub use batch_norm::{Norm, SyncBatchNorm};
pub use stddev::MinibatchStdDev;
use tch::Tensor;

use crate::{Device, Error, ProcessGroup, Result};
use calls::{Call, Part, Reply, RunningShard};

/// Collectives over the shards for use inside a step, with derivatives of any order.
///
/// Each call has a `name`. All shards must make the same calls, and each one's loss must depend on
/// their results; if not, the job ends with an error that gives the name. Outside a step, the ranks
/// stand for the shards.
///
/// If a rank runs several shards, their steps take turns on threads of their own, and give way at
/// each call. A step must therefore hold no lock, and no borrow of a `RefCell`, across one. Nor may
/// it use a value that is tied to another thread, such as the guard of a lock taken before the step.
#[derive(Debug, Clone)]
pub struct CrossShard {
    pub(crate) group: ProcessGroup,
    pub(crate) shards: usize,
}

/// The rows of all shards.
#[derive(Debug)]
#[non_exhaustive]
pub struct Gathered {
    /// One shard's rows after another's.
    pub all: Tensor,
    /// Where each shard's are.
    pub rows: Vec<Range<i64>>,
}

impl CrossShard {
    /// The ranks. A step that calls this fails, unless each rank runs one shard.
    pub fn group(&self) -> &ProcessGroup {
        RunningShard::current().inspect(|running| running.has_taken_group.set(true));
        &self.group
    }

    /// The shard whose step is running.
    pub fn shard(&self) -> usize {
        RunningShard::current().map_or(self.group.rank(), |running| running.shard)
    }

    /// The number of shards.
    pub fn shards(&self) -> usize {
        self.shards
    }

    /// What messages call a shard.
    fn noun(&self) -> &'static str {
        let shares_ranks = RunningShard::current().is_some_and(|running| running.shares_ranks());
        if shares_ranks { "shard" } else { "rank" }
    }

    /// The sum of all shards' tensors, which must have one shape.
    pub fn sum(&self, name: &str, tensor: &Tensor) -> Result<Tensor> {
        let (group, name) = (self.group.clone(), name.to_owned());
        let add_up = move |tensor: &mut Tensor, order| {
            let pass =
                ["", "the backward pass of "].get(order).unwrap_or(&"a further backward pass of ");
            let name = format!("{pass}the layer `{name}`");
            let reply =
                calls::call(&group, Call { name, part: Part::Term(tensor.shallow_clone()) })
                    .map_err(|error| isotrain_torch::Error::Tensor(error.to_string()))?;
            if let Reply::Sum(sum) = reply {
                *tensor = sum;
            }
            Ok(())
        };
        Ok(isotrain_torch::self_adjoint(tensor, add_up)?)
    }

    /// Joins all shards' tensors along their first dimension, whose lengths may differ.
    ///
    /// A shard's rows get the sum of every shard's gradient for them.
    pub fn all_gather(&self, name: &str, tensor: &Tensor) -> Result<Gathered> {
        let own = tensor.size().into_iter().map(|size| size as f64).collect();
        let shapes: Vec<Vec<i64>> =
            calls::exchange_numbers(&self.group, format!("the layer `{name}`"), own)?
                .into_iter()
                .map(|shape| shape.into_iter().map(|size| size as i64).collect())
                .collect();
        let fits = |shape: &Vec<i64>| !shape.is_empty() && shape.get(1..) == shapes[0].get(1..);
        if let Some(shard) = shapes.iter().position(|shape| !fits(shape)) {
            let (first, other, noun) = (&shapes[0], &shapes[shard], self.noun());
            return Err(Error::invalid(format!(
                "`{name}` cannot join the rows of {first:?} on {noun} 0 and {other:?} on {noun} {shard}"
            )));
        }
        let mut total = 0;
        let mut place = |shape: &Vec<i64>| {
            total += shape[0];
            total - shape[0]..total
        };
        let rows: Vec<_> = shapes.iter().map(&mut place).collect();
        // Adding zeros is exact, and the sum's backward pass is the one that a gather needs.
        let own = &rows[self.shard()];
        let zeros = |count| {
            Device::of(tensor).zeros(&[&[count], &shapes[0][1..]].concat(), tensor.f_kind()?)
        };
        let spread = Tensor::f_cat(&[&zeros(own.start)?, tensor, &zeros(total - own.end)?], 0)?;
        Ok(Gathered { all: self.sum(name, &spread)?, rows })
    }
}
