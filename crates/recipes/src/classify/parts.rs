//! The loader, the model and the metrics that a recipe describes.

use std::path::Path;

use isotrain::data::images::{ImageDataset, Normalize, Source, Transform};
use isotrain::data::{self, Dataset, Loader, LoaderOptions, image_tensors};
use isotrain::metrics::{Metric, PrecisionRecall, TopK};
use isotrain::tch::{self, Device, Tensor, nn};
use isotrain::{Classifier, DataParallel, Error, Outputs, ParallelOptions, ProcessGroup, Result};

use crate::models::BuiltIn;
use crate::recipe::TransformSpec;
use crate::{Recipe, Run};

pub(super) type Images = Loader<(Tensor, Tensor)>;
pub(super) type Net = DataParallel<Classifier<BuiltIn>>;

pub(super) fn unset(key: &str) -> Error {
    Error::Setting(format!("`{key}` is not set"))
}

pub(super) fn data_root(recipe: &Recipe) -> Result<&Path> {
    recipe.data_root().ok_or_else(|| unset("data.root"))
}

pub(super) fn class_names(recipe: &Recipe, found: &[String]) -> Result<Vec<String>> {
    let named = recipe.data.classes.clone().unwrap_or(found.to_vec());
    let weights = recipe.loss.class_weights.as_ref().map_or(found.len(), Vec::len);
    for (key, count, what) in
        [("data.classes", named.len(), "names"), ("loss.class_weights", weights, "values")]
    {
        if count != found.len() {
            return Err(Error::Setting(format!(
                "`{key}` has {count} {what}, but the data has {} classes",
                found.len()
            )));
        }
    }
    Ok(named)
}

fn transforms(recipe: &Recipe, specs: &[TransformSpec]) -> Result<Vec<Box<dyn Transform>>> {
    specs.iter().map(|spec| spec.build(recipe.data.size).map_err(Error::Setting)).collect()
}

pub(super) fn dataset(
    recipe: &Recipe,
    source: Box<dyn Source>,
    specs: &[TransformSpec],
) -> Result<ImageDataset> {
    let normalize = Normalize::new(&recipe.data.mean, &recipe.data.std, source.channels())
        .map_err(|error| {
            Error::Setting(format!("`data.mean` and `data.std` do not suit the data: {error}"))
        })?;
    Ok(ImageDataset::new(source, transforms(recipe, specs)?, normalize))
}

pub(super) fn loader(
    recipe: &Recipe,
    dataset: ImageDataset,
    options: LoaderOptions,
) -> Result<Images> {
    match Loader::new(dataset.map(image_tensors), options.workers(recipe.data.workers)) {
        Err(error @ data::Error::TooFewSamples { .. }) => {
            Err(Error::Setting(format!("{error}\nhint: lower train.batch_size")))
        }
        loader => Ok(loader?),
    }
}

/// Loads the first batch, so that a mistake shows before training and not after an epoch of it.
pub(super) fn val_loader(run: &Run, source: Box<dyn Source>) -> Result<Images> {
    let recipe = &run.recipe;
    let dataset = dataset(recipe, source, &recipe.data.val_transforms)?;
    run.check_input(dataset.image_shape()?.map(|size| size as i64))?;
    let loader = loader(recipe, dataset, LoaderOptions::validation(recipe.train.batch_size))?;
    let first_shard =
        isotrain::Shards::new(recipe.shards().unwrap_or(1), 0, recipe.shards().unwrap_or(1))?;
    loader.steps(first_shard, 0..1).try_for_each(|batch| batch.map(drop))?;
    Ok(loader)
}

pub(super) fn metrics(recipe: &Recipe) -> impl Metric + use<> {
    let top_k = recipe.val.top_k.clone();
    move |outputs: &Outputs| {
        let mut values = Vec::new();
        for &k in &top_k {
            values.extend(TopK(k).compute(outputs)?);
        }
        values.extend(PrecisionRecall.compute(outputs)?);
        Ok(values)
    }
}

impl Run {
    pub(super) fn check_input(&self, shape: [i64; 3]) -> Result<()> {
        let any_size = self.recipe.model.name != Some(crate::ModelName::LeNet);
        if shape == self.input || (any_size && shape[0] == self.input[0]) {
            return Ok(());
        }
        Err(Error::Setting(format!(
            "the model takes images of {:?} (channels, height, width), and these are {shape:?}\n\
             hint: give `data.val_transforms` a resize and a center_crop",
            self.input
        )))
    }

    /// The model with its initial weights.
    pub(super) fn wrap_model(&self, group: &ProcessGroup) -> Result<Net> {
        let Recipe { seed, model, train, loss, .. } = &self.recipe;
        // libtorch's generator takes only 32 bits, so the high ones are folded in.
        tch::manual_seed((seed ^ seed >> 32) as i64);
        let vs = nn::VarStore::new(Device::Cpu);
        let name = model.name.ok_or_else(|| unset("model.name"))?;
        let module = BuiltIn::new(name, &vs.root(), self.input, self.classes.len() as i64)?;
        model.freeze.iter().try_for_each(|prefix| isotrain::freeze(&vs, prefix))?;
        let mut classifier = Classifier::new(module).with_label_smoothing(loss.label_smoothing);
        if let Some(weights) = &loss.class_weights {
            classifier = classifier.with_class_weights(weights);
        }
        let options = ParallelOptions::new(train.shards.unwrap_or(group.world_size()))
            .seed(*seed)
            .threads(train.threads)
            .broadcast_buffers(train.broadcast_buffers)
            .precision(train.precision)
            .on_non_finite(train.on_non_finite);
        DataParallel::new(classifier, &vs, group, options)
    }
}
