//! Lends tensors to isotrain's own kernels.

mod convolution;
mod pooling;

pub use convolution::{convolve, convolve_3x3};
pub use pooling::max_pool_2x2;
use tch::{Kind, Tensor};

use crate::autocast::cpu_autocasts;
use crate::tensor::is_dense;
use crate::{Device, Error, Result};

const CHANNELS_LAST: [i64; 4] = [0, 2, 3, 1];
const CHANNELS_FIRST: [i64; 4] = [0, 3, 1, 2];

/// The images, height, width and channels.
type Shape = [i64; 4];

fn is_plain(tensor: &Tensor) -> bool {
    is_dense(tensor)
        && Device::of(tensor).is_cpu()
        && tensor.f_kind().is_ok_and(|kind| kind == Kind::Float)
}

/// The shape of a tensor that a kernel can take, if libtorch would use one thread and `f32` too.
fn shape_for_kernels(tensor: &Tensor) -> Option<Shape> {
    if !is_plain(tensor) || tch::get_num_threads() > 1 || cpu_autocasts() {
        return None;
    }
    let [images, channels, height, width] = tensor.size().try_into().ok()?;
    Some([images, height, width, channels])
}

fn lies_channels_last(tensor: &Tensor) -> bool {
    tensor.f_permute(CHANNELS_LAST).is_ok_and(|by_pixel| by_pixel.is_contiguous())
}

/// A tensor that is dense `f32` in host memory, by pixel, and not empty.
struct Pixels(Tensor);

impl Pixels {
    fn of(tensor: &Tensor, shape: Shape) -> Result<Self> {
        let dense = tensor.f_resolve_neg()?.f_permute(CHANNELS_LAST)?.f_contiguous()?;
        match is_plain(&dense) && dense.size() == shape && !dense.data_ptr().is_null() {
            true => Ok(Self(dense)),
            false => Err(Error::Tensor("a kernel's tensor has changed its shape or type".into())),
        }
    }

    /// For a kernel, which runs no code that could reach the tensor.
    fn values(&self) -> &[f32] {
        // SAFETY: `of` checked the type, place and strides, and `self` keeps the memory alive.
        unsafe { std::slice::from_raw_parts(self.0.data_ptr().cast(), self.0.numel()) }
    }
}

/// A channels-last tensor that starts as zeros, and that `fill` changes.
fn filled(shape: Shape, fill: impl FnOnce(&mut [f32])) -> Result<Tensor> {
    let zeros = Tensor::f_zeros(shape, (Kind::Float, tch::Device::Cpu))?;
    if !zeros.data_ptr().is_null() {
        // SAFETY: it is dense `f32` in host memory, and nothing else has it yet.
        fill(unsafe { std::slice::from_raw_parts_mut(zeros.data_ptr().cast(), zeros.numel()) });
    }
    // Autograd lets nothing change a view in place, if an operation of ours made it.
    Ok(zeros.f_permute(CHANNELS_FIRST)?.f_data()?)
}
