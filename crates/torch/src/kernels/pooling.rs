use isotrain_kernels::Maxima;
use tch::Tensor;

use super::{Pixels, filled, lies_channels_last, shape_for_kernels};
use crate::Result;
use crate::autograd::linear;

/// Max pooling over windows of 2 × 2 with a stride of 2, with libtorch's values and gradients.
///
/// It is faster than libtorch's on maps that lie channels-last and have few channels. That needs
/// `f32` without autocast, on one thread of a CPU, or else it is libtorch's.
pub fn max_pool_2x2(input: &Tensor) -> Result<Tensor> {
    let libtorchs = || Ok(input.f_max_pool2d(2, 2, 0, 1, false)?);
    let shape = shape_for_kernels(input).filter(|_| input.numel() > 0 && lies_channels_last(input));
    let Some(whole @ [images, height, width, channels]) = shape else { return libtorchs() };
    let sizes = whole.map(|size| size as usize);
    let Some(maxima) = Maxima::find(Pixels::of(input, whole)?.values(), sizes) else {
        return libtorchs();
    };
    let shapes = [whole, [images, height / 2, width / 2, channels]];
    linear(input, move |given, order| {
        let given = Pixels::of(given, shapes[order % 2])?;
        let pass = [Maxima::take, Maxima::put][order % 2];
        filled(shapes[1 - order % 2], |result| pass(&maxima, given.values(), result))
    })
}
