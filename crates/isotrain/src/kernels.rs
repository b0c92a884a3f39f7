//! Layers that are faster than libtorch's on the CPU, and the layout that they need.
//!
//! Each hands what it cannot speed up to libtorch, so a model may call them on any device.

pub use isotrain_torch::kernels::{convolve_3x3, max_pool_2x2};
use tch::{Tensor, nn};

use crate::Result;

/// Lays out each parameter of four dimensions with a pixel's channels together. Features follow.
///
/// This module's kernels need that, and cuDNN's half-precision convolutions are fastest so.
/// Call it before wrapping. tch's `VarStore::save` cannot write such tensors as safetensors, and
/// [`DataParallel::save`](crate::DataParallel::save) can.
pub fn lay_channels_last(vs: &nn::VarStore) -> Result<()> {
    for mut filters in vs.trainable_variables().into_iter().filter(|weight| weight.dim() == 4) {
        filters.f_set_data(&channels_last(&filters.f_detach()?)?)?;
    }
    Ok(())
}

/// The same values of four dimensions, with each pixel's channels together.
pub fn channels_last(tensor: &Tensor) -> Result<Tensor> {
    let by_pixel = tensor.f_permute([0, 2, 3, 1])?;
    // Unlike `contiguous`, this also sets the strides of dimensions of length 1.
    let dense = by_pixel.f_flatten(0, -1)?.f_view(&by_pixel.size()[..])?;
    Ok(dense.f_permute([0, 3, 1, 2])?)
}
