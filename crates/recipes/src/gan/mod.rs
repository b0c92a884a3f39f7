//! Image generation: a generator and a discriminator, each with a phase and an optimizer.

mod model;
mod samples;

use isotrain::cross_shard::CrossShard;
use isotrain::data::images::{ImageBatch, Source};
use isotrain::data::{self, ImageTensors};
use isotrain::tch::{Tensor, nn};
use isotrain::{DataParallel, Device, Error, Outputs, Phase, Result, Runner};
use model::{DISCRIMINATOR, GENERATOR, GanModel};
use samples::SampleGrids;
pub use samples::sample;

use crate::task::{Scored, Task};
use crate::{Prediction, Run};

pub(crate) struct Generation;

pub(crate) fn only_samples() -> Error {
    Error::Setting(
        "a GAN has no score and takes no image\nhint: `isotrain sample` draws from it".into(),
    )
}

impl Task for Generation {
    type Model = GanModel;

    fn tensors(batch: ImageBatch, _: usize, device: Device) -> data::Result<Tensor> {
        Ok(ImageTensors::staged(&batch, device)?.images)
    }

    fn model(run: &Run, path: &nn::Path, across: Option<&CrossShard>) -> Result<GanModel> {
        GanModel::new(run, path, across)
    }

    fn phases() -> Vec<Phase> {
        [DISCRIMINATOR, GENERATOR]
            .map(|name| Phase::new(name).training(&[&format!("{name}.")]))
            .into()
    }

    fn add_hooks(runner: Runner<GanModel>, run: &Run) -> Result<Runner<GanModel>> {
        Ok(runner.hook(SampleGrids::new(run)?))
    }

    fn score(_: &Run, _: &dyn Source, _: &Outputs) -> Result<Scored> {
        Err(only_samples())
    }

    fn predict(_: &Run, _: &DataParallel<GanModel>, _: &ImageTensors) -> Result<Prediction> {
        Err(only_samples())
    }
}
