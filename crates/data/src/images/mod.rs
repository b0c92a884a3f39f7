//! Labelled images: a [`Source`] reads them, [`Transform`]s reshape them, and an [`ImageDataset`]
//! normalises and stacks them.

mod batch;
mod decode;
mod folder;
mod idx;
mod image;
mod source;
mod transforms;

pub use batch::{ImageBatch, ImageDataset, Normalize};
pub use decode::{decode, read_image};
pub use folder::find_images;
pub use image::{Image, MAX_PIXELS};
pub use source::{Source, Splits};
pub use transforms::{CenterCrop, Flip, RandomResizedCrop, Resize, Transform};
