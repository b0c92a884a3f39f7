use isotrain_core::schedule;

use crate::checkpoint::Checkpoint;
use crate::metrics::Goal;
use crate::{Hook, Result, RunState};

/// Ends the run once a number of validations in a row have brought no improvement.
#[derive(Debug)]
pub struct EarlyStopping(schedule::EarlyStopping);

impl EarlyStopping {
    /// Stops after `patience` validations, at least one, that do not improve on the best.
    pub fn new(goal: Goal, patience: u64) -> Self {
        Self(schedule::EarlyStopping::new(goal.0, patience))
    }

    /// Sets by how much a value must beat the best to count.
    pub fn with_min_delta(mut self, min_delta: f64) -> Self {
        self.0.min_delta = min_delta;
        self
    }
}

impl Hook for EarlyStopping {
    super::identified_by!(|hook| hook.0.settings());

    fn after_val_epoch(&mut self, run: &mut RunState) -> Result<()> {
        Ok(self.0.after_validation(&mut run.progress)?)
    }

    fn on_save(&mut self, _: &mut RunState, checkpoint: &mut Checkpoint) -> Result<()> {
        Ok(self.0.save(&mut checkpoint.0.manifest)?)
    }

    fn on_load(&mut self, _: &mut RunState, checkpoint: &Checkpoint) -> Result<()> {
        Ok(self.0.load(&checkpoint.0.manifest)?)
    }
}
