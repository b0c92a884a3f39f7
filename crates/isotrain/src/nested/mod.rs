//! Batches of any structure: how they are cut into shards, moved, converted and reduced.
//!
//! Tuples, `Vec`s, maps and `Option`s of tensors are [`Nested`], and so is the dynamic [`Value`].
//! Implement the trait to use a struct of your own as a batch.

mod containers;
mod convert;
mod reduce;
mod value;

use std::ops::Range;

use isotrain_comm::even_cut;
use isotrain_torch::TensorExt;
use tch::Tensor;
use xxhash_rust::xxh3::xxh3_64;

pub use containers::{OnHost, PerSample};
pub use convert::{HostArray, to_cpu};
pub use value::Value;
pub(crate) use value::{check_scalar, scalar};

use crate::{Device, Error, Result};

/// A structure with tensors at any depth.
///
/// ```
/// use isotrain::nested::{Nested, PerSample, Visitor};
/// use isotrain::tch::Tensor;
///
/// struct Scene {
///     images: Tensor,
///     boxes: PerSample<Tensor>,
/// }
///
/// impl Nested for Scene {
///     fn rebuild(&self, visitor: &mut dyn Visitor) -> isotrain::Result<Self> {
///         Ok(Self { images: self.images.rebuild(visitor)?, boxes: self.boxes.rebuild(visitor)? })
///     }
/// }
/// ```
pub trait Nested: Sized {
    /// Makes a value of the same structure by rebuilding each part with `visitor`.
    fn rebuild(&self, visitor: &mut dyn Visitor) -> Result<Self>;
}

mod sealed {
    pub trait Sealed {}
}

/// Decides what becomes of the parts of a [`Nested`] value. Other crates cannot implement it.
pub trait Visitor: sealed::Sealed {
    /// What replaces a tensor that holds the whole batch.
    fn batch_tensor(&mut self, tensor: &Tensor) -> Result<Tensor>;

    /// What replaces a tensor that belongs to one sample.
    fn sample_tensor(&mut self, tensor: &Tensor) -> Result<Tensor>;

    /// Which items to keep of a list that has one for each of `samples` samples.
    fn keep(&mut self, samples: usize) -> Result<Range<usize>>;
}

/// Applies a function to every tensor.
struct Each<F>(F);

impl<F> sealed::Sealed for Each<F> {}

impl<F: FnMut(&Tensor) -> Result<Tensor>> Visitor for Each<F> {
    fn batch_tensor(&mut self, tensor: &Tensor) -> Result<Tensor> {
        self.0(tensor)
    }

    fn sample_tensor(&mut self, tensor: &Tensor) -> Result<Tensor> {
        self.0(tensor)
    }

    fn keep(&mut self, samples: usize) -> Result<Range<usize>> {
        Ok(0..samples)
    }
}

/// Keeps one of `parts` runs of samples, and checks that everything has the same number of them.
struct Cut {
    dim: usize,
    parts: usize,
    part: usize,
    samples: Option<usize>,
}

impl sealed::Sealed for Cut {}

impl Visitor for Cut {
    fn batch_tensor(&mut self, tensor: &Tensor) -> Result<Tensor> {
        if !tensor.defined() || tensor.dim() == 0 {
            return Ok(tensor.shallow_clone());
        }
        let (shape, dim) = (tensor.size(), self.dim);
        let missing =
            || Error::invalid(format!("a tensor of shape {shape:?} has no dimension {dim} to cut"));
        let kept = self.keep(*shape.get(dim).ok_or_else(missing)? as usize)?;
        Ok(tensor.f_narrow(dim as i64, kept.start as i64, kept.len() as i64)?)
    }

    fn sample_tensor(&mut self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.shallow_clone())
    }

    fn keep(&mut self, samples: usize) -> Result<Range<usize>> {
        match *self.samples.get_or_insert(samples) {
            first if first == samples => Ok(even_cut(samples, self.parts, self.part)),
            first => Err(Error::invalid(format!(
                "one part of the batch has {first} samples, and another has {samples}"
            ))),
        }
    }
}

/// Rebuilds `value` with every tensor replaced by `convert`'s result.
pub fn map_tensors<T: Nested>(
    value: &T,
    convert: impl FnMut(&Tensor) -> Result<Tensor>,
) -> Result<T> {
    value.rebuild(&mut Each(convert))
}

/// Moves every tensor to `device`. Tensors that are there already are shared, not copied.
///
/// The host does not wait for a copy from the CPU: see [`Device::place`].
pub fn to_device<T: Nested>(value: &T, device: impl Into<Device>) -> Result<T> {
    let device = device.into();
    map_tensors(value, |tensor| Ok(device.place(tensor)?))
}

/// Cuts a batch into `parts` along `dim`, without copying. The first parts take any remainder.
///
/// Tensors and [`PerSample`] lists are split, and containers are walked. Anything else, such as a
/// number or a tensor of no dimensions, is repeated.
pub fn scatter<T: Nested>(batch: &T, parts: usize, dim: usize) -> Result<Vec<T>> {
    (0..parts).map(|part| cut(batch, parts, part, dim)).collect()
}

pub(crate) fn cut<T: Nested>(batch: &T, parts: usize, part: usize, dim: usize) -> Result<T> {
    batch.rebuild(&mut Cut { dim, parts, part, samples: None })
}

/// The number of samples in a batch whose tensors hold them along `dim`.
pub fn count_samples<T: Nested>(batch: &T, dim: usize) -> Result<usize> {
    let mut whole = Cut { dim, parts: 1, part: 0, samples: None };
    batch.rebuild(&mut whole)?;
    whole.samples.ok_or_else(|| Error::invalid("the batch has no tensor or per-sample list to cut"))
}

/// A hash of the values of all dense tensors.
pub(crate) fn checksum<T: Nested>(value: &T) -> Result<u64> {
    let mut total = 0_u64;
    map_tensors(value, |tensor| {
        if tensor.defined() && !tensor.is_sparse() {
            // A sum, since a user's own container may give its tensors in any order.
            total = total.wrapping_add(xxh3_64(&tensor.to_bytes()?));
        }
        Ok(tensor.shallow_clone())
    })?;
    Ok(total)
}
