//! The core's schedules and early stopping. Each run works on a `copy`.

use isotrain_core::Goal;
use isotrain_core::checkpoint::OptimizerSettings;
use isotrain_core::schedule::{self, Curve, Schedule, Target, Warmup};
use pyo3::prelude::*;

use crate::checkpoint::Checkpoint;
use crate::errors::{exception, parse, without_gil};
use crate::run::Progress;

/// A metric, and whether higher is better, unless its name is to say.
pub type GoalSpec = (String, Option<bool>);

pub fn goal((metric, maximize): &GoalSpec) -> PyResult<Goal> {
    Goal::new(metric, *maximize).map_err(exception)
}

#[pyclass(module = "isotrain._native")]
pub struct EarlyStopping(schedule::EarlyStopping);

#[pymethods]
impl EarlyStopping {
    #[new]
    fn new(spec: GoalSpec, patience: u64, min_delta: f64) -> PyResult<Self> {
        let mut stopping = schedule::EarlyStopping::new(goal(&spec)?, patience);
        stopping.min_delta = min_delta;
        Ok(Self(stopping))
    }

    fn copy(&self) -> Self {
        Self(self.0.clone())
    }

    fn settings(&self) -> String {
        self.0.settings().to_string()
    }

    fn after_validation(&mut self, py: Python, progress: &Progress) -> PyResult<()> {
        without_gil(py, || self.0.after_validation(&mut progress.lock()))
    }

    fn save(&self, checkpoint: &mut Checkpoint) -> PyResult<()> {
        self.0.save(&mut checkpoint.contents()?.manifest).map_err(exception)
    }

    fn load(&mut self, checkpoint: &mut Checkpoint) -> PyResult<()> {
        self.0.load(&checkpoint.contents()?.manifest).map_err(exception)
    }
}

#[pyclass(module = "isotrain._native")]
pub struct Scheduler(schedule::Scheduler);

#[pymethods]
impl Scheduler {
    #[new]
    fn new(
        curve: &str,
        warmup: &str,
        by_epoch: bool,
        of_momentum: bool,
        phase: Option<String>,
    ) -> PyResult<Self> {
        let curve: Curve = parse("curve", curve)?;
        let warmup: Option<Warmup> = parse("warmup", warmup)?;
        let schedule = if by_epoch { Schedule::by_epoch(curve) } else { Schedule::by_step(curve) }
            .with_warmup(warmup);
        schedule.check().map_err(exception)?;
        let target = if of_momentum { Target::Momentum } else { Target::Lr };
        let mut scheduler = schedule::Scheduler::new(schedule, target);
        scheduler.phase = phase;
        Ok(Self(scheduler))
    }

    fn copy(&self) -> Self {
        Self(self.0.clone())
    }

    fn settings(&self) -> String {
        self.0.settings().to_string()
    }

    /// `optimizers` has each phase's name, rate and momentum.
    fn begin(
        &mut self,
        py: Python,
        progress: &Progress,
        optimizers: Vec<(String, f64, f64)>,
    ) -> PyResult<()> {
        let settings = |(phase, lr, momentum)| OptimizerSettings { phase, lr, momentum };
        let optimizers = Vec::from_iter(optimizers.into_iter().map(settings));
        without_gil(py, || self.0.begin(&mut progress.lock(), &optimizers))
    }

    fn values(&self, py: Python, progress: &Progress) -> Vec<(usize, f64)> {
        self.0.values(&progress.lock_attached(py))
    }

    fn after_validation(&mut self, py: Python, progress: &Progress) -> PyResult<()> {
        without_gil(py, || self.0.after_validation(&progress.lock()))
    }

    fn save(&self, checkpoint: &mut Checkpoint) -> PyResult<()> {
        self.0.save(&mut checkpoint.contents()?.manifest).map_err(exception)
    }

    fn load(&mut self, checkpoint: &mut Checkpoint) -> PyResult<()> {
        self.0.load(&checkpoint.contents()?.manifest).map_err(exception)
    }
}
