use isotrain_kernels::Conv3x3;
use tch::Tensor;

use super::{Pixels, Shape, filled, lies_channels_last, shape_for_kernels};
use crate::Result;
use crate::autograd::bilinear;

/// A convolution with filters of 3 × 3, a stride of 1, a padding of 1 and no bias.
///
/// It is two to three times as fast as libtorch's, by Winograd's algorithm, and off by some
/// millionths of the result's typical size. That needs all of these, or else it is libtorch's:
///
/// - `f32` without autocast, on one thread of a CPU with AVX2, AVX-512 or NEON;
/// - filters that lie channels-last, as `lay_channels_last` leaves them;
/// - channel counts that are multiples of 64, and maps of 2 × 2 or more.
pub fn convolve_3x3(input: &Tensor, filters: &Tensor) -> Result<Tensor> {
    let Some((conv, shapes)) = plan(input, filters) else {
        return Ok(input.f_conv2d(filters, None::<Tensor>, 1, 1, 1, 1)?);
    };
    bilinear(input, filters, move |wanted, [first, second]| {
        let mut shapes = shapes.to_vec();
        let shape = shapes.remove(wanted);
        let (first, second) = (Pixels::of(&first, shapes[0])?, Pixels::of(&second, shapes[1])?);
        let pass = [Conv3x3::input_gradient, Conv3x3::filter_gradient, Conv3x3::output][wanted];
        filled(shape, |result| pass(&conv, first.values(), second.values(), result))
    })
}

/// With the shapes of the input, the filters and the output.
fn plan(input: &Tensor, filters: &Tensor) -> Option<(Conv3x3, [Shape; 3])> {
    let given @ [[images, height, width, inputs], [outputs, ..]] =
        [shape_for_kernels(input)?, shape_for_kernels(filters)?];
    if given[1] != [outputs, 3, 3, inputs] || !lies_channels_last(filters) {
        return None;
    }
    let maps = [images, height, width].map(|size| size as usize);
    let conv = Conv3x3::new(maps, inputs as usize, outputs as usize)?;
    Some((conv, [given[0], given[1], [images, height, width, outputs]]))
}
