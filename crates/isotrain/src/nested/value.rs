use indexmap::IndexMap;
use tch::Tensor;

use super::{Nested, OnHost, PerSample, Visitor};
use crate::{Error, Result};

/// A nested value whose structure is known only at run time.
#[derive(Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Value {
    None,
    Tensor(Tensor),
    Int(i64),
    Float(f64),
    Text(String),
    Array(super::HostArray),
    List(Vec<Value>),
    Tuple(Vec<Value>),
    Map(IndexMap<String, Value>),
    PerSample(PerSample<Value>),
    OnHost(OnHost<Value>),
}

impl Value {
    /// The value of a number, or of a tensor with one element.
    pub fn number(&self) -> Result<f64> {
        match self {
            Self::Int(number) => Ok(*number as f64),
            Self::Float(number) => Ok(*number),
            Self::Tensor(tensor) => scalar(tensor),
            other => Err(Error::invalid(format!("expected one number, not {other:?}"))),
        }
    }
}

pub(crate) fn scalar(tensor: &Tensor) -> Result<f64> {
    check_scalar(tensor)?;
    Ok(tensor.f_double_value(&vec![0; tensor.dim()])?)
}

pub(crate) fn check_scalar(tensor: &Tensor) -> Result<()> {
    match tensor.defined().then(|| tensor.size()) {
        Some(shape) if shape.iter().all(|&size| size == 1) => Ok(()),
        Some(shape) => {
            Err(Error::invalid(format!("expected one number, not a tensor of shape {shape:?}")))
        }
        None => Err(Error::invalid("expected one number, not an undefined tensor")),
    }
}

impl Nested for Value {
    fn rebuild(&self, visitor: &mut dyn Visitor) -> Result<Self> {
        Ok(match self {
            Self::None => Self::None,
            Self::Array(array) => Self::Array(array.clone()),
            Self::Tensor(tensor) => Self::Tensor(tensor.rebuild(visitor)?),
            Self::Int(number) => Self::Int(*number),
            Self::Float(number) => Self::Float(*number),
            Self::Text(text) => Self::Text(text.clone()),
            Self::List(items) => Self::List(items.rebuild(visitor)?),
            Self::Tuple(items) => Self::Tuple(items.rebuild(visitor)?),
            Self::Map(items) => Self::Map(items.rebuild(visitor)?),
            Self::PerSample(items) => Self::PerSample(items.rebuild(visitor)?),
            Self::OnHost(items) => Self::OnHost(items.rebuild(visitor)?),
        })
    }
}

macro_rules! conversions {
    ($($ty:ty => $variant:ident),*) => {$(
        impl From<$ty> for Value {
            fn from(value: $ty) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

conversions!(Tensor => Tensor, i64 => Int, i32 => Int, f64 => Float, f32 => Float, String => Text, &str => Text);
