//! tch's tensors on their way to and from the core, which knows only bytes.

use std::borrow::Cow;

use isotrain_core::tensor::{ElementType, Named, TensorBytes};
use isotrain_core::tensor_file;
use isotrain_torch::TensorExt;
use tch::{Kind, Tensor};

use crate::error::into_core;
use crate::{NamedTensors, Result};

const TYPES: [(Kind, ElementType); 10] = [
    (Kind::Bool, ElementType::Bool),
    (Kind::Uint8, ElementType::U8),
    (Kind::Int8, ElementType::I8),
    (Kind::Int16, ElementType::I16),
    (Kind::Int, ElementType::I32),
    (Kind::Int64, ElementType::I64),
    (Kind::BFloat16, ElementType::BF16),
    (Kind::Half, ElementType::F16),
    (Kind::Float, ElementType::F32),
    (Kind::Double, ElementType::F64),
];

/// A tensor that the core can write.
pub(crate) struct Writable(pub Tensor);

impl TensorBytes for Writable {
    fn element_type(&self) -> std::result::Result<ElementType, String> {
        let kind = self.0.f_kind().map_err(|error| error.to_string())?;
        let known = TYPES.iter().find(|(known, _)| *known == kind);
        known.map(|(_, element_type)| *element_type).ok_or(format!("{kind:?}"))
    }

    fn shape(&self) -> Vec<i64> {
        self.0.size()
    }

    fn bytes(&self) -> isotrain_core::Result<Cow<'_, [u8]>> {
        self.0.to_bytes().map(Cow::Owned).map_err(into_core)
    }
}

pub(crate) fn writable(tensors: &NamedTensors) -> Named<Writable> {
    tensors.iter().map(|(name, tensor)| (name.clone(), Writable(tensor.shallow_clone()))).collect()
}

pub(crate) fn shapes(tensors: &NamedTensors) -> Named<Vec<i64>> {
    tensors.iter().map(|(name, tensor)| (name.clone(), tensor.size())).collect()
}

/// A tensor with a copy of `bytes`.
pub(crate) fn make_tensor(
    element_type: ElementType,
    shape: &[i64],
    bytes: &[u8],
) -> isotrain_core::Result<Tensor> {
    let Some((kind, _)) = TYPES.iter().find(|(_, known)| *known == element_type) else {
        let name = element_type.name();
        let problem = format!("a tensor is of type {name}, which only the Python package reads");
        return Err(isotrain_core::Error::invalid(problem));
    };
    Tensor::f_from_data_size(bytes, shape, *kind).map_err(into_core)
}

pub(crate) fn encode_tensors(tensors: &NamedTensors) -> Result<Vec<u8>> {
    Ok(tensor_file::encode(&writable(tensors))?)
}

pub(crate) fn decode_tensors(bytes: &[u8]) -> Result<NamedTensors> {
    Ok(tensor_file::decode_with(bytes, make_tensor)?)
}
