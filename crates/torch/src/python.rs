//! Tensors to and from PyTorch's Python side, with their memory, identity and autograd history.
//!
//! Nothing links `libtorch_python`, which would pull Python into every program.

use std::ffi::{c_char, c_void};

use tch::Tensor;
use torch_sys::C_tensor;

use crate::device::libraries::python_wrapper;
use crate::tensor::{checked, made};
use crate::{Error, Result};

unsafe extern "C" {
    fn isotrain_share(inner: *mut c_void, out: *mut *mut C_tensor) -> *const c_char;
    fn isotrain_wrap(
        wrap: *mut c_void,
        tensor: *const C_tensor,
        object: *mut *mut c_void,
    ) -> *const c_char;
}

/// Another handle to a Python tensor.
///
/// # Safety
///
/// `cdata` is the `_cdata` of a `torch.Tensor` that lives throughout the call.
pub unsafe fn share(cdata: usize) -> Result<Tensor> {
    // SAFETY: `_cdata` is the address of a `TensorImpl`, to whose count the shim adds.
    unsafe { made(|out| isotrain_share(std::ptr::with_exposed_provenance_mut(cdata), out)) }
}

/// A new reference to the tensor's Python object.
///
/// # Safety
///
/// This thread holds the GIL, and `torch` has been imported.
pub unsafe fn wrap(tensor: &Tensor) -> Result<*mut c_void> {
    let mut object = std::ptr::null_mut();
    // SAFETY: the caller's promise. The symbol's name spells the signature that the shim calls.
    unsafe { checked(isotrain_wrap(python_wrapper()?, tensor.as_ptr(), &mut object)) }?;
    (!object.is_null())
        .then_some(object)
        .ok_or_else(|| Error::Tensor("Python cannot hold another tensor".into()))
}
