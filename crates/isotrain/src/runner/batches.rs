//! What audits and replays need of a run's batches.

use std::path::Path;

use isotrain_torch::TensorExt;
use tch::Tensor;

use crate::data::{Loader, ShardBatch};
use crate::nested::{Nested, map_tensors};
use crate::{NamedTensors, Result, Shards, files};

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
