//! Text recognition: a CRNN, trained with CTC.

mod alphabet;
mod reader;

use alphabet::{Alphabet, frames_needed};
use isotrain::cross_shard::CrossShard;
use isotrain::data::images::{ImageBatch, LabelKind, Source, Target};
use isotrain::data::{self, Dataset, ImageTensors, SampleKey};
use isotrain::tch::nn;
use isotrain::{DataParallel, Device, Error, Outputs, Result};
use isotrain_recipe_core::details::{MISTAKES, Misread, TextDetails};
use reader::Reader;

use crate::models::Crnn;
use crate::task::{Scored, Task, require_labels};
use crate::{Data, Details, Prediction, Recipe, Run};

/// How many training lines are measured before the run.
const LINES_TRIED: usize = 200;

pub(crate) struct TextRecognition;

/// Spaces at the ends cannot be seen.
fn text(target: &Target) -> &str {
    if let Target::Text(text) = target { text.trim() } else { "" }
}

impl Task for TextRecognition {
    type Model = Reader;

    fn class_names(recipe: &Recipe, data: &Data) -> Result<Vec<String>> {
        require_labels(recipe, data, LabelKind::Text)?;
        match Alphabet::of(&*data.splits.train) {
            alphabet if alphabet.is_empty() => Err(Error::Setting("all texts are empty".into())),
            alphabet => Ok(alphabet.class_names()),
        }
    }

    fn check_training_data(run: &Run, data: &Data) -> Result<()> {
        let (alphabet, lines) = (Alphabet::from_class_names(&run.classes)?, data.train_dataset()?);
        let spread = (0..lines.len()).step_by(lines.len().div_ceil(LINES_TRIED).max(1));
        let tried =
            Vec::from_iter(spread.filter_map(|index| lines.sample(&SampleKey::new(index)).ok()));
        let shortfalls = Vec::from_iter(tried.iter().filter_map(|line| {
            let width = reader::filled_width(line.valid_ratio, line.image.width());
            let needed = frames_needed(&alphabet.encode(text(&line.target)));
            (needed > Crnn::frames(width)).then_some((
                line.key.index,
                needed * Crnn::FRAME_WIDTH,
                width,
            ))
        }));
        let Some(&(index, needed, width)) = shortfalls.first() else { return Ok(()) };
        let problem = format!(
            "{} of {} lines that were tried are too narrow for their text, and cannot be learnt: {} needs {needed} pixels, and has {width}\n\
             hint: raise the `max_width`, `min_width` or `height` of the text_line transform",
            shortfalls.len(),
            tried.len(),
            data.splits.train.describe(index)
        );
        if shortfalls.len() == tried.len() {
            return Err(Error::Setting(problem));
        }
        tracing::warn!("{problem}");
        Ok(())
    }

    fn tensors(batch: ImageBatch, _: usize, device: Device) -> data::Result<ImageTensors> {
        ImageTensors::on(device, batch)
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
        let line = image.images.f_narrow(
            3,
            0,
            reader::filled_width(info.valid_ratio, info.padded_size[0]),
        )?;
        net.model().best_guess(&net.forward(&line)?).map(Prediction::Text)
    }
}
