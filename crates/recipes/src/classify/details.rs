//! What a validation says about each class and sample.

use isotrain::data::images::Source;
use isotrain::metrics::Confusion;
use isotrain::tch::Kind;
use isotrain::{Outputs, Result};
use isotrain_recipe_core::details::{ClassDetails, ClassScore, MISTAKES, Mistake};

pub(super) fn class_details(
    outputs: &Outputs,
    names: &[String],
    source: &dyn Source,
) -> Result<ClassDetails> {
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
    Ok(ClassDetails { classes, confusion: confusion.0, mistakes })
}
