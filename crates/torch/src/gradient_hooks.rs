//! Tells Rust about each gradient while the backward pass is still running.

use std::ffi::{c_char, c_void};
use std::sync::{Mutex, PoisonError};

use isotrain_comm::catch_panic;
use tch::Tensor;
use torch_sys::C_tensor;

use crate::tensor::checked;
use crate::{Error, Result};

type Notify = unsafe extern "C" fn(*const c_void, usize);

unsafe extern "C" {
    fn isotrain_watch_grad(
        tensor: *const C_tensor,
        listener: *const c_void,
        index: usize,
        notify: Notify,
    ) -> *const c_char;
    fn isotrain_unwatch_grad(tensor: *const C_tensor);
}

/// The function to call, and its first error. Devices call from threads of their own.
type Listener<'a> = Mutex<(&'a mut (dyn FnMut(usize) -> Result<()> + Send), Result<()>)>;

unsafe extern "C" fn notify(listener: *const c_void, index: usize) {
    // SAFETY: the hook that passes this pointer is removed before the listener goes.
    let listener = unsafe { &*listener.cast::<Listener>() };
    let (arrived, outcome) = &mut *listener.lock().unwrap_or_else(PoisonError::into_inner);
    if outcome.is_ok() {
        *outcome = catch_panic(|| arrived(index))
            .unwrap_or_else(|panic| Err(Error::Tensor(panic.to_string())));
    }
}

struct Watched<'a>(Vec<&'a Tensor>);

impl Drop for Watched<'_> {
    fn drop(&mut self) {
        // SAFETY: each is live, and has the hook that `isotrain_watch_grad` gave it on top.
        self.0.iter().rev().for_each(|tensor| unsafe { isotrain_unwatch_grad(tensor.as_ptr()) });
    }
}

/// Runs `work`, and calls `arrived` with a leaf's place each time that autograd has added to its
/// gradient. Backward passes over these leaves must begin and end within `work`.
pub fn with_gradient_hooks<R>(
    leaves: &[Tensor],
    mut arrived: impl FnMut(usize) -> Result<()> + Send,
    work: impl FnOnce() -> R,
) -> Result<R> {
    let listener: Listener = Mutex::new((&mut arrived, Ok(())));
    let mut watched = Watched(Vec::new());
    for (index, leaf) in leaves.iter().enumerate().filter(|(_, leaf)| leaf.requires_grad()) {
        // SAFETY: `leaf` is live. `watched` is dropped before `listener`, also in a panic.
        unsafe {
            checked(isotrain_watch_grad(leaf.as_ptr(), (&raw const listener).cast(), index, notify))
        }?;
        watched.0.push(leaf);
    }
    let result = work();
    drop(watched);
    listener.into_inner().unwrap_or_else(PoisonError::into_inner).1.map(|()| result)
}
