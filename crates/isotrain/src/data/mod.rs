//! Data sets and the loader, and their way into tensors.

mod collate;
mod image_tensors;
mod tensor_dataset;

pub use collate::{Field, Fields, collate};
pub use image_tensors::{
    ImageInfo, ImageTensors, class_tensors, class_tensors_on, staged_class_tensors, upload_images,
};
pub use isotrain_data::*;
pub use tensor_dataset::TensorDataset;

fn from_torch(error: impl Into<isotrain_torch::Error>) -> Error {
    Error::other(error.into())
}
