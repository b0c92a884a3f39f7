//! Checkpoints: everything that a run needs to go on to the same bits. See `docs/checkpoints.md`.
//!
//! `format` is one checkpoint's files, `frozen` the weights that all share, `store` the folder of
//! them, and `writer` the thread that fills it.

mod compare;
mod format;
mod frozen;
mod store;
mod writer;

use std::collections::BTreeMap;
use std::path::Path;

pub(crate) use compare::first_unlike_export;
pub use format::{CheckpointFiles, Manifest, OptimizerSettings, read_manifest};
pub use frozen::{Frozen, StoredTensor, open_frozen, store_frozen};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub(crate) use store::CheckpointStore;
pub(crate) use writer::CheckpointWriter;
pub use writer::NonFiniteWeights;

use crate::tensor::{Named, check_same_shapes};
use crate::{Error, Result};

const WEIGHTS: &str = "weights";
/// Those weights of the best validation that differ from the checkpoint's own.
pub const SCORED: &str = "scored";

/// The best validation so far.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Best {
    /// The step after which it was reached.
    pub step: u64,
    /// The watched value.
    pub score: f64,
}

/// A run's state after some step, with tensors of type `T`. It does not depend on the ranks.
#[derive(Debug)]
pub struct Checkpoint<T> {
    /// Everything but the tensors.
    pub manifest: Manifest,
    /// By the name of their file.
    tensors: BTreeMap<String, Named<T>>,
}

fn optimizer_file(index: usize) -> String {
    format!("optimizer-{index}")
}

impl<T> Checkpoint<T> {
    /// A checkpoint to which the optimizers and the hooks have yet to be added.
    pub fn new(manifest: Manifest, weights: Named<T>) -> Self {
        Self { manifest, tensors: [(WEIGHTS.into(), weights)].into() }
    }

    /// The model's parameters and buffers. Unless it is from [`CheckpointFiles::decode`], they lack
    /// the manifest's `frozen` and `tied` ones.
    pub fn weights(&self) -> &Named<T> {
        &self.tensors[WEIGHTS]
    }

    /// Fails unless the weights have the names and shapes of the `model`'s.
    pub fn check_fits(
        &self,
        model: &Named<Vec<i64>>,
        shape_of: impl Fn(&T) -> Vec<i64>,
    ) -> Result<()> {
        let saved = self.weights().iter().map(|(name, tensor)| (name.clone(), shape_of(tensor)));
        check_same_shapes(model, &saved.collect()).map_err(|error| {
            Error::invalid(format!(
                "the run cannot be resumed: {error}\n\
                 hint: undo the change to the model, or choose another folder"
            ))
        })
    }

    /// Stores the next phase's optimizer.
    pub fn put_optimizer(&mut self, settings: OptimizerSettings, state: Named<T>) -> Result<()> {
        self.put_tensors(&optimizer_file(self.manifest.optimizers.len()), state)?;
        self.manifest.optimizers.push(settings);
        Ok(())
    }

    /// The settings of the optimizer of phase number `index`, and the name of its tensors.
    pub fn optimizer(&self, index: usize, phase: &str) -> Result<(&OptimizerSettings, String)> {
        let file = optimizer_file(index);
        match self.manifest.optimizers.get(index) {
            Some(saved) if saved.phase == phase && self.tensors.contains_key(&file) => {
                Ok((saved, file))
            }
            _ => Err(Error::Setting(format!(
                "phase `{phase}` is not number {} in the checkpoint",
                index + 1
            ))),
        }
    }

    /// Stores tensors as `NAME.safetensors`.
    pub fn put_tensors(&mut self, name: &str, tensors: Named<T>) -> Result<()> {
        if !format::is_plain(name) || self.tensors.contains_key(name) {
            return Err(Error::invalid(format!(
                "`{name}` cannot name a checkpoint's tensors: use a new name of letters, digits and dashes"
            )));
        }
        self.tensors.insert(name.into(), tensors);
        Ok(())
    }

    /// What [`put_tensors`](Self::put_tensors) stored, if anything.
    pub fn tensors(&self, name: &str) -> Option<&Named<T>> {
        self.tensors.get(name)
    }

    /// Moves out what [`put_tensors`](Self::put_tensors) stored, and leaves no tensors there.
    pub fn take_tensors(&mut self, name: &str) -> Option<Named<T>> {
        self.tensors.get_mut(name).map(std::mem::take)
    }

    /// Moves out the weights.
    pub fn take_weights(&mut self) -> Named<T> {
        self.take_tensors(WEIGHTS).unwrap_or_default()
    }

    /// Passes every tensor through `convert`.
    pub fn map<U>(self, convert: impl Fn(T) -> U) -> Checkpoint<U> {
        let convert_all = |tensors: Named<T>| -> Named<U> {
            tensors.into_iter().map(|(name, tensor)| (name, convert(tensor))).collect()
        };
        let tensors = self.tensors.into_iter().map(|(file, all)| (file, convert_all(all)));
        Checkpoint { manifest: self.manifest, tensors: tensors.collect() }
    }
}

impl Manifest {
    /// When within its step it was taken: after a validation or not, and after an epoch's end or not.
    pub(crate) fn moment(&self) -> (bool, bool) {
        (self.validated, self.epoch_ended)
    }

    /// True if the run has no training left after it.
    fn is_last(&self) -> bool {
        let by_epochs = || self.finished_epochs() >= self.identity.steps;
        self.stopped || self.identity.last_step().map_or_else(by_epochs, |last| self.step >= last)
    }

    /// For a run with open epochs, as a config's is.
    pub(crate) fn finished_epochs(&self) -> u64 {
        self.epoch.saturating_sub(u64::from(!self.epoch_ended))
    }

    pub(crate) fn step_with_best(&self) -> Option<u64> {
        self.best_saved_at.or(self.best.map(|best| best.step))
    }

    /// True if the file of the best weights is made from this checkpoint.
    pub fn holds_best(&self) -> bool {
        self.step_with_best() == Some(self.step)
    }

    /// Stores a hook's state. Each key can be used once.
    pub fn put(&mut self, key: &str, state: &impl Serialize) -> Result<()> {
        match self.hooks.insert(key.into(), serde_json::to_value(state).map_err(Error::other)?) {
            None => Ok(()),
            Some(_) => Err(Error::invalid(format!("two hooks save their state as `{key}`"))),
        }
    }

    /// What [`put`](Self::put) stored, if anything.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.hooks.get(key).map(T::deserialize).transpose().map_err(|error| {
            Error::invalid(format!("the checkpoint's state for `{key}` does not fit: {error}"))
        })
    }
}

impl CheckpointFiles {
    /// Reads a checkpoint's folder, and checks every file against its checksum.
    pub fn open(folder: &Path) -> Result<Self> {
        Self::read(folder)
            .map_err(|problem| Error::invalid(format!("{}: {problem}", folder.display())))
    }

    /// The newest sound checkpoint of a run's folder, if it has any. Damaged ones are named.
    pub fn newest(work_dir: &Path) -> Result<Option<Self>> {
        Ok(CheckpointStore::new(work_dir).newest_sound()?.map(|(_, files)| files))
    }
}
