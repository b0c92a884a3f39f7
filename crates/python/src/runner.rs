//! Builds the engine's runner from the plan that `isotrain.Runner` has made, and runs it.

use std::path::PathBuf;
use std::time::Duration;

use isotrain::metrics::Goal;
use isotrain::{Error, Length, Outputs, Result, Runner, Stage, Update};
use pyo3::prelude::*;

use crate::data::Loading;
use crate::errors::{engine, parse, python};
use crate::hooks::{BuiltInHook, GoalSpec, Progress, PythonHook};
use crate::model::{Values, values};
use crate::optim::{NativeOptimizer, TorchOptimizer};
use crate::parallel::{Net, PhaseSpec, phase};
use crate::tensors::to_python;

#[derive(FromPyObject)]
enum AnyOptimizer {
    Native(NativeOptimizer),
    Torch(TorchOptimizer),
}

#[derive(FromPyObject)]
enum AnyHook {
    BuiltIn(BuiltInHook),
    Python(PythonHook),
}

#[derive(FromPyObject)]
pub struct Plan {
    train: Py<Loading>,
    val: Option<Py<Loading>>,
    steps: u64,
    /// Steps of training, with 0 for a validation.
    workflow: Vec<u64>,
    updates: Vec<(PhaseSpec, AnyOptimizer)>,
    clip_norm: Option<f64>,
    clip_value: Option<f64>,
    hooks: Vec<AnyHook>,
    metrics: Vec<Py<PyAny>>,
    progress: Progress,
    start_after: u64,
    meta: String,
    settings: Vec<(String, String)>,
    work_dir: Option<PathBuf>,
    checkpoint_every: Option<u64>,
    keep_last: usize,
    keep_best: Option<GoalSpec>,
    time_limit: Option<f64>,
    log_every: u64,
    show_progress: bool,
    allow_reshard: bool,
    allow_new_data: bool,
}

/// The last validation, and the step and the score of the best.
type Outcome = (Option<Values>, Option<(u64, f64)>);

#[pyfunction]
pub fn run(py: Python, net: &Net, plan: Plan) -> PyResult<Outcome> {
    let metadata = parse("meta", &plan.meta)?;
    engine(py, move || {
        let wrapped = net.take()?;
        let device = wrapped.device();
        let mut updates = plan.updates.into_iter().map(|(spec, optimizer)| {
            let update = match optimizer {
                AnyOptimizer::Native(optimizer) => Update::new(phase(&spec), optimizer),
                AnyOptimizer::Torch(optimizer) => Update::new(phase(&spec), optimizer),
            };
            update.clip_norm(plan.clip_norm).clip_value(plan.clip_value)
        });
        let first = updates.next().ok_or_else(|| Error::Setting("there is no optimizer".into()))?;
        let stage =
            |&steps: &u64| if steps == 0 { Stage::Validate } else { Stage::TrainSteps(steps) };
        let mut runner =
            Runner::new(wrapped, first, plan.train.get().open(device)?, Length::Steps(plan.steps))
                .workflow(&Vec::from_iter(plan.workflow.iter().map(stage)))
                .hook(plan.progress)
                .metadata(metadata)
                .checkpoint_every(plan.checkpoint_every)
                .keep_last(plan.keep_last)
                .time_limit(
                    plan.time_limit.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
                )
                .log_every(plan.log_every)
                .progress(plan.show_progress)
                .allow_reshard(plan.allow_reshard)
                .allow_new_data(plan.allow_new_data);
        runner = updates.fold(runner, Runner::then_update);
        runner =
            plan.settings.iter().fold(runner, |runner, (name, value)| runner.setting(name, value));
        runner = plan.metrics.into_iter().fold(runner, |runner, metric| {
            runner.metric(move |outputs: &Outputs| compute(&metric, outputs))
        });
        runner = plan.hooks.into_iter().fold(runner, |runner, hook| match hook {
            AnyHook::BuiltIn(hook) => hook.add_to(runner),
            AnyHook::Python(hook) => runner.hook(hook),
        });
        if let Some(val) = plan.val {
            runner = runner.validate_on(val.get().open(device)?);
        }
        if let Some(folder) = plan.work_dir {
            runner = runner.work_dir(folder);
        }
        if let Some((metric, maximize)) = plan.keep_best {
            runner = runner.keep_best(Goal::new(&metric, maximize)?);
        }
        if plan.start_after > 0 {
            runner = runner.start_after(plan.start_after);
        }
        let finished = runner.run()?;
        net.put_back(finished.net);
        Ok((
            finished.validation.as_ref().map(values),
            finished.best.map(|best| (best.step, best.score)),
        ))
    })
}

fn compute(metric: &Py<PyAny>, outputs: &Outputs) -> Result<Vec<(String, f64)>> {
    python(|py| {
        metric.bind(py).call1((Vec::from_iter(outputs.batches().iter().map(to_python)),))?.extract()
    })
}
