//! The data crate, through its public API.

mod batches;
mod cache;
mod coco;
mod common;
mod decoding;
mod folders;
mod lists;
mod loader;
mod mutations;
mod packed;
mod samplers;
mod transforms;
