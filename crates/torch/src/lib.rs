//! What isotrain needs from libtorch and tch lacks. All C++, and all access to a tensor's memory,
//! is in this crate.
//!
//! [`TensorExt`] reaches into autograd and storage, [`ProcessGroup`] runs collectives on tensors,
//! [`self_adjoint`] makes one differentiable, [`C10d`] connects hosts, and
//! [`prepare_process`] sets a process up for training.

#![allow(unsafe_code)]

mod autocast;
mod autograd;
mod c10d;
mod error;
mod gradient_hooks;
mod group;
mod process;
mod tensor;

pub use autocast::{Autocast, Precision};
pub use autograd::self_adjoint;
pub use c10d::C10d;
pub use error::{Error, Result};
pub use gradient_hooks::with_gradient_hooks;
pub use group::ProcessGroup;
pub use process::{libtorch_version, prepare_process};
pub use tensor::{TensorExt, float_tensor};
