//! From files to batches. This crate does not use libtorch.
//!
//! A [`Dataset`] reads numbered samples and joins them into a batch of any type. A [`Loader`]
//! decides which samples each shard gets at each step, and loads them ahead on threads. Both the
//! order and each sample's [`Rng`] follow from the seed and the position alone, never from the rank
//! or the thread.
//!
//! [`images`] has the built-in data set, with its file formats and transforms.

mod cache_folder;
mod dataset;
mod error;
mod fetch;
pub mod images;
mod loader;
mod options;
mod parallel;
mod permutation;
mod prefetch;
mod regular_file;
mod rng;
mod sampler;
mod text;

pub use cache_folder::{CACHE_FOLDER_VARIABLE, CacheLock, cache_folder};
pub use dataset::{Dataset, Mapped, SampleKey};
pub use error::{Error, Result};
pub use fetch::Unreadable;
pub use loader::{Batches, Loader, ShardBatch};
pub use options::{LoaderOptions, OnError};
pub use rng::Rng;
pub use sampler::Order;
pub use text::decode_text;
