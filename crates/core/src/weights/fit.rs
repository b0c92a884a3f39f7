//! Fits one saved tensor's shape to one of a model's.

use super::classes::head_number;
use super::{ClassMap, LoadRules, Outcome};
use crate::{Error, Result};

/// How one of a model's tensors gets its values from a saved one.
///
/// With `classes`, their rows are picked from the saved tensor first. It is then brought to `shape`
/// as `fit` says, and copied into the model's tensor, or into those classes' rows of it.
#[derive(Debug, Clone)]
pub struct Change {
    /// The model's name for it.
    pub name: String,
    /// The file's.
    pub key: String,
    /// The classes to copy, if it belongs to a head that is mapped.
    pub classes: Option<ClassRows>,
    /// The shape that the saved values must get.
    pub shape: Vec<i64>,
    /// `Matched`, `Reshaped`, `Cropped` or `Adapted`.
    pub fit: Outcome,
}

/// Saved classes, and the model's classes that take their weights.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct ClassRows {
    /// The dimension that counts classes.
    pub dim: usize,
    pub from: Vec<i64>,
    pub to: Vec<i64>,
}

/// Asked about a change whose shapes differ. True if the caller can make that shape by itself.
pub type Adapt<'a> = &'a mut dyn FnMut(&Change) -> Result<bool>;

/// What becomes of the model's tensor `name`, of shape `own`, and the change if there is one.
pub(super) fn fit(
    (name, own): (&str, &[i64]),
    (key, saved): (&str, &[i64]),
    rules: &LoadRules,
    adapt: Adapt,
) -> Result<(Outcome, Option<Change>)> {
    let dims = own.len().min(saved.len());
    let class_dim = rules.heads.iter().find_map(|head| head.class_dim(name, dims));
    let (mut from, mut shape) = (saved.to_vec(), own.to_vec());
    let (mut classes, mut mapped) = (None, None);
    if let Some(dim) = class_dim.filter(|_| !rules.class_maps.is_empty()) {
        let rows = class_rows(name, map_of_head(name, rules)?, dim, own[dim], saved[dim])?;
        let outcome = Outcome::ClassMapped { matched: rows.to.len(), classes: own[dim] as usize };
        if rows.to.is_empty() {
            return Ok((outcome, None));
        }
        from[dim] = rows.to.len() as i64;
        shape[dim] = from[dim];
        classes = Some(rows);
        mapped = Some(outcome);
    }
    let mut change =
        Change { name: name.into(), key: key.into(), classes, shape, fit: Outcome::Matched };
    let to = &change.shape;
    let numel = |shape: &[i64]| shape.iter().product::<i64>();
    let covers = from.len() == to.len() && from.iter().zip(to).all(|(from, to)| from >= to);
    change.fit = if from == *to {
        Outcome::Matched
    } else if adapt(&change)? {
        Outcome::Adapted
    } else if numel(&from) == numel(to) && !is_reordered(&from, to) {
        Outcome::Reshaped
    } else if rules.force_matching && covers {
        Outcome::Cropped
    } else {
        return Ok((Outcome::Mismatched, None));
    };
    Ok((mapped.unwrap_or(change.fit), Some(change)))
}

/// Whether two shapes have the same sides above 1 in another order, which reshaping would scramble.
fn is_reordered(first: &[i64], second: &[i64]) -> bool {
    let mut sides =
        [first, second].map(|shape| Vec::from_iter(shape.iter().filter(|&&side| side > 1)));
    let differ = sides[0] != sides[1];
    sides.iter_mut().for_each(|sides| sides.sort());
    differ && sides[0] == sides[1]
}

fn map_of_head<'a>(name: &str, rules: &'a LoadRules) -> Result<&'a ClassMap> {
    let count = rules.class_maps.len();
    let head = if count == 1 { 0 } else { head_number(name) };
    rules.class_maps.get(head).ok_or_else(|| {
        Error::Setting(format!("`{name}` is of head {head}, and there are {count} class maps"))
    })
}

fn class_rows(name: &str, map: &ClassMap, dim: usize, own: i64, saved: i64) -> Result<ClassRows> {
    let pairs = || map.0.iter().enumerate().filter_map(|(to, from)| Some((to, (*from)?)));
    let is_outside = |&(to, from): &(usize, usize)| to >= own as usize || from >= saved as usize;
    if let Some((to, from)) = pairs().find(is_outside) {
        return Err(Error::Setting(format!(
            "a class map gives class {to} the saved class {from}, but `{name}` has {own} classes in the model and {saved} in the file"
        )));
    }
    let (to, from) = pairs().map(|(to, from)| (to as i64, from as i64)).unzip();
    Ok(ClassRows { dim, from, to })
}
