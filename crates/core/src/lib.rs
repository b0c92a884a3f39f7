//! Every decision of a training run that needs no tensor. This crate does not use libtorch.
//!
//! Two loops drive it: the Rust one in the crate `isotrain`, and the Python one in
//! `python/isotrain`. A loop asks [`run::RunControl`] what comes next, and does the tensor work.
//!
//! | Module | Decides |
//! | --- | --- |
//! | [`run`] | When to train, validate, save and stop, and who may use a run's folder |
//! | [`step`] | Seeds, the order of sums, totals of losses, and what follows a non-finite value |
//! | [`schedule`] | Learning rates, early stopping and parameter groups |
//! | [`identity`] | Whether a stored run is the one that is being started |
//! | [`fingerprint`], [`machine`], [`trial`] | Whether two computations of a step agree, and why not |
//! | [`checkpoint`], [`logs`], [`weights`] | What is in the files |
//!
//! Tensors appear only as [`tensor::TensorBytes`]. Only what `isotrain` re-exports is stable.

pub mod agreement;
pub mod checkpoint;
mod error;
pub mod file_names;
pub mod files;
pub mod fingerprint;
mod goal;
pub mod identity;
pub mod logs;
pub mod machine;
pub mod notice;
pub mod ownership;
pub mod patience;
pub mod run;
pub mod schedule;
pub mod step;
mod summary;
pub mod tensor;
pub mod tensor_file;
pub mod trial;
pub mod weights;

pub use error::{Error, Result};
pub use goal::Goal;
pub use summary::{LogBuffer, Mean, Summary, divisor};
