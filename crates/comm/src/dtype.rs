use std::fmt;

use half::{bf16, f16};

/// The element types that collectives carry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum DType {
    F32,
    F64,
    F16,
    BF16,
    I64,
    I32,
    U8,
    Bool,
}

impl DType {
    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::U8 | Self::Bool => 1,
        }
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::BF16)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// How a reduction combines the ranks' values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Integers wrap on overflow. For booleans this is "any".
    Sum,
    /// The sum over the number of ranks. Floating-point types only.
    Mean,
    /// NaN wins over any number. For booleans this is "all".
    Min,
    /// NaN wins over any number. For booleans this is "any".
    Max,
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Unnameable outside this crate.
pub trait Sealed {}

/// A Rust type that collectives carry. Other crates cannot implement it.
pub trait Element: Copy + Default + Sealed {
    /// The name under which ranks compare this type.
    const DTYPE: DType;

    #[doc(hidden)]
    fn bytes(values: &[Self]) -> &[u8];

    /// Lets `edit` change `values` through their bytes.
    #[doc(hidden)]
    fn edit_bytes<R>(values: &mut [Self], edit: impl FnOnce(&mut [u8]) -> R) -> R;
}

macro_rules! plain_elements {
    ($($ty:ty => $dtype:ident),*) => {$(
        impl Sealed for $ty {}

        impl Element for $ty {
            const DTYPE: DType = DType::$dtype;

            fn bytes(values: &[Self]) -> &[u8] {
                bytemuck::cast_slice(values)
            }

            fn edit_bytes<R>(values: &mut [Self], edit: impl FnOnce(&mut [u8]) -> R) -> R {
                edit(bytemuck::cast_slice_mut(values))
            }
        }
    )*};
}

plain_elements!(f32 => F32, f64 => F64, f16 => F16, bf16 => BF16, i64 => I64, i32 => I32, u8 => U8);

impl Sealed for bool {}

impl Element for bool {
    const DTYPE: DType = DType::Bool;

    fn bytes(values: &[Self]) -> &[u8] {
        bytemuck::cast_slice(values)
    }

    // Goes through a copy, since not every byte is a valid `bool`.
    fn edit_bytes<R>(values: &mut [Self], edit: impl FnOnce(&mut [u8]) -> R) -> R {
        let mut bytes = Self::bytes(values).to_vec();
        let result = edit(&mut bytes);
        values.iter_mut().zip(bytes).for_each(|(value, byte)| *value = byte != 0);
        result
    }
}
