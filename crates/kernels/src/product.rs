//! The product of two matrices.
//!
//! The right factor is copied into panels that stay in the cache, and a strip of the left one's rows
//! runs past them, with its sums in registers.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use crate::Kernels;
use crate::rows::{BLOCK, Row, transpose, vectors};

/// The rows of the result that are kept in registers.
const STRIP: usize = 6;
/// The terms of a sum that are added before it goes to memory. The rounding depends on this.
const DEPTH: usize = 256;
/// The panels that are filled at once. They take 256 kB.
const PANELS: usize = 4;
/// The strips of a transposed left factor that are copied at once.
const STRIPS: usize = 16;

/// A matrix whose values lie row by row, or else column by column.
#[derive(Debug, Clone, Copy)]
pub struct Factor<'a> {
    values: &'a [f32],
    rows: usize,
    columns: usize,
    is_by_column: bool,
}

impl<'a> Factor<'a> {
    /// It panics unless the `values` fill one or more rows of so many `columns`.
    pub fn by_row(values: &'a [f32], columns: usize) -> Self {
        assert!(!values.is_empty() && values.len().is_multiple_of(columns));
        Self { values, rows: values.len() / columns, columns, is_by_column: false }
    }

    /// The same values, with rows for columns.
    pub fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, is_by_column: !self.is_by_column, ..self }
    }

    #[inline(always)]
    fn fill_panels(&self, rows: &Range<usize>, columns: &Range<usize>, panels: &mut [Row]) {
        if self.is_by_column {
            for (first, panel) in columns.clone().step_by(BLOCK).zip(panels.chunks_mut(rows.len()))
            {
                let lines = &self.values[first * self.rows + rows.start..];
                transpose(lines, self.rows, BLOCK.min(columns.end - first), panel);
            }
            return;
        }
        for (at, row) in rows.clone().enumerate() {
            let (blocks, rest) = self.values[row * self.columns..][columns.clone()].as_chunks();
            for (panel, block) in blocks.iter().enumerate() {
                panels[panel * rows.len() + at].0 = *block;
            }
            if !rest.is_empty() {
                panels[blocks.len() * rows.len() + at].0[..rest.len()].copy_from_slice(rest);
            }
        }
    }

    /// Of a factor that lies by column.
    #[inline(always)]
    fn fill_strips(
        &self,
        rows: &Range<usize>,
        columns: &Range<usize>,
        strips: &mut [[f32; STRIP]],
    ) {
        for (at, column) in columns.clone().enumerate() {
            let (whole, rest) = self.values[column * self.rows..][rows.clone()].as_chunks();
            for (strip, values) in whole.iter().enumerate() {
                strips[strip * columns.len() + at] = *values;
            }
            if !rest.is_empty() {
                strips[whole.len() * columns.len() + at] =
                    std::array::from_fn(|row| rest.get(row).copied().unwrap_or(0.0));
            }
        }
    }
}

impl Kernels {
    /// Sets `result` to `left · right`, row by row, or `adds` that. It panics unless the sizes fit.
    pub fn multiply(self, [left, right]: [Factor; 2], result: &mut [f32], adds: bool) {
        assert_eq!((left.columns, result.len()), (right.rows, left.rows * right.columns));
        self.0.dispatch(Product { left, right, result, adds });
    }
}

struct Product<'a> {
    left: Factor<'a>,
    right: Factor<'a>,
    result: &'a mut [f32],
    adds: bool,
}

/// Cuts `0..length` into ranges of `most`.
pub(crate) fn pieces(length: usize, most: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..length).step_by(most).map(move |first| first..length.min(first + most))
}

impl WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { left, right, result, adds } = self;
        let deepest = DEPTH.min(left.columns);
        let mut panels = vec![Row::ZEROS; deepest * PANELS.min(right.columns.div_ceil(BLOCK))];
        let mut strips = vec![[0.0; STRIP]; if left.is_by_column { deepest * STRIPS } else { 0 }];
        for columns in pieces(right.columns, PANELS * BLOCK) {
            for terms in pieces(left.columns, DEPTH) {
                right.fill_panels(&terms, &columns, &mut panels);
                let (depth, adds) = (terms.len(), adds || terms.start > 0);
                for rows in pieces(left.rows, STRIPS * STRIP) {
                    if left.is_by_column {
                        left.fill_strips(&rows, &terms, &mut strips);
                    }
                    for (strip, first) in rows.clone().step_by(STRIP).enumerate() {
                        let mut target = Target {
                            rows: &mut result[first * right.columns..],
                            count: STRIP.min(rows.end - first),
                            stride: right.columns,
                            adds,
                        };
                        if left.is_by_column {
                            let strip = &strips[strip * depth..][..depth];
                            target.fill(simd, strip, depth, &panels, &columns);
                        } else {
                            let strip: [_; STRIP] = std::array::from_fn(|row| {
                                let row = (first + row).min(rows.end - 1);
                                &left.values[row * left.columns + terms.start..][..depth]
                            });
                            target.fill(simd, strip, depth, &panels, &columns);
                        }
                    }
                }
            }
        }
    }
}

/// Some terms of a few rows of the left factor.
trait Strip: Copy {
    /// Lets the compiler see that no term is out of bounds.
    fn first_terms(self, count: usize) -> Self;
    fn get(self, row: usize, term: usize) -> f32;
}

impl Strip for &[[f32; STRIP]] {
    #[inline(always)]
    fn first_terms(self, count: usize) -> Self {
        &self[..count]
    }

    #[inline(always)]
    fn get(self, row: usize, term: usize) -> f32 {
        self[term][row]
    }
}

impl Strip for [&[f32]; STRIP] {
    #[inline(always)]
    fn first_terms(mut self, count: usize) -> Self {
        for row in &mut self {
            *row = &row[..count];
        }
        self
    }

    #[inline(always)]
    fn get(self, row: usize, term: usize) -> f32 {
        self[row][term]
    }
}

/// A strip's rows of the result.
struct Target<'a> {
    rows: &'a mut [f32],
    count: usize,
    stride: usize,
    adds: bool,
}

impl Target<'_> {
    #[inline(always)]
    fn fill<S: Simd>(
        &mut self,
        simd: S,
        left: impl Strip,
        depth: usize,
        panels: &[Row],
        columns: &Range<usize>,
    ) {
        let widest = if S::REGISTER_COUNT >= 32 { 4 } else { 2 };
        for tile in pieces(columns.len(), widest * S::F32_LANES) {
            let panel = &panels[tile.start / BLOCK * depth..][..depth];
            let right = (panel, tile.start % BLOCK / S::F32_LANES);
            let place = columns.start + tile.start..columns.start + tile.end;
            match tile.len().div_ceil(S::F32_LANES) {
                1 => self.store(simd, sums::<S, 1>(simd, left, right), place),
                3 if widest > 2 => self.store(simd, sums::<S, 3>(simd, left, right), place),
                4 if widest > 2 => self.store(simd, sums::<S, 4>(simd, left, right), place),
                _ => self.store(simd, sums::<S, 2>(simd, left, right), place),
            }
        }
    }

    #[inline(always)]
    fn store<S: Simd, const WIDTH: usize>(
        &mut self,
        simd: S,
        sums: [[S::f32s; WIDTH]; STRIP],
        columns: Range<usize>,
    ) {
        for (row, sums) in sums.iter().enumerate().take(self.count) {
            let (whole, rest) =
                S::as_mut_simd_f32s(&mut self.rows[row * self.stride..][columns.clone()]);
            for (at, &sum) in sums.iter().enumerate() {
                match (whole.get_mut(at), self.adds) {
                    (Some(old), true) => *old = simd.add_f32s(*old, sum),
                    (Some(old), false) => *old = sum,
                    (None, true) => {
                        let sum = simd.add_f32s(simd.partial_load_f32s(rest), sum);
                        simd.partial_store_f32s(rest, sum);
                    }
                    (None, false) => simd.partial_store_f32s(rest, sum),
                }
            }
        }
    }
}

/// With `WIDTH` vectors of each row of a panel, from the `first`.
#[inline(always)]
fn sums<S: Simd, const WIDTH: usize>(
    simd: S,
    left: impl Strip,
    (panel, first): (&[Row], usize),
) -> [[S::f32s; WIDTH]; STRIP] {
    let (left, mut sums) = (left.first_terms(panel.len()), [[simd.splat_f32s(0.0); WIDTH]; STRIP]);
    assert!(first + WIDTH <= BLOCK / S::F32_LANES);
    #[allow(clippy::needless_range_loop)]
    for term in 0..panel.len() {
        let right = &vectors::<S>(&panel[term].0)[first..][..WIDTH];
        for (row, sums) in sums.iter_mut().enumerate() {
            let factor = simd.splat_f32s(left.get(row, term));
            for at in 0..WIDTH {
                sums[at] = simd.mul_add_e_f32s(factor, right[at], sums[at]);
            }
        }
    }
    sums
}
