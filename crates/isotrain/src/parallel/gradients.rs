//! Adds the shards' gradients along the fixed tree.

use std::sync::Arc;

use isotrain_core::step::Placement;
use tch::Tensor;

use crate::variables::{Flat, Gradient, Layout, Span};
use crate::{ProcessGroup, Reduce, Result, Shards};

/// The sums of the subtrees that this rank's shards have filled so far.
pub(super) struct GradientTree {
    summing: Summing,
    layout: Arc<Layout>,

    sums: Vec<Gradient>,
    /// How many of the last `sums` the shard at hand completes, so that each joins the one before.
    folds: usize,
    /// What the gradient of the shard at hand is multiplied by.
    weight: f64,
    spare: Vec<Flat>,
}

/// How the ranks' partial sums are added.
#[derive(Clone, Copy)]
pub(super) struct Summing(usize, Reduce);

impl Summing {
    pub fn run(self, group: &ProcessGroup, partials: &mut [Tensor], divisor: f64) -> Result<()> {
        Ok(match self {
            Self(shards, Reduce::Tree) => group.sum_shards(shards, partials, divisor),
            Self(..) => group.sum_natively(&mut partials[0], divisor),
        }?)
    }
}

impl GradientTree {
    /// `spare` is memory from earlier phases.
    pub fn new(shards: Shards, reduce: Reduce, layout: &Arc<Layout>, spare: Vec<Flat>) -> Self {
        let summing = Summing(shards.count(), reduce);
        Self { summing, layout: Arc::clone(layout), sums: Vec::new(), folds: 0, weight: 1.0, spare }
    }

    pub fn summing(&self) -> Summing {
        self.summing
    }

    /// Every slot must then be [`add`](Self::add)ed once, in any order.
    pub fn begin_shard(&mut self, placement: Placement, weight: f64) {
        self.release_folded();
        self.weight = weight;
        if placement.pushes {
            let values = self.spare.pop().unwrap_or_else(|| Flat::new(&self.layout));
            self.sums.push(Gradient { values, used: vec![false; self.layout.slots.len()] });
        }
        self.folds = placement.folds;
    }

    /// Takes the shard's gradient of a parameter as autograd left it, if it has one.
    pub fn add(&mut self, slot: usize, grad: Option<Tensor>) -> Result<()> {
        let mut carried = match grad.filter(|_| self.weight != 0.0) {
            // The product lays the values out anew: `to_dense` reads expanded ones as 0.
            Some(grad) if grad.is_sparse() => Some(grad.f_mul_scalar(1)?.f_to_dense(None, false)?),
            dense => dense,
        };
        if self.weight != 1.0 {
            // On its own, since a fused multiply-add would round differently from another rank.
            carried = carried.map(|grad| grad.f_mul_scalar(self.weight)).transpose()?;
        }
        for sum in self.sums.iter_mut().rev().take(self.folds + 1) {
            carried.map(|grad| accumulate(sum, slot, &grad)).transpose()?;
            carried = sum.used[slot].then(|| sum.values.slot(slot)).transpose()?;
        }
        Ok(())
    }

    fn release_folded(&mut self) {
        let kept = self.sums.len() - std::mem::take(&mut self.folds);
        self.spare.extend(self.sums.drain(kept..).map(|sum| sum.values));
    }

    /// For each parameter, whether one of this rank's shards used it.
    pub fn used(&self) -> Vec<bool> {
        (0..self.layout.slots.len())
            .map(|slot| self.sums.iter().any(|sum| sum.used[slot]))
            .collect()
    }

    /// This rank's partial sums of a span, once its last shard has added the span's `slots`.
    pub fn partials(
        &self,
        span: &Span,
        slots: impl Iterator<Item = usize> + Clone,
    ) -> Result<Vec<Tensor>> {
        let partial = |sum: &Gradient| {
            for slot in slots.clone().filter(|&slot| !sum.used[slot]) {
                // Only a negative zero leaves every number as it is, like the additions that
                // `accumulate` skips: -0.0 + 0.0 is 0.0.
                let unused = Span {
                    bucket: span.bucket,
                    elements: self.layout.slots[slot].elements.clone(),
                };
                let _ = sum.values.span(&unused)?.f_fill_(-0.0)?;
            }
            sum.values.span(span)
        };
        self.sums[..self.sums.len() - self.folds].iter().map(partial).collect()
    }

    /// Finishes the tree with the other ranks, for the parameters that any rank `used`, unless it
    /// `is_summed` already.
    ///
    /// Returns the sum over `divisor`, and the memory that is left over.
    pub fn finish(
        mut self,
        group: &ProcessGroup,
        used: Vec<bool>,
        is_summed: bool,
        divisor: f64,
    ) -> Result<(Gradient, Vec<Flat>)> {
        for span in self.layout.spans(|slot| used[slot]) {
            if is_summed {
                // A sum over one shard only divides, and rounds as any other does.
                ProcessGroup::single().sum_shards(
                    1,
                    &mut [self.sums[0].values.span(&span)?],
                    divisor,
                )?;
                continue;
            }
            let is_inside = |slot: &usize| {
                used[*slot] && span.elements.contains(&self.layout.slots[*slot].elements.start)
            };
            let slots = self.layout.buckets[span.bucket].slots.iter().copied().filter(is_inside);
            self.summing.run(group, &mut self.partials(&span, slots)?, divisor)?;
        }
        let values = self.sums.remove(0).values;
        self.spare.extend(self.sums.into_iter().map(|sum| sum.values));
        Ok((Gradient { values, used }, self.spare))
    }
}

fn accumulate(sum: &mut Gradient, slot: usize, grad: &Tensor) -> Result<()> {
    let mut target = sum.values.slot(slot)?;
    if std::mem::replace(&mut sum.used[slot], true) {
        let _ = target.f_add_(grad)?;
    } else {
        target.f_copy_(grad)?;
    }
    Ok(())
}
