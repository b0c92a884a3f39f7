use std::ffi::c_int;
use std::marker::PhantomData;

use serde::{Deserialize, Serialize};

unsafe extern "C" {
    fn isotrain_set_cpu_autocast(scalar_type: c_int) -> c_int;
}

/// The type in which a forward pass does its matrix products and convolutions.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// That of the parameters.
    #[default]
    Full,
    /// bfloat16.
    Bf16,
    /// float16, whose narrow range needs the loss to be scaled.
    Fp16,
}

/// libtorch's mixed precision on the CPU, for this thread, while this value lives.
#[derive(Debug)]
pub struct Autocast {
    before: Option<c_int>,
    stays_on_its_thread: PhantomData<*const ()>,
}

impl Autocast {
    /// Does nothing for [`Precision::Full`].
    pub fn enter(precision: Precision) -> Self {
        // The numbers of `at::ScalarType`.
        let scalar_type = match precision {
            Precision::Full => None,
            Precision::Bf16 => Some(15),
            Precision::Fp16 => Some(5),
        };
        // SAFETY: sets thread-local flags of libtorch, to a valid type.
        let before =
            scalar_type.map(|scalar_type| unsafe { isotrain_set_cpu_autocast(scalar_type) });
        Self { before, stays_on_its_thread: PhantomData }
    }
}

impl Drop for Autocast {
    fn drop(&mut self) {
        if let Some(before) = self.before {
            // SAFETY: restores what the same call returned on this thread.
            unsafe { isotrain_set_cpu_autocast(before) };
        }
    }
}
