//! The loaders that a recipe describes.

use isotrain::data::images::ImageDataset;
use isotrain::data::{self, Dataset, Loader, LoaderOptions, OnError, SampleKey};
use isotrain::{Error, Model, Result};

use super::Task;
use crate::{ModelName, Run};
use isotrain_recipe_core::data::loader;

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
    Ok(loader(dataset.map(move |batch| T::tensors(batch, classes, device)), options)?)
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
}
