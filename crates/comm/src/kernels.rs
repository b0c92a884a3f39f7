//! Element-wise arithmetic on bytes, compiled for several instruction sets and chosen at run time.
//!
//! Every operation rounds once for each element, so the vector width cannot change a result.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use multiversion::multiversion;

use crate::{DType, ReduceOp};

/// Sets `out` to `left op right`, or to `out op right` if there is no `left`.
pub(crate) fn combine(
    dtype: DType,
    op: ReduceOp,
    out: &mut [u8],
    left: Option<&[u8]>,
    right: &[u8],
) {
    fn typed<T: Number>(op: ReduceOp, out: &mut [u8], left: Option<&[u8]>, right: &[u8]) {
        combine_numbers::<T>(op, cast_slice_mut(out), left.map(cast_slice), cast_slice(right));
    }
    match (dtype, op) {
        (DType::F32, _) => typed::<f32>(op, out, left, right),
        (DType::F64, _) => typed::<f64>(op, out, left, right),
        (DType::F16, _) => combine_halves::<f16>(op, out, left, right),
        (DType::BF16, _) => combine_halves::<bf16>(op, out, left, right),
        (DType::I64, _) => typed::<i64>(op, out, left, right),
        (DType::I32, _) => typed::<i32>(op, out, left, right),
        (DType::Bool, ReduceOp::Sum) => typed::<u8>(ReduceOp::Max, out, left, right),
        (DType::U8 | DType::Bool, _) => typed::<u8>(op, out, left, right),
    }
}

/// Divides floating-point values in place. Callers refuse other types beforehand.
pub(crate) fn divide(dtype: DType, values: &mut [u8], divisor: f64) {
    let single = divisor as f32;
    let divide_singles = |values: &mut [f32]| map(values, |value| value / single);
    match dtype {
        DType::F32 => divide_singles(cast_slice_mut(values)),
        DType::F64 => map(cast_slice_mut(values), |value: f64| value / divisor),
        DType::F16 => edit_halves::<f16>(values, divide_singles),
        DType::BF16 => edit_halves::<bf16>(values, divide_singles),
        _ => unreachable!("a mean of {dtype} is refused before it gets here"),
    }
}

trait Number: Pod {
    fn plus(self, other: Self) -> Self;
    fn lesser(self, other: Self) -> Self;
    fn greater(self, other: Self) -> Self;
}

macro_rules! numbers {
    ($($ty:ty),*: $plus:expr, $is_nan:expr) => {$(
        impl Number for $ty {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                if self < other || $is_nan(self) { self } else { other }
            }
            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                if self > other || $is_nan(self) { self } else { other }
            }
        }
    )*};
}

numbers!(f32, f64: std::ops::Add::add, Self::is_nan);
numbers!(i64, i32, u8: Self::wrapping_add, |_| false);

fn combine_numbers<T: Number>(op: ReduceOp, out: &mut [T], left: Option<&[T]>, right: &[T]) {
    match op {
        ReduceOp::Sum | ReduceOp::Mean => zip(out, left, right, T::plus),
        ReduceOp::Min => zip(out, left, right, T::lesser),
        ReduceOp::Max => zip(out, left, right, T::greater),
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2"))]
fn zip<T: Copy, F: Fn(T, T) -> T>(out: &mut [T], left: Option<&[T]>, right: &[T], op: F) {
    if let Some(left) = left {
        for ((out, &left), &right) in out.iter_mut().zip(left).zip(right) {
            *out = op(left, right);
        }
    } else {
        for (out, &right) in out.iter_mut().zip(right) {
            *out = op(*out, right);
        }
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2"))]
fn map<T: Copy, F: Fn(T) -> T>(values: &mut [T], op: F) {
    for value in values {
        *value = op(*value);
    }
}

/// How many 16-bit values are widened at a time.
const WIDENED: usize = 512;

/// Computes in `f32` and rounds back, as libtorch does.
fn edit_halves<T: Pod>(values: &mut [u8], mut edit: impl FnMut(&mut [f32]))
where
    [T]: HalfFloatSliceExt,
{
    let mut wide = [0.0; WIDENED];
    for narrow in cast_slice_mut::<u8, T>(values).chunks_mut(WIDENED) {
        let wide = &mut wide[..narrow.len()];
        narrow.convert_to_f32_slice(wide);
        edit(wide);
        narrow.convert_from_f32_slice(wide);
    }
}

fn combine_halves<T: Pod>(op: ReduceOp, out: &mut [u8], left: Option<&[u8]>, right: &[u8])
where
    [T]: HalfFloatSliceExt,
{
    if let Some(left) = left {
        out.copy_from_slice(left);
    }
    let mut rest: &[T] = cast_slice(right);
    let mut wide_right = [0.0; WIDENED];
    edit_halves::<T>(out, |wide_out| {
        let (right, later) = rest.split_at(wide_out.len());
        rest = later;
        let wide_right = &mut wide_right[..right.len()];
        right.convert_to_f32_slice(wide_right);
        combine_numbers(op, wide_out, None, wide_right);
    });
}
