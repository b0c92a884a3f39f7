//! [`Nested`] for tensors, plain values and the standard containers.

use std::collections::{BTreeMap, HashMap};

use indexmap::IndexMap;
use tch::Tensor;

use super::{Each, Nested, Visitor};
use crate::Result;

/// A list with one item for each sample, such as each image's boxes or its file name.
///
/// Cutting a batch splits the list, and leaves the tensors in its items whole.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PerSample<T>(pub Vec<T>);

impl<T: Nested> Nested for PerSample<T> {
    fn rebuild(&self, visitor: &mut dyn Visitor) -> Result<Self> {
        let kept = &self.0[visitor.keep(self.0.len())?];
        let mut inside = Each(|tensor: &Tensor| visitor.sample_tensor(tensor));
        kept.iter().map(|item| item.rebuild(&mut inside)).collect::<Result<_>>().map(Self)
    }
}

/// A [`PerSample`] list whose tensors are never moved or converted, such as each image's metadata.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct OnHost<T>(pub Vec<T>);

impl<T: Nested> Nested for OnHost<T> {
    fn rebuild(&self, visitor: &mut dyn Visitor) -> Result<Self> {
        let kept = &self.0[visitor.keep(self.0.len())?];
        let mut as_it_is = Each(|tensor: &Tensor| Ok(tensor.shallow_clone()));
        kept.iter().map(|item| item.rebuild(&mut as_it_is)).collect::<Result<_>>().map(Self)
    }
}

impl Nested for Tensor {
    fn rebuild(&self, visitor: &mut dyn Visitor) -> Result<Self> {
        visitor.batch_tensor(self)
    }
}

impl<T: Nested> Nested for Vec<T> {
    fn rebuild(&self, visitor: &mut dyn Visitor) -> Result<Self> {
        self.iter().map(|item| item.rebuild(visitor)).collect()
    }
}

impl<T: Nested> Nested for Option<T> {
    fn rebuild(&self, visitor: &mut dyn Visitor) -> Result<Self> {
        self.as_ref().map(|item| item.rebuild(visitor)).transpose()
    }
}

macro_rules! repeated {
    ($($ty:ty),*) => {$(
        impl Nested for $ty {
            fn rebuild(&self, _: &mut dyn Visitor) -> Result<Self> {
                Ok(Clone::clone(self))
            }
        }
    )*};
}

repeated!(bool, u8, i32, u32, i64, u64, usize, f32, f64, String, &'static str, std::path::PathBuf);

macro_rules! maps {
    ($($map:ident),*) => {$(
        impl<T: Nested> Nested for $map<String, T> {
            fn rebuild(&self, visitor: &mut dyn Visitor) -> Result<Self> {
                self.iter().map(|(key, item)| Ok((key.clone(), item.rebuild(visitor)?))).collect()
            }
        }
    )*};
}

maps!(BTreeMap, IndexMap);

impl<T: Nested> Nested for HashMap<String, T> {
    fn rebuild(&self, visitor: &mut dyn Visitor) -> Result<Self> {
        // In an order that every process finds, since a batch's digest depends on it.
        let sorted = BTreeMap::from_iter(self).into_iter();
        sorted.map(|(key, item)| Ok((key.clone(), item.rebuild(visitor)?))).collect()
    }
}

macro_rules! tuples {
    ($(($($ty:ident $index:tt),*))*) => {$(
        impl<$($ty: Nested),*> Nested for ($($ty,)*) {
            fn rebuild(&self, visitor: &mut dyn Visitor) -> Result<Self> {
                Ok(($(self.$index.rebuild(visitor)?,)*))
            }
        }
    )*};
}

tuples!((A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4));
