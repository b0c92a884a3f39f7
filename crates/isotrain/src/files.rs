//! Files that are either whole or absent, whenever the process is killed.

use std::path::Path;

use isotrain_core::tensor::check_same_shapes;
use isotrain_core::{files, tensor_file};

use crate::tensor_bytes::{decode_tensors, shapes, writable};
use crate::{Error, NamedTensors, Result};

/// Writes `bytes` beside `path`, syncs them to the disk, and only then gives them that name.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    Ok(files::write_atomically(path, bytes)?)
}

/// Writes tensors as safetensors, which `VarStore::load` reads. Equal tensors give equal bytes.
pub fn save_tensors(path: &Path, tensors: &NamedTensors) -> Result<()> {
    Ok(tensor_file::save(path, &writable(tensors), &[])?)
}

/// Reads a safetensors file.
pub fn load_tensors(path: &Path) -> Result<NamedTensors> {
    decode_tensors(&fs_err::read(path)?)
        .map_err(|error| Error::invalid(format!("{}: {error}", path.display())))
}

/// Copies `source` into `variables`. Unless both have the same names and shapes, nothing changes.
pub fn copy_tensors(variables: &NamedTensors, source: &NamedTensors) -> Result<()> {
    check_same_shapes(&shapes(variables), &shapes(source))?;
    variables
        .iter()
        .try_for_each(|(name, variable)| Ok(variable.f_detach()?.f_copy_(&source[name])?))
}

/// Reads a JSON file.
#[doc(hidden)]
pub fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    Ok(files::read_json(path)?)
}
