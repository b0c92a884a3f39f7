//! From files to batches. This crate does not use libtorch.
//!
//! A [`Dataset`] turns sample numbers into a batch of any type. A [`Loader`] decides which samples
//! each shard gets at each step, and loads them ahead on threads. Both the order and each sample's
//! [`Rng`] follow from the seed and the position alone, never from the rank or the thread.
//!
//! [`images`] has the built-in data set: IDX files and class folders, with transforms.

mod dataset;
mod error;
pub mod images;
mod loader;
mod prefetch;
mod rng;

pub use dataset::{Dataset, Mapped, SampleKey};
pub use error::{Error, Result};
pub use loader::{Batches, Loader, LoaderOptions, ShardBatch};
pub use rng::Rng;
