//! `data.classes`: new names for the data's classes, or its own names in another order.

use std::collections::HashMap;

use isotrain_core::{Error, Result};
use isotrain_data::images::Format;

/// For each of `named`, the place in `found` of the class that it names, if any. Case and punctuation
/// count only where they tell two classes apart.
fn places(named: &[String], found: &[String]) -> Vec<Option<usize>> {
    let loose = |name: &str| name.to_lowercase().replace([' ', '_', '-'], "");
    let exact = HashMap::<_, _>::from_iter(found.iter().zip(0..));
    let mut by_loose_name = HashMap::new();
    for (place, name) in found.iter().enumerate() {
        by_loose_name.entry(loose(name)).and_modify(|only| *only = None).or_insert(Some(place));
    }
    named
        .iter()
        .map(|name| exact.get(name).copied().or_else(|| *by_loose_name.get(&loose(name))?))
        .collect()
}

/// The same, if `named` has each of `found` once.
fn permutation(named: &[String], found: &[String]) -> Option<Vec<usize>> {
    let places = places(named, found).into_iter().collect::<Option<Vec<_>>>()?;
    let mut sorted = places.clone();
    sorted.sort_unstable();
    sorted.into_iter().eq(0..found.len()).then_some(places)
}

/// The names for the classes `found`. Each keeps its own, if `named` has those in any order.
pub fn renamed(named: &[String], found: &[String]) -> Vec<String> {
    let mut names = named.to_vec();
    for (name, place) in named.iter().zip(permutation(named, found).unwrap_or_default()) {
        names[place].clone_from(name);
    }
    names
}

/// `found` in the order of `named`, if that is another order of them.
pub(super) fn reordered(named: &[String], found: &[String]) -> Option<Vec<String>> {
    let places = permutation(named, found).filter(|places| !places.is_sorted())?;
    Some(places.into_iter().map(|place| found[place].clone()).collect())
}

/// Refuses to give one class the name of another. Returns a notice if the order may be unexpected.
pub(super) fn check_renaming(
    named: &[String],
    found: &[String],
    format: Format,
) -> Result<Option<String>> {
    let Some(numbers) = found.iter().map(|name| name.parse().ok()).collect::<Option<Vec<f64>>>()
    else {
        let is_moved =
            |(at, place): &(usize, Option<usize>)| place.is_some_and(|place| place != *at);
        return match places(named, found).into_iter().enumerate().find(is_moved) {
            Some((at, _)) if named.len() == found.len() => Err(Error::Setting(format!(
                "`data.classes` would rename the data's `{}` to `{}`, which is another of its classes\n\
                 hint: list the data's own names in any order, or new ones in the order that `isotrain data check` shows without the key",
                found[at], named[at]
            ))),
            _ => Ok(None),
        };
    };
    let is_new = permutation(named, found).is_none() && format == Format::Folders;
    let first_out_of_order = numbers.array_windows().position(|[first, second]| first > second);
    Ok(first_out_of_order.filter(|_| is_new).and_then(|at| {
        let (folder, name) = (&found[at], named.get(at)?);
        Some(format!(
            "class folders are sorted as text, so `data.classes` renames `{folder}` to `{name}`"
        ))
    }))
}
