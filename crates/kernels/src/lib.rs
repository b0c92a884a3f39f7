//! CPU kernels in safe Rust, on slices and one thread, where libtorch's are slow.
//!
//! A [`Convolution`] is one of three algorithms: `winograd` for 3 × 3 filters, `depthwise`, and for
//! the rest `unfolded`, which is a matrix `product`. Beside it are `batch_norm`, `pooling`, `dropout`,
//! `gelu` and the `softmax` of a cross-entropy. Each value goes through the same operations at any
//! vector width.
//!
//! This crate serves `isotrain::kernels` and Python's `fast_kernels`, and has no stable interface
//! of its own.

mod batch_norm;
mod convolution;
mod depthwise;
mod dropout;
mod exponential;
mod gelu;
mod pooling;
mod product;
mod rows;
mod softmax;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
mod unfolded;
mod winograd;

pub use batch_norm::{Activation, BatchNorm, Statistics};
pub use convolution::{Axis, ConvShape, Convolution, Pass};
pub use gelu::Gelu;
pub use pooling::Maxima;
pub use product::Factor;
use pulp::Arch;

/// The widest vectors of a processor that can run the kernels.
#[derive(Debug, Clone, Copy)]
pub struct Kernels(Arch);

impl Kernels {
    /// `None` unless the processor has AVX2 or NEON.
    pub fn new() -> Option<Self> {
        Some(Arch::new()).filter(|arch| !matches!(arch, Arch::Scalar)).map(Self)
    }

    /// Compiles `work` for the vectors. It must be `#[inline(always)]`, as must the loops that it calls.
    ///
    /// The bound makes a closure `FnOnce`. Any other is called through a shim, which is not inlined.
    #[inline(always)]
    fn vectorised<T>(self, work: impl FnOnce() -> T) -> T {
        self.0.dispatch(work)
    }
}
