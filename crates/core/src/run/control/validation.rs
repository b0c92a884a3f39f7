//! A run's validations.

use super::RunControl;
use crate::agreement::exchange;
use crate::checkpoint::Best;
use crate::run::RunProgress;
use crate::run::timing::Stopwatch;
use crate::step::{NonFinite, StepControl};
use crate::{Error, Result};

impl RunControl {
    /// Begins a validation of so many batches.
    pub fn begin_validation(&mut self, run: &mut RunProgress, batches: u64) {
        self.pause = Stopwatch::start(&self.group);
        run.begin_validation(batches, self.workflow_validates(run));
    }

    /// Called before each validation batch. True if a signal has ended the validation, which the
    /// resumed run then does from its start.
    pub fn abandons_validation(&mut self, run: &mut RunProgress) -> Result<bool> {
        self.agree_on_stopping(run, false)?;
        if self.interruption.is_some() {
            run.end_validation();
        }
        Ok(self.interruption.is_some())
    }

    /// Adds rank 0's `metrics` to the validation's values, and notes whether it is the best so far.
    pub fn score(
        &mut self,
        run: &mut RunProgress,
        steps: &StepControl,
        metrics: Vec<(String, f64)>,
    ) -> Result<()> {
        for (name, value) in exchange(&self.group, &metrics)?.swap_remove(0) {
            run.val.summary.set(&name, value);
        }
        let (summary, step) = (run.val.summary.clone(), run.step());
        let losses = summary.iter().filter(|(name, _)| name.rsplit('/').next() == Some("loss"));
        let is_watched = |name: &str| name == "loss" || summary.get("loss").is_none();
        let mut losses = losses.filter(|(name, _)| is_watched(name)).map(|(_, mean)| mean.value());
        if let Some(loss) = losses.find(|loss| !loss.is_finite())
            && steps.settings.on_non_finite == NonFinite::Stop
        {
            return Err(Error::NonFinite(format!(
                "the validation loss after step {step} is {loss}"
            )));
        }
        drop(losses);
        if let Some(goal) = &self.options.goal
            && let Some(score) = goal.read(run)?
            && goal.improves(score, run.best.map(|best| best.score), 0.0)
        {
            run.best = Some(Best { step, score });
            self.has_new_best = true;
        }
        run.validation = Some(summary);
        run.validated = true;
        Ok(())
    }

    /// Ends a validation that has been scored.
    pub fn end_validation(&mut self, run: &mut RunProgress) -> Result<()> {
        run.end_validation();
        self.unsaved = true;
        // No training has happened since the checkpoint that a loop's validation begins with.
        run.wants_checkpoint = false;
        self.stopwatch.leave_out(&self.pause, &self.group);
        self.pause = Stopwatch::start(&self.group);
        self.agree_on_stopping(run, false)
    }
}
