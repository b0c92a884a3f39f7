use isotrain::data::images::Splits;
use isotrain::files::copy_tensors;
use isotrain::metrics::Metric;
use isotrain::{Error, ProcessGroup, Result, Summary};

use super::Details;
use super::parts::{data_root, metrics, val_loader};
use crate::{Run, Weights};

/// The scores of some weights.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Evaluation {
    /// The values that a validation in training logs.
    pub summary: Summary,
    /// The same by class.
    pub details: Details,
}

/// Scores a run's weights as its own validation would. Rank 0 gets the result.
///
/// Data that is only class folders, with no `val/`, is scored whole.
pub fn evaluate(run: &Run, weights: &Weights, group: &ProcessGroup) -> Result<Option<Evaluation>> {
    let root = data_root(&run.recipe)?;
    let Splits { classes, train, val, notices, .. } = Splits::open(root)?;
    if classes != run.data_classes {
        let (found, known) = (classes.join(", "), run.data_classes.join(", "));
        return Err(Error::Setting(format!(
            "{} has the classes {found}, but the model has {known}",
            root.display()
        )));
    }
    let whole = val.is_none().then(|| {
        format!("{} has no validation images, so all its images are scored", root.display())
    });
    let loader = val_loader(run, val.unwrap_or(train))?;
    let mut net = run.wrap_model(group)?;
    if group.is_master() {
        notices.into_iter().chain(whole).for_each(|notice| tracing::warn!("{notice}"));
        copy_tensors(net.weights(), &run.weights(weights)?)?;
    }
    // One reader, since a run that is still going may replace its files at any moment.
    net.weights()
        .values()
        .try_for_each(|tensor| group.broadcast(&mut tensor.shallow_clone(), 0))?;

    let (mut summary, outputs) = net.evaluate(&loader)?;
    let finish = || {
        metrics(&run.recipe)
            .compute(&outputs)?
            .iter()
            .for_each(|(name, value)| summary.set(name, *value));
        Ok(Evaluation { details: Details::of(&outputs, &run.classes)?, summary })
    };
    group.master_only(finish).transpose()
}
