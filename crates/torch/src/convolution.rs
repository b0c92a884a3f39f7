//! Lends tensors to isotrain's own convolution.

use isotrain_kernels::Conv3x3;
use tch::{Kind, Tensor};

use crate::autocast::cpu_autocasts;
use crate::autograd::bilinear;
use crate::tensor::is_dense;
use crate::{Device, Error, Result};

const CHANNELS_LAST: [i64; 4] = [0, 2, 3, 1];
const CHANNELS_FIRST: [i64; 4] = [0, 3, 1, 2];

/// A convolution with filters of 3 × 3, a stride of 1, a padding of 1 and no bias.
///
/// It is two to three times as fast as libtorch's, by Winograd's algorithm, and off by some
/// millionths of the result's typical size. That needs all of these, or else it is libtorch's:
///
/// - `f32` without autocast, on one thread of a CPU with AVX2, AVX-512 or NEON;
/// - filters that lie channels-last, as `isotrain::lay_channels_last` leaves them;
/// - channel counts that are multiples of 64, and maps of 2 × 2 or more.
pub fn convolve_3x3(input: &Tensor, filters: &Tensor) -> Result<Tensor> {
    let Some((conv, shapes)) = plan(input, filters)? else {
        return Ok(input.f_conv2d(filters, None::<Tensor>, 1, 1, 1, 1)?);
    };
    bilinear(input, filters, move |wanted, given| {
        let mut shapes = shapes.to_vec();
        let shape = shapes.remove(wanted);
        let (first, second) = (by_pixel(&given[0], shapes[0])?, by_pixel(&given[1], shapes[1])?);
        let result = Tensor::f_zeros(shape, (Kind::Float, tch::Device::Cpu))?;
        // SAFETY: all three are dense `f32` in host memory, and live until the end of this closure.
        // Nothing else has the new `result`, and the pass runs no code that could reach the others.
        let (first, second, out) = unsafe {
            let [first, second] = [&first, &second]
                .map(|given| std::slice::from_raw_parts(given.data_ptr().cast(), given.numel()));
            (
                first,
                second,
                std::slice::from_raw_parts_mut(result.data_ptr().cast(), result.numel()),
            )
        };
        [Conv3x3::input_gradient, Conv3x3::filter_gradient, Conv3x3::output][wanted](
            &conv, first, second, out,
        );
        // Autograd lets nothing change a view in place, if an operation of ours made it.
        Ok(result.f_permute(CHANNELS_FIRST)?.f_data()?)
    })
}

/// With the channels-last shapes of the input, the filters and the output.
fn plan(input: &Tensor, filters: &Tensor) -> Result<Option<(Conv3x3, [[i64; 4]; 3])>> {
    if !is_plain(input) || !is_plain(filters) || tch::get_num_threads() > 1 || cpu_autocasts() {
        return Ok(None);
    }
    let (&[images, inputs, height, width], &[outputs, taken, 3, 3]) =
        (&input.size()[..], &filters.size()[..])
    else {
        return Ok(None);
    };
    if taken != inputs || !filters.f_permute(CHANNELS_LAST)?.is_contiguous() {
        return Ok(None);
    }
    let maps = [images, height, width].map(|size| size as usize);
    let shapes = [
        [images, height, width, inputs],
        [outputs, 3, 3, inputs],
        [images, height, width, outputs],
    ];
    Ok(Conv3x3::new(maps, inputs as usize, outputs as usize).map(|conv| (conv, shapes)))
}

fn is_plain(tensor: &Tensor) -> bool {
    is_dense(tensor)
        && Device::of(tensor).is_cpu()
        && tensor.f_kind().is_ok_and(|kind| kind == Kind::Float)
}

fn by_pixel(tensor: &Tensor, shape: [i64; 4]) -> Result<Tensor> {
    let dense = tensor.f_resolve_neg()?.f_permute(CHANNELS_LAST)?.f_contiguous()?;
    match is_plain(&dense) && dense.size() == shape && !dense.data_ptr().is_null() {
        true => Ok(dense),
        false => Err(Error::Tensor("a convolution's tensor has changed its shape or type".into())),
    }
}
