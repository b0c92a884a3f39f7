//! Named tensors as safetensors, for files and for messages between ranks.

use std::io::{self, Read, Write};
use std::path::Path;

use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::tensor::{ElementType, HostTensor, Named, TensorBytes};
use crate::{Error, Result, files};

const TYPES: [(ElementType, Dtype); 16] = [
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
    (ElementType::U16, Dtype::U16),
    (ElementType::U32, Dtype::U32),
    (ElementType::U64, Dtype::U64),
    (ElementType::F8E4M3, Dtype::F8_E4M3),
    (ElementType::F8E5M2, Dtype::F8_E5M2),
    (ElementType::C64, Dtype::C64),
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

/// Takes only the bytes that a file has next.
struct Comparing(std::fs::File);

impl Write for Comparing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut present = [0; 1 << 16];
        let most = bytes.len().min(present.len());
        let count = self.0.read(&mut present[..most])?;
        Ok(if present[..count] == bytes[..count] { count } else { 0 })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// True if the file has the very bytes that [`save`] would write for these tensors.
pub(crate) fn is_saved(path: &Path, tensors: &Named<impl TensorBytes>) -> bool {
    std::fs::File::open(path).map(Comparing).is_ok_and(|mut file| {
        write(&mut file, tensors, &[]).is_ok() && file.0.read(&mut [0]).is_ok_and(|left| left == 0)
    })
}

/// The bytes of a file with these tensors.
pub fn encode(tensors: &Named<impl TensorBytes>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    write(&mut bytes, tensors, &[]).map(|()| bytes)
}

pub(crate) fn element_type_of(name: &str, dtype: Dtype) -> Result<ElementType> {
    let known = TYPES.iter().find(|(_, known)| *known == dtype);
    known.map(|(element_type, _)| *element_type).ok_or_else(|| {
        Error::invalid(format!("`{name}` is of type {dtype:?}, which isotrain does not read"))
    })
}

/// Gives each tensor's type, shape and bytes to `make`, which copies them into a tensor.
pub fn decode_with<T>(
    bytes: &[u8],
    make: impl Fn(ElementType, &[i64], &[u8]) -> Result<T>,
) -> Result<Named<T>> {
    let file = SafeTensors::deserialize(bytes).map_err(|error| {
        Error::invalid(format!("this is not a whole safetensors file ({error})"))
    })?;
    file.iter().map(|(name, view)| Ok((name.to_owned(), make_from(name, &view, &make)?))).collect()
}

pub(crate) fn make_from<T>(
    name: &str,
    view: &safetensors::tensor::TensorView,
    make: impl Fn(ElementType, &[i64], &[u8]) -> Result<T>,
) -> Result<T> {
    let shape: Vec<_> = view.shape().iter().map(|&size| size as i64).collect();
    make(element_type_of(name, view.dtype())?, &shape, view.data())
}

/// The tensors of a file's bytes.
pub fn decode(bytes: &[u8]) -> Result<Named<HostTensor>> {
    decode_with(bytes, HostTensor::new)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_very_same_bytes_count_as_saved() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("weights.safetensors");
        let values: Vec<u8> = (0..200_000).map(|index| (index % 251) as u8).collect();
        let tensor = HostTensor::new(ElementType::U8, &[200_000], &values).unwrap();
        let tensors = Named::from([("weight".to_owned(), tensor)]);
        assert!(!is_saved(&path, &tensors));
        save(&path, &tensors, &[]).unwrap();
        assert!(is_saved(&path, &tensors));

        let whole = encode(&tensors).unwrap();
        let shorter = &whole[..whole.len() - 1];
        for other in [shorter.to_vec(), [shorter, &[255]].concat(), [&whole[..], &[0]].concat()] {
            std::fs::write(&path, other).unwrap();
            assert!(!is_saved(&path, &tensors));
        }
    }
}
