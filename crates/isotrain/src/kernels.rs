//! Layers that are faster than libtorch's on the CPU, and the layout that they need.
//!
//! Each hands what it cannot speed up to libtorch, so a model may call them on any device.

pub use isotrain_torch::kernels::{convolve_3x3, max_pool_2x2};
use tch::{Tensor, nn};

use crate::Result;

/// A convolution without a bias, groups or a dilation.
///
/// It is [`convolve_3x3`] where that applies. On AMD's processors, where libtorch's matrix products
/// are slow, other shapes go to isotrain's, under the same conditions of type and layout.
pub fn convolve(input: &Tensor, filters: &Tensor, stride: i64, padding: i64) -> Result<Tensor> {
    let by_products = isotrain_core::machine::is_amd();
    Ok(isotrain_torch::kernels::convolve(input, filters, [stride, padding], by_products)?)
}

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
