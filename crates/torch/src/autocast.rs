use std::ffi::{c_char, c_int};
use std::marker::PhantomData;

use serde::{Deserialize, Serialize};
use tch::Kind;

use crate::tensor::{checked, scalar_type};
use crate::{Device, Result};

unsafe extern "C" {
    fn isotrain_cpu_autocasts() -> bool;
    fn isotrain_set_autocast(device: i8, scalar_type: c_int, before: *mut c_int) -> *const c_char;
}

/// The type in which a forward pass does its matrix products and convolutions.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// That of the parameters.
    #[default]
    #[serde(alias = "fp32")]
    Full,
    /// bfloat16.
    Bf16,
    /// float16, whose narrow range needs the loss to be scaled.
    Fp16,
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
    /// Does nothing for [`Precision::Full`].
    pub fn enter(precision: Precision, device: Device) -> Result<Self> {
        let before = match precision {
            Precision::Full => None,
            Precision::Bf16 => Some(replace(device, scalar_type(Kind::BFloat16)?)?),
            Precision::Fp16 => Some(replace(device, scalar_type(Kind::Half)?)?),
        };
        Ok(Self { device, before, stays_on_its_thread: PhantomData })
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
