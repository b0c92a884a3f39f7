//! A convolution as a matrix product, with a row for the patch under each output pixel.

use std::ops::Range;

use crate::product::pieces;
use crate::{ConvShape, Factor, Kernels, Pass};

/// The values of the patches that are unfolded at once, unless [`FEWEST_PATCHES`] have more.
const PIECE: usize = 1 << 16;
/// The filters are copied into panels anew for each piece.
const FEWEST_PATCHES: usize = 512;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Unfolded {
    pub kernels: Kernels,
    pub shape: ConvShape,
}

impl Unfolded {
    pub fn run(&self, pass: Pass, [first, second]: [&[f32]; 2], result: &mut [f32]) {
        let ConvShape { axes, inputs, outputs, .. } = self.shape;
        let width = axes[0].taps * axes[1].taps * inputs;
        let of_patches = |values| Factor::by_row(values, width);
        let of_outputs = |values| Factor::by_row(values, outputs);
        if axes.iter().all(|axis| (axis.taps, axis.stride) == (1, 1)) {
            let factors = match pass {
                Pass::Output => [of_patches(first), of_patches(second).transposed()],
                Pass::InputGradient => [of_outputs(second), of_patches(first)],
                Pass::FilterGradient => [of_outputs(second).transposed(), of_patches(first)],
            };
            return self.kernels.multiply(factors, result, false);
        }
        let pixels = self.shape.lengths()[2] / outputs;
        let most = (PIECE / width).max(FEWEST_PATCHES).min(pixels);
        let mut room = vec![0.0; most * width];
        if pass == Pass::InputGradient {
            result.fill(0.0);
        }
        for piece in pieces(pixels, most) {
            let patches = &mut room[..piece.len() * width];
            let own = piece.start * outputs..piece.end * outputs;
            match pass {
                Pass::Output => {
                    self.unfold(first, piece, patches);
                    let factors = [Factor::by_row(patches, width), of_patches(second).transposed()];
                    self.kernels.multiply(factors, &mut result[own], false);
                }
                Pass::InputGradient => {
                    let factors = [of_outputs(&second[own]), of_patches(first)];
                    self.kernels.multiply(factors, patches, false);
                    self.fold(patches, piece, result);
                }
                Pass::FilterGradient => {
                    self.unfold(first, piece.clone(), patches);
                    let left = of_outputs(&second[own]).transposed();
                    let factors = [left, Factor::by_row(patches, width)];
                    self.kernels.multiply(factors, result, piece.start > 0);
                }
            }
        }
    }

    /// Gives `visit` each run of values of the patches of some `pixels`, and the same run of the maps.
    #[inline(always)]
    fn for_each_run(
        &self,
        pixels: Range<usize>,
        mut visit: impl FnMut(Range<usize>, Range<usize>),
    ) {
        let ConvShape { axes: [down, across], inputs, .. } = self.shape;
        let (height, width) = (down.outputs(), across.outputs());
        for (patch, pixel) in pixels.enumerate() {
            let (image, (taps_down, top)) =
                (pixel / width / height, down.reach(pixel / width % height));
            let (taps_across, left) = across.reach(pixel % width);
            let length = taps_across.len() * inputs;
            for (tap, y) in taps_down.zip(top..) {
                let in_patches =
                    ((patch * down.taps + tap) * across.taps + taps_across.start) * inputs;
                let in_maps = ((image * down.length + y) * across.length + left) * inputs;
                visit(in_patches..in_patches + length, in_maps..in_maps + length);
            }
        }
    }

    fn unfold(&self, maps: &[f32], pixels: Range<usize>, patches: &mut [f32]) {
        let mut done = 0;
        self.for_each_run(pixels, |target, source| {
            if done < target.start {
                patches[done..target.start].fill(0.0);
            }
            done = target.end;
            patches[target].copy_from_slice(&maps[source]);
        });
        patches[done..].fill(0.0);
    }

    /// Adds each value of the patches to the one of the maps that it stands for.
    fn fold(&self, patches: &[f32], pixels: Range<usize>, maps: &mut [f32]) {
        self.kernels.vectorised(
            #[inline(always)]
            || {
                self.for_each_run(
                    pixels,
                    #[inline(always)]
                    |source, target| {
                        for (sum, term) in maps[target].iter_mut().zip(&patches[source]) {
                            *sum += term;
                        }
                    },
                );
            },
        );
    }
}
