//! Named tensors as the bytes of a safetensors file, for files and for messages between ranks.

use std::io::Write;

use isotrain_torch::TensorExt;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;
use tch::{Kind, Tensor};

use crate::{Error, NamedTensors, Result};

const TYPES: [(Kind, Dtype); 10] = [
    (Kind::Bool, Dtype::BOOL),
    (Kind::Uint8, Dtype::U8),
    (Kind::Int8, Dtype::I8),
    (Kind::Int16, Dtype::I16),
    (Kind::Int, Dtype::I32),
    (Kind::Int64, Dtype::I64),
    (Kind::BFloat16, Dtype::BF16),
    (Kind::Half, Dtype::F16),
    (Kind::Float, Dtype::F32),
    (Kind::Double, Dtype::F64),
];

pub(crate) fn write_tensors(out: &mut dyn Write, tensors: &NamedTensors) -> Result<()> {
    write_tensors_with(out, tensors, &[])
}

/// Streams one tensor at a time, where the library would want all of them in memory again.
pub(crate) fn write_tensors_with(
    out: &mut dyn Write,
    tensors: &NamedTensors,
    metadata: &[(&str, String)],
) -> Result<()> {
    let mut ordered = tensors
        .iter()
        .map(|(name, tensor)| Ok((name, tensor, tensor.f_kind()?)))
        .collect::<Result<Vec<_>>>()?;
    // The widest types first, which keeps every tensor aligned.
    ordered.sort_by_key(|(_, _, kind)| std::cmp::Reverse(kind.elt_size_in_bytes()));
    let (mut header, mut start) = (json!({"__metadata__": {"format": "pt"}}), 0);
    metadata.iter().for_each(|(key, text)| header["__metadata__"][key] = json!(text));
    for (name, tensor, kind) in &ordered {
        let Some((_, dtype)) = TYPES.iter().find(|(known, _)| known == kind) else {
            return Err(Error::invalid(format!(
                "safetensors cannot hold `{name}`, of type {kind:?}"
            )));
        };
        let end = start + tensor.numel() * kind.elt_size_in_bytes();
        header[name] =
            json!({"dtype": dtype, "shape": tensor.size(), "data_offsets": [start, end]});
        start = end;
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    ordered.iter().try_for_each(|(_, tensor, _)| Ok(out.write_all(&tensor.to_bytes()?)?))
}

pub(crate) fn encode_tensors(tensors: &NamedTensors) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    write_tensors(&mut bytes, tensors).map(|()| bytes)
}

pub(crate) fn decode_tensors(bytes: &[u8]) -> Result<NamedTensors> {
    let file = SafeTensors::deserialize(bytes).map_err(|error| {
        Error::invalid(format!("this is not a whole safetensors file ({error})"))
    })?;
    let decode = |(name, view): (&str, safetensors::tensor::TensorView)| {
        let Some((kind, _)) = TYPES.iter().find(|(_, known)| *known == view.dtype()) else {
            return Err(Error::invalid(format!(
                "`{name}` is of type {:?}, which tch lacks",
                view.dtype()
            )));
        };
        let shape: Vec<_> = view.shape().iter().map(|&size| size as i64).collect();
        Ok((name.to_owned(), Tensor::f_from_data_size(view.data(), &shape, *kind)?))
    };
    file.iter().map(decode).collect()
}
