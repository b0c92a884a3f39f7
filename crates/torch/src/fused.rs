//! Optimizer steps that are one pass over memory, and one launch for many tensors.

use std::ffi::{CStr, c_char};

use tch::Tensor;
use torch_sys::C_tensor;

use crate::tensor::{checked, is_dense};
use crate::{Device, Error, Result};

unsafe extern "C" {
    fn isotrain_has_kernel(device: Device, name: *const c_char) -> bool;
    fn isotrain_fused_sgd(
        table: *const *const C_tensor,
        rows: usize,
        columns: usize,
        hold: *const C_tensor,
        lr: f64,
        momentum: f64,
        decay: f64,
        nesterov: bool,
    ) -> *const c_char;
    fn isotrain_fused_adam(
        table: *const *const C_tensor,
        rows: usize,
        hold: *const C_tensor,
        lr: f64,
        beta1: f64,
        beta2: f64,
        eps: f64,
        decay: f64,
        decoupled: bool,
    ) -> *const c_char;
}

/// One of libtorch's fused updates. The settings are those of `torch.optim`.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub enum Fused {
    /// A row is weights, their gradient and, if there is momentum, their velocity.
    Sgd { lr: f64, momentum: f64, decay: f64, nesterov: bool },
    /// A row is weights, their gradient, its two averages, and the count of updates as one `f32`.
    Adam { lr: f64, betas: [f64; 2], eps: f64, decay: f64, decoupled: bool },
}

impl Fused {
    /// Whether `device` has all of these kernels.
    pub fn runs_on(device: Device) -> bool {
        const NAMES: [&CStr; 3] =
            [c"aten::_fused_sgd_", c"aten::_fused_adam_", c"aten::_fused_adamw_"];
        // SAFETY: only reads.
        NAMES.iter().all(|name| unsafe { isotrain_has_kernel(device, name.as_ptr()) })
    }

    /// Updates each row, unless `hold` is a 1 on the device. A row's tensors are flat and alike.
    pub fn apply(self, rows: &[Vec<Tensor>], hold: Option<&Tensor>) -> Result<()> {
        let (columns, alike) = match self {
            Self::Sgd { momentum: 0.0, .. } => (2, 2),
            Self::Sgd { .. } => (3, 3),
            Self::Adam { .. } => (5, 4),
        };
        // The CPU's kernels walk raw memory, and check none of this.
        let form = |tensor: &Tensor| {
            let is_flat = is_dense(tensor) && tensor.is_contiguous();
            is_flat.then(|| (tensor.numel(), tensor.kind(), Device::of(tensor)))
        };
        let fits = |row: &Vec<Tensor>| {
            row.len() == columns
                && row[..alike]
                    .iter()
                    .all(|tensor| form(tensor).is_some_and(|own| Some(own) == form(&row[0])))
        };
        if !rows.iter().all(fits) {
            return Err(Error::Tensor(format!(
                "a fused update needs rows of {columns} like tensors"
            )));
        }
        let table = Vec::from_iter(rows.iter().flatten().map(Tensor::as_ptr));
        let (table, rows, hold) =
            (table.as_ptr(), rows.len(), hold.map_or(std::ptr::null(), Tensor::as_ptr));
        // SAFETY: the table has so many rows and columns of live tensors. `hold` may be null.
        unsafe {
            checked(match self {
                Self::Sgd { lr, momentum, decay, nesterov } => {
                    isotrain_fused_sgd(table, rows, columns, hold, lr, momentum, decay, nesterov)
                }
                Self::Adam { lr, betas: [beta1, beta2], eps, decay, decoupled } => {
                    isotrain_fused_adam(table, rows, hold, lr, beta1, beta2, eps, decay, decoupled)
                }
            })
        }
    }
}
