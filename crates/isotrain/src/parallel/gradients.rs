//! Adds the shards' gradients along the fixed tree.

use std::sync::Arc;

use isotrain_comm::TreeStack;
use tch::Tensor;

use crate::variables::{Flat, Gradient, Layout};
use crate::{ProcessGroup, Result, Shards};

/// The sums of the subtrees that this rank's shards have filled so far.
pub(super) struct GradientTree {
    shards: Shards,
    layout: Arc<Layout>,
    /// Which shards each entry of `sums` covers.
    shape: TreeStack<()>,
    sums: Vec<Gradient>,
    spare: Vec<Flat>,
}

impl GradientTree {
    /// `spare` is memory from earlier phases.
    pub fn new(shards: Shards, layout: &Arc<Layout>, spare: Vec<Flat>) -> Self {
        let shape = TreeStack::new(shards.count());
        Self { shards, layout: Arc::clone(layout), shape, sums: Vec::new(), spare }
    }

    /// Takes the next shard's gradients as autograd left them. An empty shard has none.
    pub fn add(&mut self, shard: usize, grads: Vec<Option<Tensor>>) -> Result<()> {
        let mut merges = 0;
        self.shape.push(shard..shard + 1, (), |(), ()| merges += 1);
        // A right child goes straight into its sibling, and needs no memory of its own.
        let mut sum = self.sums.pop_if(|_| merges > 0).unwrap_or_else(|| Gradient {
            values: self.spare.pop().unwrap_or_else(|| Flat::new(&self.layout)),
            used: vec![false; self.layout.slots.len()],
        });
        for (slot, grad) in grads.into_iter().enumerate() {
            match grad {
                Some(grad) if grad.is_sparse() => {
                    // The product lays the values out anew: `to_dense` reads expanded ones as 0.
                    accumulate(&mut sum, slot, &grad.f_mul_scalar(1)?.f_to_dense(None, false)?)?
                }
                Some(grad) => accumulate(&mut sum, slot, &grad)?,
                None => {}
            }
        }
        for mut left in self.sums.split_off(self.sums.len() + 1 - merges.max(1)).into_iter().rev() {
            for slot in (0..sum.used.len()).filter(|&slot| sum.used[slot]) {
                accumulate(&mut left, slot, &sum.values.slot(slot)?)?;
            }
            self.spare.push(std::mem::replace(&mut sum, left).values);
        }
        self.sums.push(sum);
        Ok(())
    }

    /// For each parameter, whether one of this rank's shards used it.
    pub fn used(&self) -> Vec<bool> {
        (0..self.layout.slots.len())
            .map(|slot| self.sums.iter().any(|sum| sum.used[slot]))
            .collect()
    }

    /// Finishes the tree with the other ranks, for the parameters that any rank `used`.
    ///
    /// Returns the sum over `divisor`, and the memory that is left over.
    pub fn finish(
        mut self,
        group: &ProcessGroup,
        used: Vec<bool>,
        divisor: f64,
    ) -> Result<(Gradient, Vec<Flat>)> {
        for sum in &self.sums {
            for run in self.layout.runs(|slot| used[slot] && !sum.used[slot]) {
                // Only a negative zero leaves every number as it is, like the additions that
                // `accumulate` skips: -0.0 + 0.0 is 0.0.
                let _ = sum.values.run(&run)?.f_fill_(-0.0)?;
            }
        }
        for run in self.layout.runs(|slot| used[slot]) {
            let mut partials =
                self.sums.iter().map(|sum| sum.values.run(&run)).collect::<Result<Vec<_>>>()?;
            group.sum_shards(self.shards.count(), &mut partials, divisor)?;
        }
        let values = self.sums.remove(0).values;
        self.spare.extend(self.sums.into_iter().map(|sum| sum.values));
        Ok((Gradient { values, used }, self.spare))
    }
}

fn accumulate(sum: &mut Gradient, slot: usize, grad: &Tensor) -> Result<()> {
    let mut target = sum.values.slot(slot)?;
    match std::mem::replace(&mut sum.used[slot], true) {
        true => drop(target.f_add_(grad)?),
        false => target.f_copy_(grad)?,
    }
    Ok(())
}
