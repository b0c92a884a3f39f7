use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;

use tch::{Kind, Tensor};
use torch_sys::C_tensor;

use crate::error::without_cpp_trace;
use crate::{Device, Error, Result};

unsafe extern "C" {
    fn isotrain_identity(tensor: *const C_tensor) -> *const c_void;
    fn isotrain_is_leaf(tensor: *const C_tensor) -> bool;
    fn isotrain_set_grad(tensor: *const C_tensor, grad: *const C_tensor) -> *const c_char;
    fn isotrain_move_into(tensor: *const C_tensor, home: *const C_tensor) -> *const c_char;
    fn isotrain_add_scaled(
        out: *const C_tensor,
        left: *const C_tensor,
        right: *const C_tensor,
        scale: f64,
    ) -> *const c_char;
}

/// Methods that tch's `Tensor` lacks.
pub trait TensorExt {
    /// A number that is equal for a tensor and its shallow clones, and for no other live tensor.
    fn identity(&self) -> usize;

    /// False for a tensor that autograd derives from others.
    fn is_leaf(&self) -> bool;

    /// Replaces the gradient, or empties it.
    fn set_grad(&mut self, grad: Option<&Tensor>) -> Result<()>;

    /// Copies the values to `home`, and from then on lives in its memory.
    ///
    /// If this tensor fills its storage, its views move with it.
    fn move_into(&mut self, home: &Tensor) -> Result<()>;

    /// `self + other * scale` in one pass, rounded as PyTorch's `add(other, alpha=scale)`.
    fn plus_scaled(&self, other: &Tensor, scale: f64) -> Result<Tensor>;

    /// [`plus_scaled`](Self::plus_scaled), in place.
    fn add_scaled(&mut self, other: &Tensor, scale: f64) -> Result<()>;

    /// A copy in memory of its own, outside autograd.
    fn snapshot(&self) -> Result<Tensor>;

    /// A [`snapshot`](Self::snapshot) on the CPU, which takes none of a device's memory.
    fn host_snapshot(&self) -> Result<Tensor>;

    /// A copy of the values, in row-major order.
    fn to_bytes(&self) -> Result<Vec<u8>>;
}

impl TensorExt for Tensor {
    fn identity(&self) -> usize {
        // SAFETY: `as_ptr` is an `at::Tensor*` that lives as long as `self`.
        unsafe { isotrain_identity(self.as_ptr()) }.addr()
    }

    fn is_leaf(&self) -> bool {
        // SAFETY: as above.
        unsafe { isotrain_is_leaf(self.as_ptr()) }
    }

    fn set_grad(&mut self, grad: Option<&Tensor>) -> Result<()> {
        let grad = grad.map_or(std::ptr::null(), Tensor::as_ptr);
        // SAFETY: both are live tensors, or `grad` is null, which the shim allows.
        unsafe { checked(isotrain_set_grad(self.as_ptr(), grad)) }
    }

    fn move_into(&mut self, home: &Tensor) -> Result<()> {
        // SAFETY: both are live tensors. The shim checks that `home` is as large as the memory it
        // replaces, and keeps it alive for as long as the storage points at it.
        unsafe { checked(isotrain_move_into(self.as_ptr(), home.as_ptr())) }
    }

    fn plus_scaled(&self, other: &Tensor, scale: f64) -> Result<Tensor> {
        let sum = self.f_empty_like()?;
        // SAFETY: all three are live tensors.
        unsafe {
            checked(isotrain_add_scaled(sum.as_ptr(), self.as_ptr(), other.as_ptr(), scale))
        }?;
        Ok(sum)
    }

    fn add_scaled(&mut self, other: &Tensor, scale: f64) -> Result<()> {
        // SAFETY: both are live tensors, and libtorch lets an output be one of the inputs.
        unsafe { checked(isotrain_add_scaled(self.as_ptr(), self.as_ptr(), other.as_ptr(), scale)) }
    }

    fn snapshot(&self) -> Result<Tensor> {
        let live = self.f_detach()?;
        let mut copy = live.f_empty_like()?;
        copy.f_copy_(&live)?;
        Ok(copy)
    }

    fn host_snapshot(&self) -> Result<Tensor> {
        if Device::of(self).is_cpu() {
            self.snapshot()
        } else {
            Device::CPU.place(&self.f_detach()?)
        }
    }

    fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.numel() * self.f_kind()?.elt_size_in_bytes()];
        self.f_copy_data_u8(&mut bytes, self.numel())?;
        Ok(bytes)
    }
}

/// Hashes a range of the bytes of a contiguous tensor in the host's memory, without a copy.
pub fn hash_bytes(
    tensor: &Tensor,
    range: Range<usize>,
    seed: u64,
    hash: fn(&[u8], u64) -> u64,
) -> Result<u64> {
    if range.is_empty() {
        return Ok(hash(&[], seed));
    }
    let is_plain = is_dense(tensor) && Device::of(tensor).is_cpu() && tensor.is_contiguous();
    if !is_plain
        || tensor.data_ptr().is_null()
        || range.end > tensor.numel() * tensor.f_kind()?.elt_size_in_bytes()
    {
        return Err(Error::Tensor("only values in the host's memory can be hashed".into()));
    }
    // SAFETY: the range lies within the tensor's memory, which lives as long as the borrow. `hash`
    // captures nothing through which it could change the tensor.
    let bytes = unsafe { std::slice::from_raw_parts(tensor.data_ptr().cast::<u8>(), range.end) };
    Ok(hash(&bytes[range], seed))
}

/// Whether its values lie in plain memory, at its strides.
pub(crate) fn is_dense(tensor: &Tensor) -> bool {
    tensor.defined() && !tensor.is_sparse() && !tensor.is_mkldnn()
}

/// The number of a `c10::ScalarType`.
pub(crate) fn scalar_type(kind: Kind) -> Result<c_int> {
    use Kind::*;
    let first = [
        Uint8,
        Int8,
        Int16,
        Int,
        Int64,
        Half,
        Float,
        Double,
        ComplexHalf,
        ComplexFloat,
        ComplexDouble,
        Bool,
    ];
    let number = first.iter().position(|&other| other == kind).or((kind == BFloat16).then_some(15));
    number
        .map(|number| number as c_int)
        .ok_or_else(|| Error::Tensor(format!("{kind:?} tensors are not supported")))
}

/// # Safety
///
/// `make` calls a function of the shim that, unless it fails, stores a new `at::Tensor` there.
pub(crate) unsafe fn made(
    make: impl FnOnce(*mut *mut C_tensor) -> *const c_char,
) -> Result<Tensor> {
    let mut tensor = std::ptr::null_mut();
    // SAFETY: the caller's promise. tch's `Tensor` owns an `at::Tensor` on the heap.
    unsafe { checked(make(&mut tensor)).map(|()| Tensor::from_ptr(tensor)) }
}

/// # Safety
///
/// `message` is what a function of the shim has just returned on this thread.
pub(crate) unsafe fn checked(message: *const c_char) -> Result<()> {
    if message.is_null() {
        return Ok(());
    }
    // SAFETY: the shim returns a C string that is valid until the thread's next call.
    let message = unsafe { CStr::from_ptr(message) }.to_string_lossy();
    Err(Error::Tensor(without_cpp_trace(&message).into()))
}
