//! Data sets and the loader, and their way into tensors.

mod collate;
mod image_tensors;
mod tensor_dataset;

pub use collate::{Field, Fields, collate};
pub use image_tensors::{ImageInfo, ImageTensors, class_tensors, class_tensors_on};
pub use isotrain_data::*;
pub use tensor_dataset::TensorDataset;

use crate::ProcessGroup;
use crate::parallel::exchange;

fn from_torch(error: impl Into<isotrain_torch::Error>) -> Error {
    Error::other(error.into())
}

/// What all ranks replaced or left out in the step that `batches` last yielded.
pub(crate) fn gather_unreadable<B: Send + 'static>(
    group: &ProcessGroup,
    batches: &Batches<B>,
) -> crate::Result<Vec<Unreadable>> {
    match batches.options().on_error {
        OnError::Stop => Ok(Vec::new()),
        _ => Ok(exchange(group, &batches.unreadable().to_vec())?.concat()),
    }
}
