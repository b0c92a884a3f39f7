//! A model's variables, moved into flat buckets.
//!
//! The `inventory` sorts a `VarStore` into parameters and buffers. A `layout` gives each its place
//! in a bucket, and `flat` holds the memory. Gradients and optimizer state have the same layout as
//! the parameters, so one operation covers many tensors.

mod flat;
mod inventory;
mod layout;
mod parameters;

use std::collections::BTreeMap;

pub(crate) use flat::{Flat, Housed};
pub(crate) use inventory::{Description, Inventory};
pub(crate) use layout::{Layout, Run, Slot};
pub(crate) use parameters::Gradient;
pub use parameters::Parameters;

/// Tensors by name, as they are saved.
pub type NamedTensors = BTreeMap<String, tch::Tensor>;

/// Stops the training of the parameters whose names start with `prefix`. There must be some.
///
/// Batch norm among them still updates its running statistics.
pub fn freeze(vs: &tch::nn::VarStore, prefix: &str) -> crate::Result<()> {
    let mut matching = vs.variables();
    matching.retain(|name, _| name.starts_with(prefix));
    if matching.is_empty() {
        return Err(crate::Error::Setting(format!(
            "`{prefix}` is to be frozen, but no variable's name starts so"
        )));
    }
    matching.values().try_for_each(|variable| Ok(variable.f_set_requires_grad(false).map(drop)?))
}

/// Lays out each parameter of four dimensions with a pixel's channels together. Features follow.
///
/// [`convolve_3x3`](crate::convolve_3x3) and cuDNN's half-precision convolutions are fastest so.
/// Call it before wrapping. tch's `VarStore::save` cannot write such tensors as safetensors, and
/// [`DataParallel::save`](crate::DataParallel::save) can.
pub fn lay_channels_last(vs: &tch::nn::VarStore) -> crate::Result<()> {
    for mut filters in vs.trainable_variables().into_iter().filter(|weight| weight.dim() == 4) {
        filters.f_set_data(&channels_last(&filters.f_detach()?)?)?;
    }
    Ok(())
}

/// The same values of four dimensions, with each pixel's channels together.
pub fn channels_last(tensor: &tch::Tensor) -> crate::Result<tch::Tensor> {
    let by_pixel = tensor.f_permute([0, 2, 3, 1])?;
    // Unlike `contiguous`, this also sets the strides of dimensions of length 1.
    let dense = by_pixel.f_flatten(0, -1)?.f_view(&by_pixel.size()[..])?;
    Ok(dense.f_permute([0, 3, 1, 2])?)
}
