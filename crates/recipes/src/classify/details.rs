//! What a validation says about each class and sample.

use isotrain::data::images::Source;
use isotrain::metrics::ConfusionPairs;
use isotrain::{Outputs, Result};
use isotrain_recipe_core::details::{ClassDetails, ClassScore, LARGEST_MATRIX, MISTAKES, Mistake};

pub(super) fn class_details(
    outputs: &Outputs,
    names: &[String],
    source: &dyn Source,
) -> Result<ClassDetails> {
    let pairs = ConfusionPairs::of(outputs)?;
    let score = |(class, name): (u32, &String)| ClassScore {
        name: name.clone(),
        count: pairs.samples_of(class),
        precision: pairs.precision(class),
        recall: pairs.recall(class),
    };
    let classes = (0..).zip(names).map(score).collect();
    let confusion = (names.len() <= LARGEST_MATRIX).then(|| {
        let mut rows = vec![vec![0; names.len()]; names.len()];
        pairs.iter().for_each(|[label, guess, count]| rows[label as usize][guess as usize] = count);
        rows
    });
    let confusion_pairs = confusion.is_none().then(|| pairs.iter().collect());

    let labels = Vec::<i64>::try_from(outputs.concat("labels")?)?;
    let guesses = Vec::<i64>::try_from(outputs.concat("guesses")?)?;
    let scores = Vec::<f64>::try_from(outputs.concat("scores")?)?;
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
    Ok(ClassDetails { classes, confusion, confusion_pairs, mistakes })
}
