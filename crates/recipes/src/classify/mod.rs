//! Image classification.

mod details;
mod probe;

use isotrain::cross_shard::CrossShard;
use isotrain::data::images::{ImageBatch, Source};
use isotrain::data::{self, ImageTensors, staged_class_tensors};
use isotrain::metrics::{Metric, PrecisionRecall, TopK};
use isotrain::nested::to_cpu;
use isotrain::tch::{Kind, Tensor, nn};
use isotrain::{Classifier, DataParallel, Device, Outputs, Result};

pub(crate) use probe::LinearProbe;

use crate::models::BuiltIn;
use crate::task::{Scored, Task};
use crate::{Details, Guess, Prediction, Recipe, Run};
use isotrain_recipe_core::data::unset;

pub(crate) struct Classification;

impl Task for Classification {
    type Model = Classifier<BuiltIn>;

    fn tensors(
        batch: ImageBatch,
        classes: usize,
        device: Device,
    ) -> data::Result<(Tensor, Tensor)> {
        staged_class_tensors(&batch, classes, device)
    }

    fn model(run: &Run, path: &nn::Path, across: Option<&CrossShard>) -> Result<Self::Model> {
        let Recipe { model, loss, .. } = &run.recipe;
        let name = model.name.ok_or_else(|| unset("model.name"))?;
        let module =
            BuiltIn::synchronised(name, path, run.input, run.classes.len() as i64, across)?;
        let module =
            if run.recipe.freezes_statistics() { module.with_frozen_statistics() } else { module };
        let classifier =
            Classifier::new(module).without_logits().with_label_smoothing(loss.label_smoothing);
        Ok(match &loss.class_weights {
            Some(weights) => classifier.with_class_weights(weights),
            None => classifier,
        })
    }

    fn score(run: &Run, source: &dyn Source, outputs: &Outputs) -> Result<Scored> {
        let mut values = Vec::new();
        for &k in &run.recipe.val.top_k {
            values.extend(TopK(k).compute(outputs)?);
        }
        values.extend(PrecisionRecall.compute(outputs)?);
        Ok(Scored {
            values,
            details: Details::Classes(details::class_details(outputs, &run.classes, source)?),
        })
    }

    fn predict(
        run: &Run,
        net: &DataParallel<Self::Model>,
        image: &ImageTensors,
    ) -> Result<Prediction> {
        let scores =
            to_cpu(&net.forward(&image.images)?)?.f_softmax(1, Kind::Double)?.f_squeeze_dim(0)?;
        let scores = run.classes.iter().zip(Vec::<f64>::try_from(scores)?);
        let mut guesses =
            Vec::from_iter(scores.map(|(label, score)| Guess { label: label.clone(), score }));
        guesses.sort_by(|a, b| b.score.total_cmp(&a.score));
        Ok(Prediction::Classes(guesses))
    }
}
