//! A differentiable operation whose work is done in Rust.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};

use isotrain_comm::catch_panic;
use tch::Tensor;
use torch_sys::C_tensor;

use crate::Result;
use crate::tensor::made;

type Work = Box<dyn Fn(&mut Tensor, usize) -> Result<()> + Send + Sync>;
type Apply = unsafe extern "C" fn(*mut c_void, *mut C_tensor, i64) -> *const c_char;

unsafe extern "C" {
    fn isotrain_self_adjoint(
        input: *const C_tensor,
        work: *mut c_void,
        apply: Apply,
        release: unsafe extern "C" fn(*mut c_void),
        output: *mut *mut C_tensor,
    ) -> *const c_char;
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// Returns null, or a message that is valid until the thread's next call. It never unwinds.
unsafe extern "C" fn apply(work: *mut c_void, tensor: *mut C_tensor, order: i64) -> *const c_char {
    // SAFETY: the shim passes the `Work` that it has not yet released, and a live tensor.
    let (work, mut tensor) = unsafe { (&*work.cast::<Work>(), Tensor::clone_from_ptr(tensor)) };
    let problem = match catch_panic(|| work(&mut tensor, order as usize)) {
        Ok(Ok(())) => return std::ptr::null(),
        Ok(Err(error)) => error.to_string(),
        Err(panic) => panic.to_string(),
    };
    MESSAGE.set(CString::new(problem.replace('\0', " ")).unwrap_or_default());
    MESSAGE.with_borrow(|message| message.as_ptr())
}

unsafe extern "C" fn release(work: *mut c_void) {
    // SAFETY: the shim calls this once, with what `self_adjoint` gave it.
    drop(unsafe { Box::from_raw(work.cast::<Work>()) });
}

/// Applies a linear map that is its own transpose, such as the sum over ranks, within autograd.
///
/// `work` changes a contiguous copy in place. Each backward pass calls it again on the gradient,
/// with the order of the derivative, so there are derivatives of any order.
pub fn self_adjoint(
    input: &Tensor,
    work: impl Fn(&mut Tensor, usize) -> Result<()> + Send + Sync + 'static,
) -> Result<Tensor> {
    let work = Box::into_raw(Box::<Work>::new(Box::new(work)));
    // SAFETY: `input` is live. The shim owns `work` from here on, also if it fails.
    unsafe {
        made(|output| isotrain_self_adjoint(input.as_ptr(), work.cast(), apply, release, output))
    }
}
