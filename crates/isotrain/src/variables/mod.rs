//! A model's variables, moved into flat buckets.
//!
//! The `inventory` sorts a `VarStore` into parameters and buffers. A `layout` gives each its place
//! in a bucket, and `flat` holds the memory. Gradients and optimizer state have the same layout as
//! the parameters, so one operation covers many tensors.

mod flat;
mod inventory;
mod layout;
mod parameters;

use std::collections::BTreeMap;

pub(crate) use flat::{Flat, Housed};
pub(crate) use inventory::{Description, Inventory};
pub(crate) use layout::{Layout, Run};
pub(crate) use parameters::Gradient;
pub use parameters::Parameters;

/// Tensors by name, as they are saved.
pub type NamedTensors = BTreeMap<String, tch::Tensor>;
