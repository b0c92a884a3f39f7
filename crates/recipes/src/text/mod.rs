//! Text recognition: a CRNN, trained with CTC.

mod reader;

use isotrain::cross_shard::CrossShard;
use isotrain::data::images::{ImageBatch, Source};
use isotrain::data::{self, ImageTensors};
use isotrain::tch::nn;
use isotrain::{DataParallel, Device, Outputs, Result};
use isotrain_recipe_core::alphabet::{Alphabet, filled_width, text};
use isotrain_recipe_core::details::{MISTAKES, Misread, TextDetails};
use reader::Reader;

use crate::models::Crnn;
use crate::task::{Scored, Task};
use crate::{Details, Prediction, Run};

pub(crate) struct TextRecognition;

impl Task for TextRecognition {
    type Model = Reader;

    fn tensors(batch: ImageBatch, _: usize, device: Device) -> data::Result<ImageTensors> {
        ImageTensors::staged(&batch, device)
    }

    fn model(run: &Run, path: &nn::Path, across: Option<&CrossShard>) -> Result<Reader> {
        let crnn = Crnn::new(path, run.input[0], run.classes.len() as i64, across);
        Ok(Reader::new(crnn, Alphabet::from_class_names(&run.classes)?))
    }

    fn score(run: &Run, source: &dyn Source, outputs: &Outputs) -> Result<Scored> {
        let alphabet = Alphabet::from_class_names(&run.classes)?;
        let mut wrong = Vec::new();
        for (&index, read) in outputs.indices().iter().zip(reader::texts(outputs, &alphabet)?) {
            let edits = strsim::levenshtein(text(&source.target(index)), &read);
            wrong.extend((edits > 0).then_some((edits, index, read)));
        }
        wrong.sort_by_key(|(edits, ..)| std::cmp::Reverse(*edits));
        let misread = |(_, index, prediction)| Misread {
            path: source.describe(index),
            label: text(&source.target(index)).into(),
            prediction,
        };
        let mistakes = wrong.into_iter().take(MISTAKES).map(misread).collect();
        Ok(Scored { values: Vec::new(), details: Details::Text(TextDetails { mistakes }) })
    }

    fn predict(_: &Run, net: &DataParallel<Reader>, image: &ImageTensors) -> Result<Prediction> {
        let info = &image.info.0[0];
        let line =
            image.images.f_narrow(3, 0, filled_width(info.valid_ratio, info.padded_size[0]))?;
        net.model().best_guess(&net.forward(&line)?).map(Prediction::Text)
    }
}
