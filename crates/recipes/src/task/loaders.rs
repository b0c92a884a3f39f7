//! The loaders that a recipe describes.

use isotrain::data::images::ImageDataset;
use isotrain::data::{Dataset, Loader, LoaderOptions, upload_images};
use isotrain::{Model, Result};

use super::Task;
use crate::Run;
use isotrain_recipe_core::data::loader;

type Batches<T> = Loader<<<T as Task>::Model as Model>::Batch>;

pub(super) fn batches<T: Task>(
    run: &Run,
    dataset: ImageDataset,
    options: LoaderOptions,
) -> Result<Batches<T>> {
    let (classes, device, normalize) = (run.classes.len(), run.device, dataset.normalize());
    let staged = loader(dataset.map(move |batch| T::tensors(batch, classes, device)), options)?;
    if device.is_cpu() {
        return Ok(staged);
    }
    // So the device holds only the batches of the running step and of the one that is queued.
    Ok(staged.finish_with(move |batch| upload_images(&batch, normalize, device)))
}

/// Loads the first batch, so that a mistake shows before training and not after an epoch of it.
pub(super) fn val_loader<T: Task>(run: &Run, dataset: ImageDataset) -> Result<Batches<T>> {
    let recipe = &run.recipe;
    recipe.check_input(run.input, recipe.input_shape(&dataset)?)?;
    let loader = batches::<T>(run, dataset, recipe.val_loading())?;
    let shards = recipe.shards().unwrap_or(1);
    let first_shard = isotrain::Shards::new(shards, 0, shards)?;
    loader.steps(first_shard, 0..1).try_for_each(|batch| batch.map(drop))?;
    Ok(loader)
}
