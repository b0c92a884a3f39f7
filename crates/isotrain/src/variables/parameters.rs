use std::sync::Arc;

use isotrain_torch::TensorExt;
use tch::Tensor;

use super::{Flat, Housed, Layout};
use crate::Result;

/// A sum of gradients over some shards.
#[derive(Debug)]
pub(crate) struct Gradient {
    pub values: Flat,
    /// For each parameter, whether any of those shards used it. If not, its values mean nothing.
    pub used: Vec<bool>,
}

/// A wrapped model's parameters, and their gradient from the last phase.
///
/// Each parameter's `grad()` holds that gradient too, so tch's own optimizers work. It is
/// undefined for a parameter that no shard used.
#[derive(Debug)]
pub struct Parameters {
    pub(crate) housed: Housed,
    gradient: Option<Gradient>,
}

impl Parameters {
    pub(crate) fn new(housed: Housed) -> Self {
        Self { housed, gradient: None }
    }

    /// Each parameter and its name, frozen ones included. A tied one comes once.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.layout().slots.iter().map(|slot| slot.name()).zip(&self.housed.tensors)
    }

    pub(crate) fn layout(&self) -> &Arc<Layout> {
        self.housed.values.layout()
    }

    pub(crate) fn gradient(&self) -> Option<&Gradient> {
        self.gradient.as_ref()
    }

    /// Empties every `grad()`, and gives back the memory of the last gradient.
    pub(crate) fn clear_gradient(&mut self) -> Result<Option<Flat>> {
        self.housed.tensors.iter_mut().try_for_each(|tensor| tensor.set_grad(None))?;
        Ok(self.gradient.take().map(|gradient| gradient.values))
    }

    /// Takes what a backward pass left, so that the next one starts from nothing.
    pub(crate) fn take_grads(&mut self) -> Result<Vec<Option<Tensor>>> {
        let take = |tensor: &mut Tensor| {
            let grad = tensor.f_grad()?;
            tensor.set_grad(None)?;
            Ok(grad.defined().then_some(grad))
        };
        self.housed.tensors.iter_mut().map(take).collect()
    }

    pub(crate) fn set_gradient(&mut self, gradient: Gradient) -> Result<()> {
        for (slot, tensor) in self.housed.tensors.iter_mut().enumerate() {
            if gradient.used[slot] {
                tensor.set_grad(Some(&gradient.values.slot(slot)?))?;
            }
        }
        self.gradient = Some(gradient);
        Ok(())
    }
}
