//! Steers a run. This file begins and ends it, and counts its steps.

mod elastic;
mod next;
mod saving;
mod validation;

use std::time::{Duration, Instant, SystemTime};

use isotrain_comm::{Group, ReduceOp, StopSignals};
pub use next::Action;

use self::elastic::Elastic;
use super::recorder::Recorder;
use super::timing::Stopwatch;
use super::work_dir::{self, AcquiredFolder};
use super::workflow::Workflow;
use super::{AUDIT_VARIABLE, RunOptions, RunProgress, Stage};
use crate::agreement::exchange;
use crate::checkpoint::{CheckpointFiles, CheckpointStore, CheckpointWriter};
use crate::fingerprint::{ShardDigest, spelled};
use crate::identity::Identity;
use crate::step::StepControl;
use crate::trial::TrialControl;
use crate::{Error, Result, notice};

type Folder = (CheckpointWriter, AcquiredFolder);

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
    /// The steps that were finished when the present ranks came together.
    first_step: u64,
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
    folder: Option<Folder>,
    recorder: Recorder,
    /// If the program was started by `isotrain verify`, or with `--check`.
    trial: Option<TrialControl>,
    elastic: Elastic,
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
        group.setting_up(|| options.compare_ranks(&group, &identity, run))?;
        let mut trial = TrialControl::of(&mut options, &identity, run, steps)?;

        elastic::check_is_same_job(&identity, &group)?;
        let (folder, files) = if group.is_joining() {
            (None, Some(elastic::receive_run(&identity, run, steps)?))
        } else {
            acquire_folder(&options, &identity, run, &group)?
        };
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
        let is_replay = trial.as_ref().is_some_and(TrialControl::is_replay);
        let recorder = group
            .setting_up(|| Recorder::begin(run, steps, &identity, manifest.as_ref(), is_replay))?;

        let mut control = Self {
            signals: None,
            elastic: Elastic::new(&group),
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
            first_step: run.step(),
            folder,
            recorder,
            trial,
        };
        if let Some(manifest) = manifest.filter(|_| control.group.is_joining()) {
            control.take_hand_over(&manifest, steps)?;
        }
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

    /// Follows the reading of a training step's values. `batches` are those of this rank's shards.
    pub fn take_fingerprint(
        &mut self,
        run: &mut RunProgress,
        steps: &mut StepControl,
        batches: Vec<ShardDigest>,
    ) -> Result<()> {
        let step = self.recorder.end_step(run, steps, batches)?;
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

    /// True if the ranks should compare their weights after the step that has just ended.
    ///
    /// Hosts that round an update differently then fail at once, and not at the next checkpoint.
    pub fn compares_weights(&self, run: &RunProgress, steps: &StepControl) -> bool {
        steps.has_unlike_machines() && run.step() <= self.first_step + 3
    }

    /// Ends an open epoch.
    pub fn end_epoch(&mut self, run: &mut RunProgress) {
        (self.unsaved, self.has_trained, run.epoch_ended) = (true, true, true);
    }

    /// Shares each rank's wish to stop (a hook's, a signal's or the time limit's), or to save.
    ///
    /// The time limit counts only `after_step`, so that every start makes some progress.
    pub fn agree_on_stopping(&mut self, run: &mut RunProgress, after_step: bool) -> Result<()> {
        if let Some((writer, acquired)) = &mut self.folder {
            acquired.folder.check()?;
            writer.check()?;
        }
        let is_signalled = self.signals.as_ref().is_some_and(StopSignals::received);
        let is_late = self.options.time_limit.is_some_and(|limit| self.began.elapsed() >= limit);
        let pauses = self.elastic.is_on && self.group.is_asked_to_pause();
        let mut wishes =
            [run.stop, is_signalled, after_step && is_late, run.wants_checkpoint, pauses];
        self.group.all_reduce(&mut wishes, ReduceOp::Max)?;
        run.stop = wishes[0];
        run.wants_checkpoint = wishes[3];
        self.elastic.pauses = wishes[4];
        self.interruption = self
            .interruption
            .or(wishes[1].then_some("a signal"))
            .or(wishes[2].then_some("the time limit"));
        Ok(())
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
        self.stop_being_elastic();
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

/// Has rank 0 take the run's folder, and gives all ranks its newest checkpoint.
fn acquire_folder(
    options: &RunOptions,
    identity: &Identity,
    run: &mut RunProgress,
    group: &Group,
) -> Result<(Option<Folder>, Option<CheckpointFiles>)> {
    let mut started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let (mut folder, mut files) = (None, None);
    if let Some(path) = run.work_dir().filter(|_| run.is_master()) {
        let acquired;
        (acquired, files) = work_dir::acquire(path, identity, started, options.allowed)?;
        started = acquired.started;
        folder =
            Some((CheckpointWriter::new(CheckpointStore::new(path), options.keep_last), acquired));
    }
    run.started = exchange(group, &started)?[0];
    Ok((folder, CheckpointFiles::share(files, group)?))
}
