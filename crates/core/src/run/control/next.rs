//! Decides what a run does next.

use super::RunControl;
use crate::run::RunProgress;
use crate::step::StepControl;

/// Steps between checkpoints where an epoch may never end, unless the user has chosen.
const STEPS_OF_AN_ENDLESS_EPOCH: u64 = 1000;

/// What a loop does next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// One training step.
    Train,
    /// A whole validation.
    Validate,
    /// A checkpoint.
    Save,
    /// A [change of the ranks](RunControl::regroup) that the launcher has asked for.
    Regroup,
    /// Write the weights, and then call [`RunControl::leave`].
    Leave,
}

impl RunControl {
    /// What comes next. `has_queued_step` is true while a step's values are still on a device.
    pub fn next(&self, run: &RunProgress, has_queued_step: bool) -> Action {
        let can_save = self.unsaved && run.work_dir().is_some();
        match &self.trial {
            Some(trial) if can_save && trial.wants_checkpoint(run) => return Action::Save,
            Some(trial) if trial.is_over(run) => return Action::Leave,
            _ => {}
        }
        // Saving comes first, since a validation may be long, or fail on a file that training
        // never reads.
        if can_save && self.has_trained && self.checkpoint_is_due(run) {
            return Action::Save;
        }
        if self.validation_is_due(run) && self.interruption.is_none() {
            let saves_first = can_save && self.options.saves_before_validation;
            return if saves_first { Action::Save } else { Action::Validate };
        }
        // After an interruption, one more step brings the queued one's values to the hooks.
        let leaves = self.is_finished(run) || (self.interruption.is_some() && !has_queued_step);
        if can_save && (leaves || self.has_new_best) {
            return Action::Save;
        }
        // A newcomer's hooks would take step 0 for a new run.
        let pauses = self.elastic.pauses && run.step() > 0;
        if leaves {
            Action::Leave
        } else if pauses {
            Action::Regroup
        } else {
            Action::Train
        }
    }

    fn validation_is_due(&self, run: &RunProgress) -> bool {
        let by_workflow =
            || self.options.validates && (run.is_over() || self.workflow_validates(run));
        !run.validated && run.validation_choice.unwrap_or_else(by_workflow)
    }

    pub(super) fn workflow_validates(&self, run: &RunProgress) -> bool {
        if self.workflow_counts_epochs {
            run.epoch_ended && self.workflow.validates_after(run.epoch())
        } else {
            self.workflow.validates_after(run.step())
        }
    }

    pub(super) fn is_finished(&self, run: &RunProgress) -> bool {
        run.is_over() && !self.validation_is_due(run)
    }

    fn checkpoint_is_due(&self, run: &RunProgress) -> bool {
        let by_default = || {
            let may_not_end = !run.knows_epoch_length();
            run.is_between_epochs()
                || (may_not_end && run.step().is_multiple_of(STEPS_OF_AN_ENDLESS_EPOCH))
        };
        let every = self.options.checkpoint_every;
        let is_regular = every.map_or_else(by_default, |every| run.step().is_multiple_of(every));
        run.step() > 0 && (is_regular || run.wants_checkpoint)
    }

    /// True if the values of the step that was just counted cannot wait until after the next step.
    pub fn needs_values_now(&self, run: &RunProgress, steps: &StepControl) -> bool {
        // A stop that one rank's hook has asked for counts only once all ranks have agreed on it.
        run.step().is_multiple_of(self.options.log_every)
            || run.step() >= run.max_steps()
            || run.train.step == run.train.steps
            || self.workflow_validates(run)
            || self.checkpoint_is_due(run)
            || self.interruption.is_some()
            || self.trial.is_some()
            || steps.skips(run.step() + 1)
    }
}
