//! Where a run's weights come from, and where they can go.

mod export;
mod hub;
mod start;

use std::path::PathBuf;

pub use export::{ExportFormat, export};
pub(crate) use hub::SCHEME as HUB_SCHEME;
pub(crate) use start::StartingWeights;

/// The path that `source` stands for. `hf:owner/name` is fetched, unless the cache has it.
pub fn locate_weights(source: &str) -> isotrain::Result<PathBuf> {
    match source.strip_prefix(HUB_SCHEME) {
        Some(name) => hub::fetch(name),
        None => Ok(source.into()),
    }
}
