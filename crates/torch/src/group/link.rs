//! A device's own c10d back end, such as NCCL, which moves tensors without the host.

use std::ffi::{c_char, c_int, c_void};

use std::sync::{Mutex, MutexGuard, PoisonError};

use isotrain_comm::Group;
use tch::Tensor;
use torch_sys::C_tensor;

use crate::c10d::{self, isotrain_backend_close};
use crate::tensor::checked;
use crate::{Error, Result};

unsafe extern "C" {
    fn isotrain_backend_open(
        maker: *mut c_void,
        store: *const c_void,
        rank: c_int,
        size: c_int,
        backend: *mut *mut c_void,
    ) -> *const c_char;
    fn isotrain_backend_abort(backend: *const c_void) -> *const c_char;
    fn isotrain_backend_shut_down(backend: *const c_void) -> *const c_char;
    fn isotrain_broadcast(
        backend: *const c_void,
        tensor: *const C_tensor,
        root: c_int,
    ) -> *const c_char;
    fn isotrain_all_gather(
        backend: *const c_void,
        output: *const C_tensor,
        input: *const C_tensor,
    ) -> *const c_char;
    fn isotrain_all_to_all(
        backend: *const c_void,
        output: *const C_tensor,
        received: *const i64,
        input: *const C_tensor,
        sent: *const i64,
        ranks: usize,
    ) -> *const c_char;
    fn isotrain_all_sum(backend: *const c_void, tensor: *const C_tensor) -> *const c_char;
}

/// What moves one device's tensors between the ranks.
///
/// The collectives take flat tensors, are queued on the current stream, and compare no calls.
/// Dropping it leaks the back end, whose destructor may wait for ranks that have failed.
#[derive(Debug)]
pub(super) struct Link {
    backend: Mutex<Backend>,
    /// The same one, until it has been aborted. That must not wait for a collective to return.
    to_abort: Mutex<Option<Backend>>,
}

#[derive(Debug)]
struct Backend(*mut c_void);

// SAFETY: it owns its C++ object, which is tied to no thread.
unsafe impl Send for Backend {}

impl Link {
    /// Every rank must call this. `maker` is a library's `isotrain_device_backend`.
    pub fn open(group: &Group, maker: *mut c_void) -> Result<Self> {
        let failed =
            |error| Error::Tensor(format!("the ranks' devices cannot be connected: {error}"));
        let store = group.meet_at_new_port(c10d::open).map_err(failed)?;
        let ([rank, size], mut backend) = (
            [group.rank(), group.world_size()].map(|number| number as c_int),
            std::ptr::null_mut(),
        );
        // SAFETY: the store is live, and the back end keeps it so by a count of its own.
        unsafe { checked(isotrain_backend_open(maker, store.0, rank, size, &mut backend)) }?;
        if group.rank() == 0 {
            // Other ranks' back ends may use the server until their last moment.
            std::mem::forget(store);
        }
        Ok(Self { backend: Backend(backend).into(), to_abort: Some(Backend(backend)).into() })
    }

    fn backend(&self) -> MutexGuard<'_, Backend> {
        self.backend.lock().unwrap_or_else(PoisonError::into_inner)
    }
    /// Replaces the values with those of rank `root`.
    pub fn broadcast(&self, values: &Tensor, root: usize) -> Result<()> {
        // SAFETY: the back end and the tensor are live, and c10d checks the arguments.
        unsafe { checked(isotrain_broadcast(self.backend().0, values.as_ptr(), root as c_int)) }
    }

    /// `input` may be this rank's part of `output`.
    pub fn all_gather(&self, output: &Tensor, input: &Tensor) -> Result<()> {
        // SAFETY: as above.
        unsafe { checked(isotrain_all_gather(self.backend().0, output.as_ptr(), input.as_ptr())) }
    }

    /// Each tensor comes with the length of each rank's part of it.
    pub fn all_to_all(
        &self,
        (output, received): (&Tensor, &[i64]),
        (input, sent): (&Tensor, &[i64]),
    ) -> Result<()> {
        let (output, input, ranks) =
            (output.as_ptr(), input.as_ptr(), received.len().min(sent.len()));
        // SAFETY: as above, and both lists have `ranks` lengths.
        unsafe {
            checked(isotrain_all_to_all(
                self.backend().0,
                output,
                received.as_ptr(),
                input,
                sent.as_ptr(),
                ranks,
            ))
        }
    }

    /// Adds in place, in any order.
    pub fn sum(&self, values: &Tensor) -> Result<()> {
        // SAFETY: as above.
        unsafe { checked(isotrain_all_sum(self.backend().0, values.as_ptr())) }
    }

    /// Ends this rank's collectives, from any thread, and leaves any values in their tensors.
    pub fn abort(&self) {
        if let Some(backend) = self.to_abort.lock().unwrap_or_else(PoisonError::into_inner).take() {
            // SAFETY: only `close` frees the back end, which takes `self`. c10d's `abort` is for other threads.
            let _ = unsafe { checked(isotrain_backend_abort(backend.0)) };
        }
    }

    /// Every rank calls this at its end.
    pub fn close(self) -> Result<()> {
        // SAFETY: this value owns the back end, and is not used again.
        unsafe {
            checked(isotrain_backend_shut_down(self.backend().0))?;
            isotrain_backend_close(self.backend().0);
        }
        Ok(())
    }
}
