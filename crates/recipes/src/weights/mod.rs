//! Where a run's weights come from, and where they can go.

mod export;
mod start;

pub use export::{ExportFormat, export};

pub(crate) use start::StartingWeights;
