//! A convolution as one matrix product, for the small, deep maps that small images end in.
//!
//! There oneDNN spends more on reordering the weights than on the arithmetic. At 64 pixels this
//! saves about a third of the time of ResNet-18's last stage.

use isotrain::tch::{Device, Tensor};

const FEWEST_CHANNELS: i64 = 256;
const MOST_OUTPUT_PIXELS: i64 = 16;

/// A 3 × 3 convolution that is padded by 1, unless libtorch's own is faster for these sizes.
pub(super) fn convolve(features: &Tensor, weight: &Tensor, stride: i64) -> Option<Tensor> {
    let (&[images, channels, height, width], &[outputs, _, 3, 3]) =
        (&features.size()[..], &weight.size()[..])
    else {
        return None;
    };
    let [rows, columns] = [height, width].map(|side| (side - 1) / stride + 1);
    if channels < FEWEST_CHANNELS
        || rows * columns > MOST_OUTPUT_PIXELS
        || features.device() != Device::Cpu
    {
        return None;
    }
    let grid = |rows: i64, columns: i64, step: i64| {
        (0..rows).flat_map(move |row| {
            (0..columns).map(move |column| (row * (width + 2) + column) * step)
        })
    };
    let taps =
        grid(3, 3, 1).flat_map(|tap| grid(rows, columns, stride).map(move |corner| corner + tap));
    // With the images innermost, each tap copies a whole run.
    let padded = features.permute([1, 2, 3, 0]).constant_pad_nd([0, 0, 1, 1, 1, 1]).flatten(1, 2);
    let patches = padded.index_select(1, &Tensor::from_slice(&Vec::from_iter(taps)));
    let product = weight.flatten(1, 3).mm(&patches.view([channels * 9, rows * columns * images]));
    Some(product.view([outputs, rows, columns, images]).permute([3, 0, 1, 2]).contiguous())
}

#[cfg(test)]
mod tests {
    use isotrain::tch::Kind;

    use super::*;

    #[test]
    fn values_and_gradients_are_those_of_libtorchs_convolution() {
        let random = |shape: &[i64]| {
            Tensor::randn(shape, (Kind::Double, Device::Cpu)).set_requires_grad(true)
        };
        for [images, height, width, stride] in
            [[3, 4, 4, 1], [2, 5, 8, 2], [1, 1, 3, 1], [0, 2, 2, 2]]
        {
            let (features, weight) =
                (random(&[images, 256, height, width]), random(&[5, 256, 3, 3]));
            let theirs = features.conv2d(&weight, None::<Tensor>, stride, 1, 1, 1);
            let [ours, theirs] =
                [convolve(&features, &weight, stride).unwrap(), theirs].map(|output| {
                    let mut all = Tensor::run_backward(
                        &[output.sin().sum(None)],
                        &[&features, &weight],
                        false,
                        false,
                    );
                    all.push(output);
                    all
                });
            assert!(
                ours.iter()
                    .zip(&theirs)
                    .all(|(a, b)| a.size() == b.size() && a.allclose(b, 1e-9, 1e-9, false))
            );
        }
    }
}
