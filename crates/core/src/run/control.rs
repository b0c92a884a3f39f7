use std::time::{Duration, Instant, SystemTime};

use isotrain_comm::{Group, ReduceOp, StopSignals};

use super::timing::Stopwatch;
use super::witness::Witness;
use super::work_dir::{self, Claim};
use super::workflow::Workflow;
use super::{AUDIT_VARIABLE, RunOptions, RunProgress, Stage};
use crate::agreement::exchange;
use crate::checkpoint::{
    Best, Checkpoint, CheckpointFiles, CheckpointStore, CheckpointWriter, Manifest,
    NonFiniteWeights,
};
use crate::fingerprint::{ShardDigest, spelled};
use crate::identity::Identity;
use crate::step::{NonFinite, StepControl};
use crate::tensor::TensorBytes;
use crate::trial::Course;
use crate::{Error, Result, notice};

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
    /// Write the weights, and then call [`RunControl::leave`].
    Leave,
}

/// Steers a run from one start of the program to its end or interruption.
///
/// Every rank makes the same calls, and gets the same answers.
pub struct RunControl {
    group: Group,
    options: RunOptions,
    identity: Identity,
    workflow: Workflow,
    /// True if the workflow counts open epochs, and not steps.
    workflow_counts_epochs: bool,
    began: Instant,
    stopwatch: Stopwatch,
    /// Runs during a validation or a save, whose time is no step's.
    pause: Stopwatch,
    signals: Option<StopSignals>,
    /// Why all ranks have agreed to save and leave, if they have.
    interruption: Option<&'static str>,
    /// True if a step or a validation has happened since the last checkpoint.
    unsaved: bool,
    /// The same, for training alone.
    has_trained: bool,
    /// True if the best validation so far came after the last checkpoint.
    has_new_best: bool,
    /// On rank 0 only.
    folder: Option<(CheckpointWriter, Claim)>,
    witness: Witness,
    /// If the program was started by `isotrain verify`, or with `--check`.
    trial: Option<Course>,
}

impl RunControl {
    /// Checks the options, compares the ranks' runs, and takes the run's folder.
    ///
    /// If the folder has a checkpoint, `run` and `steps` go on from there. Its files are returned,
    /// for the loop to restore the tensors and then call [`Self::finish_resume`].
    pub fn begin(
        mut options: RunOptions,
        mut identity: Identity,
        run: &mut RunProgress,
        steps: &mut StepControl,
    ) -> Result<(Self, Option<CheckpointFiles>)> {
        let began = Instant::now();
        let group = steps.group.clone();
        let launchers = || std::env::var(AUDIT_VARIABLE).ok()?.parse().ok();
        options.audit_every = launchers().or(options.audit_every);
        options.check(run, steps)?;
        let is_in_epochs = |stage: &Stage| matches!(stage, Stage::TrainEpochs(_));
        let workflow_counts_epochs =
            run.open.is_some() && options.workflow.iter().any(is_in_epochs);
        let epoch = if workflow_counts_epochs { 1 } else { run.train.steps };
        let workflow = Workflow::new(&options.workflow, epoch)?;
        options.goal.iter().for_each(|goal| identity.set_goal(goal));
        options.compare_ranks(&group, &identity, run)?;
        let mut trial = Course::of(&mut options, &identity, run, steps)?;

        let mut started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let (mut folder, mut files) = (None, None);
        if let Some(path) = run.work_dir().filter(|_| run.is_master()) {
            let claim;
            (claim, files) = work_dir::claim(path, &identity, started, options.allowed)?;
            started = claim.started;
            let writer = CheckpointWriter::new(CheckpointStore::new(path), options.keep_last);
            folder = Some((writer, claim));
        }
        run.started = exchange(&group, &started)?[0];
        let files = CheckpointFiles::share(files, &group)?;
        let manifest = files.as_ref().map(CheckpointFiles::manifest).transpose()?;
        if let Some(manifest) = &manifest {
            steps.scaler = manifest.scaler;
            run.restore(manifest.clone())?;
        }
        steps.go_to((run.step(), 0));
        steps.leave_run();
        steps.checks.takes_fingerprints = options.takes_fingerprints;
        steps.checks.audit_every = options.audit_every;
        trial.iter_mut().try_for_each(|trial| trial.start(run))?;
        let is_replay = trial.as_ref().is_some_and(Course::is_replay);
        let witness = Witness::begin(run, steps, &identity, manifest.as_ref(), is_replay)?;

        let mut control = Self {
            signals: None,
            stopwatch: Stopwatch::start(&group),
            pause: Stopwatch::start(&group),
            interruption: None,
            unsaved: files.is_none(),
            has_trained: files.is_none(),
            has_new_best: false,
            workflow_counts_epochs,
            group,
            options,
            identity,
            workflow,
            began,
            folder,
            witness,
            trial,
        };
        if files.is_none() {
            control.catch_signals(run)?;
        }
        Ok((control, files))
    }

    /// Until this call, a signal ends the process at once, since there is nothing new to save.
    fn catch_signals(&mut self, run: &RunProgress) -> Result<()> {
        self.signals = run.work_dir().map(|_| StopSignals::catch()).transpose()?;
        Ok(())
    }

    /// Says that the run resumes. A loop calls it once the checkpoint has been restored.
    pub fn finish_resume(&mut self, run: &RunProgress) -> Result<()> {
        self.catch_signals(run)?;
        let is_own = run.is_master() && self.trial.is_none();
        let Some(folder) = run.work_dir().filter(|_| is_own) else { return Ok(()) };
        let (name, step) = (folder.display(), run.step());
        if self.is_finished(run) {
            notice::info(format!("the run in {name} has already finished, at step {step}"));
        } else {
            notice::info(format!("resuming the run in {name} from {}", run.describe_position()));
        }
        let best = run.best_saved_at.or(run.best.map(|best| best.step));
        let store = CheckpointStore::new(folder);
        best.map_or(Ok(()), |step| store.restore_best_weights(step))?;
        // A kill may have come between a save and its pruning. If this fails, the next save says so.
        let _ = store.prune(self.options.keep_last, best);
        Ok(())
    }

    /// True if `condition` holds on every rank.
    pub fn on_all_ranks(&self, condition: bool) -> Result<bool> {
        let mut holds = [condition];
        self.group.all_reduce(&mut holds, ReduceOp::Min)?;
        Ok(holds[0])
    }

    /// Starts the first step's clock.
    pub fn start_clock(&mut self) {
        self.stopwatch = Stopwatch::start(&self.group);
    }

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
        if leaves { Action::Leave } else { Action::Train }
    }

    fn validation_is_due(&self, run: &RunProgress) -> bool {
        let by_workflow =
            || self.options.validates && (run.is_over() || self.workflow_validates(run));
        !run.validated && run.validation_choice.unwrap_or_else(by_workflow)
    }

    fn workflow_validates(&self, run: &RunProgress) -> bool {
        if self.workflow_counts_epochs {
            run.epoch_ended && self.workflow.validates_after(run.epoch())
        } else {
            self.workflow.validates_after(run.step())
        }
    }

    fn is_finished(&self, run: &RunProgress) -> bool {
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

    /// Follows the reading of a training step's values. `batches` are those of this rank's shards.
    pub fn take_fingerprint(
        &mut self,
        run: &mut RunProgress,
        steps: &mut StepControl,
        batches: Vec<ShardDigest>,
    ) -> Result<()> {
        let step = self.witness.end_step(run, steps, batches)?;
        if let Some((trial, step)) = self.trial.as_mut().zip(step) {
            trial.compare_step(&step);
        }
        Ok(())
    }

    /// Ends a training step, of which `data_time` went on waiting for the loader.
    pub fn end_step(&mut self, run: &mut RunProgress, data_time: Duration) -> Result<()> {
        (self.unsaved, self.has_trained) = (true, true);
        self.stopwatch.data += data_time;
        run.step_time = self.stopwatch.lap(&self.group)?;
        Ok(())
    }

    /// Ends an open epoch.
    pub fn end_epoch(&mut self, run: &mut RunProgress) {
        (self.unsaved, self.has_trained, run.epoch_ended) = (true, true, true);
    }

    /// Shares each rank's wish to stop (a hook's, a signal's or the time limit's), or to save.
    ///
    /// The time limit counts only `after_step`, so that every start makes some progress.
    pub fn agree_on_stopping(&mut self, run: &mut RunProgress, after_step: bool) -> Result<()> {
        if let Some((writer, claim)) = &mut self.folder {
            claim.folder.check()?;
            writer.check()?;
        }
        let is_signalled = self.signals.as_ref().is_some_and(StopSignals::received);
        let is_late = self.options.time_limit.is_some_and(|limit| self.began.elapsed() >= limit);
        let mut wishes = [run.stop, is_signalled, after_step && is_late, run.wants_checkpoint];
        self.group.all_reduce(&mut wishes, ReduceOp::Max)?;
        run.stop = wishes[0];
        run.wants_checkpoint = wishes[3];
        self.interruption = self
            .interruption
            .or(wishes[1].then_some("a signal"))
            .or(wishes[2].then_some("the time limit"));
        Ok(())
    }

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
        self.agree_on_stopping(run, false)
    }

    /// Begins a checkpoint. It first waits for the last one, so that only one copy is in memory.
    pub fn begin_save(&mut self, run: &mut RunProgress, steps: &StepControl) -> Result<Manifest> {
        if self.has_new_best {
            run.best_saved_at = run.best.filter(|best| best.step < run.step()).map(|_| run.step());
        }
        run.wants_checkpoint = false;
        self.pause = Stopwatch::start(&self.group);
        self.wait_for_writer()?;
        let mut manifest = Manifest {
            step: run.step(),
            epoch: run.epoch(),
            step_in_epoch: run.train.step,
            epoch_ended: run.epoch_ended,
            validated: run.validated,
            stopped: run.stop,
            started: run.started,
            identity: self.identity.clone(),
            metadata: run.metadata.clone(),
            optimizers: Vec::new(),
            scaler: steps.scaler,
            best: run.best,
            best_saved_at: run.best_saved_at,
            validation: run.validation.clone(),
            epoch_summary: run.train.summary.clone(),
            hooks: Default::default(),
            log_buffer: run.log_buffer().clone(),
            frozen: Default::default(),
            tied: Default::default(),
        };
        self.witness.save(&mut manifest).map(|()| manifest)
    }

    /// Has a thread of rank 0 write the checkpoint. Only the `allowed` may be infinite.
    pub fn end_save(
        &mut self,
        checkpoint: Checkpoint<impl TensorBytes + Send + 'static>,
        allowed: impl Into<NonFiniteWeights>,
    ) -> Result<()> {
        self.trial
            .iter_mut()
            .try_for_each(|trial| trial.note_checkpoint(&checkpoint, &self.group))?;
        let is_replay = self.trial.as_ref().is_some_and(Course::is_replay);
        if let Some((writer, _)) = self.folder.as_mut().filter(|_| !is_replay) {
            writer.start(checkpoint, allowed.into())?;
        }
        self.stopwatch.save += self.pause.elapsed();
        (self.unsaved, self.has_trained, self.has_new_best) = (false, false, false);
        Ok(())
    }

    /// Returns once any checkpoint that is being written is whole.
    ///
    /// A loop calls it before it writes the weights, and after an error.
    pub fn wait_for_writer(&mut self) -> Result<()> {
        self.folder.as_mut().map_or(Ok(()), |(writer, _)| writer.wait())
    }

    /// Writes the run's file of weights from the newest checkpoint, in place of the model's own.
    pub fn export_newest(&mut self, run: &RunProgress) -> Result<()> {
        self.wait_for_writer()?;
        let folder = run.work_dir().filter(|_| run.is_master());
        folder.map_or(Ok(()), |folder| CheckpointStore::new(folder).export_newest())
    }

    /// A loop calls it first on [`Action::Leave`]. If it is true, the run was a trial, and the
    /// program must end without doing what follows a real one.
    pub fn ends_trial(&mut self, run: &RunProgress) -> Result<bool> {
        self.wait_for_writer()?;
        let Some(trial) = &mut self.trial else { return Ok(false) };
        if self.interruption.is_none() {
            trial.finish(run)?;
        }
        Ok(self.group.barrier().map(|()| true)?)
    }

    /// Fails with [`Error::Interrupted`] if the run leaves before its end.
    pub fn leave(&self, run: &RunProgress) -> Result<()> {
        if let Some(head) = run.fingerprint.filter(|_| self.folder.is_some()) {
            notice::info(format!("fingerprint after step {}: {}", run.step(), spelled(head)));
        }
        match self.interruption.zip(run.work_dir()).filter(|_| !self.is_finished(run)) {
            None => Ok(()),
            Some((cause, folder)) => Err(Error::Interrupted(format!(
                "stopped by {cause} after {}, and saved to {}: \
                 run the same command again to go on",
                run.describe_position(),
                folder.display()
            ))),
        }
    }
}
