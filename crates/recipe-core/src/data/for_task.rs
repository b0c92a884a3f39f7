//! What a recipe's task and model ask of its data. `train` and `data check` both apply it.

use isotrain_comm::Shards;
use isotrain_core::schedule::Curve;
use isotrain_core::{Error, Result};
use isotrain_data::images::{ImageDataset, LabelKind, Source};
use isotrain_data::{self as data, Dataset, OnError, SampleKey};

use super::{Data, loader};
use crate::alphabet::{self, Alphabet, FRAME_WIDTH};
use crate::{ModelName, Recipe, TaskName};

/// How many training lines are measured before the run.
const LINES_TRIED: usize = 200;

fn refuse<T>(problem: impl Into<String>) -> Result<T> {
    Err(Error::Setting(problem.into()))
}

/// The channels, height and width of the first image that `on_error` does not skip.
pub(super) fn first_shape(dataset: &ImageDataset, on_error: OnError) -> Result<[i64; 3]> {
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

impl Recipe {
    /// The channels, height and width of the first image that is not skipped.
    pub fn input_shape(&self, dataset: &ImageDataset) -> Result<[i64; 3]> {
        first_shape(dataset, self.data.on_error)
    }

    /// Fails unless a model that was built for `input` takes images of this `shape`.
    pub fn check_input(&self, input: [i64; 3], shape: [i64; 3]) -> Result<()> {
        let any_size = self.model.name.is_some_and(ModelName::takes_any_size);
        if shape == input || (any_size && shape[0] == input[0]) {
            return Ok(());
        }
        refuse(format!(
            "the model takes images of {input:?} (channels, height, width), and these are {shape:?}\n\
             hint: give `data.val_transforms` a resize and a center_crop"
        ))
    }
}

impl Data {
    /// What the model's outputs stand for, if the labels suit the task.
    pub fn model_classes(&self) -> Result<Vec<String>> {
        match self.recipe.task() {
            TaskName::Generation => Ok(Vec::new()),
            TaskName::Classification => {
                self.require(LabelKind::Classes).and_then(|()| self.classifiers_classes())
            }
            TaskName::Detection => {
                match self.require(LabelKind::Boxes).and_then(|()| self.class_names())? {
                    names if names.is_empty() => refuse("the data has no categories"),
                    names => Ok(names),
                }
            }
            TaskName::TextRecognition => {
                match self.require(LabelKind::Text).map(|()| Alphabet::of(&*self.splits.train))? {
                    alphabet if alphabet.is_empty() => refuse("all texts are empty"),
                    alphabet => Ok(alphabet.class_names()),
                }
            }
        }
    }

    fn require(&self, wanted: LabelKind) -> Result<()> {
        let (task, found) = (self.recipe.task(), self.splits.labels);
        let models = match found {
            _ if found == wanted => return Ok(()),
            LabelKind::Text => "crnn",
            LabelKind::Boxes => "centernet",
            _ => "a classifier, such as resnet18",
        };
        refuse(format!(
            "{task} needs {wanted} for labels, and the data's are {found}\nhint: for {found}, `model.name` must be {models}"
        ))
    }

    fn classifiers_classes(&self) -> Result<Vec<String>> {
        let names = self.class_names()?;
        match (&names[..], &self.recipe.loss.class_weights) {
            ([only], _) => refuse(format!(
                "a classifier needs two classes or more, and the data has only `{only}`"
            )),
            (_, Some(weights)) if weights.len() != names.len() => refuse(format!(
                "`loss.class_weights` has {} values, but the data has {} classes",
                weights.len(),
                names.len()
            )),
            _ => Ok(names),
        }
    }

    /// Refuses data from which nothing can be learnt, or that lacks the validation which is needed.
    pub fn check_learnable(&self, classes: &[String]) -> Result<()> {
        let Recipe { val, schedule, .. } = &self.recipe;
        let is_watched =
            val.patience.is_some() || matches!(schedule.lr, Some(Curve::Plateau { .. }));
        match self.recipe.task() {
            _ if is_watched && self.splits.val.is_none() => refuse(
                "`val.patience` and a plateau schedule need validation images, and the data has none",
            ),
            TaskName::Detection => self.check_boxes(),
            TaskName::TextRecognition => self.check_lines(&Alphabet::from_class_names(classes)?),
            _ => Ok(()),
        }
    }

    fn check_boxes(&self) -> Result<()> {
        let has_boxes = |source: &dyn Source| {
            (0..source.len())
                .any(|index| source.target(index).boxes().iter().any(|found| !found.crowd))
        };
        match self.splits.val.as_deref() {
            _ if !has_boxes(&*self.splits.train) => refuse("no training image has a box"),
            Some(val) if self.recipe.metric() != "loss" && !has_boxes(val) => refuse(
                "no validation image has a box, so there is no precision\nhint: change `data.split_seed` or `data.val_share`, or set `val.metric = \"loss\"`",
            ),
            _ => Ok(()),
        }
    }

    fn check_lines(&self, alphabet: &Alphabet) -> Result<()> {
        let lines = self.train_dataset()?;
        let spread = (0..lines.len()).step_by(lines.len().div_ceil(LINES_TRIED).max(1));
        let tried =
            Vec::from_iter(spread.filter_map(|index| lines.sample(&SampleKey::new(index)).ok()));
        let shortfalls = Vec::from_iter(tried.iter().filter_map(|line| {
            let width = alphabet::filled_width(line.valid_ratio, line.image.width());
            let needed = alphabet::frames_needed(&alphabet.encode(alphabet::text(&line.target)));
            (needed > alphabet::frames(width)).then_some((
                line.key.index,
                needed * FRAME_WIDTH,
                width,
            ))
        }));
        let Some(&(index, needed, width)) = shortfalls.first() else { return Ok(()) };
        let problem = format!(
            "{} of {} lines that were tried are too narrow for their text, and cannot be learnt: {} needs {needed} pixels, and has {width}\n\
             hint: raise the `max_width`, `min_width` or `height` of the text_line transform",
            shortfalls.len(),
            tried.len(),
            self.splits.train.describe(index)
        );
        if shortfalls.len() == tried.len() {
            return refuse(problem);
        }
        tracing::warn!("{problem}");
        Ok(())
    }

    /// Does with the data all that `train` does up to its first step. Unreadable images are passed over.
    pub fn rehearse_training(&self) -> Result<()> {
        let Some(model) = self.recipe.model.name else { return Ok(()) };
        let (recipe, classes) = (&self.recipe, self.model_classes()?);
        let train = self.train_dataset()?;
        let input = first_shape(&train, OnError::Skip)?;
        self.check_learnable(&classes)?;
        model.check_sides(input[2], input[1])?;
        let shards = recipe.shards().unwrap_or(1);
        // It may be trained on any number of hosts, so only one shard's batch must fit.
        self.check_batch_fits(input, shards, 1)?;
        let mut loaders = vec![loader(train, recipe.train_loading().on_error(OnError::Skip))?];
        if let Some(val) = self.val_dataset()? {
            recipe.check_input(input, first_shape(&val, OnError::Skip)?)?;
            loaders.push(loader(val, recipe.val_loading().on_error(OnError::Skip))?);
        }
        let first_shard = Shards::new(shards, 0, shards)?;
        Ok(loaders
            .iter()
            .flat_map(|loader| loader.steps(first_shard, 0..1))
            .try_for_each(|batch| batch.map(drop))?)
    }
}
