//! Transformed values, as a matrix for each of Winograd's points, and their products.
//!
//! libtorch's `bmm` takes up to twice as long on matrices as small as these.

use pulp::Simd;

use crate::rows::{BLOCK, Channels, Row, vectors, vectors_mut};

/// The rows of a product that are kept in registers.
const STRIP: usize = 4;

#[derive(Clone)]
pub(crate) struct Planes {
    rows: Vec<Row>,
    stride: usize,
}

impl Planes {
    pub fn new(points: usize, rows: usize) -> Self {
        // An odd stride keeps the planes out of each other's cache sets.
        let stride = rows.next_multiple_of(STRIP) + 1;
        Self { rows: vec![Row::ZEROS; points * stride], stride }
    }

    #[inline(always)]
    pub fn row(&self, point: usize, row: usize) -> &Channels {
        &self.rows[point * self.stride + row].0
    }

    #[inline(always)]
    pub fn row_mut(&mut self, point: usize, row: usize) -> &mut Channels {
        &mut self.rows[point * self.stride + row].0
    }

    /// Sets the first `rows` of each plane to `left · right`, or `adds` that.
    #[inline(always)]
    pub fn multiply<S: Simd>(
        &mut self,
        simd: S,
        [left, right]: [&Self; 2],
        rows: usize,
        adds: bool,
    ) {
        for (out, left, right) in self.beside(left, right) {
            let strips = out.as_chunks_mut().0.iter_mut().zip(left.as_chunks::<STRIP>().0);
            for (out, left) in strips.take(rows.div_ceil(STRIP)) {
                strip(simd, out, |row, depth| left[row].0[depth], &right[..BLOCK], adds);
            }
        }
    }

    /// Sets each plane to `leftᵀ · right`, over their first `rows`.
    #[inline(always)]
    pub fn multiply_transposed<S: Simd>(
        &mut self,
        simd: S,
        [left, right]: [&Self; 2],
        rows: usize,
    ) {
        for (out, left, right) in self.beside(left, right) {
            let left = &left[..rows];
            for (index, out) in out[..BLOCK].as_chunks_mut().0.iter_mut().enumerate() {
                let factor = |row: usize, depth: usize| left[depth].0[index * STRIP + row];
                strip(simd, out, factor, &right[..rows], false);
            }
        }
    }

    fn beside<'a>(
        &'a mut self,
        left: &'a Self,
        right: &'a Self,
    ) -> impl Iterator<Item = (&'a mut [Row], &'a [Row], &'a [Row])> {
        let factors = left.rows.chunks(left.stride).zip(right.rows.chunks(right.stride));
        self.rows
            .chunks_mut(self.stride)
            .zip(factors)
            .map(|(out, (left, right))| (out, left, right))
    }
}

#[inline(always)]
fn strip<S: Simd>(
    simd: S,
    out: &mut [Row; STRIP],
    left: impl Fn(usize, usize) -> f32,
    right: &[Row],
    adds: bool,
) {
    let width = if S::REGISTER_COUNT >= 32 { 4 } else { 2 };
    for first in (0..BLOCK / S::F32_LANES).step_by(width) {
        let mut sums = [[simd.splat_f32s(0.0); 4]; STRIP];
        for (depth, right) in right.iter().enumerate() {
            let right = &vectors::<S>(&right.0)[first..][..width];
            for (row, sums) in sums.iter_mut().enumerate() {
                let factor = simd.splat_f32s(left(row, depth));
                for at in 0..width {
                    sums[at] = simd.mul_add_e_f32s(factor, right[at], sums[at]);
                }
            }
        }
        for (out, sums) in out.iter_mut().zip(sums) {
            let out = &mut vectors_mut::<S>(&mut out.0)[first..][..width];
            for at in 0..width {
                out[at] = if adds { simd.add_f32s(out[at], sums[at]) } else { sums[at] };
            }
        }
    }
}
