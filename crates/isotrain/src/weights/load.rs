use isotrain_core::agreement::exchange;
use isotrain_core::notice;
use isotrain_core::weights::{Change, plan};
use isotrain_torch::TensorExt;
use tch::Tensor;

use super::{LoadOptions, LoadReport, Outcome};
use crate::error::into_core;
use crate::tensor_bytes::shapes;
use crate::{Device, Error, NamedTensors, ProcessGroup, Result};

fn indices(rows: &[i64], like: &Tensor) -> Result<Tensor> {
    Ok(Device::of(like).place(&Tensor::f_from_slice(rows)?)?)
}

/// The saved tensor of a change, or the rows of its classes.
fn pick(change: &Change, saved: &NamedTensors) -> Result<Tensor> {
    let whole = &saved[&change.key];
    match &change.classes {
        Some(rows) => Ok(whole.f_index_select(rows.dim as i64, &indices(&rows.from, whole)?)?),
        None => Ok(whole.shallow_clone()),
    }
}

/// The new values for the model's tensor `own`, from those that were `picked` or adapted.
fn fit(change: &Change, picked: Tensor, own: &Tensor) -> Result<Tensor> {
    let narrow = |part: Tensor, (dim, side): (i64, &i64)| part.f_narrow(dim, 0, *side);
    let values = match change.fit {
        Outcome::Reshaped => picked.f_reshape(&change.shape)?,
        Outcome::Cropped => (0..).zip(&change.shape).try_fold(picked, narrow)?,
        _ => picked,
    };
    let Some(rows) = &change.classes else { return Ok(values) };
    let values = Device::of(own).place(&values)?.f_to_kind(own.f_kind()?)?;
    Ok(own.snapshot()?.f_index_copy(rows.dim as i64, &indices(&rows.to, own)?, &values)?)
}

/// Copies what fits of `saved` into `variables`, converting the type. After an error, nothing has
/// changed. It is always one if nothing fits.
pub fn load(
    variables: &NamedTensors,
    saved: &NamedTensors,
    options: &LoadOptions,
) -> Result<LoadReport> {
    let mut adapted = NamedTensors::new();
    let mut adapt = |change: &Change| -> Result<bool> {
        let Some(adapt) = &options.adapt else { return Ok(false) };
        let made = adapt(&change.name, &pick(change, saved)?, &change.shape)?;
        let made = made.filter(|made| made.size() == change.shape);
        Ok(made.map(|made| adapted.insert(change.name.clone(), made)).is_some())
    };
    let plan = plan(&shapes(variables), &shapes(saved), &options.rules(), &mut |change| {
        adapt(change).map_err(into_core)
    })?;
    let mut copies = Vec::new();
    let mut with_nan = None;
    for change in &plan.changes {
        let picked = adapted.remove(&change.name).map_or_else(|| pick(change, saved), Ok)?;
        let values = fit(change, picked, &variables[&change.name])?;
        if values.f_is_floating_point()? && values.f_isnan()?.f_any()?.f_int64_value(&[])? != 0 {
            with_nan.get_or_insert(change.name.as_str());
        }
        copies.push((&variables[&change.name], values));
    }
    plan.confirm(with_nan)?;
    for (variable, values) in copies {
        variable.f_detach()?.f_copy_(&values)?;
    }
    Ok(plan.report)
}

/// Has rank 0 `read` the weights, [`load`] them and print the report. The others get its values.
///
/// All ranks return the same report or the same error.
pub fn load_on_all_ranks(
    group: &ProcessGroup,
    variables: &NamedTensors,
    read: impl FnOnce() -> Result<(NamedTensors, LoadOptions)>,
) -> Result<LoadReport> {
    // The run's state will replace the weights of a process that joins a running job.
    if group.host().is_joining() {
        return Ok(LoadReport::default());
    }
    let outcome = group.master_only(|| {
        let report = read().and_then(|(saved, options)| load(variables, &saved, &options));
        report.map_err(|error| (matches!(error, Error::Setting(_)), error.to_string()))
    });
    let report = match exchange(group.host(), &outcome)?.swap_remove(0) {
        Some(Ok(report)) => report,
        Some(Err((true, problem))) => return Err(Error::Setting(problem)),
        Some(Err((false, problem))) => return Err(Error::Invalid(problem)),
        None => return Err(Error::invalid("rank 0 loaded nothing")),
    };
    variables.values().try_for_each(|variable| {
        group.broadcast(&mut variable.f_detach()?, 0).map_err(Error::from)
    })?;
    group.master_only(|| notice::info(&report));
    Ok(report)
}
