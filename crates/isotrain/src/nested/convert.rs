//! Turns the tensors of a [`Value`] into things that need no libtorch.

use ndarray::ArrayD;
use tch::{Device, Kind, Tensor};

use super::{Nested, PerSample, Value, to_device};
use crate::Result;

/// A tensor's values in host memory. Narrower types are widened without loss.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum HostArray {
    F32(ArrayD<f32>),
    F64(ArrayD<f64>),
    I64(ArrayD<i64>),
    U8(ArrayD<u8>),
    Bool(ArrayD<bool>),
}

/// Moves every tensor to the CPU.
pub fn to_cpu<T: Nested>(value: &T) -> Result<T> {
    to_device(value, Device::Cpu)
}

impl Value {
    /// Replaces every tensor of one element with a number.
    pub fn to_scalars(&self) -> Result<Self> {
        self.map_leaves("", &mut |_, leaf| match leaf {
            Self::Tensor(tensor) if tensor.defined() && tensor.numel() == 1 => {
                Ok(Some(match tensor.f_is_floating_point()? {
                    true => Self::Float(leaf.number()?),
                    false => Self::Int(tensor.f_int64_value(&vec![0; tensor.dim()])?),
                }))
            }
            _ => Ok(None),
        })
    }

    /// Replaces every tensor with a copy as an `ndarray` array.
    pub fn to_arrays(&self) -> Result<Self> {
        self.map_leaves("", &mut |_, leaf| match leaf {
            Self::Tensor(tensor) if tensor.defined() => Ok(Some(Self::Array(host_array(tensor)?))),
            _ => Ok(None),
        })
    }

    /// Rebuilds the value. `replace` gets each leaf and its path, such as `["losses"][0]`.
    pub(super) fn map_leaves(
        &self,
        path: &str,
        replace: &mut dyn FnMut(&str, &Self) -> Result<Option<Self>>,
    ) -> Result<Self> {
        let mut list = |items: &[Self]| -> Result<Vec<Self>> {
            items
                .iter()
                .enumerate()
                .map(|(index, item)| item.map_leaves(&format!("{path}[{index}]"), replace))
                .collect()
        };
        Ok(match self {
            Self::List(items) => Self::List(list(items)?),
            Self::Tuple(items) => Self::Tuple(list(items)?),
            Self::PerSample(items) => Self::PerSample(PerSample(list(&items.0)?)),
            Self::Map(entries) => {
                // Quoted, so that no key can pass for a path.
                let entry = |(key, item): (&String, &Self)| {
                    Ok((key.clone(), item.map_leaves(&format!("{path}[{key:?}]"), replace)?))
                };
                Self::Map(entries.iter().map(entry).collect::<Result<_>>()?)
            }
            leaf => match replace(path, leaf)? {
                Some(replacement) => replacement,
                None => super::map_tensors(leaf, |tensor| Ok(tensor.shallow_clone()))?,
            },
        })
    }
}

fn host_array(tensor: &Tensor) -> Result<HostArray> {
    let as_kind = |kind| tensor.f_detach()?.f_to_device(Device::Cpu)?.f_to_kind(kind);
    Ok(match tensor.f_kind()? {
        Kind::Float | Kind::Half | Kind::BFloat16 => {
            HostArray::F32((&as_kind(Kind::Float)?).try_into()?)
        }
        Kind::Double => HostArray::F64((&as_kind(Kind::Double)?).try_into()?),
        Kind::Int64 | Kind::Int | Kind::Int16 | Kind::Int8 => {
            HostArray::I64((&as_kind(Kind::Int64)?).try_into()?)
        }
        Kind::Uint8 => HostArray::U8((&as_kind(Kind::Uint8)?).try_into()?),
        Kind::Bool => HostArray::Bool((&as_kind(Kind::Bool)?).try_into()?),
        other => {
            return Err(crate::Error::invalid(format!("a {other:?} tensor has no host array")));
        }
    })
}
