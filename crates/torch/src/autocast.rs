use std::ffi::{c_char, c_int};
use std::marker::PhantomData;

use tch::Kind;

use crate::tensor::{checked, scalar_type};
use crate::{Device, Result};

unsafe extern "C" {
    fn isotrain_cpu_autocasts() -> bool;
    fn isotrain_clear_autocast_cache();
    fn isotrain_set_autocast(device: i8, scalar_type: c_int, before: *mut c_int) -> *const c_char;
}

/// libtorch's mixed precision on one kind of device, for this thread, while this value lives.
#[derive(Debug)]
pub struct Autocast {
    device: Device,
    before: Option<c_int>,
    stays_on_its_thread: PhantomData<*const ()>,
}

fn replace(device: Device, scalar_type: c_int) -> Result<c_int> {
    let mut before = -1;
    // SAFETY: sets thread-local flags of libtorch, to a valid type or to none.
    unsafe { checked(isotrain_set_autocast(device.kind, scalar_type, &mut before)) }?;
    Ok(before)
}

impl Autocast {
    /// Has matrix products and convolutions use `kind`. Without one, it does nothing.
    pub fn enter(kind: Option<Kind>, device: Device) -> Result<Self> {
        let before = kind.map(|kind| replace(device, scalar_type(kind)?)).transpose()?;
        Ok(Self { device, before, stays_on_its_thread: PhantomData })
    }

    /// Forgets the weights that have been cast, which all threads share.
    pub fn clear_cache() {
        // SAFETY: libtorch guards the cache with a lock.
        unsafe { isotrain_clear_autocast_cache() }
    }
}

impl Drop for Autocast {
    fn drop(&mut self) {
        // Cannot fail for a device on which it worked before.
        let _ = self.before.map(|before| replace(self.device, before));
    }
}

pub(crate) fn cpu_autocasts() -> bool {
    // SAFETY: only reads a setting of this thread.
    unsafe { isotrain_cpu_autocasts() }
}
