//! The loader, the model and the metrics that a recipe describes.

use isotrain::data::images::{ImageDataset, LabelKind};
use isotrain::data::{self, Dataset, Loader, LoaderOptions, OnError, SampleKey, class_tensors};
use isotrain::metrics::{Metric, PrecisionRecall, TopK};
use isotrain::tch::{self, Device, Tensor, nn};
use isotrain::{Classifier, DataParallel, Error, Outputs, ParallelOptions, ProcessGroup, Result};

use crate::data::{loader, unset};
use crate::models::BuiltIn;
use crate::{Data, Recipe, Run};

pub(super) type Images = Loader<(Tensor, Tensor)>;
pub(super) type Net = DataParallel<Classifier<BuiltIn>>;

/// The names of the classes, if the data and the loss suit a classifier.
pub(super) fn class_names(recipe: &Recipe, data: &Data) -> Result<Vec<String>> {
    if data.splits.labels != LabelKind::Classes {
        return Err(Error::Setting(format!(
            "a classifier needs a class for each image, and the data's labels are {}",
            data.splits.labels
        )));
    }
    let names = data.class_names()?;
    if let [only] = &names[..] {
        return Err(Error::Setting(format!(
            "a classifier needs two classes or more, and the data has only `{only}`"
        )));
    }
    match &recipe.loss.class_weights {
        Some(weights) if weights.len() != names.len() => Err(Error::Setting(format!(
            "`loss.class_weights` has {} values, but the data has {} classes",
            weights.len(),
            names.len()
        ))),
        _ => Ok(names),
    }
}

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

pub(super) fn images(run: &Run, dataset: ImageDataset, options: LoaderOptions) -> Result<Images> {
    loader(dataset.map(class_tensors(run.classes.len())), options)
}

/// Loads the first batch, so that a mistake shows before training and not after an epoch of it.
pub(super) fn val_loader(run: &Run, dataset: ImageDataset) -> Result<Images> {
    let recipe = &run.recipe;
    run.check_input(input_shape(&dataset, recipe.data.on_error)?)?;
    let loader = images(run, dataset, recipe.val_loading())?;
    let shards = recipe.shards().unwrap_or(1);
    let first_shard = isotrain::Shards::new(shards, 0, shards)?;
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
        let any_size = self.recipe.model.name.is_some_and(crate::ModelName::takes_any_size);
        if shape == self.input || (any_size && shape[0] == self.input[0]) {
            return Ok(());
        }
        Err(Error::Setting(format!(
            "the model takes images of {:?} (channels, height, width), and these are {shape:?}\n\
             hint: give `data.val_transforms` a resize and a center_crop",
            self.input
        )))
    }

    /// The model with its initial weights. Unless it `trains`, no layer needs the other shards.
    pub(super) fn wrap_model(&self, group: &ProcessGroup, trains: bool) -> Result<Net> {
        let Recipe { seed, model, train, loss, .. } = &self.recipe;
        // libtorch's generator takes only 32 bits, so the high ones are folded in.
        tch::manual_seed((seed ^ seed >> 32) as i64);
        let vs = nn::VarStore::new(Device::Cpu);
        let name = model.name.ok_or_else(|| unset("model.name"))?;
        let mut options = ParallelOptions::new(train.shards.unwrap_or(group.world_size()))
            .seed(*seed)
            .threads(train.threads)
            .broadcast_buffers(train.broadcast_buffers)
            .precision(train.precision)
            .on_non_finite(train.on_non_finite);
        let across =
            (trains && model.sync_batch_norm).then(|| options.cross_shard(group)).transpose()?;
        let classes = self.classes.len() as i64;
        let module = BuiltIn::synchronised(name, &vs.root(), self.input, classes, across.as_ref())?;
        model.freeze.iter().try_for_each(|prefix| isotrain::freeze(&vs, prefix))?;
        let mut classifier = Classifier::new(module).with_label_smoothing(loss.label_smoothing);
        if let Some(weights) = &loss.class_weights {
            classifier = classifier.with_class_weights(weights);
        }
        DataParallel::new(classifier, &vs, group, options)
    }
}
