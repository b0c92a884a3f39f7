//! The loaders and the wrapped model that a recipe describes.

use isotrain::data::images::ImageDataset;
use isotrain::data::{self, Dataset, Loader, LoaderOptions, OnError, SampleKey};
use isotrain::files::copy_tensors;
use isotrain::tch::{self, nn};
use isotrain::{
    DataParallel, Device, Error, Model, NamedTensors, ParallelOptions, Precision, ProcessGroup,
    Result,
};

use super::{Task, with_task};
use crate::data::loader;
use crate::{ModelName, Recipe, Run, Weights};

type Batches<T> = Loader<<<T as Task>::Model as Model>::Batch>;

/// The channels, height and width of the first image that is not skipped.
pub(super) fn input_shape(dataset: &ImageDataset, on_error: OnError) -> Result<[i64; 3]> {
    let read = |index| dataset.sample(&SampleKey::new(index));
    let is_skipped = |sample: &data::Result<_>| {
        on_error == OnError::Skip && matches!(sample, Err(data::Error::Unreadable { .. }))
    };
    let image = match (0..dataset.len()).map(read).find(|sample| !is_skipped(sample)) {
        Some(sample) => sample?.image,
        None => read(0)?.image,
    };
    Ok([image.channels(), image.height(), image.width()].map(|size| size as i64))
}

pub(super) fn batches<T: Task>(
    run: &Run,
    dataset: ImageDataset,
    options: LoaderOptions,
) -> Result<Batches<T>> {
    let (classes, device) = (run.classes.len(), run.device);
    loader(dataset.map(move |batch| T::tensors(batch, classes, device)), options)
}

/// Loads the first batch, so that a mistake shows before training and not after an epoch of it.
pub(super) fn val_loader<T: Task>(run: &Run, dataset: ImageDataset) -> Result<Batches<T>> {
    let recipe = &run.recipe;
    run.check_input(input_shape(&dataset, recipe.data.on_error)?)?;
    let loader = batches::<T>(run, dataset, recipe.val_loading())?;
    let shards = recipe.shards().unwrap_or(1);
    let first_shard = isotrain::Shards::new(shards, 0, shards)?;
    loader.steps(first_shard, 0..1).try_for_each(|batch| batch.map(drop))?;
    Ok(loader)
}

impl Run {
    pub(super) fn check_input(&self, shape: [i64; 3]) -> Result<()> {
        let any_size = self.recipe.model.name.is_some_and(ModelName::takes_any_size);
        if shape == self.input || (any_size && shape[0] == self.input[0]) {
            return Ok(());
        }
        Err(Error::Setting(format!(
            "the model takes images of {:?} (channels, height, width), and these are {shape:?}\n\
             hint: give `data.val_transforms` a resize and a center_crop",
            self.input
        )))
    }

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
    pub(super) fn wrap_model<T: Task>(
        &self,
        group: &ProcessGroup,
        trains: bool,
    ) -> Result<DataParallel<T::Model>> {
        let Recipe { seed, model, train, .. } = &self.recipe;
        // libtorch's generator takes only 32 bits, so the high ones are folded in.
        Device::CPU.seed(seed ^ seed >> 32)?;
        let vs = nn::VarStore::new(tch::Device::Cpu);
        let mut options = ParallelOptions::new(train.shards.unwrap_or(group.world_size()))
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
