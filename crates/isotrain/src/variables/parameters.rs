use std::sync::Arc;

use isotrain_core::step::{CPU_PIECE, Split};
use isotrain_torch::{Fused, TensorExt};
use tch::{Kind, Tensor};

use super::{Flat, FlatParams, Layout, Span};
use crate::{Error, ProcessGroup, Result};

/// On the CPU, an update works on pieces that stay in the CPU's cache. Elsewhere only the libraries' 32-bit lengths limit a piece.
const LARGEST_PIECE: usize = 1 << 30;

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
    pub(crate) flat: FlatParams,
    gradient: Option<Gradient>,
    /// Whether updates are libtorch's fused ones.
    pub(crate) fuses: bool,
    /// On the device: 1 once a gradient that the host has not yet seen was not finite.
    hold: Option<Tensor>,
    /// Given in a run whose ranks each update a share.
    pub(crate) split: Option<Split>,
}

impl Parameters {
    pub(crate) fn new(flat: FlatParams) -> Self {
        let device = flat.values.layout().device;
        let fuses = !device.is_cpu() && Fused::runs_on(device);
        Self { flat, gradient: None, fuses, hold: None, split: None }
    }

    pub(crate) fn split_over(&mut self, group: &ProcessGroup) {
        let trained = |slot: usize| self.flat.tensors[slot].requires_grad();
        self.split = Some(Split::new(self.layout(), trained, group.rank(), group.world_size()));
    }

    /// After a split update, gives every rank the weights that the others have updated.
    pub(crate) fn share_updates(&self, group: &ProcessGroup) -> Result<()> {
        let Some(split) = &self.split else { return Ok(()) };
        let owner = |slot: usize| self.has_gradient(slot).then(|| split.owners[slot]);
        for (span, owner) in self.layout().spans_by(owner) {
            group.broadcast(&mut self.flat.values.span(&span)?, owner)?;
        }
        Ok(())
    }

    /// Each parameter and its name, frozen ones included. A tied one comes once.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.layout().slots.iter().map(|slot| slot.name()).zip(&self.flat.tensors)
    }

    pub(crate) fn layout(&self) -> &Arc<Layout> {
        self.flat.values.layout()
    }

    /// The L2 norm of the whole gradient.
    pub fn gradient_norm(&self) -> Result<f64> {
        Ok(self.measure_gradient()?.f_double_value(&[])?)
    }

    /// [`gradient_norm`](Self::gradient_norm), without waiting for the device.
    pub(crate) fn measure_gradient(&self) -> Result<Tensor> {
        let device = self.layout().device;
        let (mut on_host, mut on_device) = (0.0, device.zeros(&[], Kind::Float)?);
        self.for_each_piece(
            |_| (),
            |_, (), piece| {
                let piece = if piece.f_kind()? == Kind::Double {
                    piece
                } else {
                    piece.f_to_kind(Kind::Float)?
                };
                let squares = piece.f_dot(&piece)?;
                match device.is_cpu() {
                    true => on_host += squares.f_double_value(&[])?,
                    false => on_device = on_device.f_add(&squares)?,
                }
                Ok(())
            },
        )?;
        Ok(if device.is_cpu() { f64::sqrt(on_host).into() } else { on_device.f_sqrt()? })
    }

    /// Scales the gradient down to a norm of at most `max_norm`, and returns the norm that it had.
    pub fn clip_gradient_norm(&self, max_norm: f64) -> Result<f64> {
        Ok(self.clip_to_norm(max_norm)?.f_double_value(&[])?)
    }

    /// [`clip_gradient_norm`](Self::clip_gradient_norm), without waiting for the device.
    pub(crate) fn clip_to_norm(&self, max_norm: f64) -> Result<Tensor> {
        check_limit(max_norm)?;
        let norm = self.measure_gradient()?;
        // PyTorch's formula.
        let scale =
            norm.f_full_like(max_norm)?.f_div(&norm.f_add_scalar(1e-6)?)?.f_clamp_max(1.0)?;
        if !self.layout().device.is_cpu() || scale.f_double_value(&[])? < 1.0 {
            self.for_each_piece(|_| (), |_, (), mut piece| Ok(piece.f_mul_(&scale).map(drop)?))?;
        }
        Ok(norm)
    }

    /// Limits each element of the gradient to the range from `-limit` to `limit`.
    pub fn clip_gradient_value(&self, limit: f64) -> Result<()> {
        check_limit(limit)?;
        self.for_each_piece(|_| (), |_, (), mut piece| Ok(piece.f_clamp_(-limit, limit).map(drop)?))
    }

    pub(crate) fn gradient(&self) -> Option<&Gradient> {
        self.gradient.as_ref()
    }

    pub(crate) fn has_gradient(&self, slot: usize) -> bool {
        self.gradient.as_ref().is_some_and(|gradient| gradient.used[slot])
    }

    /// Visits the gradient in a fixed order, in pieces whose parameters have equal `settings`.
    fn for_each_piece<K: PartialEq + Copy>(
        &self,
        settings: impl Fn(usize) -> K,
        mut visit: impl FnMut(&Span, K, Tensor) -> Result<()>,
    ) -> Result<()> {
        let Some(gradient) = &self.gradient else { return Ok(()) };
        let size = if self.layout().device.is_cpu() { CPU_PIECE } else { LARGEST_PIECE };
        for (Span { bucket, elements }, settings) in
            self.layout().spans_by(|slot| gradient.used[slot].then(|| settings(slot)))
        {
            for start in elements.clone().step_by(size) {
                let piece = Span { bucket, elements: start..elements.end.min(start + size as i64) };
                visit(&piece, settings, gradient.values.span(&piece)?)?;
            }
        }
        Ok(())
    }

    /// Visits those parts of the pieces that this rank is to update.
    pub(crate) fn for_each_own_piece<K: PartialEq + Copy>(
        &self,
        settings: impl Fn(usize) -> K,
        mut visit: impl FnMut(&Span, K, Tensor) -> Result<()>,
    ) -> Result<()> {
        let (Some(split), Some(gradient)) = (&self.split, &self.gradient) else {
            return self.for_each_piece(settings, visit);
        };
        self.for_each_piece(settings, |piece, settings, _| match split.own_part(piece) {
            Some(part) => visit(&part, settings, gradient.values.span(&part)?),
            None => Ok(()),
        })
    }

    /// Makes the fused update that `settings` gives for each parameter that has a gradient.
    ///
    /// `state` gives what follows the weights and the gradient in a piece's row.
    pub(crate) fn update_fused<K: PartialEq + Copy>(
        &self,
        settings: impl Fn(usize) -> (Fused, K),
        mut state: impl FnMut(&Span, K) -> Result<Vec<Tensor>>,
    ) -> Result<()> {
        // One launch takes all pieces that have the same settings and type.
        let mut launches: Vec<(_, Vec<Vec<Tensor>>)> = Vec::new();
        self.for_each_own_piece(settings, |piece, (update, detail), gradient| {
            let key = (update, gradient.f_kind()?);
            let mut row = vec![self.flat.values.span(piece)?, gradient];
            row.extend(state(piece, detail)?);
            match launches.iter_mut().find(|(other, _)| *other == key) {
                Some((_, rows)) => rows.push(row),
                None => launches.push((key, vec![row])),
            }
            Ok(())
        })?;
        launches
            .iter()
            .try_for_each(|((update, _), rows)| Ok(update.apply(rows, self.hold.as_ref())?))
    }

    /// Has the device leave out all further fused updates, if `norm` turns out not to be finite.
    ///
    /// Returns whether it will, as a tensor there.
    pub(crate) fn hold_unless_finite(&mut self, norm: &Tensor) -> Result<Tensor> {
        let mut holds = norm.f_isfinite()?.f_logical_not()?;
        if let Some(earlier) = &self.hold {
            holds = holds.f_logical_or(earlier)?;
        }
        self.hold = Some(holds.f_to_kind(Kind::Float)?);
        Ok(holds)
    }

    /// Empties every `grad()`, and gives back the memory of the last gradient.
    pub(crate) fn clear_gradient(&mut self) -> Result<Option<Flat>> {
        self.flat.tensors.iter_mut().try_for_each(|tensor| tensor.set_grad(None))?;
        Ok(self.gradient.take().map(|gradient| gradient.values))
    }

    /// Takes what a backward pass left, so that the next one starts from nothing.
    pub(crate) fn take_grads(&mut self) -> Result<Vec<Option<Tensor>>> {
        let take = |tensor: &mut Tensor| {
            let grad = tensor.f_grad()?;
            tensor.set_grad(None)?;
            Ok(grad.defined().then_some(grad))
        };
        self.flat.tensors.iter_mut().map(take).collect()
    }

    /// Gives back what [`take_grads`](Self::take_grads) took.
    pub(crate) fn put_grads(&mut self, grads: Vec<Option<Tensor>>) -> Result<()> {
        let mut pairs = self.flat.tensors.iter_mut().zip(grads);
        Ok(pairs.try_for_each(|(tensor, grad)| tensor.set_grad(grad.as_ref()))?)
    }

    pub(crate) fn set_gradient(&mut self, gradient: Gradient) -> Result<()> {
        for (slot, tensor) in self.flat.tensors.iter_mut().enumerate() {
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
