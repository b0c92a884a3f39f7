use std::path::{Path, PathBuf};

use isotrain_data::Unreadable;

use super::TimeSplit;
use crate::checkpoint::{Best, Manifest};
use crate::{Error, LogBuffer, Result, Summary};

/// What a runner is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Training.
    Train,
    /// Validation.
    Val,
}

/// The places in a run at which hooks are called.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Point {
    BeforeRun,
    AfterRun,
    BeforeTrainEpoch,
    AfterTrainEpoch,
    BeforeTrainStep,
    AfterTrainStep,
    BeforeValEpoch,
    AfterValEpoch,
    BeforeValStep,
    AfterValStep,
}

/// A pass over the training or the validation data.
#[derive(Debug, Default)]
pub(super) struct Pass {
    pub step: u64,
    pub steps: u64,
    pub summary: Summary,
}

/// Epochs that end when the loop says so: a stream's, a sampler's, or those of a user's own loop.
#[derive(Debug, Clone, Copy)]
pub struct OpenEpochs {
    /// About how many steps one has, if that is known. Schedules and the display go by it.
    pub expected_steps: Option<u64>,
    /// The run's length, unless that is given in steps.
    pub max_epochs: Option<u64>,
}

/// Where a run stands, and the values that it has seen. It is the same on all ranks.
#[derive(Debug)]
pub struct RunProgress {
    /// The folder for the run's files, if it has one.
    pub work_dir: Option<PathBuf>,
    /// The user's own data, for every checkpoint.
    pub metadata: serde_json::Value,
    /// What the loaders of all ranks replaced or left out in the current step.
    pub unreadable: Vec<Unreadable>,
    /// True if a validation that lacks a watched value is passed over, and is no error.
    pub tolerates_missing_values: bool,
    /// Whether a validation is due here, if the loop decides that in place of a workflow.
    pub validation_choice: Option<bool>,
    /// True if this rank wants a checkpoint after the current step or epoch. One rank is enough.
    pub wants_checkpoint: bool,
    /// The head of the chain of fingerprints, after the last step whose values have been read.
    pub fingerprint: Option<u64>,
    pub(super) is_master: bool,
    pub(super) started: u64,
    pub(super) open: Option<OpenEpochs>,
    /// True between two open epochs.
    pub(super) epoch_ended: bool,

    max_steps: u64,
    step: u64,
    epoch: u64,
    mode: Mode,
    pub(super) train: Pass,
    pub(super) val: Pass,
    pub(super) stop: bool,
    is_extra_validation: bool,

    step_summary: Summary,
    pub(super) step_time: TimeSplit,
    log_buffer: LogBuffer,
    pub(super) validation: Option<Summary>,
    /// True if `validation` is of the weights as they are now.
    pub(super) validated: bool,
    pub(super) best: Option<Best>,
    /// See [`Manifest::best_saved_at`].
    pub(super) best_saved_at: Option<u64>,
    /// Each setting that a schedule has claimed, with its phase.
    scheduled: Vec<(&'static str, String)>,
}

impl RunProgress {
    /// A run before its first step, as `rank` sees it. An epoch has at least one step.
    pub fn new(rank: usize, steps_per_epoch: u64, max_steps: u64) -> Self {
        Self {
            work_dir: None,
            metadata: serde_json::Value::Null,
            unreadable: Vec::new(),
            tolerates_missing_values: false,
            validation_choice: None,
            wants_checkpoint: false,
            fingerprint: None,
            open: None,
            epoch_ended: false,
            is_master: rank == 0,
            started: 0,
            max_steps,
            step: 0,
            epoch: 0,
            mode: Mode::Train,
            train: Pass { steps: steps_per_epoch.max(1), ..Pass::default() },
            val: Pass::default(),
            stop: false,
            is_extra_validation: false,
            step_summary: Summary::default(),
            step_time: TimeSplit::default(),
            log_buffer: LogBuffer::default(),
            validation: None,
            validated: false,
            best: None,
            best_saved_at: None,
            scheduled: Vec::new(),
        }
    }

    /// A run with open epochs. `max_steps` counts unless there are `max_epochs`.
    pub fn with_open_epochs(rank: usize, open: OpenEpochs, max_steps: u64) -> Self {
        let steps = open.expected_steps.unwrap_or(u64::MAX);
        let max_steps = open.max_epochs.map_or(max_steps, |epochs| epochs.saturating_mul(steps));
        Self { open: Some(open), epoch_ended: true, ..Self::new(rank, steps, max_steps) }
    }

    /// The run's length, if that is given in open epochs.
    pub fn length_in_epochs(&self) -> Option<u64> {
        self.open?.max_epochs
    }

    /// False if there is no telling how many steps an epoch has.
    pub fn knows_epoch_length(&self) -> bool {
        self.open.is_none_or(|open| open.expected_steps.is_some())
    }

    /// False if there is no telling how many steps the run has.
    pub fn knows_length(&self) -> bool {
        self.knows_epoch_length() || self.length_in_epochs().is_none()
    }

    /// The finished steps, had every epoch been of its expected length.
    pub(crate) fn nominal_step(&self) -> u64 {
        let Pass { step, steps, .. } = self.train;
        let within = if self.epoch_ended { steps } else { step.min(steps - 1) };
        match self.open {
            Some(_) if self.epoch > 0 => {
                (self.epoch - 1).saturating_mul(steps).saturating_add(within)
            }
            _ => self.step,
        }
    }

    /// Reads like `step 12 of 40`.
    pub(crate) fn describe_position(&self) -> String {
        match self.length_in_epochs() {
            Some(epochs) => {
                format!("step {}, in epoch {} of {epochs}", self.step, self.epoch.max(1))
            }
            None => format!("step {} of {}", self.step, self.max_steps),
        }
    }

    /// The epoch of the next training step and the steps before it in that epoch, both from 0.
    pub fn data_position(&self) -> (u64, u64) {
        match self.open {
            None => (self.step / self.train.steps, self.step % self.train.steps),
            Some(_) if self.epoch_ended => (self.epoch, 0),
            Some(_) => (self.epoch - 1, self.train.step),
        }
    }

    /// True if the next training step begins an epoch.
    pub fn is_between_epochs(&self) -> bool {
        if self.open.is_some() {
            self.epoch_ended
        } else {
            self.step.is_multiple_of(self.train.steps)
        }
    }

    pub(crate) fn is_master(&self) -> bool {
        self.is_master
    }

    /// When the run first started, in seconds since 1970.
    pub fn timestamp(&self) -> u64 {
        self.started
    }

    /// The folder for the run's files, if it has one.
    pub fn work_dir(&self) -> Option<&Path> {
        self.work_dir.as_deref()
    }

    /// Whether this is training or validation.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// True if this validation is outside the workflow, and runs only because training has ended.
    pub fn is_extra_validation(&self) -> bool {
        self.is_extra_validation
    }

    /// The epoch that is being trained, or was last, from 1. It is 0 before the first.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The number of epochs in the run, a partial last one included.
    pub fn max_epochs(&self) -> u64 {
        self.length_in_epochs().unwrap_or(self.max_steps.div_ceil(self.train.steps))
    }

    /// The number of finished training steps.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// The number of training steps in the run.
    pub fn max_steps(&self) -> u64 {
        self.max_steps
    }

    /// The number of finished steps in this training or validation epoch.
    pub fn step_in_epoch(&self) -> u64 {
        self.pass().step
    }

    /// The number of steps in a whole epoch of the current mode.
    pub fn steps_per_epoch(&self) -> u64 {
        self.pass().steps
    }

    /// The values that have been recorded since the last step was counted.
    pub fn step_summary(&self) -> &Summary {
        &self.step_summary
    }

    /// What the last training step took on each rank.
    pub fn step_time(&self) -> &TimeSplit {
        &self.step_time
    }

    /// The values of this training or validation epoch so far. Metrics join them at its end.
    pub fn epoch_summary(&self) -> &Summary {
        &self.pass().summary
    }

    /// The values of the latest training steps.
    pub fn log_buffer(&self) -> &LogBuffer {
        &self.log_buffer
    }

    /// The last validation.
    pub fn validation(&self) -> Option<&Summary> {
        self.validation.as_ref()
    }

    /// The best validation so far, if the run has a goal.
    pub fn best(&self) -> Option<Best> {
        self.best
    }

    /// Ends training for good after the current step. It is enough that one rank asks.
    pub fn stop(&mut self) {
        self.stop = true;
    }

    /// Goes to the position after so many steps.
    pub fn go_to(&mut self, step: u64) {
        self.step = step;
        self.epoch = step.div_ceil(self.train.steps);
        self.train.step = step - self.epoch.saturating_sub(1) * self.train.steps;
    }

    /// Begins an epoch if the next training step is its first, and says whether it did.
    pub fn begin_epoch_if_due(&mut self) -> bool {
        let is_due = self.is_between_epochs();
        if is_due {
            self.epoch = self.data_position().0 + 1;
            self.epoch_ended = false;
            self.train = Pass { steps: self.train.steps, ..Pass::default() };
        }
        is_due
    }

    /// True if the training step that was just counted is the last of its epoch, or of the run.
    ///
    /// Of an open epoch, only the loop can tell the former.
    pub fn ends_epoch(&self) -> bool {
        (self.open.is_none() && self.train.step == self.train.steps) || self.is_over()
    }

    /// Counts a step of the current mode. Its values may be [recorded](Self::record) a step later.
    pub fn count_step(&mut self) {
        self.step_summary = Summary::default();
        if self.mode == Mode::Train {
            self.train.step += 1;
            self.step += 1;
            self.validated = false;
        } else {
            self.val.step += 1;
        }
    }

    /// Takes the values of the oldest counted step that had none.
    pub fn record(&mut self, summary: Summary) {
        self.step_summary.absorb(&summary);
        if self.mode == Mode::Train {
            self.train.summary.absorb(&summary);
            self.log_buffer.push(summary);
        } else {
            self.val.summary.absorb(&summary);
        }
    }

    /// Leaves the progress as a run that resumes here finds it.
    pub(super) fn end_validation(&mut self) {
        self.mode = Mode::Train;
        self.step_summary = self.log_buffer.mean(1);
    }

    pub(super) fn begin_validation(&mut self, steps: u64, is_in_workflow: bool) {
        self.is_extra_validation = !is_in_workflow;
        self.mode = Mode::Val;
        self.val = Pass { steps, ..Pass::default() };
    }

    /// True if a validation has followed the last training step.
    pub fn is_validated(&self) -> bool {
        self.validated
    }

    /// True if no training is left to do.
    pub fn is_over(&self) -> bool {
        self.stop
            || match self.length_in_epochs() {
                Some(epochs) => self.epoch_ended && self.epoch >= epochs,
                None => self.step >= self.max_steps,
            }
    }

    /// Of two schedules for one setting, the later would silently undo the other.
    pub(crate) fn claim(&mut self, setting: &'static str, phase: &str) -> Result<()> {
        let claim = (setting, phase.to_owned());
        if self.scheduled.contains(&claim) {
            return Err(Error::Setting(format!(
                "the {setting} of phase `{phase}` has two schedules, and can follow only one"
            )));
        }
        self.scheduled.push(claim);
        Ok(())
    }

    pub(super) fn restore(&mut self, manifest: Manifest) -> Result<()> {
        if manifest.step > self.max_steps && self.length_in_epochs().is_none() {
            return Err(Error::Setting(format!(
                "the run is already at step {}, and cannot be shortened to {} steps",
                manifest.step, self.max_steps
            )));
        }
        // The epoch is worked out again, since new data may have changed its length.
        self.go_to(manifest.step);
        if self.open.is_some() {
            (self.epoch, self.train.step) = (manifest.epoch, manifest.step_in_epoch);
            self.epoch_ended = manifest.epoch_ended || self.epoch == 0;
        }
        self.train.summary = manifest.epoch_summary;
        self.validated = manifest.validated;
        self.validation = manifest.validation;
        self.stop = manifest.stopped;
        (self.best, self.best_saved_at) = (manifest.best, manifest.best_saved_at);
        self.step_summary = manifest.log_buffer.mean(1);
        self.log_buffer = manifest.log_buffer;
        Ok(())
    }

    fn pass(&self) -> &Pass {
        if self.mode == Mode::Train { &self.train } else { &self.val }
    }
}
