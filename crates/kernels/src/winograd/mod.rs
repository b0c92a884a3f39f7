//! A 3 × 3 convolution and its two gradients by Winograd's algorithm, in pieces that stay in the cache.
//!
//! It cuts the maps into tiles. A tile and a filter are each taken to a few points, where the
//! convolution is a product, so that the sum over channels is one matrix product for each point.
//! That needs as little as a quarter of the multiplications, and reads the filters where they lie,
//! which oneDNN must first reorder.
//!
//! `tiles` takes maps and filters through the matrices of `transforms`, and `planes` multiplies the
//! results.

mod planes;
mod tiles;
mod transforms;

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

use self::planes::Planes;
use self::tiles::{Block, FilterBlock, Tiling};
use self::transforms::Winograd;
use crate::rows::{BLOCK, Channels, Row};
use crate::{Kernels, Pass};

/// The most tiles of a piece. The filters are transformed anew for each piece.
const PIECE: usize = 128;

/// A convolution with filters of 3 × 3, a stride of 1 and a padding of 1.
///
/// Maps lie as `[image, y, x, channel]`, and filters as `[output, y, x, input]`. Each pass fills its
/// last argument, and panics if a slice has not the length that these sizes give.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Conv3x3 {
    images: usize,
    height: usize,
    width: usize,
    /// Blocks of channels.
    inputs: usize,
    outputs: usize,
    arch: Arch,
}

impl Conv3x3 {
    /// `None` unless both channel counts are multiples of 64, and the maps are 2 × 2 or more.
    pub fn new(
        Kernels(arch): Kernels,
        [images, height, width]: [usize; 3],
        inputs: usize,
        outputs: usize,
    ) -> Option<Self> {
        let fits = |count: usize| count > 0 && count.is_multiple_of(BLOCK);
        // On a thinner map some taps meet only padding, and their gradient must be exactly zero.
        let is_wide = images > 0 && height.min(width) > 1;
        (is_wide && fits(inputs) && fits(outputs)).then_some(Self {
            images,
            height,
            width,
            inputs: inputs / BLOCK,
            outputs: outputs / BLOCK,
            arch,
        })
    }

    /// The forward pass.
    pub fn output(&self, input: &[f32], filters: &[f32], output: &mut [f32]) {
        self.check([input, filters, output]);
        self.run(Pass::Output, [input, filters], output);
    }

    /// The gradient of the input, from that of the output.
    pub fn input_gradient(&self, filters: &[f32], output: &[f32], input: &mut [f32]) {
        self.check([input, filters, output]);
        self.run(Pass::InputGradient, [output, filters], input);
    }

    /// The gradient of the filters, from that of the output.
    pub fn filter_gradient(&self, input: &[f32], output: &[f32], filters: &mut [f32]) {
        self.check([input, filters, output]);
        self.run(Pass::FilterGradient, [input, output], filters);
    }

    fn check(&self, slices: [&[f32]; 3]) {
        let pixels = self.images * self.height * self.width;
        let [inputs, outputs] = [self.inputs, self.outputs].map(|blocks| blocks * BLOCK);
        assert_eq!(
            slices.map(<[_]>::len),
            [pixels * inputs, outputs * 9 * inputs, pixels * outputs]
        );
    }

    fn run(&self, pass: Pass, given: [&[f32]; 2], result: &mut [f32]) {
        let (given, result) = (given.map(|slice| slice.as_chunks().0), result.as_chunks_mut().0);
        let products = |side: usize| {
            self.height.div_ceil(side) * self.width.div_ceil(side) * (side + 2).pow(2)
        };
        match products(4) < products(2) {
            true => self.arch.dispatch(Job::<4> { conv: self, pass, given, result }),
            false => self.arch.dispatch(Job::<2> { conv: self, pass, given, result }),
        }
    }
}

/// A pass with tiles of `N` × `N`. All that it calls is inlined, to be compiled for each `Simd`.
struct Job<'a, const N: usize> {
    conv: &'a Conv3x3,
    pass: Pass,
    given: [&'a [Channels]; 2],
    result: &'a mut [Channels],
}

impl<const N: usize> WithSimd for Job<'_, N> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        match self.pass {
            Pass::FilterGradient => self.correlate(simd),
            _ => self.convolve(simd),
        }
    }
}

impl<const N: usize> Job<'_, N> {
    fn tiling(&self) -> Tiling<N> {
        Tiling { height: self.conv.height, width: self.conv.width }
    }

    /// The length of the longest piece, and the pieces.
    fn pieces(&self) -> (usize, impl Iterator<Item = Range<usize>> + use<N>) {
        let tiles = self.conv.images * self.tiling().tiles_an_image();
        let length = tiles.min(PIECE);
        (length, (0..tiles).step_by(length).map(move |first| first..tiles.min(first + length)))
    }

    fn planes(rows: usize) -> Planes {
        Planes::new(Winograd::<N>::POINTS, rows)
    }

    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, tiles: &Range<usize>, blocks: &mut [Planes]) {
        let count = blocks.len();
        for (index, planes) in blocks.iter_mut().enumerate() {
            self.tiling().read(
                simd,
                (&Winograd::<N>::INPUT, 1),
                (self.given[0], Block { index, count }),
                tiles.clone(),
                planes,
            );
        }
    }

    /// The input's gradient is the convolution of the output's with the filters reversed.
    #[inline(always)]
    fn convolve<S: Simd>(self, simd: S) {
        let (Conv3x3 { inputs, outputs, .. }, filters) = (*self.conv, self.given[1]);
        let is_forward = self.pass == Pass::Output;
        let (sources, targets) = if is_forward { (inputs, outputs) } else { (outputs, inputs) };
        let (length, pieces) = self.pieces();
        let mut read = vec![Self::planes(length); sources];
        let (mut weights, mut sums) = (Self::planes(BLOCK), Self::planes(length));
        let mut turned = vec![Row::ZEROS; if is_forward { 9 * BLOCK } else { 0 }];
        for tiles in pieces {
            self.read(simd, &tiles, &mut read);
            for target in 0..targets {
                for (source, read) in read.iter().enumerate() {
                    let block = |output, index| FilterBlock {
                        output,
                        input: Block { index, count: inputs },
                    };
                    match is_forward {
                        true => block(target, source).read::<S, N>(
                            simd,
                            filters,
                            &mut turned,
                            &mut weights,
                        ),
                        false => {
                            block(source, target).read_reversed::<S, N>(simd, filters, &mut weights)
                        }
                    }
                    sums.multiply(simd, [read, &weights], tiles.len(), source > 0);
                }
                let block = Block { index: target, count: targets };
                self.tiling().write(simd, &sums, tiles.clone(), (self.result, block));
            }
        }
    }

    #[inline(always)]
    fn correlate<S: Simd>(self, simd: S) {
        let Conv3x3 { inputs, outputs, .. } = *self.conv;
        let (length, pieces) = self.pieces();
        let mut read = vec![Self::planes(length); inputs];
        let (mut gradient, mut sums) = (Self::planes(length), Self::planes(BLOCK));
        for tiles in pieces {
            self.read(simd, &tiles, &mut read);
            for output in 0..outputs {
                let maps = (self.given[1], Block { index: output, count: outputs });
                let how = (&Winograd::<N>::OUTPUT_GRADIENT, 0);
                self.tiling().read(simd, how, maps, tiles.clone(), &mut gradient);
                for (index, read) in read.iter().enumerate() {
                    sums.multiply_transposed(simd, [&gradient, read], tiles.len());
                    let block = FilterBlock { output, input: Block { index, count: inputs } };
                    block.write::<S, N>(simd, &sums, self.result, tiles.start > 0);
                }
            }
        }
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn narrower_vectors_give_the_same_bits_and_every_value_is_written() {
        let Some(avx2) = pulp::x86::V3::try_new() else { return };
        for side in [2, 7] {
            let widest = Conv3x3::new(Kernels::new().unwrap(), [3, side, side], 128, 64).unwrap();
            let lengths = [3 * side * side * 128, 64 * 9 * 128, 3 * side * side * 64];
            let [input, filters, output] =
                lengths.map(|length| Vec::from_iter((0..length).map(|at| (at as f32).sin())));
            let passes = |conv: Conv3x3| {
                let mut results = lengths.map(|length| vec![f32::NAN; length]);
                conv.input_gradient(&filters, &output, &mut results[0]);
                conv.filter_gradient(&input, &output, &mut results[1]);
                conv.output(&input, &filters, &mut results[2]);
                results
            };
            assert!(passes(widest) == passes(Conv3x3 { arch: Arch::V3(avx2), ..widest }));
        }
    }
}
