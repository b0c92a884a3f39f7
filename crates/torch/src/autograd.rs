//! Differentiable operations whose work is done in Rust.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};
use std::mem::ManuallyDrop;

use isotrain_comm::catch_panic;
use tch::Tensor;
use torch_sys::C_tensor;

use crate::tensor::made;
use crate::{Result, TensorExt};

type Work = Box<dyn Fn(usize, [Tensor; 2]) -> Result<Tensor> + Send + Sync>;
type Apply = unsafe extern "C" fn(
    *mut c_void,
    usize,
    *mut C_tensor,
    *mut C_tensor,
    *mut *mut C_tensor,
) -> *const c_char;

unsafe extern "C" {
    fn isotrain_differentiable(
        first: *const C_tensor,
        second: *const C_tensor,
        work: *mut c_void,
        apply: Apply,
        release: unsafe extern "C" fn(*mut c_void),
        output: *mut *mut C_tensor,
    ) -> *const c_char;
    fn isotrain_set_autograd_threads(enabled: bool) -> bool;
}

/// Runs `work`, whose backward passes stay on this thread and do not go to a device's own.
pub fn with_backward_on_this_thread<R>(work: impl FnOnce() -> R) -> R {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: sets a thread-local flag of libtorch.
            unsafe { isotrain_set_autograd_threads(self.0) };
        }
    }
    // SAFETY: as above.
    let _restore = Restore(unsafe { isotrain_set_autograd_threads(false) });
    work()
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// Returns null, or a message that is valid until the thread's next call. It never unwinds.
unsafe extern "C" fn apply(
    work: *mut c_void,
    number: usize,
    first: *mut C_tensor,
    second: *mut C_tensor,
    result: *mut *mut C_tensor,
) -> *const c_char {
    // SAFETY: the shim passes the `Work` that it has not yet released, and live tensors.
    let (work, given) = unsafe {
        (&*work.cast::<Work>(), [first, second].map(|tensor| Tensor::clone_from_ptr(tensor)))
    };
    let problem = match catch_panic(|| work(number, given)) {
        Ok(Ok(tensor)) => {
            // SAFETY: the shim gives room for the pointer, and deletes the tensor as tch would.
            unsafe { result.write(ManuallyDrop::new(tensor).as_mut_ptr()) };
            return std::ptr::null();
        }
        Ok(Err(error)) => error.to_string(),
        Err(panic) => panic.to_string(),
    };
    MESSAGE.set(CString::new(problem.replace('\0', " ")).unwrap_or_default());
    MESSAGE.with_borrow(|message| message.as_ptr())
}

unsafe extern "C" fn release(work: *mut c_void) {
    // SAFETY: the shim calls this once, with what `differentiable` gave it.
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
    linear(input, move |given, order| {
        let mut copy = given.f_flatten(0, -1)?.snapshot()?.f_view(&given.size()[..])?.f_data()?;
        work(&mut copy, order).map(|()| copy)
    })
}

/// Applies a linear map within autograd. `work` gives a new tensor: by the map where the order of
/// the derivative is even, and by its transpose where it is odd.
pub(crate) fn linear(
    input: &Tensor,
    work: impl Fn(&Tensor, usize) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    differentiable(input, None, Box::new(move |order, [given, _]| work(&given, order)))
}

/// Applies a bilinear map, such as a convolution, within autograd and with derivatives of any order.
///
/// `work(2, [left, right])` is the map. `work(0, [right, gradient])` and `work(1, [left, gradient])`
/// are the gradients of `left` and `right`.
pub(crate) fn bilinear(
    left: &Tensor,
    right: &Tensor,
    work: impl Fn(usize, [Tensor; 2]) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    differentiable(left, Some(right), Box::new(work))
}

fn differentiable(first: &Tensor, second: Option<&Tensor>, work: Work) -> Result<Tensor> {
    let (work, second) =
        (Box::into_raw(Box::new(work)), second.map_or(std::ptr::null(), Tensor::as_ptr));
    // SAFETY: the tensors are live, or `second` is null. The shim owns `work` from here on, also if
    // it fails.
    unsafe {
        made(|output| {
            isotrain_differentiable(first.as_ptr(), second, work.cast(), apply, release, output)
        })
    }
}
