//! Tensors as files and messages see them: a type, a shape and bytes.

use std::borrow::Cow;
use std::collections::BTreeMap;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use crate::{Error, Result};

/// Tensors by name, as they are saved.
pub type Named<T> = BTreeMap<String, T>;

/// The element types that isotrain's files hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum ElementType {
    Bool,
    U8,
    I8,
    I16,
    I32,
    I64,
    BF16,
    F16,
    F32,
    F64,
    U16,
    U32,
    U64,
    F8E4M3,
    F8E5M2,
    C64,
}

impl ElementType {
    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::I16 | Self::U16 | Self::BF16 | Self::F16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 | Self::C64 => 8,
        }
    }

    /// PyTorch's name for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::U8 => "uint8",
            Self::I8 => "int8",
            Self::I16 => "int16",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::BF16 => "bfloat16",
            Self::F16 => "float16",
            Self::F32 => "float32",
            Self::F64 => "float64",
            Self::U16 => "uint16",
            Self::U32 => "uint32",
            Self::U64 => "uint64",
            Self::F8E4M3 => "float8_e4m3fn",
            Self::F8E5M2 => "float8_e5m2",
            Self::C64 => "complex64",
        }
    }

    /// True if any of the floating-point values in `bytes` passes `test`. Integers never do.
    pub(crate) fn any_float(self, bytes: &[u8], test: impl Fn(f64) -> bool) -> bool {
        fn any<const N: usize>(bytes: &[u8], test: impl Fn([u8; N]) -> bool) -> bool {
            // No early exit, so that the loop is vectorised.
            bytes.as_chunks::<N>().0.iter().fold(false, |found, value| found | test(*value))
        }
        match self {
            Self::BF16 => any(bytes, |value| test(bf16::from_le_bytes(value).to_f32().into())),
            Self::F16 => any(bytes, |value| test(f16::from_le_bytes(value).to_f32().into())),
            Self::F32 | Self::C64 => any(bytes, |value| test(f32::from_le_bytes(value).into())),
            Self::F64 => any(bytes, |value| test(f64::from_le_bytes(value))),
            _ => false,
        }
    }
}

/// A tensor of any library, for writing it out.
pub trait TensorBytes {
    /// Its element type, or the name of a type that files cannot hold.
    fn element_type(&self) -> std::result::Result<ElementType, String>;

    /// The length of each dimension.
    fn shape(&self) -> Vec<i64>;

    /// Its values in row-major order.
    fn bytes(&self) -> Result<Cow<'_, [u8]>>;
}

impl<T: TensorBytes + ?Sized> TensorBytes for &T {
    fn element_type(&self) -> std::result::Result<ElementType, String> {
        T::element_type(self)
    }

    fn shape(&self) -> Vec<i64> {
        T::shape(self)
    }

    fn bytes(&self) -> Result<Cow<'_, [u8]>> {
        T::bytes(self)
    }
}

/// The unit in which torch aligns its tensors. Its kernels may round differently on other memory.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// A row-major tensor in memory of its own, aligned as torch's are.
pub struct HostTensor {
    /// The element type.
    pub element_type: ElementType,
    shape: Vec<i64>,
    length: usize,
    memory: Vec<CacheLine>,
}

impl HostTensor {
    /// Fails if the shape is negative, or there is no memory for it.
    pub fn zeros(element_type: ElementType, shape: &[i64]) -> Result<Self> {
        let too_large = || Error::other(format!("there is no memory for a tensor of {shape:?}"));
        let times = |length: usize, side: &i64| length.checked_mul(usize::try_from(*side).ok()?);
        let length = shape.iter().try_fold(element_type.size(), times).ok_or_else(too_large)?;
        let lines = length.div_ceil(size_of::<CacheLine>());
        let mut memory = Vec::new();
        memory.try_reserve_exact(lines).map_err(|_| too_large())?;
        memory.resize(lines, CacheLine::zeroed());
        Ok(Self { element_type, shape: shape.into(), length, memory })
    }

    /// A copy of `values`, which must fill the shape.
    pub fn new<T: Pod>(element_type: ElementType, shape: &[i64], values: &[T]) -> Result<Self> {
        let mut tensor = Self::zeros(element_type, shape)?;
        if size_of_val(values) != tensor.length {
            return Err(Error::invalid(format!("the values do not fill a tensor of {shape:?}")));
        }
        tensor.values_mut().copy_from_slice(bytemuck::cast_slice::<T, u8>(values));
        Ok(tensor)
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.length / self.element_type.size()
    }

    /// Its bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.memory)[..self.length]
    }

    /// Its memory as bytes, or as values of its element type.
    pub fn values_mut<T: Pod>(&mut self) -> &mut [T] {
        &mut bytemuck::cast_slice_mut(&mut self.memory)[..self.length / size_of::<T>()]
    }

    /// A copy of a strided view of `storage`, or `None` if the view reaches outside it.
    pub(crate) fn from_view(
        element_type: ElementType,
        storage: &[u8],
        offset: i64,
        shape: &[i64],
        strides: &[i64],
    ) -> Option<Self> {
        let size = element_type.size();
        let in_bytes = |elements: i64| usize::try_from(elements).ok()?.checked_mul(size);
        let mut tensor = Self::zeros(element_type, shape).ok()?;
        let mut dims = (shape.iter().zip(strides))
            .map(|(&side, &stride)| Some((side as usize, in_bytes(stride)?)))
            .collect::<Option<Vec<_>>>()
            .filter(|_| shape.len() == strides.len())?;
        if tensor.length == 0 {
            return Some(tensor);
        }
        // The last dimensions, as far as they are contiguous, are copied as one row.
        let mut row_bytes = size;
        while let Some((side, _)) = dims.pop_if(|(side, stride)| *side == 1 || *stride == row_bytes)
        {
            row_bytes *= side;
        }
        for (mut row, target) in tensor.values_mut().chunks_mut(row_bytes).enumerate() {
            let mut start = in_bytes(offset)?;
            for &(side, stride) in dims.iter().rev() {
                start = start.checked_add((row % side).checked_mul(stride)?)?;
                row /= side;
            }
            target.copy_from_slice(storage.get(start..)?.get(..row_bytes)?);
        }
        Some(tensor)
    }
}

impl TensorBytes for HostTensor {
    fn element_type(&self) -> std::result::Result<ElementType, String> {
        Ok(self.element_type)
    }

    fn shape(&self) -> Vec<i64> {
        self.shape.clone()
    }

    fn bytes(&self) -> Result<Cow<'_, [u8]>> {
        Ok(self.as_bytes().into())
    }
}

impl std::fmt::Debug for HostTensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} × {}", self.shape, self.element_type.name())
    }
}

/// Fails unless a model's tensors and the saved ones have the same names and shapes.
pub fn check_same_shapes(model: &Named<Vec<i64>>, saved: &Named<Vec<i64>>) -> Result<()> {
    let differs = |name: &&String| model.get(*name) != saved.get(*name);
    let Some(name) = model.keys().chain(saved.keys()).find(differs) else { return Ok(()) };
    let [model, saved] = [model, saved]
        .map(|all| all.get(name).map_or("missing".into(), |shape| format!("of shape {shape:?}")));
    Err(Error::invalid(format!(
        "`{name}` is {model} in the model, but {saved} in the saved weights"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(offset: i64, shape: &[i64], strides: &[i64]) -> Option<Vec<u8>> {
        let storage = Vec::from_iter(0..12);
        let tensor = HostTensor::from_view(ElementType::U8, &storage, offset, shape, strides)?;
        Some(tensor.as_bytes().into())
    }

    #[test]
    fn views_are_copied_in_row_major_order() {
        assert_eq!(view(1, &[2, 2], &[4, 1]).unwrap(), [1, 2, 5, 6]);
        assert_eq!(view(0, &[3, 1, 2], &[1, 99, 3]).unwrap(), [0, 3, 1, 4, 2, 5]);
        assert_eq!(view(11, &[3], &[0]).unwrap(), [11; 3]);
        assert_eq!(view(7, &[], &[]).unwrap(), [7]);
        assert!(view(99, &[0, 5], &[5, 1]).unwrap().is_empty());
    }

    #[test]
    fn views_outside_their_storage_are_refused() {
        for (offset, shape, strides) in [
            (11, &[2][..], &[1][..]),
            (-1, &[1], &[1]),
            (5, &[2], &[-1]),
            (0, &[-2], &[1]),
            (0, &[3], &[i64::MAX]),
            (0, &[2, 2], &[1]),
        ] {
            assert_eq!(view(offset, shape, strides), None);
        }
    }
}
