//! A detector's validation: its scores by class, and what it found as COCO's result JSON.

use isotrain::data::images::Source;
use isotrain_recipe_core::details::{
    BoxDetails, BoxExample, BoxScore, CocoResult, EXAMPLES, FoundBox,
};

use super::found::Found;
use super::precision::{Tally, count_image};
use crate::task::Scored;
use crate::{Details, Run};

fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) =
        values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}

/// As `predict` shows them by default.
const LOWEST_SHOWN_SCORE: f64 = 0.3;

fn examples(
    run: &Run,
    source: &dyn Source,
    indices: &[usize],
    found: &[Vec<Found>],
) -> Vec<BoxExample> {
    let example = |(&index, found): (&usize, &Vec<Found>)| {
        let shown = found.iter().filter(|own| own.score >= LOWEST_SHOWN_SCORE);
        let named = |&Found { class, score, bbox }: &Found| FoundBox {
            label: run.classes[class as usize].clone(),
            score,
            bbox,
        };
        BoxExample { index, path: source.describe(index), boxes: shown.map(named).collect() }
    };
    indices
        .iter()
        .zip(found)
        .step_by(indices.len().div_ceil(EXAMPLES).max(1))
        .map(example)
        .collect()
}

/// Scores what was `found` in the images of `source` that `indices` names.
pub(super) fn score(
    run: &Run,
    source: &dyn Source,
    indices: &[usize],
    found: &[Vec<Found>],
) -> Scored {
    let id = |index: usize| source.image_id(index).unwrap_or(index.into());
    let mut images = Vec::from_iter(indices.iter().map(|&index| (id(index), index)).zip(found));
    // pycocotools ranks equal scores by their images' ids.
    images.sort_by(|((a, _), _), ((b, _), _)| {
        (a.as_i64(), a.as_str()).cmp(&(b.as_i64(), b.as_str()))
    });

    let categories = Vec::from_iter(run.data_classes.iter().map(|name| source.category_id(name)));
    let (mut tallies, mut results) = (vec![Tally::default(); run.classes.len()], Vec::new());
    for ((image_id, index), found) in images {
        count_image(&mut tallies, found, source.target(index).boxes());
        results.extend(found.iter().filter_map(|&Found { class, score, bbox }| {
            let category_id = categories.get(class as usize)?.clone()?;
            Some(CocoResult { image_id: image_id.clone(), category_id, bbox, score: score as f32 })
        }));
    }

    let scored = Vec::from_iter(
        tallies.into_iter().map(|tally| (tally.objects, tally.average_precisions())),
    );
    let defined = || scored.iter().filter_map(|(_, levels)| *levels);
    let values = [
        ("map", mean(defined().flatten())),
        ("ap50", mean(defined().map(|levels| levels[0]))),
        ("ap75", mean(defined().map(|levels| levels[5]))),
    ];
    let classes = run.classes.iter().zip(&scored).map(|(name, &(count, levels))| BoxScore {
        name: name.clone(),
        count,
        ap: levels.map(mean),
        ap50: levels.map(|levels| levels[0]),
    });
    Scored {
        values: values.map(|(name, value)| (name.into(), value)).into(),
        details: Details::Boxes(BoxDetails {
            classes: classes.collect(),
            examples: examples(run, source, indices, found),
            results,
        }),
    }
}
