use std::path::{Path, PathBuf};

use super::{TimeSplit, Update};
use crate::checkpoint::Best;
use crate::data::Unreadable;
use crate::parallel::Replica;
use crate::{LogBuffer, NamedTensors, Optimizer, Parameters, ProcessGroup, Shards, Summary};

/// What a runner is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Training.
    Train,
    /// Validation.
    Val,
}

/// A pass over the training or the validation data.
#[derive(Default)]
pub(super) struct Pass {
    pub step: u64,
    steps: u64,
    pub summary: Summary,
}

/// What a [`Hook`](crate::Hook) can see and change of a run.
pub struct RunState {
    pub(super) replica: Replica,
    pub(super) updates: Vec<Update>,
    pub(super) work_dir: Option<PathBuf>,
    pub(super) metadata: serde_json::Value,
    pub(super) started: u64,
    model_name: &'static str,
    max_steps: u64,

    mode: Mode,
    pub(super) epoch: u64,
    pub(super) train: Pass,
    pub(super) val: Pass,
    pub(super) stop: bool,
    is_extra_validation: bool,

    pub(super) step_summary: Summary,
    pub(super) step_time: TimeSplit,
    pub(super) unreadable: Vec<Unreadable>,
    pub(super) log_buffer: LogBuffer,
    pub(super) validation: Option<Summary>,
    /// Whether `validation` is of the weights as they are now.
    pub(super) validated: bool,
    pub(super) best: Option<Best>,
    pub(crate) average: Option<NamedTensors>,
    /// Each setting that a schedule has taken, with its phase.
    pub(crate) scheduled: Vec<(&'static str, String)>,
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
        Self {
            replica,
            updates: vec![update],
            work_dir: None,
            metadata: serde_json::Value::Null,
            started: 0,
            model_name,
            max_steps,
            mode: Mode::Train,
            epoch: 0,
            train: Pass { steps: steps_per_epoch, ..Pass::default() },
            val: Pass::default(),
            stop: false,
            is_extra_validation: false,
            step_summary: Summary::default(),
            step_time: TimeSplit::default(),
            unreadable: Vec::new(),
            log_buffer: LogBuffer::default(),
            validation: None,
            validated: false,
            best: None,
            average: None,
            scheduled: Vec::new(),
        }
    }

    /// The ranks of the job.
    pub fn group(&self) -> &ProcessGroup {
        &self.replica.group
    }

    /// The job's shards, and this rank's.
    pub fn shards(&self) -> Shards {
        self.replica.shards
    }

    /// The name of the model's type.
    pub fn model_name(&self) -> &str {
        self.model_name
    }

    /// When the run first started, in seconds since 1970. It is the same on all ranks and resumes.
    pub fn timestamp(&self) -> u64 {
        self.started
    }

    /// What was given to [`Runner::metadata`](crate::Runner::metadata).
    pub fn metadata(&self) -> &serde_json::Value {
        &self.metadata
    }

    /// The folder for the run's files, if it has one.
    pub fn work_dir(&self) -> Option<&Path> {
        self.work_dir.as_deref()
    }

    /// Whether this is training or validation.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Whether this validation is outside the workflow, and runs only because training has ended.
    ///
    /// A longer run would not have it, so it should not steer training.
    pub fn is_extra_validation(&self) -> bool {
        self.is_extra_validation
    }

    /// The epoch that is being trained, or was last, from 1. It is 0 before the first.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The number of epochs in the run, a partial last one included.
    pub fn max_epochs(&self) -> u64 {
        self.max_steps.div_ceil(self.train.steps)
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
        self.pass().step
    }

    /// The number of steps in a whole epoch of the current mode.
    pub fn steps_per_epoch(&self) -> u64 {
        self.pass().steps
    }

    /// The values of the last finished step, unless no hook [waits](crate::Hook::waits_for_steps) for them.
    pub fn step_summary(&self) -> &Summary {
        &self.step_summary
    }

    /// The samples that the loaders of all ranks replaced or left out in this step.
    pub fn unreadable(&self) -> &[Unreadable] {
        &self.unreadable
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

    /// The best validation so far, with [`Runner::keep_best`](crate::Runner::keep_best).
    pub fn best(&self) -> Option<Best> {
        self.best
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

    /// The moving average of the [`Ema`](crate::hooks::Ema) hook: on rank 0, once that has begun.
    pub fn ema_weights(&self) -> Option<&NamedTensors> {
        self.average.as_ref()
    }

    /// Ends training for good, on all ranks, after the current step. Validation and saving follow.
    ///
    /// It is enough that one rank asks.
    pub fn stop(&mut self) {
        self.stop = true;
    }

    fn pass(&self) -> &Pass {
        if self.mode == Mode::Train { &self.train } else { &self.val }
    }

    pub(super) fn is_over(&self) -> bool {
        self.stop || self.step() >= self.max_steps
    }

    pub(super) fn go_to(&mut self, step: u64) {
        self.replica.set_step(step);
        self.epoch = step.div_ceil(self.train.steps);
        self.train.step = step - self.epoch.saturating_sub(1) * self.train.steps;
    }

    pub(super) fn begin_epoch_if_due(&mut self) -> bool {
        let due = self.step().is_multiple_of(self.train.steps);
        if due {
            self.epoch = self.step() / self.train.steps + 1;
            self.train = Pass { steps: self.train.steps, ..Pass::default() };
        }
        due
    }

    pub(super) fn begin_validation(&mut self, steps: u64, in_workflow: bool) {
        self.is_extra_validation = !in_workflow;
        (self.mode, self.val) = (Mode::Val, Pass { steps, ..Pass::default() });
    }

    /// Leaves the state as a run that resumes here finds it.
    pub(super) fn end_validation(&mut self) {
        (self.mode, self.step_summary) = (Mode::Train, self.log_buffer.mean(1));
        self.replica.set_step(self.step());
    }

    /// Counts a step of the current mode, whose values are known.
    pub(super) fn finish_step(&mut self, summary: Summary) {
        self.count_step();
        self.record(Summary { unreadable: self.unreadable.len(), ..summary });
    }

    pub(super) fn count_step(&mut self) {
        self.step_summary = Summary::default();
        if self.mode == Mode::Train {
            self.train.step += 1;
            self.replica.set_step(self.step() + 1);
            self.validated = false;
        } else {
            self.val.step += 1;
        }
    }

    /// Takes the values of the oldest counted step that had none.
    pub(super) fn record(&mut self, summary: Summary) {
        self.step_summary.absorb(&summary);
        if self.mode == Mode::Train {
            self.train.summary.absorb(&summary);
            self.log_buffer.push(summary);
        } else {
            self.val.summary.absorb(&summary);
        }
    }
}
