use isotrain::files::copy_tensors;
use isotrain::{Error, ProcessGroup, Result, Summary};

use super::loaders::val_loader;
use super::{Scored, Task, with_task};
use crate::{Data, Details, Run, RunInfo, TaskName, Weights};

/// The scores of some weights.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Evaluation {
    /// The values that a validation in training logs.
    pub summary: Summary,
    /// The same by class, or by sample.
    pub details: Details,
}

/// Scores a run's weights as its own validation would. Rank 0 gets the result.
///
/// Other data than the run's is scored whole, unless it has validation images of its own.
pub fn evaluate(run: &Run, weights: &Weights, group: &ProcessGroup) -> Result<Option<Evaluation>> {
    if run.recipe.task() == TaskName::Generation {
        return Err(crate::gan::only_samples());
    }
    let run = &Run {
        info: RunInfo { recipe: run.recipe.agreed(group.host())?, ..run.info.clone() },
        device: run.device,
    };
    with_task!(run.recipe, evaluate_as(run, weights, group))
}

fn evaluate_as<T: Task>(
    run: &Run,
    weights: &Weights,
    group: &ProcessGroup,
) -> Result<Option<Evaluation>> {
    let mut data = Data::of_run(run)?;
    data.model_classes()?;
    let is_own = RunInfo::recipe_in(&run.folder)
        .is_some_and(|own| own.data_root() == run.recipe.data_root())
        || data.held_out() == run.held_out;
    if data.splits.held_out && !is_own {
        let mut whole = run.clone();
        whole.info.recipe.data.val_share = 0.0;
        data = Data::of_run(&whole)?;
    }
    if data.splits.val.is_none() {
        data.splits.notices.push("the data has no validation images, so all are scored".into());
    }
    let source = data.splits.val.get_or_insert_with(|| data.splits.train.clone()).clone();
    let dataset = data.val_dataset()?.ok_or_else(|| Error::other("there is nothing to score"))?;
    let loader = val_loader::<T>(run, dataset)?;
    let mut net = run.wrap_model::<T>(group, false)?;
    if group.is_master() {
        data.announce();
        copy_tensors(net.weights(), &run.weights(weights)?)?;
    }
    // One reader, since a run that is still going may replace its files at any moment.
    net.weights()
        .values()
        .try_for_each(|tensor| group.broadcast(&mut tensor.shallow_clone(), 0))?;

    let (mut summary, outputs) = net.evaluate(&loader)?;
    let finish = || {
        let Scored { values, details } = T::score(run, &*source, &outputs)?;
        values.iter().for_each(|(name, value)| summary.set(name, *value));
        Ok(Evaluation { details, summary })
    };
    group.master_only(finish).transpose()
}
