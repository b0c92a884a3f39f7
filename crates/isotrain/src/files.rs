//! Files that are either whole or absent, whenever the process is killed.

use std::io::{self, Write};
use std::path::Path;

use isotrain_torch::TensorExt;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tch::Kind;

use crate::{Error, NamedTensors, Result};

/// Writes `bytes` beside `path`, syncs them to the disk, and only then gives them that name.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut name = std::ffi::OsString::from(".");
    name.push(path.file_name().unwrap_or_default());
    name.push(format!(".{}.partial", std::process::id()));
    let partial = path.with_file_name(name);
    let write = || {
        let mut file = std::fs::File::create(&partial)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        std::fs::rename(&partial, path)?;
        // The new name is durable only once its folder is.
        std::fs::File::open(std::path::absolute(path)?.with_file_name("."))?.sync_all()
    };
    write().map_err(|error| {
        let _ = std::fs::remove_file(&partial);
        io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display())).into()
    })
}

/// Writes tensors as safetensors, which `VarStore::load` reads. Equal tensors give equal bytes.
pub fn save_tensors(path: &Path, tensors: &NamedTensors) -> Result<()> {
    let values =
        tensors.values().map(|tensor| Ok(tensor.to_bytes()?)).collect::<Result<Vec<_>>>()?;
    let mut views = Vec::new();
    for ((name, tensor), bytes) in tensors.iter().zip(&values) {
        let kind = tensor.f_kind()?;
        let dtype = dtype(kind).ok_or_else(|| {
            Error::invalid(format!("safetensors cannot hold `{name}`, of type {kind:?}"))
        })?;
        let shape = tensor.size().iter().map(|&size| size as usize).collect();
        views.push((name, TensorView::new(dtype, shape, bytes).map_err(Error::other)?));
    }
    // One entry only: the library writes several in a random order.
    let metadata = [("format".to_owned(), "pt".to_owned())].into();
    write_atomically(path, &safetensors::serialize(views, Some(metadata)).map_err(Error::other)?)
}

fn dtype(kind: Kind) -> Option<Dtype> {
    Some(match kind {
        Kind::Bool => Dtype::BOOL,
        Kind::Uint8 => Dtype::U8,
        Kind::Int8 => Dtype::I8,
        Kind::Int16 => Dtype::I16,
        Kind::Int => Dtype::I32,
        Kind::Int64 => Dtype::I64,
        Kind::BFloat16 => Dtype::BF16,
        Kind::Half => Dtype::F16,
        Kind::Float => Dtype::F32,
        Kind::Double => Dtype::F64,
        _ => return None,
    })
}
