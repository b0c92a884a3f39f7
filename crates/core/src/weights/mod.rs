//! Weight files, and how their tensors fit a model's. See `docs/weights.md`.
//!
//! A [`WeightFile`] is the tensors and the class names of a safetensors file, a PyTorch file or a
//! run. [`plan`] works out from names and shapes what loading them would do, and a loop then copies
//! the tensors.

mod classes;
mod file;
mod fit;
mod load;
mod pytorch;
mod report;
mod rules;
pub mod sharded;

pub use classes::{ClassMap, Head};
pub use file::{WeightFile, save_with_classes};
pub use fit::{Adapt, Change, ClassRows};
pub use load::{LoadPlan, plan};
pub use report::{Entry, LoadReport, Outcome};
pub use rules::LoadRules;
