use serde::{Deserialize, Serialize};

use crate::checkpoint::Checkpoint;
use crate::metrics::Goal;
use crate::{Hook, Result, RunState, Summary, notice};

/// Counts the validations since a value last improved.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Patience {
    best: Option<f64>,
    pub failures: u64,
}

impl Patience {
    /// An improvement must exceed `margin`, which is given the best value so far.
    pub fn observe(
        &mut self,
        goal: &Goal,
        validation: &Summary,
        margin: impl Fn(f64) -> f64,
    ) -> Result<()> {
        let score = goal.read(validation)?;
        match goal.improves(score, self.best, self.best.map_or(0.0, margin)) {
            true => *self = Self { best: Some(score), failures: 0 },
            false => self.failures += 1,
        }
        Ok(())
    }
}

/// Ends the run once a number of validations in a row have brought no improvement.
#[derive(Debug)]
pub struct EarlyStopping {
    goal: Goal,
    validations: u64,
    min_delta: f64,
    state: Patience,
}

const KEY: &str = "early_stopping";

impl EarlyStopping {
    /// Stops after `patience` validations, at least one, that do not improve on the best.
    pub fn new(goal: Goal, patience: u64) -> Self {
        Self { goal, validations: patience.max(1), min_delta: 0.0, state: Patience::default() }
    }

    /// Sets by how much a value must beat the best to count.
    pub fn with_min_delta(self, min_delta: f64) -> Self {
        Self { min_delta, ..self }
    }
}

impl Hook for EarlyStopping {
    fn waits_for_steps(&self) -> bool {
        false
    }

    fn describe(&self) -> Option<String> {
        Some(format!(
            "early stopping on {}, patience {}, min delta {}",
            self.goal, self.validations, self.min_delta
        ))
    }

    fn after_val_epoch(&mut self, run: &mut RunState) -> Result<()> {
        if run.is_extra_validation() {
            return Ok(());
        }
        self.state.observe(&self.goal, run.epoch_summary(), |_| self.min_delta)?;
        if self.state.failures >= self.validations {
            let (metric, count) = (&self.goal.metric, self.validations);
            run.group().master_only(|| {
                notice::info(format!(
                    "stopping early: `{metric}` has not improved in {count} validation(s)"
                ))
            });
            run.stop();
        }
        Ok(())
    }

    fn on_save(&mut self, _: &mut RunState, checkpoint: &mut Checkpoint) -> Result<()> {
        checkpoint.put(KEY, &self.state)
    }

    fn on_load(&mut self, _: &mut RunState, checkpoint: &Checkpoint) -> Result<()> {
        self.state = checkpoint.get(KEY)?.unwrap_or_default();
        Ok(())
    }
}
