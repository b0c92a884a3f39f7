//! Named tensors as safetensors, for files and for messages between ranks.

use std::io::Write;
use std::path::Path;

use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::tensor::{ElementType, HostTensor, Named, TensorBytes};
use crate::{Error, Result, files};

const TYPES: [(ElementType, Dtype); 10] = [
    (ElementType::Bool, Dtype::BOOL),
    (ElementType::U8, Dtype::U8),
    (ElementType::I8, Dtype::I8),
    (ElementType::I16, Dtype::I16),
    (ElementType::I32, Dtype::I32),
    (ElementType::I64, Dtype::I64),
    (ElementType::BF16, Dtype::BF16),
    (ElementType::F16, Dtype::F16),
    (ElementType::F32, Dtype::F32),
    (ElementType::F64, Dtype::F64),
];

/// The error for a tensor of a type that safetensors files do not hold.
pub fn unsupported_type(name: &str, type_name: &str) -> Error {
    Error::invalid(format!("safetensors cannot hold `{name}`, of type {type_name}"))
}

/// Streams one tensor at a time, where the library would want all of them in memory again.
pub(crate) fn write(
    out: &mut dyn Write,
    tensors: &Named<impl TensorBytes>,
    metadata: &[(&str, String)],
) -> Result<()> {
    let mut ordered = Vec::new();
    for (name, tensor) in tensors {
        let element_type = tensor.element_type().map_err(|other| unsupported_type(name, &other))?;
        ordered.push((name, tensor, element_type));
    }
    // The widest types come first, which keeps every tensor aligned.
    ordered.sort_by_key(|(_, _, element_type)| std::cmp::Reverse(element_type.size()));
    let mut header = json!({"__metadata__": {"format": "pt"}});
    metadata.iter().for_each(|(key, text)| header["__metadata__"][key] = json!(text));
    let mut start = 0;
    for (name, tensor, element_type) in &ordered {
        let dtype = TYPES.iter().find(|(known, _)| known == element_type).map(|(_, dtype)| dtype);
        let shape = tensor.shape();
        let end = start + shape.iter().product::<i64>() as usize * element_type.size();
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]});
        start = end;
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    ordered.iter().try_for_each(|(_, tensor, _)| Ok(out.write_all(&tensor.bytes()?)?))
}

/// Writes a file that is whole or absent. Equal tensors give equal bytes.
pub fn save(
    path: &Path,
    tensors: &Named<impl TensorBytes>,
    metadata: &[(&str, String)],
) -> Result<()> {
    files::replace(path, |file| write(file, tensors, metadata))
}

/// The bytes of a file with these tensors.
pub fn encode(tensors: &Named<impl TensorBytes>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    write(&mut bytes, tensors, &[]).map(|()| bytes)
}

/// Gives each tensor's type, shape and bytes to `make`, which copies them into a tensor.
pub fn decode_with<T>(
    bytes: &[u8],
    make: impl Fn(ElementType, &[i64], &[u8]) -> Result<T>,
) -> Result<Named<T>> {
    let file = SafeTensors::deserialize(bytes).map_err(|error| {
        Error::invalid(format!("this is not a whole safetensors file ({error})"))
    })?;
    let decode = |(name, view): (&str, safetensors::tensor::TensorView)| {
        let Some((element_type, _)) = TYPES.iter().find(|(_, known)| *known == view.dtype()) else {
            return Err(Error::invalid(format!(
                "`{name}` is of type {:?}, which isotrain does not read",
                view.dtype()
            )));
        };
        let shape: Vec<_> = view.shape().iter().map(|&size| size as i64).collect();
        Ok((name.to_owned(), make(*element_type, &shape, view.data())?))
    };
    file.iter().map(decode).collect()
}

/// The tensors of a file's bytes.
pub fn decode(bytes: &[u8]) -> Result<Named<HostTensor>> {
    decode_with(bytes, HostTensor::new)
}
