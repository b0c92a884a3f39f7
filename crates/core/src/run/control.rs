use std::time::{Duration, Instant, SystemTime};

use isotrain_comm::{Group, ReduceOp, StopSignals};

use super::timing::Stopwatch;
use super::work_dir::{self, Claim};
use super::workflow::Workflow;
use super::{RunProgress, Stage};
use crate::agreement::{agree, exchange};
use crate::checkpoint::{
    Best, Checkpoint, CheckpointFiles, CheckpointStore, CheckpointWriter, Manifest,
    NonFiniteWeights,
};
use crate::identity::{AllowedChanges, Identity};
use crate::step::{NonFinite, StepControl};
use crate::tensor::TensorBytes;
use crate::{Error, Goal, Result, notice};

/// Steps between checkpoints where an epoch may never end, unless the user has chosen.
const STEPS_OF_AN_ENDLESS_EPOCH: u64 = 1000;

/// How a run validates, logs, saves and stops.
#[derive(Debug, Clone)]
pub struct RunOptions {
    /// The stages that repeat.
    pub workflow: Vec<Stage>,
    /// True if there is validation data.
    pub validates: bool,
    /// True if metrics need the validation's outputs on rank 0.
    pub has_metrics: bool,
    /// True if hooks may swap the weights for a validation. A checkpoint then comes before each.
    pub saves_before_validation: bool,
    /// Steps in a line of the log.
    pub log_every: u64,
    /// True if progress is shown on standard error.
    pub shows_progress: bool,
    /// Steps between checkpoints, or `None` for an epoch.
    pub checkpoint_every: Option<u64>,
    /// How many of the newest checkpoints stay.
    pub keep_last: usize,
    /// The value whose best checkpoint stays too.
    pub goal: Option<Goal>,
    /// The time after which the run saves and stops.
    pub time_limit: Option<Duration>,
    /// What may differ from the run that is resumed.
    pub allowed: AllowedChanges,
}

impl Default for RunOptions {
    fn default() -> Self {
        Self {
            workflow: vec![Stage::TrainEpochs(1), Stage::Validate],
            validates: false,
            has_metrics: false,
            saves_before_validation: false,
            log_every: 50,
            shows_progress: true,
            checkpoint_every: None,
            keep_last: 2,
            goal: None,
            time_limit: None,
            allowed: AllowedChanges::default(),
        }
    }
}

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
}

impl RunControl {
    /// Checks the options, compares the ranks' runs, and takes the run's folder.
    ///
    /// If the folder has a checkpoint, `run` and `steps` go on from there. Its files are returned,
    /// for the loop to restore the tensors and then call [`Self::finish_resume`].
    pub fn begin(
        options: RunOptions,
        mut identity: Identity,
        run: &mut RunProgress,
        steps: &mut StepControl,
    ) -> Result<(Self, Option<CheckpointFiles>)> {
        let began = Instant::now();
        let group = steps.group.clone();
        options.check(run)?;
        let is_in_epochs = |stage: &Stage| matches!(stage, Stage::TrainEpochs(_));
        let workflow_counts_epochs =
            run.open.is_some() && options.workflow.iter().any(is_in_epochs);
        let epoch = if workflow_counts_epochs { 1 } else { run.train.steps };
        let workflow = Workflow::new(&options.workflow, epoch)?;
        options.goal.iter().for_each(|goal| identity.set_goal(goal));
        compare_ranks(&group, &options, &identity, run)?;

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
        if let Some(manifest) = files.as_ref().map(CheckpointFiles::manifest).transpose()? {
            steps.scaler = manifest.scaler;
            run.restore(manifest)?;
        }
        steps.go_to((run.step(), 0));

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
        let Some(folder) = run.work_dir().filter(|_| run.is_master()) else { return Ok(()) };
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
    pub fn needs_values_now(&self, run: &RunProgress) -> bool {
        // A stop that one rank's hook has asked for counts only once all ranks have agreed on it.
        run.step().is_multiple_of(self.options.log_every)
            || run.step() >= run.max_steps()
            || run.train.step == run.train.steps
            || self.workflow_validates(run)
            || self.checkpoint_is_due(run)
            || self.interruption.is_some()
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
        Ok(Manifest {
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
        })
    }

    /// Has a thread of rank 0 write the checkpoint. Only the `allowed` may be infinite.
    pub fn end_save(
        &mut self,
        checkpoint: Checkpoint<impl TensorBytes + Send + 'static>,
        allowed: impl Into<NonFiniteWeights>,
    ) -> Result<()> {
        if let Some((writer, _)) = &mut self.folder {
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

    /// Fails with [`Error::Interrupted`] if the run leaves before its end.
    pub fn leave(&self, run: &RunProgress) -> Result<()> {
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

impl RunOptions {
    fn check(&self, run: &RunProgress) -> Result<()> {
        let counts = [
            ("log_every", self.log_every),
            ("checkpoint_every", self.checkpoint_every.unwrap_or(1)),
            ("keep_last", self.keep_last as u64),
        ];
        if let Some((name, _)) = counts.iter().find(|(_, count)| *count == 0) {
            return Err(Error::Setting(format!("{name} must be at least 1")));
        }
        if self.time_limit.is_some() && run.work_dir().is_none() {
            return Err(Error::Setting("time_limit needs a work_dir, to save the run in".into()));
        }
        Ok(())
    }
}

fn compare_ranks(
    group: &Group,
    options: &RunOptions,
    identity: &Identity,
    run: &RunProgress,
) -> Result<()> {
    let mut job = identity.description();
    job.insert("workflow".into(), format!("{:?}", options.workflow));
    job.insert("log_every".into(), options.log_every.to_string());
    job.insert("checkpoint_every".into(), format!("{:?}", options.checkpoint_every));
    // Only rank 0 uses these, but every rank takes part in saving and in gathering outputs.
    job.extend(run.work_dir().map(|_| ("work_dir".into(), "given".into())));
    job.extend(options.has_metrics.then(|| ("metrics".into(), "given".into())));
    agree(group, "runs", &job)
}
