//! Files that are either whole or absent, whenever the process is killed.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use tch::Tensor;

use crate::tensor_bytes::{decode_tensors, write_tensors_with};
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
#[doc(hidden)]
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
