//! The data-parallel wrapper.
//!
//! A `replica` runs a `phase` on this rank's shards. It adds their `gradients` along the fixed tree
//! and keeps their `buffers` apart, and the ranks then total the `values` that each shard found.
//! On a network or a GPU, the sum and the last backward pass `overlap`. A run takes a `digest` of
//! each step, and may `recompute` a shard.

mod buffers;
mod digest;
mod gradients;
mod options;
mod outputs;
mod overlap;
mod phase;
mod recompute;
mod replica;
mod shard;
mod turns;
mod values;

use std::path::Path;

pub(crate) use digest::{BatchDigests, PendingDigest};
use isotrain_core::agreement::{agree, gather_unreadable, same_batch};
use isotrain_core::notice;
use isotrain_core::step::StepControl;
pub use options::{ParallelOptions, Phase};
pub(crate) use outputs::OutputCollector;
pub use outputs::Outputs;
pub(crate) use phase::PendingPhase;
pub(crate) use recompute::{Fetch, Work};
pub(crate) use replica::Replica;
use tch::Tensor;
use tch::nn::{ModuleT, VarStore};

use crate::data::{Loader, ShardBatch};
use crate::{
    Device, Model, NamedTensors, Parameters, ProcessGroup, Result, Shards, Summary, nested,
};

/// A model that is trained by all ranks together, to bits that do not depend on their number.
///
/// Wrapping checks that all ranks have the same variables, gives them rank 0's values, and moves
/// them into flat memory. The `VarStore` and the model stay usable, and see every update. It must hold
/// every variable that the model trains or changes, from the start.
///
/// Every rank must make the same calls. Steps reseed libtorch's generator, and leave it the same
/// on all ranks.
#[derive(Debug)]
pub struct DataParallel<M> {
    pub(crate) model: M,
    pub(crate) replica: Replica,
}

impl<M> DataParallel<M> {
    /// Wraps `model`, whose variables are those of `vs`, on the device where they are.
    pub fn new(
        model: M,
        vs: &VarStore,
        group: &ProcessGroup,
        options: ParallelOptions,
    ) -> Result<Self> {
        Ok(Self { model, replica: Replica::new(vs, group, options)? })
    }

    /// The wrapped model.
    pub fn model(&self) -> &M {
        &self.model
    }

    /// Where the variables are, and where batches are moved.
    pub fn device(&self) -> Device {
        self.replica.device
    }

    /// What an [`Optimizer`](crate::Optimizer) updates.
    pub fn parameters(&self) -> &Parameters {
        &self.replica.parameters
    }

    /// What a [`Loader`](crate::data::Loader) needs to load this rank's samples.
    pub fn shards(&self) -> Shards {
        self.replica.control.shards
    }

    /// The number of finished training steps.
    pub fn step(&self) -> u64 {
        self.replica.step()
    }

    /// Continues from `step` finished steps, with the random draws of a run that got there.
    pub fn set_step(&mut self, step: u64) {
        self.replica.set_step(step);
    }

    /// Ends a step that was made of [`train_phase`](Self::train_phase) calls.
    pub fn finish_step(&mut self) {
        self.set_step(self.step() + 1);
    }

    /// Every variable by name, shared with the model. Rank 0's buffers are those that validation sees.
    pub fn weights(&self) -> &NamedTensors {
        &self.replica.weights
    }

    /// Has rank 0 write the weights as safetensors, and returns once the file is whole.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.replica.save(path.as_ref())
    }
}

impl<M: ModuleT> DataParallel<M> {
    /// Predicts on this rank alone, in evaluation mode and without gradients.
    pub fn forward(&self, inputs: &Tensor) -> Result<Tensor> {
        let inputs = nested::to_device(inputs, self.replica.device)?;
        let _no_grad = tch::no_grad_guard();
        let _autocast = self.replica.autocast()?;
        Ok(self.model.forward_t(&inputs, false))
    }
}

impl<M: Model> DataParallel<M> {
    /// Computes the gradient of a **global** batch, which must be the same on every rank.
    ///
    /// The batch is cut into shards, and this rank computes only its own. Step an optimizer next.
    pub fn train_step(&mut self, batch: &M::Batch) -> Result<Summary> {
        let shards = self.scatter(batch)?;
        self.train_shards(&shards)
    }

    /// Like [`train_step`](Self::train_step), for a batch that a loader has already cut.
    pub fn train_shards(&mut self, shards: &[ShardBatch<M::Batch>]) -> Result<Summary> {
        let summary = self.train_phase(&Phase::default(), shards)?;
        self.finish_step();
        Ok(summary)
    }

    /// Runs one phase of a step that has several. Call [`finish_step`](Self::finish_step) after the last.
    pub fn train_phase(
        &mut self,
        phase: &Phase,
        shards: &[ShardBatch<M::Batch>],
    ) -> Result<Summary> {
        self.replica.train(&Work { model: &self.model, phase, batches: shards, fetch: None })
    }

    /// Validates on a **global** batch, which must be the same on every rank.
    pub fn val_step(&mut self, batch: &M::Batch) -> Result<Summary> {
        let shards = self.scatter(batch)?;
        self.val_shards(&shards)
    }

    /// Like [`val_step`](Self::val_step), for a batch that a loader has already cut.
    pub fn val_shards(&mut self, shards: &[ShardBatch<M::Batch>]) -> Result<Summary> {
        self.replica.validate(&self.model, shards, None)
    }

    /// Validates on all of a loader's samples. Only rank 0 gets the outputs.
    pub fn evaluate(&mut self, loader: &Loader<M::Batch>) -> Result<(Summary, Outputs)>
    where
        M::Batch: Send + 'static,
    {
        let (mut summary, mut outputs) = (Summary::default(), OutputCollector::default());
        let group = self.replica.group.clone();
        agree(group.host(), "loaders", &[("validation data".into(), loader.describe())].into())?;
        let mut batches =
            loader.epoch(self.shards(), 0).fill_empty_shards(self.replica.crosses_shards());
        while let Some(batch) = batches.next().transpose()? {
            for sample in gather_unreadable(group.host(), &batches)? {
                summary.set_unreadable(summary.unreadable() + 1);
                group.master_only(|| {
                    notice::warn(format!("left out {}: {}", sample.path, sample.reason))
                });
            }
            summary.absorb(&self.replica.validate(&self.model, &batch, Some(&mut outputs))?);
        }
        summary.require_samples()?;
        Ok((summary, outputs.finish()?))
    }

    /// This rank's shards of a global batch, without empty ones unless layers cross shards.
    ///
    /// The ranks compare the batch's size each time, and its contents on a sample of the steps.
    pub fn scatter(&self, batch: &M::Batch) -> Result<Vec<ShardBatch<M::Batch>>> {
        let control = &self.replica.control;
        let StepControl { shards, settings: options, group, .. } = control;
        let samples = nested::count_samples(batch, options.dim)?;
        let checksum = if control.compares_batch_contents() { nested::checksum(batch)? } else { 0 };
        same_batch(group, samples, checksum)?;
        let cut = |shard: usize| {
            let data = nested::cut(batch, shards.count(), shard, options.dim)?;
            Ok(ShardBatch::new(shard, shards.samples(samples, shard).collect(), data))
        };
        shards
            .local()
            .filter(|&shard| options.cross_shard || !shards.samples(samples, shard).is_empty())
            .map(cut)
            .collect()
    }
}
