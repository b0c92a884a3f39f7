//! Runs of channels that fill whole vectors, and a way to turn a matrix into them.

use pulp::Simd;

/// Channels are taken in blocks of so many.
pub(crate) const BLOCK: usize = 64;
/// The side of the squares that are transposed in registers.
const SQUARE: usize = 8;

pub(crate) type Channels = [f32; BLOCK];

#[derive(Clone, Copy)]
#[repr(align(64))]
pub(crate) struct Row(pub Channels);

impl Row {
    pub const ZEROS: Self = Self([0.0; BLOCK]);
}

#[inline(always)]
pub(crate) fn vectors<S: Simd>(channels: &Channels) -> &[S::f32s] {
    S::as_simd_f32s(channels).0
}

#[inline(always)]
pub(crate) fn vectors_mut<S: Simd>(channels: &mut Channels) -> &mut [S::f32s] {
    S::as_mut_simd_f32s(channels).0
}

/// Makes the first `count` columns of `rows` out of as many lines, which start `stride` apart.
pub(crate) fn transpose(lines: &[f32], stride: usize, count: usize, rows: &mut [Row]) {
    let [done_lines, done_rows] = transpose_squares(lines, stride, count, rows);
    for line in 0..count {
        let first = if line < done_lines { done_rows } else { 0 };
        for (row, &value) in rows[first..].iter_mut().zip(&lines[line * stride + first..]) {
            row.0[line] = value;
        }
    }
}

/// Returns how many lines and rows it has done.
#[cfg(not(target_arch = "x86_64"))]
fn transpose_squares(_: &[f32], _: usize, _: usize, _: &mut [Row]) -> [usize; 2] {
    [0, 0]
}

#[cfg(target_arch = "x86_64")]
fn transpose_squares(lines: &[f32], stride: usize, count: usize, rows: &mut [Row]) -> [usize; 2] {
    let Some(simd) = pulp::x86::V3::try_new() else { return [0, 0] };
    let squares = rows.as_chunks_mut::<SQUARE>().0;
    crate::Kernels(pulp::Arch::V3(simd)).vectorised(
        #[inline(always)]
        || {
            for group in 0..count / SQUARE {
                let lines: [_; SQUARE] = std::array::from_fn(|line| {
                    &lines[(group * SQUARE + line) * stride..].as_chunks().0[..squares.len()]
                });
                for (at, rows) in squares.iter_mut().enumerate() {
                    let square = transposed(simd, std::array::from_fn(|line| lines[line][at]));
                    for (row, values) in rows.iter_mut().zip(square) {
                        row.0.as_chunks_mut().0[group] = values;
                    }
                }
            }
        },
    );
    [count / SQUARE * SQUARE, squares.len() * SQUARE]
}

/// Swaps single values, then pairs, and then halves.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn transposed(simd: pulp::x86::V3, square: [[f32; SQUARE]; SQUARE]) -> [[f32; SQUARE]; SQUARE] {
    let (avx, given) = (simd.avx, pulp::cast::<_, [std::arch::x86_64::__m256; SQUARE]>(square));
    let (mut singles, mut pairs, mut halves) = (given, given, given);
    for at in [0, 2, 4, 6] {
        singles[at] = avx._mm256_unpacklo_ps(given[at], given[at + 1]);
        singles[at + 1] = avx._mm256_unpackhi_ps(given[at], given[at + 1]);
    }
    for (at, from) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
        pairs[at] = avx._mm256_shuffle_ps::<0x44>(singles[from], singles[from + 2]);
        pairs[at + 1] = avx._mm256_shuffle_ps::<0xee>(singles[from], singles[from + 2]);
    }
    for at in 0..4 {
        halves[at] = avx._mm256_permute2f128_ps::<0x20>(pairs[at], pairs[at + 4]);
        halves[at + 4] = avx._mm256_permute2f128_ps::<0x31>(pairs[at], pairs[at + 4]);
    }
    pulp::cast(halves)
}
