//! The collectives and the kernels, on libtorch's tensors.

mod collectives;
mod kernels;
