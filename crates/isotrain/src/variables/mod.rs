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

pub(crate) use flat::{Flat, FlatParams};
pub(crate) use inventory::Inventory;
pub(crate) use isotrain_core::step::Span;
pub(crate) use layout::Layout;
pub(crate) use parameters::Gradient;
pub use parameters::Parameters;

/// Tensors by name, as they are saved.
pub type NamedTensors = BTreeMap<String, tch::Tensor>;

pub(crate) fn copy_of(
    tensors: &NamedTensors,
    copy: fn(&tch::Tensor) -> isotrain_torch::Result<tch::Tensor>,
) -> crate::Result<NamedTensors> {
    tensors.iter().map(|(name, tensor)| Ok((name.clone(), copy(tensor)?))).collect()
}

/// Stops the training of the parameters whose names start with `prefix`. There must be some.
///
/// Batch norm among them still updates its running statistics.
pub fn freeze(vs: &tch::nn::VarStore, prefix: &str) -> crate::Result<()> {
    let mut matching = vs.variables();
    matching.retain(|name, _| name.starts_with(prefix));
    if matching.is_empty() {
        return Err(crate::Error::Setting(format!(
            "`{prefix}` is to be frozen, but no variable's name starts so"
        )));
    }
    matching.values().try_for_each(|variable| Ok(variable.f_set_requires_grad(false).map(drop)?))
}
