//! What a validation says about each class and sample.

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
    pub(crate) mistakes: Vec<Mistake>,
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

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Mistake {
    /// The sample's number in the validation data.
    pub index: usize,
    pub label: usize,
    pub guess: usize,
    /// The probability that the model gave its guess.
    pub score: f64,
}

impl ClassDetails {
    pub(super) fn of(outputs: &Outputs, names: &[String]) -> Result<Self> {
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
        let wrong = (0..labels.len())
            .filter(|&index| labels[index] != guesses[index] && scores[index].is_finite());
        let mut mistakes: Vec<_> = wrong
            .map(|index| Mistake {
                index: outputs.indices()[index],
                label: labels[index] as usize,
                guess: guesses[index] as usize,
                score: scores[index],
            })
            .collect();
        mistakes.sort_by(|a, b| b.score.total_cmp(&a.score));
        mistakes.truncate(MISTAKES);
        Ok(Self { classes, confusion, mistakes })
    }
}
