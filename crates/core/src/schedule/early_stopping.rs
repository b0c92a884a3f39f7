use isotrain_comm::wording::count;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::checkpoint::Manifest;
use crate::identity::number;
use crate::run::RunProgress;
use crate::{Goal, Result, notice};

const KEY: &str = "early_stopping";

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
        run: &RunProgress,
        margin: impl Fn(f64) -> f64,
    ) -> Result<()> {
        let Some(score) = goal.read(run)? else { return Ok(()) };
        if goal.improves(score, self.best, self.best.map_or(0.0, margin)) {
            *self = Self { best: Some(score), failures: 0 };
        } else {
            self.failures += 1;
        }
        Ok(())
    }
}

/// Ends a run once a number of validations in a row have brought no improvement.
#[derive(Debug, Clone)]
pub struct EarlyStopping {
    /// By how much a value must beat the best to count.
    pub min_delta: f64,
    goal: Goal,
    validations: u64,
    state: Patience,
}

impl EarlyStopping {
    /// Stops after `patience` validations, at least one, that do not improve on the best.
    pub fn new(goal: Goal, patience: u64) -> Self {
        Self { goal, validations: patience.max(1), min_delta: 0.0, state: Patience::default() }
    }

    /// For a run's identity.
    pub fn settings(&self) -> Value {
        json!({
            "type": "early_stopping",
            "goal": self.goal.settings(),
            "patience": self.validations,
            "min_delta": number(self.min_delta),
        })
    }

    /// Looks at the validation that has just ended, and may stop the run.
    pub fn after_validation(&mut self, run: &mut RunProgress) -> Result<()> {
        if run.is_extra_validation() {
            return Ok(());
        }
        self.state.observe(&self.goal, run, |_| self.min_delta)?;
        if self.state.failures >= self.validations {
            if run.is_master() {
                let metric = self.goal.metric();
                let waited = count(self.validations as usize, "validation");
                notice::info(format!("stopping early: `{metric}` has not improved in {waited}"));
            }
            run.stop();
        }
        Ok(())
    }

    /// Adds its state to a checkpoint.
    pub fn save(&self, manifest: &mut Manifest) -> Result<()> {
        manifest.put(KEY, &self.state)
    }

    /// Takes its state back.
    pub fn load(&mut self, manifest: &Manifest) -> Result<()> {
        self.state = manifest.get(KEY)?.unwrap_or_default();
        Ok(())
    }
}
