//! The images that a recipe names, and the data sets and loaders that it makes of them.

pub mod canvas;
pub(crate) mod class_names;
mod for_task;
mod generated;
mod memory;
mod preview;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use canvas::encode_png;
pub use generated::{Generated, SAMPLE_ROOT, SCHEME as GENERATED_SCHEME};
use isotrain_comm::Group;
use isotrain_core::{Error, Result};
use isotrain_data::images::{
    self, Cache, CheckReport, DecodeOptions, Format, ImageDataset, LabelKind, Normalize, Source,
    SourceOptions, Splits,
};
use isotrain_data::{self as data, Dataset, Loader, LoaderOptions, OnError};
pub use preview::Preview;

use crate::recipe::{Column, SamplerName, Step, TransformSpec};
use crate::{Recipe, RunInfo, TaskName};

/// A recipe's images, indexed.
pub struct Data {
    /// The sources.
    pub splits: Splits,
    pub recipe: Recipe,
    /// Of training and of validation.
    pub caches: [Option<Cache>; 2],
}

pub fn unset(key: &str) -> Error {
    Error::Setting(format!("`{key}` is not set"))
}

pub fn loader<D: Dataset>(dataset: D, options: LoaderOptions) -> Result<Loader<D::Batch>> {
    Loader::new(dataset, options).map_err(|error| match error {
        data::Error::TooFewSamples { .. } => {
            Error::Setting(format!("{error}\nhint: lower train.batch_size"))
        }
        other => Error::Setting(other.to_string()),
    })
}

impl Recipe {
    fn source_options(&self) -> SourceOptions {
        let (keys, mut options) = (&self.data, SourceOptions::default());
        options.format = keys.format;
        options.images = keys.images.clone();
        let reads_text = self.task() == TaskName::TextRecognition;
        options.labels = keys.labels.or(reads_text.then_some(LabelKind::Text));
        options.label_column = keys.label_column.as_ref().map(|column| match column {
            Column::Number(number) => number.to_string(),
            Column::Name(name) => name.clone(),
        });
        options.prefers_boxes =
            self.task() == TaskName::Detection || keys.labels == Some(LabelKind::Boxes);
        options.trust_labels = keys.trust_labels;
        options.encoding = keys.encoding.clone();
        options.exif_rotation = keys.exif_rotation;
        options.val_root = keys.val_root.clone();
        options.val_split = keys.val_split;
        options.val_share = keys.val_share;
        options.split_seed = keys.split_seed;
        options.allow_missing = keys.on_error == OnError::Skip;
        options.ignore_labels = self.task() == TaskName::Generation;
        options
    }

    pub fn decoding(&self) -> DecodeOptions {
        let mut options = DecodeOptions::default();
        options.exif_rotation = self.data.exif_rotation;
        options
    }

    pub fn train_loading(&self) -> LoaderOptions {
        LoaderOptions::training(self.train.batch_size, self.seed)
            .shuffle(self.data.sampler != SamplerName::InOrder)
            .balanced(self.data.sampler == SamplerName::Balanced)
            .drop_last(self.data.drop_last)
            .on_error(self.data.on_error)
            .workers(self.data.workers)
    }

    pub fn val_loading(&self) -> LoaderOptions {
        LoaderOptions::validation(self.train.batch_size)
            .on_error(self.data.on_error)
            .workers(self.data.workers)
    }

    pub fn dataset(
        &self,
        source: Arc<dyn Source>,
        channels: usize,
        specs: &[TransformSpec],
    ) -> Result<ImageDataset> {
        self.check_images_fit(specs)?;
        let normalize =
            Normalize::new(&self.data.mean, &self.data.std, channels).map_err(|error| {
                Error::Setting(format!("`data.mean` and `data.std` do not suit the data: {error}"))
            })?;
        let takes_ragged = matches!(self.task(), TaskName::TextRecognition | TaskName::Detection);
        let plain = ImageDataset::new(source, normalize)
            .decoding(self.decoding())
            .pad_batches(takes_ragged || specs.iter().any(TransformSpec::wants_padded_batches));
        specs.iter().try_fold(plain, |dataset, spec| {
            Ok(match spec.build(&self.data).map_err(Error::Setting)? {
                Step::Sample(transform) => dataset.transform(transform),
                Step::Mix(mix) => dataset.mix(mix),
            })
        })
    }
}

impl Data {
    /// Indexes the recipe's data.
    pub fn open(recipe: &Recipe) -> Result<Self> {
        Self::open_new(recipe, recipe.source_options())
    }

    /// The same, but listed files that do not exist are left for [`check`](Self::check) to report.
    pub fn open_allowing_missing(recipe: &Recipe) -> Result<Self> {
        let mut options = recipe.source_options();
        options.allow_missing = true;
        Self::open_new(recipe, options)
    }

    /// With the classes numbered as the run's model has them.
    pub fn of_run(run: &RunInfo) -> Result<Self> {
        Self::open_as_stored(&run.recipe, &run.data_classes)
    }

    /// For a run that goes on with the classes that it has `stored`, which are read as they were at
    /// its start, even if a new run would refuse or reorder them.
    pub fn to_resume(recipe: &Recipe, stored: &[String]) -> Result<Self> {
        let sorted = |names: &[String]| BTreeSet::from_iter(names.iter().cloned());
        match Self::open(recipe) {
            Ok(data) if data.splits.classes == stored => Ok(data),
            Ok(data) if sorted(&data.splits.classes) == sorted(stored) => {
                Self::open_as_stored(recipe, stored)
            }
            Ok(data) => {
                let earlier = Self::open_as_stored(recipe, stored).ok();
                Ok(earlier
                    .filter(|earlier| earlier.splits.format != data.splits.format)
                    .unwrap_or(data))
            }
            Err(refusal) => {
                let notice = format!("the run goes on, but a new one would be refused: {refusal}");
                let mut data = Self::open_as_stored(recipe, stored).map_err(|_| refusal)?;
                data.splits.notices.push(notice);
                Ok(data)
            }
        }
    }

    fn open_as_stored(recipe: &Recipe, classes: &[String]) -> Result<Self> {
        let mut options = recipe.source_options();
        options.classes = Some(classes.into());
        options.trust_labels = true;
        Self::open_with(recipe, &options)
    }

    /// With the classes in the order of `data.classes`, if that has the data's own names.
    fn open_new(recipe: &Recipe, mut options: SourceOptions) -> Result<Self> {
        let mut data = Self::open_with(recipe, &options)?;
        let Some(named) = &recipe.data.classes else { return Ok(data) };
        let Splits { classes, format, notices, .. } = &mut data.splits;
        options.classes = class_names::reordered(named, classes);
        if options.classes.is_some() {
            return Self::open_with(recipe, &options);
        }
        notices.extend(class_names::check_renaming(named, classes, *format)?);
        Ok(data)
    }

    fn open_with(recipe: &Recipe, options: &SourceOptions) -> Result<Self> {
        let root = generated::locate(recipe.data_root().ok_or_else(|| unset("data.root"))?)?;
        let mut options = options.clone();
        options.val_root = options.val_root.as_deref().map(generated::locate).transpose()?;
        let splits = Splits::open(&root, &options).or_else(|error| match options.labels {
            // Text was only presumed. If the labels cannot be that, the task says what they are for.
            Some(LabelKind::Text) if recipe.data.labels.is_none() => {
                options.labels = None;
                let other = Splits::open(&root, &options).ok();
                other
                    .filter(|other| {
                        matches!(other.format, Format::Folders | Format::Idx)
                            || other.labels == LabelKind::Boxes
                    })
                    .ok_or(error)
            }
            _ => Err(error),
        })?;
        Ok(Self { splits, recipe: recipe.clone(), caches: [None, None] })
    }

    /// Logs what the user should know about the data.
    pub fn announce(&self) {
        let Self { splits, recipe, .. } = self;
        if let Some(Ok(Some(set))) = recipe.data_root().map(Generated::named)
            && set.is_drawn()
        {
            tracing::info!("these images are generated, and are in {}", set.folder().display());
        }
        splits.notices.iter().for_each(|notice| tracing::warn!("{notice}"));
        let scales = recipe.data.train_transforms.iter().map(TransformSpec::scales_by_shard).max();
        if let Some((scales, shards)) =
            scales.zip(recipe.shards()).filter(|(scales, shards)| scales > shards)
        {
            tracing::warn!(
                "each shard has one scale, so only the first {shards} of the {scales} scales are used"
            );
        }
        if let Some(val) = splits.val.as_ref().filter(|_| splits.held_out) {
            tracing::info!(
                "holding out {} of {} images for validation (data.val_share = {})",
                val.len(),
                val.len() + splits.train.len(),
                recipe.data.val_share
            );
        }
    }

    /// Makes the cache that `data.cache` asks for, if any. Every rank must call it.
    pub fn share_cache(&mut self, group: &Group) -> Result<()> {
        let lengths =
            [self.splits.train.len(), self.splits.val.as_ref().map_or(0, |val| val.len())];
        if let Some(bytes @ 1..) = self.recipe.data.cache.bytes() {
            self.caches = Cache::shared(group, bytes, lengths)?.map(Some);
        }
        Ok(())
    }

    /// The data's class names, or those that `data.classes` puts in their place.
    pub fn class_names(&self) -> Result<Vec<String>> {
        match (&self.recipe.data.classes, &self.splits.classes) {
            (Some(named), found) if named.len() != found.len() => Err(Error::Setting(format!(
                "`data.classes` has {} names, but the data has {} classes",
                named.len(),
                found.len()
            ))),
            (Some(named), found) => Ok(class_names::renamed(named, found)),
            (None, found) => Ok(found.clone()),
        }
    }

    /// The training images, with their transforms and groups.
    pub fn train_dataset(&self) -> Result<ImageDataset> {
        let (source, keys) = (&self.splits.train, &self.recipe.data);
        let dataset =
            self.recipe.dataset(source.clone(), source.channels(), &keys.train_transforms)?;
        let dataset = dataset.cache(self.caches[0].clone());
        Ok(if keys.sampler == SamplerName::Group { dataset.group_by_aspect()? } else { dataset })
    }

    /// The training images, with the validation's transforms.
    pub fn unaugmented_dataset(&self) -> Result<ImageDataset> {
        let (source, specs) = (&self.splits.train, &self.recipe.data.val_transforms);
        Ok(self
            .recipe
            .dataset(source.clone(), source.channels(), specs)?
            .cache(self.caches[0].clone()))
    }

    /// The validation images with their transforms, if there are any.
    pub fn val_dataset(&self) -> Result<Option<ImageDataset>> {
        let Some(source) = self.splits.val.clone() else { return Ok(None) };
        let (channels, specs) = (self.splits.train.channels(), &self.recipe.data.val_transforms);
        Ok(Some(self.recipe.dataset(source, channels, specs)?.cache(self.caches[1].clone())))
    }

    /// Decodes every image on `threads` threads, and calls `tick` after each.
    pub fn check(&self, threads: usize, tick: impl Fn() + Sync) -> Result<CheckReport> {
        let names = self.class_names()?;
        let mut report = images::check(&self.splits, self.recipe.decoding(), threads, tick);
        report.classes.iter_mut().zip(names).for_each(|(class, name)| class.name = name);
        Ok(report)
    }

    /// The fingerprint of the validation images, if they were taken from the training images.
    pub fn held_out(&self) -> Option<u64> {
        self.splits.val.as_ref().filter(|_| self.splits.held_out).map(|val| val.fingerprint())
    }
}
