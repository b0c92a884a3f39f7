//! Weights that are split over several files, as Hugging Face's libraries save large models.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use serde::Deserialize;

use super::file::{WeightFile, open_file};
use crate::{Error, Result, files};

/// The usual names of an index.
pub const INDEX_FILES: [&str; 2] = ["model.safetensors.index.json", "pytorch_model.bin.index.json"];

#[derive(Deserialize)]
struct Index {
    /// Each tensor's file.
    weight_map: BTreeMap<String, String>,
}

/// True if a file is named as an index.
pub fn is_index(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(b".index.json")
}

impl Index {
    fn read(path: &Path) -> Result<Self> {
        let index: Self = files::read_json(path)?;
        let is_beside = |file: &&String| {
            let parts = Vec::from_iter(Path::new(file).components());
            matches!(parts[..], [Component::Normal(_)]) && !is_index(file.as_ref())
        };
        match index.weight_map.values().find(|file| !is_beside(file)) {
            Some(file) => Err(Error::invalid(format!(
                "{}: `{file}` is not a file of weights beside it",
                path.display()
            ))),
            None => Ok(index),
        }
    }

    fn files(&self) -> BTreeSet<String> {
        self.weight_map.values().cloned().collect()
    }
}

/// The names of the files that an index lists.
pub fn files_of_index(path: &Path) -> Result<BTreeSet<String>> {
    Ok(Index::read(path)?.files())
}

pub(super) fn read(path: &Path, section: Option<&str>) -> Result<WeightFile> {
    let (index, mut whole) = (Index::read(path)?, WeightFile::default());
    for name in index.files() {
        let mut part = open_file(&path.with_file_name(&name), section)?;
        part.tensors.retain(|key, _| index.weight_map.get(key) == Some(&name));
        whole.tensors.append(&mut part.tensors);
        whole.passed_over.append(&mut part.passed_over);
        (whole.meta, whole.section) = (part.meta, part.section);
    }
    let passed_over = BTreeSet::from_iter(whole.passed_over.iter().map(|(key, _)| key));
    let is_absent = |key| !whole.tensors.contains_key(key) && !passed_over.contains(key);
    match index.weight_map.iter().find(|(key, _)| is_absent(*key)) {
        Some((key, file)) => {
            Err(Error::invalid(format!("{}: {file} lacks `{key}`", path.display())))
        }
        None => Ok(whole),
    }
}
