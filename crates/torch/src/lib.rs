//! What isotrain needs from libtorch and tch lacks. All C++, and all access to a tensor's memory,
//! is in this crate.
//!
//! [`TensorExt`] reaches into autograd and storage, [`ProcessGroup`] runs collectives on tensors,
//! [`self_adjoint`] makes one differentiable, and [`prepare_process`] sets a process up for training.

#![allow(unsafe_code)]

mod autocast;
mod autograd;
mod error;
mod group;
mod process;
mod tensor;

pub use autocast::{Autocast, Precision};
pub use autograd::self_adjoint;
pub use error::{Error, Result};
pub use group::ProcessGroup;
pub use process::prepare_process;
pub use tensor::{TensorExt, float_tensor};
