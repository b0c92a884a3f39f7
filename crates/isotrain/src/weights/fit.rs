//! Fits one saved tensor to one of a model's.

use isotrain_torch::TensorExt;
use tch::Tensor;

use super::classes::head_number;
use super::{ClassMap, LoadOptions, Outcome};
use crate::{Device, Error, Result};

/// The values for the model's tensor and how they came about, or `None` for a mismatch.
pub(super) fn fit(
    key: &str,
    saved: &Tensor,
    own: &Tensor,
    options: &LoadOptions,
) -> Result<Option<(Tensor, Outcome)>> {
    let dims = own.dim().min(saved.dim());
    let class_dim = options.heads.iter().find_map(|head| head.class_dim(key, dims));
    match (class_dim, &options.class_maps[..]) {
        (None, _) | (_, []) => fit_shape(key, saved, &own.size(), options),
        (Some(dim), [only]) => map_classes(key, saved, own, (only, dim), options),
        (Some(dim), maps) => {
            let (head, count) = (head_number(key), maps.len());
            let none = || {
                Error::Setting(format!(
                    "`{key}` is of head {head}, and there are {count} class maps"
                ))
            };
            map_classes(key, saved, own, (maps.get(head).ok_or_else(none)?, dim), options)
        }
    }
}

fn fit_shape(
    key: &str,
    saved: &Tensor,
    shape: &[i64],
    options: &LoadOptions,
) -> Result<Option<(Tensor, Outcome)>> {
    let from = saved.size();
    if from == shape {
        return Ok(Some((saved.shallow_clone(), Outcome::Matched)));
    }
    let adapted = options.adapt.as_ref().map(|adapt| adapt(key, saved, shape)).transpose()?;
    if let Some(adapted) = adapted.flatten().filter(|adapted| adapted.size() == shape) {
        return Ok(Some((adapted, Outcome::Adapted)));
    }
    if saved.numel() as i64 == shape.iter().product::<i64>() && !is_reordered(&from, shape) {
        return Ok(Some((saved.f_reshape(shape)?, Outcome::Reshaped)));
    }
    let covers = from.len() == shape.len() && from.iter().zip(shape).all(|(from, to)| from >= to);
    if options.force_matching && covers {
        let narrow = |part: Tensor, (dim, side): (i64, &i64)| part.f_narrow(dim, 0, *side);
        return Ok(Some((
            (0..).zip(shape).try_fold(saved.shallow_clone(), narrow)?,
            Outcome::Cropped,
        )));
    }
    Ok(None)
}

/// Whether two shapes have the same sides above 1 in another order, which reshaping would scramble.
fn is_reordered(first: &[i64], second: &[i64]) -> bool {
    let mut sides =
        [first, second].map(|shape| Vec::from_iter(shape.iter().filter(|&&side| side > 1)));
    let differ = sides[0] != sides[1];
    sides.iter_mut().for_each(|sides| sides.sort());
    differ && sides[0] == sides[1]
}

fn map_classes(
    key: &str,
    saved: &Tensor,
    own: &Tensor,
    (map, dim): (&ClassMap, usize),
    options: &LoadOptions,
) -> Result<Option<(Tensor, Outcome)>> {
    let (classes, saved_classes) = (own.size()[dim] as usize, saved.size()[dim] as usize);
    let pairs = || map.0.iter().enumerate().filter_map(|(to, from)| Some((to, (*from)?)));
    if let Some((to, from)) = pairs().find(|&(to, from)| to >= classes || from >= saved_classes) {
        return Err(Error::Setting(format!(
            "a class map gives class {to} the saved class {from}, but `{key}` has {classes} classes in the model and {saved_classes} in the file"
        )));
    }
    let (to, from): (Vec<_>, Vec<_>) = pairs().map(|(to, from)| (to as i64, from as i64)).unzip();
    let indices = |all: &[i64], like: &Tensor| Device::of(like).place(&Tensor::f_from_slice(all)?);
    let (mut values, mut shape) = (own.snapshot()?, own.size());
    if !to.is_empty() {
        shape[dim] = to.len() as i64;
        let picked = saved.f_index_select(dim as i64, &indices(&from, saved)?)?;
        let Some((picked, _)) = fit_shape(key, &picked, &shape, options)? else {
            return Ok(None);
        };
        let picked = Device::of(own).place(&picked)?.f_to_kind(own.f_kind()?)?;
        values = values.f_index_copy(dim as i64, &indices(&to, own)?, &picked)?;
    }
    Ok(Some((values, Outcome::ClassMapped { matched: to.len(), classes })))
}
