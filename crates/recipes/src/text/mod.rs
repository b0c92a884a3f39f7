//! Text recognition: a CRNN, trained with CTC.

mod alphabet;
mod reader;

use alphabet::Alphabet;
use isotrain::cross_shard::CrossShard;
use isotrain::data::images::{ImageBatch, LabelKind, Source, Target};
use isotrain::data::{self, ImageTensors};
use isotrain::tch::nn;
use isotrain::{DataParallel, Error, Outputs, Result};
use reader::Reader;
use serde::{Deserialize, Serialize};

use crate::models::Crnn;
use crate::task::{MISTAKES, Scored, Task, require_labels};
use crate::{Data, Details, Prediction, Recipe, Run};

pub(crate) struct TextRecognition;

/// A validation's worst mistakes.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TextDetails {
    /// Those with the most wrong characters come first.
    pub mistakes: Vec<Misread>,
}

/// A line that was read wrongly.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Misread {
    pub path: String,
    pub label: String,
    pub read: String,
}

fn text(target: &Target) -> &str {
    if let Target::Text(text) = target { text } else { "" }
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

    fn tensors(batch: ImageBatch, _: usize) -> data::Result<ImageTensors> {
        ImageTensors::new(batch)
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
        let misread = |(_, index, read)| Misread {
            path: source.describe(index),
            label: text(&source.target(index)).into(),
            read,
        };
        let mistakes = wrong.into_iter().take(MISTAKES).map(misread).collect();
        Ok(Scored { values: Vec::new(), details: Details::Text(TextDetails { mistakes }) })
    }

    fn predict(_: &Run, net: &DataParallel<Reader>, image: &ImageTensors) -> Result<Prediction> {
        let line = image.images.f_narrow(3, 0, reader::filled_width(&image.info.0[0]))?;
        net.model().best_guess(&net.forward(&line)?).map(Prediction::Text)
    }
}
