//! A run's batches, and what audits and replays need of them.

use std::ops::Range;
use std::path::Path;

use isotrain_core::agreement::gather_unreadable;
use isotrain_torch::TensorExt;
use tch::Tensor;

use crate::data::{Batches, Loader, ShardBatch};
use crate::nested::{Nested, map_tensors};
use crate::parallel::BatchDigests;
use crate::{Error, NamedTensors, Result, RunState, Shards, files};

/// Gives a rank its shards' batches by position, also after its shards have changed.
pub(super) struct Feed<B> {
    pub batch: Vec<ShardBatch<B>>,
    pub digests: BatchDigests,
    /// The batches that follow, the generation of ranks that they are for, and the step of `batch`.
    loading: Option<(Batches<B>, u64, u64)>,
}

impl<B> Default for Feed<B> {
    fn default() -> Self {
        Self { batch: Vec::new(), digests: BatchDigests::default(), loading: None }
    }
}

impl<B: Nested + Send + 'static> Feed<B> {
    /// True if the batch of an elastic run is not as it would be if it were loaded again.
    pub fn is_changed(&self, state: &RunState) -> Result<bool> {
        match &self.digests {
            BatchDigests::Known(all) if state.replica.control.takes_fingerprints() => {
                Ok(BatchDigests::of(&self.batch)?.read()?.iter().any(|own| !all.contains(own)))
            }
            _ => Ok(false),
        }
    }

    /// Loads the first of `steps`, unless it has that for the present ranks. Returns whether it did.
    /// Every rank must call it.
    pub fn load(
        &mut self,
        loader: &Loader<B>,
        state: &mut RunState,
        steps: Range<u64>,
    ) -> Result<bool> {
        let (generation, step) = (state.group().host().generation(), steps.start);
        self.loading.take_if(|(_, own, _)| *own != generation);
        if self.loading.as_ref().is_some_and(|(.., own)| *own == step) {
            return Ok(false);
        }
        let (batches, _, position) = self.loading.get_or_insert_with(|| {
            let batches = loader.steps(state.shards(), steps);
            (batches.fill_empty_shards(state.replica.crosses_shards()), generation, step)
        });
        self.batch = batches.next().ok_or_else(|| Error::invalid("the loader ended early"))??;
        *position = step;
        state.progress.unreadable = gather_unreadable(state.group().host(), batches)?;
        Ok(true)
    }

    pub fn take(&mut self) -> (Vec<ShardBatch<B>>, BatchDigests) {
        (std::mem::take(&mut self.batch), std::mem::take(&mut self.digests))
    }
}

pub(super) fn fetcher<B: Send + 'static>(
    loader: &Loader<B>,
    shards: Shards,
) -> impl Fn(u64, usize) -> Result<Option<ShardBatch<B>>> {
    move |step, shard| {
        let alone = Shards::new(shards.count(), shard, shards.count())?;
        Ok(loader.steps(alone, step..step + 1).next().transpose()?.and_then(|mut own| own.pop()))
    }
}

/// For `isotrain verify --write-batches`. The tensors are numbered in the order of the batch.
pub(super) fn write_batches<B: Nested>(
    folder: &Path,
    step: u64,
    batches: &[ShardBatch<B>],
) -> Result<()> {
    for batch in batches {
        let indices = Vec::from_iter(batch.indices.iter().map(|&index| index as i64));
        let mut named = NamedTensors::from([("indices".into(), Tensor::f_from_slice(&indices)?)]);
        map_tensors(&batch.data, |tensor| {
            if tensor.defined() {
                named.insert(format!("data.{}", named.len() - 1), tensor.host_snapshot()?);
            }
            Ok(tensor.shallow_clone())
        })?;
        let name = format!("step-{step}-shard-{}.safetensors", batch.shard);
        files::save_tensors(&folder.join(name), &named)?;
    }
    Ok(())
}
