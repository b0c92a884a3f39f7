use std::path::Path;

use isotrain_core::tensor::TensorBytes;
use isotrain_core::weights;
use serde_json::Value;

use crate::tensor_bytes::{make_tensor, writable};
use crate::{NamedTensors, Result};

/// Saved weights, and what is known about them.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct WeightFile {
    /// On the CPU, each in memory of its own.
    pub tensors: NamedTensors,
    /// The key under which a PyTorch file holds them, unless it is bare.
    pub section: Option<String>,
    /// Its other keys with tensors that may be weights, such as a moving average.
    pub other_sections: Vec<String>,
    /// The file's other values, as far as JSON can hold them.
    pub meta: Value,
    /// The class names, in the order of the classifier's rows.
    pub classes: Option<Vec<String>>,
    /// The place and the type of each pickled object that was not read.
    pub passed_over: Vec<(String, String)>,
}

impl WeightFile {
    /// Reads a safetensors or PyTorch file, or the folder of a run, a checkpoint or a timm model.
    ///
    /// It runs no code from the file.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_section(path, None)
    }

    /// The same, with the tensors under this key of a PyTorch file, such as `ema_state_dict`.
    pub fn open_section(path: &Path, section: Option<&str>) -> Result<Self> {
        let weights::WeightFile {
            tensors: read,
            section,
            other_sections,
            meta,
            classes,
            passed_over,
        } = weights::WeightFile::open(path, section)?;
        let mut tensors = NamedTensors::new();
        for (name, host) in read {
            tensors.insert(name, make_tensor(host.element_type, &host.shape(), host.as_bytes())?);
        }
        Ok(Self { tensors, section, other_sections, meta, classes, passed_over })
    }

    /// Writes the tensors as safetensors, with the class names in the header.
    pub fn save(&self, path: &Path) -> Result<()> {
        Ok(weights::save_with_classes(path, &writable(&self.tensors), self.classes.as_deref())?)
    }
}
