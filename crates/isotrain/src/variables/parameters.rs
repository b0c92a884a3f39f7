use std::sync::Arc;

use isotrain_torch::TensorExt;
use tch::{Device, Kind, Tensor};

use super::{Flat, Housed, Layout, Run};
use crate::{Error, Result};

/// On the CPU, the several operations of an update run on pieces that stay in the core's cache.
const PIECE: usize = 1 << 15;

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

    /// The L2 norm of the whole gradient.
    pub fn gradient_norm(&self) -> Result<f64> {
        let mut squares = 0.0;
        self.for_each_piece(
            |_| (),
            |_, (), piece| {
                let piece = if piece.f_kind()? == Kind::Double {
                    piece
                } else {
                    piece.f_to_kind(Kind::Float)?
                };
                squares += piece.f_dot(&piece)?.f_double_value(&[])?;
                Ok(())
            },
        )?;
        Ok(squares.sqrt())
    }

    /// Scales the gradient down to a norm of at most `max_norm`, and returns the norm that it had.
    pub fn clip_gradient_norm(&self, max_norm: f64) -> Result<f64> {
        check_limit(max_norm)?;
        let norm = self.gradient_norm()?;
        // PyTorch's formula.
        let scale = max_norm / (norm + 1e-6);
        if scale < 1.0 {
            self.for_each_piece(
                |_| (),
                |_, (), mut piece| Ok(piece.f_mul_scalar_(scale).map(drop)?),
            )?;
        }
        Ok(norm)
    }

    /// Limits each element of the gradient to the range from `-limit` to `limit`.
    pub fn clip_gradient_value(&self, limit: f64) -> Result<()> {
        check_limit(limit)?;
        self.for_each_piece(|_| (), |_, (), mut piece| Ok(piece.f_clamp_(-limit, limit).map(drop)?))
    }

    pub(crate) fn has_gradient(&self, slot: usize) -> bool {
        self.gradient.as_ref().is_some_and(|gradient| gradient.used[slot])
    }

    /// Visits the gradient in a fixed order, in pieces whose parameters have equal `settings`.
    pub(crate) fn for_each_piece<K: PartialEq + Copy>(
        &self,
        settings: impl Fn(usize) -> K,
        mut visit: impl FnMut(&Run, K, Tensor) -> Result<()>,
    ) -> Result<()> {
        let Some(gradient) = &self.gradient else { return Ok(()) };
        let size = if self.layout().device == Device::Cpu { PIECE } else { 1 << 40 };
        for (Run { bucket, elements }, settings) in
            self.layout().runs_by(|slot| gradient.used[slot].then(|| settings(slot)))
        {
            for start in elements.clone().step_by(size) {
                let piece = Run { bucket, elements: start..elements.end.min(start + size as i64) };
                visit(&piece, settings, gradient.values.run(&piece)?)?;
            }
        }
        Ok(())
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

fn check_limit(limit: f64) -> Result<()> {
    if limit > 0.0 {
        Ok(())
    } else {
        Err(Error::Setting(format!("a clipping limit must be above 0, not {limit}")))
    }
}
