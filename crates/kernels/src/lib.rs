//! CPU kernels in safe Rust, on slices and one thread, where libtorch's are slow.
//!
//! [`Conv3x3`] is a 3 × 3 convolution and its two gradients by Winograd's algorithm. It cuts the
//! maps into tiles. A tile and a filter are each taken to a few points, where the convolution is a
//! product, so that the sum over channels is one matrix product for each point. That needs as
//! little as a quarter of the multiplications, and reads the filters where they lie, which oneDNN
//! must first reorder.
//!
//! `convolution` runs the passes, `tiles` takes maps and filters through the matrices of
//! `transforms`, and `planes` multiplies the results. Each value goes through the same operations at
//! any vector width.
//!
//! [`Maxima`] is max pooling. This crate serves `isotrain::kernels`, and has no stable interface of
//! its own.

mod convolution;
mod planes;
mod pooling;
mod tiles;
mod transforms;

pub use convolution::Conv3x3;
pub use pooling::Maxima;
