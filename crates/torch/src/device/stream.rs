//! The order of a device's work. On one without streams, all work is done once it is asked for.

use std::ffi::{c_char, c_void};
use std::ptr;

use tch::Tensor;
use torch_sys::C_tensor;

use crate::tensor::{checked, made};
use crate::{Device, Result};

unsafe extern "C" {
    fn isotrain_start_reading(tensor: *const C_tensor, out: *mut *mut C_tensor) -> *const c_char;
    fn isotrain_mark(device: Device, out: *mut *mut c_void) -> *const c_char;
    fn isotrain_mark_wait(event: *const c_void, device: Device, on_host: bool) -> *const c_char;
    fn isotrain_mark_free(event: *mut c_void);
    fn isotrain_side_stream_enter(device: Device, out: *mut *mut c_void) -> *const c_char;
    fn isotrain_side_stream_leave(guard: *mut c_void);
}

/// The point up to which work had been queued on a thread's current stream.
#[derive(Debug)]
pub struct Event {
    /// Null without streams.
    event: *mut c_void,
    device: Device,
}

// SAFETY: it owns its event, which is tied to no thread.
unsafe impl Send for Event {}

impl Event {
    /// Marks all that this thread has queued on `device` so far.
    pub fn now(device: Device) -> Result<Self> {
        let mut event = ptr::null_mut();
        if device.has_streams() {
            // SAFETY: the shim fills `event` unless it fails.
            unsafe { checked(isotrain_mark(device, &mut event)) }?;
        }
        Ok(Self { event, device })
    }

    /// Has what this thread queues from now on wait for the marked work. The host goes on.
    pub fn follow(&self) -> Result<()> {
        self.wait(false)
    }

    pub(crate) fn wait(&self, on_host: bool) -> Result<()> {
        match self.event.is_null() {
            true => Ok(()),
            // SAFETY: the event is live.
            false => unsafe { checked(isotrain_mark_wait(self.event, self.device, on_host)) },
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this value owns the event, or it is null.
        unsafe { isotrain_mark_free(self.event) }
    }
}

/// While this value lives, its thread's work runs beside the device's other work.
#[derive(Debug)]
pub struct SideStream(*mut c_void);

impl SideStream {
    /// Only [`Event`]s order the work of the two streams.
    pub fn enter(device: Device) -> Result<Self> {
        let mut guard = ptr::null_mut();
        if device.has_streams() {
            // SAFETY: the shim fills `guard` unless it fails.
            unsafe { checked(isotrain_side_stream_enter(device, &mut guard)) }?;
        }
        Ok(Self(guard))
    }
}

impl Drop for SideStream {
    fn drop(&mut self) {
        // SAFETY: this value owns the guard, or it is null. The pointer keeps it on its thread.
        unsafe { isotrain_side_stream_leave(self.0) }
    }
}

/// A tensor's values on their way to the host.
#[derive(Debug)]
pub struct PendingCopy {
    values: Tensor,
    arrived: Event,
}

impl PendingCopy {
    /// Does not wait for the device. A tensor on the CPU is shared, not copied.
    pub fn start(tensor: &Tensor) -> Result<Self> {
        let device = Device::of(tensor);
        let values = match device.has_streams() {
            // SAFETY: the tensor is live, and the shim fills `out` unless it fails.
            true => unsafe { made(|out| isotrain_start_reading(tensor.as_ptr(), out)) }?,
            false => Device::CPU.place(&tensor.f_detach()?)?,
        };
        Ok(Self { values, arrived: Event::now(device)? })
    }

    /// Waits for the work that came before the start, and for none that came later.
    pub fn finish(&self) -> Result<Tensor> {
        self.arrived.wait(true).map(|()| self.values.shallow_clone())
    }
}
