//! Checkpoints: everything that a run needs to go on to the same bits. See `docs/checkpoints.md`.
//!
//! A [`Runner`](crate::Runner) with a work folder writes and resumes them by itself. `format` is
//! one checkpoint's files, `store` the folder of them, and `writer` the thread that fills it.

mod format;
mod store;
mod writer;

use std::collections::BTreeMap;
use std::path::Path;

pub(crate) use format::{Files, Manifest, OptimizerSettings, VERSION};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub(crate) use store::Store;
pub(crate) use writer::Writer;

use crate::{Error, NamedTensors, Result, Summary};

const WEIGHTS: &str = "weights";

/// The best validation so far.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Best {
    /// The step after which it was reached.
    pub step: u64,
    /// The watched value.
    pub score: f64,
}

/// A run's state after some step. It does not depend on the number of ranks.
#[derive(Debug)]
pub struct Checkpoint {
    pub(crate) manifest: Manifest,
    /// By the name of their file.
    pub(crate) tensors: BTreeMap<String, NamedTensors>,
}

impl Checkpoint {
    /// Reads a checkpoint's folder, and checks every file against its checksum.
    pub fn open(folder: &Path) -> Result<Self> {
        let named = |problem| Error::invalid(format!("{}: {problem}", folder.display()));
        Files::read(folder)
            .map_err(|problem| named(problem.to_string()))?
            .decode()
            .map_err(|problem| named(problem.to_string()))
    }

    /// The newest sound checkpoint of a run's folder, if it has any. Damaged ones are named.
    pub fn newest(work_dir: &Path) -> Result<Option<Self>> {
        Store::new(work_dir).newest_sound()?.map(|(_, files)| files.decode()).transpose()
    }

    /// The number of finished training steps.
    pub fn step(&self) -> u64 {
        self.manifest.step
    }

    /// The model's parameters and buffers.
    pub fn weights(&self) -> &NamedTensors {
        &self.tensors[WEIGHTS]
    }

    /// What was given to [`Runner::metadata`](crate::Runner::metadata).
    pub fn metadata(&self) -> &serde_json::Value {
        &self.manifest.metadata
    }

    /// The validation of exactly these weights, if there was one.
    pub fn validation(&self) -> Option<&Summary> {
        self.manifest.validation.as_ref().filter(|_| self.manifest.validated)
    }

    /// Stores a hook's state. Each key can be used once.
    pub fn put(&mut self, key: &str, state: &impl Serialize) -> Result<()> {
        match self
            .manifest
            .hooks
            .insert(key.into(), serde_json::to_value(state).map_err(Error::other)?)
        {
            None => Ok(()),
            Some(_) => Err(Error::invalid(format!("two hooks save their state as `{key}`"))),
        }
    }

    /// What [`put`](Self::put) stored, if anything.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let state = self.manifest.hooks.get(key).map(T::deserialize).transpose();
        state.map_err(|error| {
            Error::invalid(format!("the checkpoint's state for `{key}` does not fit: {error}"))
        })
    }

    /// Stores tensors as `NAME.safetensors`. Pass copies: they are written while training goes on.
    pub fn put_tensors(&mut self, name: &str, tensors: NamedTensors) -> Result<()> {
        if !format::is_plain(name) || self.tensors.contains_key(name) {
            return Err(Error::invalid(format!(
                "`{name}` cannot name a checkpoint's tensors: use a new name of letters, digits and dashes"
            )));
        }
        self.tensors.insert(name.into(), tensors);
        Ok(())
    }

    /// What [`put_tensors`](Self::put_tensors) stored, if anything.
    pub fn tensors(&self, name: &str) -> Option<&NamedTensors> {
        self.tensors.get(name)
    }

    pub(crate) fn new(manifest: Manifest, weights: NamedTensors) -> Self {
        Self { manifest, tensors: [(WEIGHTS.into(), weights)].into() }
    }
}
