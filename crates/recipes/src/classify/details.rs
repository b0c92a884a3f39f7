//! What a validation says about each class and sample.

use isotrain::data::images::Source;
use isotrain::metrics::Confusion;
use isotrain::tch::Kind;
use isotrain::{Outputs, Result};
use serde::{Deserialize, Serialize};

use crate::task::MISTAKES;

/// A validation by class, and its worst mistakes.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClassDetails {
    /// In the order of their numbers.
    pub classes: Vec<ClassScore>,
    /// The counts by true class and guessed class.
    pub confusion: Confusion,
    /// Those that the model was surest of come first.
    pub mistakes: Vec<Mistake>,
}

/// How well one class is recognised.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct ClassScore {
    pub name: String,
    pub count: u32,
    pub precision: Option<f64>,
    pub recall: Option<f64>,
}

/// An image that was given the wrong class.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Mistake {
    /// Its number in the validation data.
    pub index: usize,
    pub path: String,
    pub label: String,
    pub prediction: String,
    /// The probability that the model gave its prediction.
    pub score: f64,
}

impl ClassDetails {
    pub(super) fn of(outputs: &Outputs, names: &[String], source: &dyn Source) -> Result<Self> {
        let confusion = Confusion::of(outputs)?;
        let score = |(class, (name, row)): (usize, (&String, &Vec<u32>))| ClassScore {
            name: name.clone(),
            count: row.iter().sum(),
            precision: confusion.precision(class),
            recall: confusion.recall(class),
        };
        let classes = names.iter().zip(&confusion.0).enumerate().map(score).collect();

        let logits = outputs.concat("logits")?;
        let (labels, guesses) = (
            Vec::<i64>::try_from(outputs.concat("labels")?)?,
            Vec::<i64>::try_from(logits.f_argmax(1, false)?)?,
        );
        let scores = Vec::<f64>::try_from(logits.f_softmax(1, Kind::Double)?.f_amax(1, false)?)?;
        let mut wrong: Vec<_> = (0..labels.len())
            .filter(|&at| labels[at] != guesses[at] && scores[at].is_finite())
            .collect();
        wrong.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let mistake = |at: usize| Mistake {
            index: outputs.indices()[at],
            path: source.describe(outputs.indices()[at]),
            label: names[labels[at] as usize].clone(),
            prediction: names[guesses[at] as usize].clone(),
            score: scores[at],
        };
        let mistakes = wrong.into_iter().take(MISTAKES).map(mistake).collect();
        Ok(Self { classes, confusion, mistakes })
    }
}
