//! Reads a whole data set, to find what would trouble a run.

use std::collections::HashMap;

use serde::Serialize;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::{DecodeOptions, Source, Splits};
use crate::parallel::map_indices;
use crate::{Error, Unreadable};

/// What [`check`] found.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CheckReport {
    /// In the order of the classes' numbers.
    pub classes: Vec<ClassCount>,
    /// Those of training, then those of validation.
    pub unreadable: Vec<Unreadable>,
    /// Validation images that are also trained on.
    pub duplicates: Vec<Duplicate>,
}

/// How many images, or else boxes, a class has.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct ClassCount {
    pub name: String,
    pub train: usize,
    pub val: usize,
}

/// Where two images with the same pixels are.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Duplicate {
    pub train: String,
    pub val: String,
}

/// Decodes every image on `threads` threads, and calls `tick` after each.
pub fn check(
    splits: &Splits,
    decoding: DecodeOptions,
    threads: usize,
    tick: impl Fn() + Sync,
) -> CheckReport {
    let mut report = CheckReport::default();
    let mut read = |source: &dyn Source| {
        let outcomes = map_indices(source.len(), threads, |index| {
            let hash = hash_pixels(source, index, decoding);
            tick();
            hash
        });
        let keep = |(index, outcome): (usize, Result<u128, Box<Unreadable>>)| {
            Some((outcome.map_err(|problem| report.unreadable.push(*problem)).ok()?, index))
        };
        outcomes.into_iter().enumerate().filter_map(keep).collect::<Vec<_>>()
    };
    // Reversed, so that the first of equal images is the one that is named.
    let trained_on: HashMap<_, _> = read(&*splits.train).into_iter().rev().collect();
    if let Some(val) = &splits.val {
        let duplicate = |(hash, index)| {
            let train = splits.train.describe(*trained_on.get(&hash)?);
            Some(Duplicate { train, val: val.describe(index) })
        };
        report.duplicates = read(&**val).into_iter().filter_map(duplicate).collect();
    }
    let [train, val] = [Some(&splits.train), splits.val.as_ref()]
        .map(|source| source.map_or_else(HashMap::new, |source| count_classes(&**source)));
    let count = |(class, name): (u32, &String)| {
        let [train, val] = [&train, &val].map(|counts| counts.get(&class).copied().unwrap_or(0));
        ClassCount { name: name.clone(), train, val }
    };
    report.classes = (0..).zip(&splits.classes).map(count).collect();
    report
}

fn hash_pixels(
    source: &dyn Source,
    index: usize,
    decoding: DecodeOptions,
) -> Result<u128, Box<Unreadable>> {
    let (path, reason) = match source.image(index, decoding) {
        Ok(image) => return Ok(xxh3_128_with_seed(image.pixels(), image.width() as u64)),
        Err(Error::Unreadable { path, reason }) => (path, reason),
        Err(other) => (source.describe(index), other.to_string()),
    };
    Err(Box::new(Unreadable { index, path, reason }))
}

fn count_classes(source: &dyn Source) -> HashMap<u32, usize> {
    let mut counts = HashMap::new();
    for target in (0..source.len()).map(|index| source.target(index)) {
        for class in target.boxes().iter().map(|found| found.class).chain(target.class()) {
            *counts.entry(class).or_default() += 1;
        }
    }
    counts
}
