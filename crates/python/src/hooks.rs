//! Python's hooks for the engine, the engine's for Python, and what Python can see of a run.

use std::sync::{Arc, Mutex};

use isotrain::checkpoint::Checkpoint;
use isotrain::hooks::{EarlyStopping, Ema, Scheduler};
use isotrain::metrics::Goal;
use isotrain::{Curve, Hook, LogBuffer, Mode, Result, RunState, Runner, Schedule, Summary, Warmup};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::{lock, parse, python};
use crate::model::{Steps, Values, values};
use crate::tensors::{Named, from_python, to_python};

/// A copy of the run's state, which the engine lends only for the length of a call.
#[pyclass(module = "isotrain._native", frozen, from_py_object)]
#[derive(Clone, Default)]
pub struct Progress(Arc<Mutex<Seen>>);

#[derive(Default)]
struct Seen {
    position: Position,
    step_summary: Summary,
    epoch_summary: Summary,
    log_buffer: LogBuffer,
    stop: bool,
}

#[pyclass(module = "isotrain._native", frozen, get_all)]
#[derive(Clone, Copy, Default)]
struct Position {
    step: u64,
    epoch: u64,
    step_in_epoch: u64,
    validates: bool,
    is_extra_validation: bool,
    timestamp: u64,
}

#[pymethods]
impl Progress {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn position(&self) -> Position {
        lock(&self.0).position
    }

    fn step_values(&self) -> Values {
        values(&lock(&self.0).step_summary)
    }

    fn epoch_values(&self) -> Values {
        values(&lock(&self.0).epoch_summary)
    }

    fn mean(&self, steps: usize) -> Values {
        values(&lock(&self.0).log_buffer.mean(steps))
    }

    fn stop(&self) {
        lock(&self.0).stop = true;
    }
}

/// Implements every point of a run but saving and loading, as `self.at(name, run)`.
macro_rules! points {
    ($($point:ident)*) => {$(
        fn $point(&mut self, run: &mut RunState) -> Result<()> {
            self.at(stringify!($point), run)
        }
    )*};
}

macro_rules! all_points {
    () => {
        points!(before_run after_run before_train_epoch after_train_epoch before_train_step after_train_step);
        points!(before_val_epoch after_val_epoch before_val_step after_val_step);
    };
}

impl Progress {
    fn at(&self, point: &str, run: &RunState) -> Result<()> {
        let mut seen = lock(&self.0);
        seen.position = Position {
            step: run.step(),
            epoch: run.epoch(),
            step_in_epoch: run.step_in_epoch(),
            validates: run.mode() == Mode::Val,
            is_extra_validation: run.is_extra_validation(),
            timestamp: run.timestamp(),
        };
        seen.step_summary.clone_from(run.step_summary());
        seen.epoch_summary.clone_from(run.epoch_summary());
        match point {
            "before_run" => seen.log_buffer.clone_from(run.log_buffer()),
            "after_train_step" => seen.log_buffer.push(run.step_summary().clone()),
            _ => {}
        }
        Ok(())
    }
}

/// It must be the first hook.
impl Hook for Progress {
    all_points!();

    fn priority(&self) -> u8 {
        0
    }

    fn waits_for_steps(&self) -> bool {
        false
    }
}

/// Holds an `isotrain._hook_adapter.HookAdapter`.
#[derive(FromPyObject)]
pub struct PythonHook {
    call: Py<PyAny>,
    save: Py<PyAny>,
    load: Py<PyAny>,
    key: String,
    priority: u8,
    waits_for_steps: bool,
    progress: Progress,
}

impl PythonHook {
    fn at(&self, point: &str, run: &mut RunState) -> Result<()> {
        python(|py| self.call.call1(py, (point,)).map(drop))?;
        if std::mem::take(&mut lock(&self.progress.0).stop) {
            run.stop();
        }
        Ok(())
    }
}

impl Hook for PythonHook {
    all_points!();

    fn priority(&self) -> u8 {
        self.priority
    }

    fn waits_for_steps(&self) -> bool {
        self.waits_for_steps
    }

    fn on_save(&mut self, _: &mut RunState, checkpoint: &mut Checkpoint) -> Result<()> {
        let state: Option<Named> = python(|py| self.save.bind(py).call0()?.extract())?;
        state.map_or(Ok(()), |state| checkpoint.put_tensors(&self.key, from_python(state)))
    }

    fn on_load(&mut self, _: &mut RunState, checkpoint: &Checkpoint) -> Result<()> {
        python(|py| self.load.call1(py, (checkpoint.tensors(&self.key).map(to_python),)).map(drop))
    }
}

/// The settings of one of the engine's hooks. Each run makes the hook anew.
#[pyclass(module = "isotrain._native", frozen, from_py_object)]
#[derive(Clone)]
pub struct BuiltInHook(Settings);

#[derive(Clone)]
enum Settings {
    Ema(f64),
    EarlyStopping(Goal, u64, f64),
    Scheduler { schedule: Schedule, of_momentum: bool, phase: Option<String> },
}

/// A metric, and whether higher is better, unless its name is to say.
pub type GoalSpec = (String, Option<bool>);

#[pymethods]
impl BuiltInHook {
    #[staticmethod]
    fn ema(decay: f64) -> Self {
        Self(Settings::Ema(decay))
    }

    #[staticmethod]
    fn early_stopping(spec: GoalSpec, patience: u64, min_delta: f64) -> PyResult<Self> {
        let goal =
            Goal::new(&spec.0, spec.1).map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok(Self(Settings::EarlyStopping(goal, patience, min_delta)))
    }

    #[staticmethod]
    fn scheduler(
        curve: &str,
        warmup: &str,
        by_epoch: bool,
        of_momentum: bool,
        phase: Option<String>,
    ) -> PyResult<Self> {
        let (curve, warmup): (Curve, Option<Warmup>) =
            (parse("curve", curve)?, parse("warmup", warmup)?);
        let schedule = if by_epoch { Schedule::by_epoch(curve) } else { Schedule::by_step(curve) }
            .with_warmup(warmup);
        schedule.check().map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok(Self(Settings::Scheduler { schedule, of_momentum, phase }))
    }
}

impl BuiltInHook {
    pub fn add_to(self, runner: Runner<Steps>) -> Runner<Steps> {
        match self.0 {
            Settings::Ema(decay) => runner.hook(Ema::new(decay)),
            Settings::EarlyStopping(goal, patience, min_delta) => {
                runner.hook(EarlyStopping::new(goal, patience).with_min_delta(min_delta))
            }
            Settings::Scheduler { schedule, of_momentum, phase } => {
                let all = if of_momentum {
                    Scheduler::momentum(schedule)
                } else {
                    Scheduler::lr(schedule)
                };
                runner.hook(phase.iter().fold(all, |all, phase| all.for_phase(phase)))
            }
        }
    }
}
