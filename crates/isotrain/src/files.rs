//! Files that are either whole or absent, whenever the process is killed.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use isotrain_torch::TensorExt;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;
use tch::{Kind, Tensor};

use crate::{Error, NamedTensors, Result};

/// Writes `bytes` beside `path`, syncs them to the disk, and only then gives them that name.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    replace(path, |file| Ok(file.write_all(bytes)?))
}

/// Writes tensors as safetensors, which `VarStore::load` reads. Equal tensors give equal bytes.
pub fn save_tensors(path: &Path, tensors: &NamedTensors) -> Result<()> {
    save_tensors_with(path, tensors, &[])
}

pub(crate) fn save_tensors_with(
    path: &Path,
    tensors: &NamedTensors,
    metadata: &[(&str, String)],
) -> Result<()> {
    replace(path, |file| write_tensors_with(file, tensors, metadata))
}

/// Reads a safetensors file.
pub fn load_tensors(path: &Path) -> Result<NamedTensors> {
    decode_tensors(&fs_err::read(path)?)
        .map_err(|error| Error::invalid(format!("{}: {error}", path.display())))
}

/// Copies `source` into `variables`. Unless both have the same names and shapes, nothing changes.
pub fn copy_tensors(variables: &NamedTensors, source: &NamedTensors) -> Result<()> {
    let shape = |tensors: &NamedTensors, name: &String| tensors.get(name).map(Tensor::size);
    if let Some(name) = variables
        .keys()
        .chain(source.keys())
        .find(|name| shape(variables, name) != shape(source, name))
    {
        let [model, saved] = [variables, source].map(|all| {
            shape(all, name).map_or("missing".into(), |shape| format!("of shape {shape:?}"))
        });
        return Err(Error::invalid(format!(
            "`{name}` is {model} in the model, but {saved} in the saved weights"
        )));
    }
    variables
        .iter()
        .try_for_each(|(name, variable)| Ok(variable.f_detach()?.f_copy_(&source[name])?))
}

/// Reads a JSON file.
pub fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_slice(&fs_err::read(path)?)
        .map_err(|error| Error::invalid(format!("{}: {error}", path.display())))
}

pub(crate) fn to_json(value: &impl serde::Serialize) -> Result<Vec<u8>> {
    Ok((serde_json::to_string_pretty(value).map_err(Error::other)? + "\n").into_bytes())
}

fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    // A fixed name, so that what a killed process left is used up by the next.
    let partial = path.with_file_name(OsString::from_iter([
        ".".as_ref(),
        path.file_name().unwrap_or_default(),
        ".partial".as_ref(),
    ]));
    let outcome = write_synced(&partial, write).and_then(|()| Ok(rename_durably(&partial, path)?));
    outcome.map_err(|error| {
        let _ = std::fs::remove_file(&partial);
        io::Error::other(format!("cannot write {}: {error}", path.display())).into()
    })
}

pub(crate) fn write_synced(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    write(&mut file)?;
    file.flush()?;
    Ok(file.get_ref().sync_all()?)
}

/// A new name is durable only once its folder is.
pub(crate) fn rename_durably(from: &Path, to: &Path) -> io::Result<()> {
    std::fs::rename(from, to)?;
    File::open(std::path::absolute(to)?.with_file_name("."))?.sync_all()
}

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
fn write_tensors_with(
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
