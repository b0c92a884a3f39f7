//! Checkpoints: everything that a run needs to go on to the same bits. See `docs/checkpoints.md`.
//!
//! A [`Runner`](crate::Runner) with a work folder writes and resumes them by itself.

use std::path::Path;

pub use isotrain_core::checkpoint::Best;
use isotrain_core::checkpoint::CheckpointFiles;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tch::Tensor;

use crate::tensor_bytes::make_tensor;
use crate::{Error, NamedTensors, Result, Summary};

/// A run's state after some step. It does not depend on the number of ranks.
#[derive(Debug)]
pub struct Checkpoint(pub(crate) isotrain_core::checkpoint::Checkpoint<Tensor>);

impl Checkpoint {
    /// Reads a checkpoint's folder, and checks every file against its checksum.
    pub fn open(folder: &Path) -> Result<Self> {
        Self::decode(CheckpointFiles::open(folder)?)
            .map_err(|problem| Error::invalid(format!("{}: {problem}", folder.display())))
    }

    /// The newest sound checkpoint of a run's folder, if it has any. Damaged ones are named.
    pub fn newest(work_dir: &Path) -> Result<Option<Self>> {
        CheckpointFiles::newest(work_dir)?.map(Self::decode).transpose()
    }

    pub(crate) fn decode(files: CheckpointFiles) -> Result<Self> {
        Ok(Self(files.decode(make_tensor)?))
    }

    /// The number of finished training steps.
    pub fn step(&self) -> u64 {
        self.0.manifest.step
    }

    /// The model's parameters and buffers.
    pub fn weights(&self) -> &NamedTensors {
        self.0.weights()
    }

    /// What was given to [`Runner::metadata`](crate::Runner::metadata).
    pub fn metadata(&self) -> &serde_json::Value {
        &self.0.manifest.metadata
    }

    /// The validation of exactly these weights, if there was one.
    pub fn validation(&self) -> Option<&Summary> {
        self.0.manifest.validation.as_ref().filter(|_| self.0.manifest.validated)
    }

    /// Stores a hook's state. Each key can be used once.
    pub fn put(&mut self, key: &str, state: &impl Serialize) -> Result<()> {
        Ok(self.0.manifest.put(key, state)?)
    }

    /// What [`put`](Self::put) stored, if anything.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        Ok(self.0.manifest.get(key)?)
    }

    /// Stores tensors as `NAME.safetensors`. Pass copies: they are written while training goes on.
    pub fn put_tensors(&mut self, name: &str, tensors: NamedTensors) -> Result<()> {
        Ok(self.0.put_tensors(name, tensors)?)
    }

    /// What [`put_tensors`](Self::put_tensors) stored, if anything.
    pub fn tensors(&self, name: &str) -> Option<&NamedTensors> {
        self.0.tensors(name)
    }
}
