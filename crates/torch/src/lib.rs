//! What isotrain needs from libtorch and tch lacks. All C++, and all access to a tensor's memory,
//! is in this crate.
//!
//! [`TensorExt`] reaches into autograd and storage, [`ProcessGroup`] runs collectives on tensors,
//! [`self_adjoint`] makes one differentiable, [`C10d`] connects hosts, [`Device`] places tensors,
//! a [`Coroutine`] lets a step pause, [`kernels`] runs kernels of our own, and [`prepare_process`]
//! sets a process up for training.
//!
//! Each module declares what it uses from `shim.cpp`, `device.cpp` or `c10d.cpp`. A function there
//! that can fail returns a message, which `tensor::checked` makes an [`Error`].
//!
//! Only what `isotrain` re-exports from here is stable.

#![allow(unsafe_code)]

mod autocast;
mod autograd;
mod c10d;
mod coroutine;
mod device;
mod error;
mod fused;
mod gradient_hooks;
mod group;
pub mod kernels;
mod process;
mod tensor;

pub use autocast::Autocast;
pub use autograd::{self_adjoint, with_backward_on_this_thread};
pub use c10d::C10d;
pub use coroutine::{Coroutine, Pause, Progress};
pub use device::libraries::{
    has_device_plugin, has_gpu_driver, has_nccl, load_cuda, load_device_plugin, load_nccl,
    other_accelerators,
};
pub use device::{Device, Event, PendingCopy, SideStream};
pub use error::{Error, Result};
pub use fused::Fused;
pub use gradient_hooks::with_gradient_hooks;
pub use group::ProcessGroup;
pub use process::{libtorch_version, prepare_process};
pub use tensor::{TensorExt, hash_bytes};
