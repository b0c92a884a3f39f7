//! The data crate, through its public API.

mod batches;
mod box_files;
mod cache;
mod coco;
mod common;
mod decoding;
mod folders;
mod lists;
mod loader;
mod misreads;
mod mutations;
mod packed;
mod samplers;
mod transforms;
