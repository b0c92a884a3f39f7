use std::path::Path;

use isotrain_core::run::RunProgress;

use super::Update;
use crate::checkpoint::Best;
use crate::data::Unreadable;
use crate::parallel::Replica;
use crate::{
    LogBuffer, Mode, NamedTensors, Optimizer, Parameters, ProcessGroup, Shards, Summary, TimeSplit,
};

/// What a [`Hook`](crate::Hook) can see and change of a run.
pub struct RunState {
    pub(super) replica: Replica,
    pub(crate) updates: Vec<Update>,
    pub(crate) progress: RunProgress,
    pub(crate) average: Option<NamedTensors>,
    model_name: &'static str,
}

impl RunState {
    pub(super) fn new(
        mut replica: Replica,
        model_name: &'static str,
        update: Update,
        steps_per_epoch: u64,
        max_steps: u64,
    ) -> Self {
        replica.set_step(0);
        let progress = RunProgress::new(replica.group.rank(), steps_per_epoch, max_steps);
        Self { replica, updates: vec![update], progress, average: None, model_name }
    }

    /// The ranks of the job.
    pub fn group(&self) -> &ProcessGroup {
        &self.replica.group
    }

    /// The job's shards, and this rank's.
    pub fn shards(&self) -> Shards {
        self.replica.control.shards
    }

    /// The name of the model's type.
    pub fn model_name(&self) -> &str {
        self.model_name
    }

    /// When the run first started, in seconds since 1970. It is the same on all ranks and resumes.
    pub fn timestamp(&self) -> u64 {
        self.progress.timestamp()
    }

    /// What was given to [`Runner::metadata`](crate::Runner::metadata).
    pub fn metadata(&self) -> &serde_json::Value {
        &self.progress.metadata
    }

    /// The folder for the run's files, if it has one.
    pub fn work_dir(&self) -> Option<&Path> {
        self.progress.work_dir()
    }

    /// Whether this is training or validation.
    pub fn mode(&self) -> Mode {
        self.progress.mode()
    }

    /// Whether this validation is outside the workflow, and runs only because training has ended.
    ///
    /// A longer run would not have it, so it should not steer training.
    pub fn is_extra_validation(&self) -> bool {
        self.progress.is_extra_validation()
    }

    /// The epoch that is being trained, or was last, from 1. It is 0 before the first.
    pub fn epoch(&self) -> u64 {
        self.progress.epoch()
    }

    /// The number of epochs in the run, a partial last one included.
    pub fn max_epochs(&self) -> u64 {
        self.progress.max_epochs()
    }

    /// The number of finished training steps.
    pub fn step(&self) -> u64 {
        self.progress.step()
    }

    /// The number of training steps in the run.
    pub fn max_steps(&self) -> u64 {
        self.progress.max_steps()
    }

    /// The number of finished steps in this training or validation epoch.
    pub fn step_in_epoch(&self) -> u64 {
        self.progress.step_in_epoch()
    }

    /// The number of steps in a whole epoch of the current mode.
    pub fn steps_per_epoch(&self) -> u64 {
        self.progress.steps_per_epoch()
    }

    /// The values of the last finished step, unless no hook [waits](crate::Hook::waits_for_steps) for them.
    pub fn step_summary(&self) -> &Summary {
        self.progress.step_summary()
    }

    /// The samples that the loaders of all ranks replaced or left out in this step.
    pub fn unreadable(&self) -> &[Unreadable] {
        &self.progress.unreadable
    }

    /// What the last training step took on each rank.
    pub fn step_time(&self) -> &TimeSplit {
        self.progress.step_time()
    }

    /// The values of this training or validation epoch so far. Metrics join them at its end.
    pub fn epoch_summary(&self) -> &Summary {
        self.progress.epoch_summary()
    }

    /// The values of the latest training steps.
    pub fn log_buffer(&self) -> &LogBuffer {
        self.progress.log_buffer()
    }

    /// The best validation so far, with [`Runner::keep_best`](crate::Runner::keep_best).
    pub fn best(&self) -> Option<Best> {
        self.progress.best()
    }

    /// The optimizer of the first phase.
    pub fn optimizer(&self) -> &dyn Optimizer {
        &*self.updates[0].optimizer
    }

    /// The optimizer of the first phase. Every rank must change it in the same way.
    pub fn optimizer_mut(&mut self) -> &mut dyn Optimizer {
        &mut *self.updates[0].optimizer
    }

    /// Each phase's name and optimizer.
    pub fn optimizers_mut(
        &mut self,
    ) -> impl Iterator<Item = (&str, &mut (dyn Optimizer + 'static))> {
        self.updates.iter_mut().map(|update| (update.phase.name(), &mut *update.optimizer))
    }

    /// The parameters, with the last phase's gradient.
    pub fn parameters(&self) -> &Parameters {
        &self.replica.parameters
    }

    /// Every variable by name, shared with the model.
    pub fn weights(&self) -> &NamedTensors {
        &self.replica.weights
    }

    pub(crate) fn buffers_of_shard_0(&mut self) -> crate::Result<NamedTensors> {
        self.replica.buffers_of_shard_0()
    }

    /// The moving average of the [`Ema`](crate::hooks::Ema) hook, once that has begun.
    ///
    /// Only rank 0 has it, unless the job is [elastic](crate::Launcher::min_nproc).
    pub fn ema_weights(&self) -> Option<&NamedTensors> {
        self.average.as_ref()
    }

    /// Ends training for good, on all ranks, after the current step. Validation and saving follow.
    ///
    /// It is enough that one rank asks.
    pub fn stop(&mut self) {
        self.progress.stop();
    }

    pub(super) fn count_training_step(&mut self) {
        self.progress.count_step();
        self.replica.set_step(self.progress.step());
    }
}
