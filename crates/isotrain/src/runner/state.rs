use std::path::{Path, PathBuf};

use crate::parallel::Replica;
use crate::{NamedTensors, Optimizer, Parameters, ProcessGroup, ReduceOp, Result, Summary};

/// What a runner is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Training.
    Train,
    /// Validation.
    Val,
}

/// What a [`Hook`](crate::Hook) can see and change of a run.
pub struct RunState {
    pub(super) replica: Replica,
    pub(super) optimizer: Box<dyn Optimizer>,
    pub(super) work_dir: Option<PathBuf>,
    pub(super) validation: Option<Summary>,
    mode: Mode,
    epoch: u64,
    step_in_epoch: u64,
    train_steps_per_epoch: u64,
    val_steps_per_epoch: u64,
    max_steps: u64,
    step_summary: Summary,
    epoch_summary: Summary,
    stop: bool,
}

impl RunState {
    pub(super) fn new(
        replica: Replica,
        optimizer: Box<dyn Optimizer>,
        steps_per_epoch: u64,
        max_steps: u64,
    ) -> Self {
        Self {
            replica,
            optimizer,
            work_dir: None,
            validation: None,
            mode: Mode::Train,
            epoch: 0,
            step_in_epoch: 0,
            train_steps_per_epoch: steps_per_epoch,
            val_steps_per_epoch: 0,
            max_steps,
            step_summary: Summary::default(),
            epoch_summary: Summary::default(),
            stop: false,
        }
    }

    /// The ranks of the job.
    pub fn group(&self) -> &ProcessGroup {
        &self.replica.group
    }

    /// Whether this is training or validation.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// The epoch that is being trained, or was last, from 1. It is 0 before the first.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The number of epochs in the run, a partial last one included.
    pub fn max_epochs(&self) -> u64 {
        self.max_steps.div_ceil(self.train_steps_per_epoch)
    }

    /// The number of finished training steps.
    pub fn step(&self) -> u64 {
        self.replica.step()
    }

    /// The number of training steps in the run.
    pub fn max_steps(&self) -> u64 {
        self.max_steps
    }

    /// The number of finished steps in this training or validation epoch.
    pub fn step_in_epoch(&self) -> u64 {
        self.step_in_epoch
    }

    /// The number of steps in a whole epoch of the current mode.
    pub fn steps_per_epoch(&self) -> u64 {
        match self.mode {
            Mode::Train => self.train_steps_per_epoch,
            Mode::Val => self.val_steps_per_epoch,
        }
    }

    /// The values of the last finished step.
    pub fn step_summary(&self) -> &Summary {
        &self.step_summary
    }

    /// The values of this training or validation epoch so far.
    pub fn epoch_summary(&self) -> &Summary {
        &self.epoch_summary
    }

    /// The optimizer.
    pub fn optimizer(&self) -> &dyn Optimizer {
        &*self.optimizer
    }

    /// The optimizer. Every rank must change it in the same way.
    pub fn optimizer_mut(&mut self) -> &mut dyn Optimizer {
        &mut *self.optimizer
    }

    /// The parameters, with the last step's gradient.
    pub fn parameters(&self) -> &Parameters {
        &self.replica.parameters
    }

    /// Every variable by name, shared with the model.
    pub fn weights(&self) -> &NamedTensors {
        &self.replica.weights
    }

    /// The folder for the run's files, if it has one.
    pub fn work_dir(&self) -> Option<&Path> {
        self.work_dir.as_deref()
    }

    /// Ends training on all ranks after the current step. Validation and saving still follow.
    ///
    /// It is enough that one rank asks.
    pub fn stop(&mut self) {
        self.stop = true;
    }

    /// Whether another training step follows. All ranks get the same answer.
    pub(super) fn goes_on(&mut self) -> Result<bool> {
        self.replica
            .group
            .host()
            .all_reduce(std::slice::from_mut(&mut self.stop), ReduceOp::Max)?;
        Ok(!self.stop && self.step() < self.max_steps)
    }

    pub(super) fn begin_train_epoch(&mut self) {
        self.epoch = self.step() / self.train_steps_per_epoch + 1;
        self.step_in_epoch = self.step() % self.train_steps_per_epoch;
        (self.mode, self.epoch_summary) = (Mode::Train, Summary::default());
    }

    pub(super) fn begin_val_epoch(&mut self, steps: u64) {
        (self.val_steps_per_epoch, self.step_in_epoch) = (steps, 0);
        (self.mode, self.epoch_summary) = (Mode::Val, Summary::default());
    }

    /// Counts a step of the current mode.
    pub(super) fn finish_step(&mut self, summary: Summary) {
        if self.mode == Mode::Train {
            self.replica.set_step(self.step() + 1);
        }
        self.step_in_epoch += 1;
        self.epoch_summary.absorb(&summary);
        self.step_summary = summary;
    }
}
