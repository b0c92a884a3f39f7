//! Labelled images, from files to batches.
//!
//! A [`Source`] gives each image as it is stored, with its [`Target`]; [`Splits::open`] makes
//! sources from the usual [`Format`]s. An [`ImageDataset`] decodes an image, or finds it in a
//! [`Cache`], and passes the [`Sample`] through [`transforms`]. It joins samples into an
//! [`ImageBatch`], which is normalised as it is written into a tensor.

mod batch;
mod boxes;
mod cache;
mod check;
mod dataset;
mod decode;
mod formats;
mod image;
mod mix;
mod normalize;
mod sample;
mod source;
pub mod transforms;

pub use batch::ImageBatch;
pub use boxes::{Affine, BoundingBox};
pub use cache::Cache;
pub use check::{CheckReport, ClassCount, Duplicate, check};
pub use dataset::ImageDataset;
pub use decode::{DecodeOptions, decode, read_image};
pub use formats::{Format, LabelKind, Origin, SourceOptions, Split, Splits, find_images};
pub use image::{Filter, Image, MAX_PIXELS, Window};
pub use mix::Mix;
pub use normalize::Normalize;
pub use sample::{Sample, Target};
pub use source::{Source, Stored};
