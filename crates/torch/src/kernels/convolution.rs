use isotrain_kernels::{Axis, ConvShape, Convolution, Kernels, Pass};
use tch::Tensor;

use super::{Pixels, Shape, filled, is_plain, lies_channels_last, shape_for_kernels};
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
    run(plan(input, filters, [1, 1], false), input, filters, [1, 1])
}

/// Like [`convolve_3x3`]. The `steps` are the stride and the padding.
///
/// With `by_products`, other shapes go to isotrain's matrix product.
pub fn convolve(
    input: &Tensor,
    filters: &Tensor,
    steps: [i64; 2],
    by_products: bool,
) -> Result<Tensor> {
    // Filters of 1 × 1 are dense in either layout, and only their strides tell which is meant.
    let is_laid_out = is_plain(filters) && filters.stride().get(3) == filters.size().get(1);
    run(plan(input, filters, steps, by_products && is_laid_out), input, filters, steps)
}

/// With the shapes of the input, the filters and the output.
type Plan = (Convolution, [Shape; 3]);

fn plan(input: &Tensor, filters: &Tensor, steps: [i64; 2], by_products: bool) -> Option<Plan> {
    let given @ [[images, height, width, inputs], [outputs, down, across, read]] =
        [shape_for_kernels(input)?, shape_for_kernels(filters)?];
    if read != inputs || !lies_channels_last(filters) {
        return None;
    }
    let (stride, padding) = (steps[0].try_into().ok()?, steps[1].try_into().ok()?);
    let axis = |(length, taps): (i64, i64)| Axis {
        length: length as usize,
        taps: taps as usize,
        stride,
        padding,
    };
    let axes = [(height, down), (width, across)].map(axis);
    let shape = ConvShape {
        images: images as usize,
        axes,
        inputs: inputs as usize,
        outputs: outputs as usize,
        groups: 1,
    };
    let conv = Convolution::new(Kernels::new()?, shape, by_products)?;
    let [height, width] = axes.map(|axis| axis.outputs() as i64);
    Some((conv, [given[0], given[1], [images, height, width, outputs]]))
}

fn run(
    plan: Option<Plan>,
    input: &Tensor,
    filters: &Tensor,
    [stride, padding]: [i64; 2],
) -> Result<Tensor> {
    let Some((conv, shapes)) = plan else {
        return Ok(input.f_conv2d(filters, None::<Tensor>, stride, padding, 1, 1)?);
    };
    bilinear(input, filters, move |wanted, [first, second]| {
        let mut shapes = shapes.to_vec();
        let shape = shapes.remove(wanted);
        let (first, second) = (Pixels::of(&first, shapes[0])?, Pixels::of(&second, shapes[1])?);
        let pass = [Pass::InputGradient, Pass::FilterGradient, Pass::Output][wanted];
        filled(shape, |result| conv.run(pass, [first.values(), second.values()], result))
    })
}
