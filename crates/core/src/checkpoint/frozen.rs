//! Weights that do not change. They are written once for a run, beside its checkpoints.

use std::borrow::Cow;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use safetensors::tensor::{Metadata, TensorInfo};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::format::is_plain;
use crate::file_names::CHECKPOINTS_FOLDER;
use crate::tensor::{ElementType, Named, TensorBytes};
use crate::{Error, Result, tensor_file};

/// The limit of the safetensors library.
const LONGEST_HEADER: u64 = 100_000_000;

/// Where a frozen tensor is stored.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frozen {
    /// A file in the folder that holds the checkpoint.
    pub file: String,
    /// The XXH3 hash of the tensor's bytes, in hexadecimal.
    pub xxh3: String,
}

pub(super) fn is_frozen_file(name: &str) -> bool {
    let hash = name.strip_prefix("frozen-").and_then(|rest| rest.strip_suffix(".safetensors"));
    hash.is_some_and(is_plain)
}

fn hash(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}

/// Writes tensors to a file that is named by its contents. No checkpoint may be in the writing.
pub fn store_frozen(work_dir: &Path, tensors: &Named<impl TensorBytes>) -> Result<Named<Frozen>> {
    let hashes = (tensors.iter().map(|(name, tensor)| Ok((name.clone(), hash(&tensor.bytes()?)))))
        .collect::<Result<Named<String>>>()?;
    let file = format!("frozen-{}.safetensors", hash(format!("{hashes:?}").as_bytes()));
    let folder = work_dir.join(CHECKPOINTS_FOLDER);
    crate::ownership::check(&folder)?;
    fs_err::create_dir_all(&folder)?;
    tensor_file::save(&folder.join(&file), tensors, &[])?;
    Ok(hashes.into_iter().map(|(name, xxh3)| (name, Frozen { file: file.clone(), xxh3 })).collect())
}

/// A frozen tensor on the disk. Its bytes are read when they are asked for, and checked.
pub struct StoredTensor {
    path: PathBuf,
    name: String,
    xxh3: String,
    info: TensorInfo,
    data_start: u64,
}

fn read_header(path: &Path) -> Result<(u64, Metadata)> {
    let (mut file, mut length) = (std::fs::File::open(path)?, [0; 8]);
    file.read_exact(&mut length)?;
    let mut header = Vec::new();
    file.take(u64::from_le_bytes(length).min(LONGEST_HEADER)).read_to_end(&mut header)?;
    Ok((8 + header.len() as u64, serde_json::from_slice(&header).map_err(Error::other)?))
}

fn lost(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::invalid(format!(
        "cannot read the frozen weights in {}: {problem}\n\
         hint: that file belongs to the checkpoints beside it, so copy it with them. If it is \
         lost, move the newest checkpoint away: an earlier one may not need it",
        path.display()
    ))
}

/// The `frozen` tensors of a checkpoint that lies in `folder`.
pub fn open_frozen(folder: &Path, frozen: &Named<Frozen>) -> Result<Named<StoredTensor>> {
    let (mut headers, mut tensors) = (Named::new(), Named::new());
    for (name, Frozen { file, xxh3 }) in frozen {
        let path = folder.join(file);
        if !is_frozen_file(file) {
            return Err(lost(&path, "no such file is a run's"));
        }
        if !headers.contains_key(file) {
            headers.insert(file.clone(), read_header(&path).map_err(|error| lost(&path, error))?);
        }
        let (data_start, header) = &headers[file];
        let info = header.info(name).ok_or_else(|| lost(&path, format!("it lacks `{name}`")))?;
        let (xxh3, info, data_start) = (xxh3.clone(), info.clone(), *data_start);
        let tensor = StoredTensor { path, name: name.clone(), xxh3, info, data_start };
        tensors.insert(name.clone(), tensor);
    }
    Ok(tensors)
}

impl StoredTensor {
    /// Gives its type, shape and bytes to `make`.
    pub fn read<T>(&self, make: impl Fn(ElementType, &[i64], &[u8]) -> Result<T>) -> Result<T> {
        let element_type = tensor_file::element_type_of(&self.name, self.info.dtype)?;
        make(element_type, &self.shape(), &self.bytes()?)
    }
}

impl TensorBytes for StoredTensor {
    fn element_type(&self) -> std::result::Result<ElementType, String> {
        let dtype = self.info.dtype;
        tensor_file::element_type_of(&self.name, dtype).map_err(|_| format!("{dtype:?}"))
    }

    fn shape(&self) -> Vec<i64> {
        self.info.shape.iter().map(|&side| side as i64).collect()
    }

    fn bytes(&self) -> Result<Cow<'_, [u8]>> {
        let (start, end) = self.info.data_offsets;
        let file = std::fs::File::open(&self.path).map_err(|error| lost(&self.path, error))?;
        if file.metadata()?.len() < self.data_start.saturating_add(end as u64) {
            return Err(lost(&self.path, "the file is truncated"));
        }
        let mut bytes = vec![0; end.saturating_sub(start)];
        file.read_exact_at(&mut bytes, self.data_start + start as u64)?;
        if hash(&bytes) != self.xxh3 {
            return Err(lost(&self.path, format!("`{}` does not match its checksum", self.name)));
        }
        Ok(bytes.into())
    }
}
