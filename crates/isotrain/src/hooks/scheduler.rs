use isotrain_core::schedule::{self, Target};

use crate::checkpoint::Checkpoint;
use crate::{Hook, Result, RunState, Schedule};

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
pub struct Scheduler(schedule::Scheduler);

impl Scheduler {
    /// Schedules the learning rate of every optimizer.
    pub fn lr(schedule: Schedule) -> Self {
        Self(schedule::Scheduler::new(schedule.0, Target::Lr))
    }

    /// Schedules the momentum, or Adam's first beta, of every optimizer.
    pub fn momentum(schedule: Schedule) -> Self {
        Self(schedule::Scheduler::new(schedule.0, Target::Momentum))
    }

    /// Schedules only the optimizer of this phase.
    pub fn for_phase(mut self, phase: &str) -> Self {
        self.0.phase = Some(phase.into());
        self
    }
}

impl Hook for Scheduler {
    super::identified_by!(|hook| hook.0.settings());

    fn priority(&self) -> u8 {
        10
    }

    fn before_run(&mut self, run: &mut RunState) -> Result<()> {
        let optimizers = Vec::from_iter(run.updates.iter().map(|update| update.current_settings()));
        Ok(self.0.begin(&mut run.progress, &optimizers)?)
    }

    fn before_train_step(&mut self, run: &mut RunState) -> Result<()> {
        for (phase, value) in self.0.values(&run.progress) {
            let optimizer = &mut run.updates[phase].optimizer;
            match self.0.target {
                Target::Lr => optimizer.set_lr(value),
                Target::Momentum => optimizer.set_momentum(value),
            }
        }
        Ok(())
    }

    fn after_val_epoch(&mut self, run: &mut RunState) -> Result<()> {
        Ok(self.0.after_validation(&run.progress)?)
    }

    fn on_save(&mut self, _: &mut RunState, checkpoint: &mut Checkpoint) -> Result<()> {
        Ok(self.0.save(&mut checkpoint.0.manifest)?)
    }

    fn on_load(&mut self, _: &mut RunState, checkpoint: &Checkpoint) -> Result<()> {
        Ok(self.0.load(&checkpoint.0.manifest)?)
    }
}
