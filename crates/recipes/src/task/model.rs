//! The wrapped model that a recipe describes.

use isotrain::files::copy_tensors;
use isotrain::tch::{self, nn};
use isotrain::{
    DataParallel, Device, NamedTensors, ParallelOptions, Precision, ProcessGroup, Result,
};

use super::{Task, with_task};
use crate::{ModelName, Recipe, Run, Weights};

impl Run {
    /// The model on this process alone, with weights that must fit it exactly.
    pub(super) fn load_model<T: Task>(&self, weights: &Weights) -> Result<DataParallel<T::Model>> {
        let net = self.wrap_model::<T>(&ProcessGroup::single(), false)?;
        copy_tensors(net.weights(), &self.weights(weights)?).map(|()| net)
    }

    /// The weights as the run's model holds them.
    pub(crate) fn checked_weights(&self, weights: &Weights) -> Result<NamedTensors> {
        fn through<T: Task>(run: &Run, weights: &Weights) -> Result<NamedTensors> {
            let net = run.load_model::<T>(weights)?;
            net.weights()
                .iter()
                .map(|(name, tensor)| Ok((name.clone(), tensor.f_detach()?)))
                .collect()
        }
        with_task!(self.recipe, through(self, weights))
    }

    /// The model with its initial weights. Unless it `trains`, no layer needs the other shards.
    pub(crate) fn wrap_model<T: Task>(
        &self,
        group: &ProcessGroup,
        trains: bool,
    ) -> Result<DataParallel<T::Model>> {
        let Recipe { seed, model, train, .. } = &self.recipe;
        // libtorch's generator takes only 32 bits, so the high ones are folded in.
        Device::CPU.seed(seed ^ seed >> 32)?;
        let vs = nn::VarStore::new(tch::Device::Cpu);
        let mut options =
            ParallelOptions::new(train.shards.unwrap_or(group.host().default_shards()))
                .seed(*seed)
                .threads(train.threads)
                .deterministic(train.deterministic)
                .precision(train.precision)
                .on_non_finite(train.on_non_finite);
        if trains {
            options = options.broadcast_buffers(train.broadcast_buffers).reduce(train.reduce);
        }
        let crosses_shards = trains && self.recipe.crosses_shards();
        let across = crosses_shards.then(|| options.cross_shard(group)).transpose()?;
        let built = T::model(self, &vs.root(), across.as_ref())?;
        model.freeze.iter().try_for_each(|prefix| isotrain::freeze(&vs, prefix))?;
        let is_full = train.precision == Precision::Full;
        let gains_from_channels_last = match self.device.is_cpu() {
            true => {
                is_full
                    && train.threads == 1
                    && model.name.is_some_and(|name| name == ModelName::LeNet || name.is_resnet())
            }
            false => !is_full,
        };
        if train.fast_kernels && gains_from_channels_last {
            isotrain::kernels::lay_channels_last(&vs)?;
        }
        isotrain::wrap_distributed_model(built, &vs, &self.device.into(), group, options)
    }
}
