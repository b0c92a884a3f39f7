use isotrain_comm::wording::hint_for;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::early_stopping::Patience;
use super::{Curve, Schedule};
use crate::checkpoint::{Manifest, OptimizerSettings};
use crate::run::RunProgress;
use crate::{Error, Goal, Result};

/// Kernels take a rate as `f32`, after a group's multiplier and Adam's corrections have raised it.
pub const HIGHEST_RATE: f64 = 1e30;
const STEPS_TRIED: u64 = 10_000;

/// The setting of an optimizer that a schedule changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    /// The learning rate.
    Lr,
    /// The momentum, or Adam's first beta.
    Momentum,
}

impl Target {
    fn name(self) -> &'static str {
        match self {
            Self::Lr => "lr",
            Self::Momentum => "momentum",
        }
    }
}

/// Gives a setting's value for each step: its initial value times a [`Schedule`].
#[derive(Debug, Clone)]
pub struct Scheduler {
    /// The setting.
    pub target: Target,
    /// The only phase whose optimizer is scheduled, if not all are.
    pub phase: Option<String>,
    schedule: Schedule,
    /// The numbers of the scheduled phases, once the run has begun.
    optimizers: Vec<usize>,
    state: State,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct State {
    /// Each scheduled optimizer's initial value. A plateau cuts these.
    bases: Vec<f64>,
    plateau: Patience,
}

impl Scheduler {
    /// Schedules the setting of every optimizer.
    pub fn new(schedule: Schedule, target: Target) -> Self {
        Self { schedule, target, phase: None, optimizers: Vec::new(), state: State::default() }
    }

    /// The name of its state in checkpoints, which is part of their format.
    fn key(&self) -> String {
        let phase = self.phase.as_ref().map(|phase| format!(" of {phase}"));
        format!("{} schedule{}", self.target.name(), phase.unwrap_or_default())
    }

    /// For a run's identity.
    pub fn settings(&self) -> Value {
        let of = self.target.name();
        json!({"type": "schedule", "of": of, "phase": self.phase, "schedule": self.schedule})
    }

    /// Checks the schedule, and notes the initial values of each phase's optimizer.
    pub fn begin(&mut self, run: &mut RunProgress, optimizers: &[OptimizerSettings]) -> Result<()> {
        self.schedule
            .check()
            .map_err(|problem| Error::Setting(format!("the {}: {problem}", self.key())))?;
        if !run.knows_length() || (self.schedule.by_epoch && !run.knows_epoch_length()) {
            return Err(Error::Setting(format!(
                "the {} needs to know the steps of an epoch, and the data has no length\n\
                 hint: give max_iters, and schedule by step",
                self.key()
            )));
        }
        let is_scheduled =
            |&at: &usize| self.phase.as_ref().is_none_or(|own| *own == optimizers[at].phase);
        self.optimizers = (0..optimizers.len()).filter(is_scheduled).collect();
        if self.optimizers.is_empty() {
            return Err(Error::Setting(format!("there is an {}, but no such phase", self.key())));
        }
        let scheduled = || self.optimizers.iter().map(|&at| &optimizers[at]);
        scheduled().try_for_each(|optimizer| run.claim(self.target.name(), &optimizer.phase))?;
        if let Curve::Plateau { metric, maximize, .. } = &self.schedule.curve {
            Goal::new(metric, *maximize)?;
        }
        if self.state.bases.is_empty() {
            let initial = |optimizer: &OptimizerSettings| match self.target {
                Target::Lr => optimizer.lr,
                Target::Momentum => optimizer.momentum,
            };
            self.state.bases = scheduled().map(initial).collect();
        }
        self.check_range(run)
    }

    /// Looks at the first and the last step, and at many between them.
    fn check_range(&self, run: &RunProgress) -> Result<()> {
        let (last, base) = (
            run.max_steps().saturating_sub(1),
            self.state.bases.iter().copied().fold(0.0, f64::max),
        );
        for step in (0..last).step_by(last.div_ceil(STEPS_TRIED).max(1) as usize).chain([last]) {
            let value = base * self.schedule.multiple(step, run.steps_per_epoch(), run.max_steps());
            if value > HIGHEST_RATE {
                let name = hint_for(
                    format!("`schedule.{}`", self.target.name()),
                    format!("the {}", self.key()),
                );
                return Err(Error::Setting(format!(
                    "{name} reaches {value:.3e} in step {}, and must stay below {HIGHEST_RATE:e}",
                    step + 1
                )));
            }
        }
        Ok(())
    }

    /// Each scheduled phase's number, and the setting's value for the next step.
    pub fn values(&self, run: &RunProgress) -> Vec<(usize, f64)> {
        let follows_epochs = self.schedule.by_epoch || run.length_in_epochs().is_some();
        let step = if follows_epochs { run.nominal_step() } else { run.step() };
        let multiple = self.schedule.multiple(step, run.steps_per_epoch(), run.max_steps());
        let pairs = self.optimizers.iter().zip(&self.state.bases);
        pairs.map(|(&optimizer, base)| (optimizer, base * multiple)).collect()
    }

    /// Looks at the validation that has just ended, if the curve is a plateau.
    pub fn after_validation(&mut self, run: &RunProgress) -> Result<()> {
        let Curve::Plateau { metric, gamma, patience, maximize } = &self.schedule.curve else {
            return Ok(());
        };
        if run.is_extra_validation() {
            return Ok(());
        }
        let State { bases, plateau } = &mut self.state;
        // PyTorch's default threshold.
        let margin = |best: f64| 1e-4 * best.abs();
        plateau.observe(&Goal::new(metric, *maximize)?, run, margin)?;
        if plateau.failures > *patience {
            plateau.failures = 0;
            bases.iter_mut().for_each(|base| *base *= gamma);
        }
        Ok(())
    }

    /// Adds its state to a checkpoint.
    pub fn save(&self, manifest: &mut Manifest) -> Result<()> {
        manifest.put(&self.key(), &self.state)
    }

    /// Takes its state back.
    pub fn load(&mut self, manifest: &Manifest) -> Result<()> {
        self.state = manifest.get(&self.key())?.unwrap_or_default();
        Ok(())
    }
}
