//! Moves tiles of maps, and filters, into planes and out of them.

use std::ops::Range;

use pulp::Simd;

use super::planes::Planes;
use super::transforms::{Matrix, SIDE, Winograd};
use crate::rows::{BLOCK, Channels, Row, transpose, vectors, vectors_mut};

/// Where a tensor's values for one block of channels lie among its [`Channels`].
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub index: usize,
    pub count: usize,
}

/// Maps that are cut into tiles of `N` × `N`, which are numbered through all images.
#[derive(Clone, Copy)]
pub(crate) struct Tiling<const N: usize> {
    pub height: usize,
    pub width: usize,
}

impl<const N: usize> Tiling<N> {
    pub fn tiles_an_image(self) -> usize {
        self.height.div_ceil(N) * self.width.div_ceil(N)
    }

    /// Where each pixel of a tile with a `margin` is, unless it is off the map.
    #[inline(always)]
    fn pixels(self, tile: usize, margin: usize, block: Block) -> [[Option<usize>; SIDE]; SIDE] {
        let (image, tile) = (tile / self.tiles_an_image(), tile % self.tiles_an_image());
        let across = self.width.div_ceil(N);
        let mut pixels = [[None; SIDE]; SIDE];
        for (row, pixels) in pixels.iter_mut().enumerate().take(N + 2 * margin) {
            for (column, pixel) in pixels.iter_mut().enumerate().take(N + 2 * margin) {
                let y = (tile / across * N + row).wrapping_sub(margin);
                let x = (tile % across * N + column).wrapping_sub(margin);
                if y < self.height && x < self.width {
                    let at = (image * self.height + y) * self.width + x;
                    *pixel = Some(at * block.count + block.index);
                }
            }
        }
        pixels
    }

    /// Takes each of the `tiles`, with a `margin`, through `matrix` to a row of the planes.
    #[inline(always)]
    pub fn read<S: Simd>(
        self,
        simd: S,
        (matrix, margin): (&Matrix, usize),
        (maps, block): (&[Channels], Block),
        tiles: Range<usize>,
        planes: &mut Planes,
    ) {
        for (row, tile) in tiles.enumerate() {
            let sources = self
                .pixels(tile, margin, block)
                .map(|pixels| pixels.map(|pixel| pixel.map_or(&[0.0; BLOCK], |at| &maps[at])));
            for at in 0..BLOCK / S::F32_LANES {
                matrix.apply(
                    simd,
                    #[inline(always)]
                    |y, x| vectors::<S>(sources[y][x])[at],
                    #[inline(always)]
                    |y, x, value| {
                        vectors_mut::<S>(planes.row_mut(y * (N + 2) + x, row))[at] = value
                    },
                );
            }
        }
    }

    #[inline(always)]
    pub fn write<S: Simd>(
        self,
        simd: S,
        planes: &Planes,
        tiles: Range<usize>,
        (maps, block): (&mut [Channels], Block),
    ) {
        for (row, tile) in tiles.enumerate() {
            let pixels = self.pixels(tile, 0, block);
            for at in 0..BLOCK / S::F32_LANES {
                Winograd::<N>::OUTPUT.apply(
                    simd,
                    #[inline(always)]
                    |y, x| vectors::<S>(planes.row(y * (N + 2) + x, row))[at],
                    #[inline(always)]
                    |y, x, value| {
                        if let Some(pixel) = pixels[y][x] {
                            vectors_mut::<S>(&mut maps[pixel])[at] = value;
                        }
                    },
                );
            }
        }
    }
}

/// The filters between one block of output channels and one of input channels.
#[derive(Clone, Copy)]
pub(crate) struct FilterBlock {
    pub output: usize,
    pub input: Block,
}

impl FilterBlock {
    #[inline(always)]
    fn at(self, row: usize, tap: usize) -> usize {
        ((self.output * BLOCK + row) * 9 + tap) * self.input.count + self.input.index
    }

    /// Fills the planes with a row for each input channel. `turned` is room for `9 * BLOCK` rows.
    #[inline(always)]
    pub fn read<S: Simd, const N: usize>(
        self,
        simd: S,
        filters: &[Channels],
        turned: &mut [Row],
        planes: &mut Planes,
    ) {
        for (tap, turned) in turned.chunks_mut(BLOCK).enumerate() {
            let lines = filters[self.at(0, tap)..].as_flattened();
            transpose(lines, 9 * self.input.count * BLOCK, BLOCK, turned);
        }
        transform_filters::<S, N>(simd, |row, tap| &turned[tap * BLOCK + row].0, planes);
    }

    /// Fills the planes with a row for each output channel, of the filters turned half round.
    #[inline(always)]
    pub fn read_reversed<S: Simd, const N: usize>(
        self,
        simd: S,
        filters: &[Channels],
        planes: &mut Planes,
    ) {
        transform_filters::<S, N>(simd, |row, tap| &filters[self.at(row, 8 - tap)], planes);
    }

    /// Sets the filters' gradient from planes with a row for each output channel, or `adds` to it.
    #[inline(always)]
    pub fn write<S: Simd, const N: usize>(
        self,
        simd: S,
        planes: &Planes,
        gradient: &mut [Channels],
        adds: bool,
    ) {
        for row in 0..BLOCK {
            for at in 0..BLOCK / S::F32_LANES {
                Winograd::<N>::FILTER_GRADIENT.apply(
                    simd,
                    #[inline(always)]
                    |y, x| vectors::<S>(planes.row(y * (N + 2) + x, row))[at],
                    #[inline(always)]
                    |y, x, value| {
                        let sum = &mut vectors_mut::<S>(&mut gradient[self.at(row, y * 3 + x)])[at];
                        *sum = if adds { simd.add_f32s(*sum, value) } else { value };
                    },
                );
            }
        }
    }
}

#[inline(always)]
fn transform_filters<'a, S: Simd, const N: usize>(
    simd: S,
    tap_of: impl Fn(usize, usize) -> &'a Channels,
    planes: &mut Planes,
) {
    for row in 0..BLOCK {
        let taps: [_; 9] = std::array::from_fn(|tap| tap_of(row, tap));
        for at in 0..BLOCK / S::F32_LANES {
            Winograd::<N>::FILTER.apply(
                simd,
                #[inline(always)]
                |y, x| vectors::<S>(taps[y * 3 + x])[at],
                #[inline(always)]
                |y, x, value| vectors_mut::<S>(planes.row_mut(y * (N + 2) + x, row))[at] = value,
            );
        }
    }
}
