//! What all tasks share: training, scoring and predicting, around the parts that a [`Task`] gives.

mod evaluate;
mod loaders;
mod model;
mod predict;
mod train;

pub use evaluate::{Evaluation, evaluate};
use isotrain::cross_shard::CrossShard;
use isotrain::data::images::{ImageBatch, Source};
use isotrain::data::{self, ImageTensors};
use isotrain::tch::nn;
use isotrain::{DataParallel, Device, Model, Outputs, Phase, Result, Runner};
pub use predict::{Guess, Prediction, Predictor};
pub use train::{TrainOptions, Trained, train};

use crate::{Details, Run};

/// Joins a kind of model to a kind of labels.
pub(crate) trait Task: 'static {
    type Model: Model<Batch: Send + 'static> + 'static;

    /// Runs on the loader's threads, and leaves the images in the host's memory.
    fn tensors(
        batch: ImageBatch,
        classes: usize,
        device: Device,
    ) -> data::Result<<Self::Model as Model>::Batch>;

    /// `across` is given in training, if the recipe has layers that talk across shards.
    fn model(run: &Run, path: &nn::Path, across: Option<&CrossShard>) -> Result<Self::Model>;

    /// Each gets an optimizer of its own.
    fn phases() -> Vec<Phase> {
        vec![Phase::default()]
    }

    fn add_hooks(runner: Runner<Self::Model>, _: &Run) -> Result<Runner<Self::Model>> {
        Ok(runner)
    }

    /// Judges what the validation steps output for the images of `source`.
    fn score(run: &Run, source: &dyn Source, outputs: &Outputs) -> Result<Scored>;

    /// `image` is a batch of one.
    fn predict(
        run: &Run,
        net: &DataParallel<Self::Model>,
        image: &ImageTensors,
    ) -> Result<Prediction>;
}

pub(crate) struct Scored {
    /// These join the values that the steps logged.
    pub values: Vec<(String, f64)>,
    pub details: Details,
}

/// Calls a function that is generic over a [`Task`] with the recipe's.
macro_rules! with_task {
    ($recipe:expr, $function:ident $arguments:tt) => {
        match $recipe.task() {
            $crate::TaskName::Classification => $function::<$crate::classify::Classification> $arguments,
            $crate::TaskName::TextRecognition => $function::<$crate::text::TextRecognition> $arguments,
            $crate::TaskName::Detection => $function::<$crate::detect::Detection> $arguments,
            $crate::TaskName::Generation => $function::<$crate::gan::Generation> $arguments,
        }
    };
}
use with_task;
