use serde::{Deserialize, Serialize};

use super::early_stopping::Patience;
use crate::checkpoint::Checkpoint;
use crate::metrics::Goal;
use crate::{Curve, Error, Hook, Optimizer, Result, RunState, Schedule};

/// Sets the rate or the momentum before each step, to its initial value times a [`Schedule`].
///
/// ```
/// use isotrain::hooks::Scheduler;
/// use isotrain::{Curve, Schedule, Warmup, WarmupShape};
///
/// let warmup = Warmup::new(WarmupShape::Linear, 500, 0.01);
/// let hook = Scheduler::lr(Schedule::by_step(Curve::Cosine { end: 0.0 }).with_warmup(warmup));
/// ```
#[derive(Debug)]
pub struct Scheduler {
    schedule: Schedule,
    target: Target,
    phase: Option<String>,
    state: State,
}

#[derive(Debug, Clone, Copy)]
enum Target {
    Lr,
    Momentum,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct State {
    /// For each optimizer. A plateau cuts these.
    bases: Vec<f64>,
    plateau: Patience,
}

impl Scheduler {
    /// Schedules the learning rate of every optimizer.
    pub fn lr(schedule: Schedule) -> Self {
        Self { schedule, target: Target::Lr, phase: None, state: State::default() }
    }

    /// Schedules the momentum, or Adam's first beta, of every optimizer.
    pub fn momentum(schedule: Schedule) -> Self {
        Self { target: Target::Momentum, ..Self::lr(schedule) }
    }

    /// Schedules only the optimizer of this phase.
    pub fn for_phase(self, phase: &str) -> Self {
        Self { phase: Some(phase.into()), ..self }
    }

    fn setting(&self) -> &'static str {
        match self.target {
            Target::Lr => "lr",
            Target::Momentum => "momentum",
        }
    }

    fn key(&self) -> String {
        let phase = self.phase.as_ref().map(|phase| format!(" of {phase}"));
        format!("{} schedule{}", self.setting(), phase.unwrap_or_default())
    }

    fn is_for(&self, phase: &str) -> bool {
        self.phase.as_ref().is_none_or(|own| own == phase)
    }

    fn optimizers<'r>(&self, run: &'r mut RunState) -> Vec<&'r mut (dyn Optimizer + 'static)> {
        run.optimizers_mut()
            .filter(|(phase, _)| self.is_for(phase))
            .map(|(_, optimizer)| optimizer)
            .collect()
    }

    /// Of two schedules for one setting, the later would silently undo the other.
    fn claim_setting(&self, run: &mut RunState) -> Result<()> {
        let phases = Vec::from_iter(run.optimizers_mut().map(|(phase, _)| phase.to_owned()));
        for phase in phases.into_iter().filter(|phase| self.is_for(phase)) {
            let claim = (self.setting(), phase);
            if run.scheduled.contains(&claim) {
                return Err(Error::Setting(format!(
                    "the {} of phase `{}` has two schedules, and can follow only one",
                    claim.0, claim.1
                )));
            }
            run.scheduled.push(claim);
        }
        Ok(())
    }
}

impl Hook for Scheduler {
    fn waits_for_steps(&self) -> bool {
        false
    }

    fn priority(&self) -> u8 {
        10
    }

    fn describe(&self) -> Option<String> {
        Some(format!("{} {}", self.key(), serde_json::json!(self.schedule)))
    }

    fn before_run(&mut self, run: &mut RunState) -> Result<()> {
        self.schedule
            .check()
            .map_err(|problem| Error::Setting(format!("the {}: {problem}", self.key())))?;
        self.claim_setting(run)?;
        if let Curve::Plateau { metric, maximize, .. } = &self.schedule.curve {
            Goal::new(metric, *maximize)?;
        }
        let initial = |optimizer: &dyn Optimizer| match self.target {
            Target::Lr => optimizer.lr(),
            Target::Momentum => optimizer.momentum(),
        };
        if self.state.bases.is_empty() {
            self.state.bases =
                self.optimizers(run).into_iter().map(|optimizer| initial(optimizer)).collect();
        }
        match self.state.bases.is_empty() {
            true => Err(Error::Setting(format!("there is an {}, but no such phase", self.key()))),
            false => Ok(()),
        }
    }

    fn before_train_step(&mut self, run: &mut RunState) -> Result<()> {
        let multiple = self.schedule.multiple(run.step(), run.steps_per_epoch(), run.max_steps());
        for (optimizer, base) in self.optimizers(run).into_iter().zip(&self.state.bases) {
            match self.target {
                Target::Lr => optimizer.set_lr(base * multiple),
                Target::Momentum => optimizer.set_momentum(base * multiple),
            }
        }
        Ok(())
    }

    fn after_val_epoch(&mut self, run: &mut RunState) -> Result<()> {
        let Curve::Plateau { metric, gamma, patience, maximize } = &self.schedule.curve else {
            return Ok(());
        };
        if run.is_extra_validation() {
            return Ok(());
        }
        let State { bases, plateau } = &mut self.state;
        // PyTorch's default threshold.
        plateau.observe(&Goal::new(metric, *maximize)?, run.epoch_summary(), |best| {
            1e-4 * best.abs()
        })?;
        if plateau.failures > *patience {
            plateau.failures = 0;
            bases.iter_mut().for_each(|base| *base *= gamma);
        }
        Ok(())
    }

    fn on_save(&mut self, _: &mut RunState, checkpoint: &mut Checkpoint) -> Result<()> {
        checkpoint.put(&self.key(), &self.state)
    }

    fn on_load(&mut self, _: &mut RunState, checkpoint: &Checkpoint) -> Result<()> {
        self.state = checkpoint.get(&self.key())?.unwrap_or_default();
        Ok(())
    }
}
