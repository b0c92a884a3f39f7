//! The training loop, from one start of the program to its end or interruption.

use std::time::{Instant, SystemTime};

use isotrain_comm::StopSignals;

use super::ahead::{QueuedStep, may_run_ahead};
use super::timing::Stopwatch;
use super::update::join_phases;
use super::work_dir::{self, Claim};
use super::workflow::Workflow;
use super::{Finished, Identity, Runner, WEIGHTS_FILE};
use crate::checkpoint::{Best, Files, Store, Writer};
use crate::data::{Batches, ShardBatch, gather_unreadable};
use crate::hooks::{JsonLog, Progress, UnreadableLog};
use crate::parallel::{agree, check_anything_was_read, exchange};
use crate::{DataParallel, Error, Hook, Mode, Model, NonFinite, Outputs, ReduceOp, Result, notice};

pub(super) struct Session<M: Model> {
    runner: Runner<M>,
    identity: Identity,
    workflow: Workflow,
    began: Instant,
    stopwatch: Stopwatch,
    signals: Option<StopSignals>,
    /// Why all ranks have agreed to save and leave, if they have.
    interruption: Option<&'static str>,
    /// Whether a step or a validation has happened since the last checkpoint.
    unsaved: bool,
    runs_ahead: bool,
    queued: Option<QueuedStep<M::Batch>>,
    /// Rank 0's.
    folder: Option<(Writer, Claim)>,
}

impl<M: Model<Batch: Send + 'static>> Session<M> {
    /// Checks the settings, takes the work folder, and resumes from it.
    pub fn begin(mut runner: Runner<M>) -> Result<Self> {
        let began = Instant::now();
        let (group, options) = (runner.state.group().clone(), &runner.options);
        let counts = [
            ("log_every", options.log_every),
            ("checkpoint_every", options.checkpoint_every.unwrap_or(1)),
            ("keep_last", options.keep_last as u64),
        ];
        if let Some((name, _)) = counts.iter().find(|(_, count)| *count == 0) {
            return Err(Error::Setting(format!("{name} must be at least 1")));
        }
        if options.time_limit.is_some() && runner.state.work_dir().is_none() {
            return Err(Error::Setting("time_limit needs a work_dir, to save the run in".into()));
        }
        let workflow = Workflow::new(&options.workflow, runner.train.steps_per_epoch())?;
        let identity = runner.identity();
        let mut job = identity.engine.clone();
        job.extend(identity.settings.clone().into_iter().chain(identity.data.clone()));
        job.insert("length".into(), format!("{} steps", runner.state.max_steps()));
        job.insert("workflow".into(), format!("{:?}", options.workflow));
        job.insert("log_every".into(), options.log_every.to_string());
        job.insert("checkpoint_every".into(), format!("{:?}", options.checkpoint_every));
        // Only rank 0 uses these, but every rank takes part in saving and in gathering outputs.
        job.extend(runner.state.work_dir().map(|_| ("work_dir".into(), "given".into())));
        job.extend(runner.metrics.first().map(|_| ("metrics".into(), "given".into())));
        agree(&group, "runs", &job)?;

        let mut started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let (mut folder, mut files) = (None, None);
        if let Some(path) = runner.state.work_dir().filter(|_| group.is_master()) {
            let claim;
            (claim, files) = work_dir::claim(path, &identity, started, options.allowed)?;
            started = claim.started;
            folder = Some((Writer::new(Store::new(path), options.keep_last), claim));
            runner.hooks.push(Box::new(JsonLog::new(path, options.log_every)));
        }
        if group.is_master() {
            runner.hooks.push(Box::new(UnreadableLog::default()));
        }
        if group.is_master() && options.progress {
            runner.hooks.push(Box::new(Progress::new()));
        }
        runner.hooks.sort_by_key(|hook| hook.priority());
        runner.state.started = exchange(&group, &started)?[0];
        let checkpoint = Files::share(files, &group)?.map(Files::decode).transpose()?;
        checkpoint.as_ref().map(|checkpoint| runner.restore(checkpoint)).transpose()?;

        let signals = runner.state.work_dir().map(|_| StopSignals::catch()).transpose()?;
        let (stopwatch, unsaved) = (Stopwatch::start(&group), checkpoint.is_none());
        let session = Self {
            runs_ahead: may_run_ahead(&runner.state, &runner.hooks)?,
            queued: None,
            runner,
            identity,
            workflow,
            began,
            stopwatch,
            signals,
            interruption: None,
            unsaved,
            folder,
        };
        if checkpoint.is_some() && group.is_master() {
            session.announce_resume()?;
        }
        Ok(session)
    }

    fn announce_resume(&self) -> Result<()> {
        let state = &self.runner.state;
        let Some(folder) = state.work_dir() else { return Ok(()) };
        match self.is_finished() {
            true => notice::info(format!(
                "the run in {} has already finished, at step {}",
                folder.display(),
                state.step()
            )),
            false => notice::info(format!(
                "resuming the run in {} from step {} of {}",
                folder.display(),
                state.step(),
                state.max_steps()
            )),
        }
        state.best.map_or(Ok(()), |best| Store::new(folder).restore_best_weights(best))
    }

    pub fn run(mut self) -> Result<Finished<M>> {
        let outcome = self.train_to_the_end();
        // An error must not cut short the checkpoint that came before it.
        let written = self.folder.as_mut().map_or(Ok(()), |(writer, _)| writer.wait());
        // All ranks find this one together, so the others can wait for as long as that takes.
        if let (Err(Error::NonFinite(_)), Ok(())) = (&outcome, &written) {
            self.runner.state.group().barrier()?;
        }
        outcome.and(written)?;
        let Runner { model, state, .. } = self.runner;
        Ok(Finished {
            net: DataParallel { model, replica: state.replica },
            validation: state.validation,
            best: state.best,
        })
    }

    fn train_to_the_end(&mut self) -> Result<()> {
        self.runner.call(Hook::before_run)?;
        self.agree_on_stopping(false)?;
        let state = &self.runner.state;
        let mut batches = self
            .runner
            .train
            .steps(state.replica.shards, state.step()..state.max_steps())
            .fill_empty_shards(state.replica.options.cross_shard);
        self.stopwatch = Stopwatch::start(state.group());
        loop {
            // Before validation, which may be long, or fail on a file that training never reads.
            if self.unsaved && self.checkpoint_is_due() {
                self.save()?;
            }
            if self.validation_is_due() && self.interruption.is_none() {
                self.validate()?;
            }
            // After an interruption, one more step brings the queued one's values to the hooks.
            let leaves =
                self.is_finished() || (self.interruption.is_some() && self.queued.is_none());
            let state = &self.runner.state;
            if self.unsaved && (leaves || state.best.is_some_and(|best| best.step == state.step()))
            {
                self.save()?;
            }
            if leaves {
                return self.leave();
            }
            self.train_step(&mut batches)?;
        }
    }

    fn validation_is_due(&self) -> bool {
        let state = &self.runner.state;
        self.runner.val.is_some()
            && !state.validated
            && (state.is_over() || self.workflow.validates_after(state.step()))
    }

    fn is_finished(&self) -> bool {
        self.runner.state.is_over() && !self.validation_is_due()
    }

    fn checkpoint_is_due(&self) -> bool {
        let Runner { state, options, train, .. } = &self.runner;
        let every = options.checkpoint_every.unwrap_or(train.steps_per_epoch());
        state.step() > 0 && state.step().is_multiple_of(every)
    }

    fn train_step(&mut self, batches: &mut Batches<M::Batch>) -> Result<()> {
        self.runner.state.replica.seed_before(Mode::Train);
        if self.runner.state.begin_epoch_if_due() {
            self.runner.call(Hook::before_train_epoch)?;
        }
        let asked = Instant::now();
        let batch = batches.next().ok_or_else(|| Error::invalid("the loader ended early"))??;
        self.stopwatch.data += asked.elapsed();
        self.runner.state.unreadable = gather_unreadable(self.runner.state.group(), batches)?;

        self.runner.call(Hook::before_train_step)?;
        if self.runs_ahead { self.queue_step(batch) } else { self.run_step(&batch) }?;
        let state = &mut self.runner.state;
        state.step_time = self.stopwatch.lap(state.group())?;
        self.unsaved = true;
        self.runner.call(Hook::after_train_step)?;
        self.agree_on_stopping(true)?;

        if self.ends_epoch() {
            self.read_queued()?;
            self.runner.call(Hook::after_train_epoch)?;
            self.agree_on_stopping(true)?;
        }
        Ok(())
    }

    fn ends_epoch(&self) -> bool {
        let state = &self.runner.state;
        state.step_in_epoch() == state.steps_per_epoch() || state.is_over()
    }

    fn run_step(&mut self, batch: &[ShardBatch<M::Batch>]) -> Result<()> {
        let Runner { state, model, .. } = &mut self.runner;
        let summaries =
            state.updates.iter_mut().map(|update| update.run(&mut state.replica, model, batch));
        let summaries = summaries.collect::<Result<_>>()?;
        state.finish_step(join_phases(&state.updates, summaries));
        Ok(())
    }

    fn queue_step(&mut self, batch: Vec<ShardBatch<M::Batch>>) -> Result<()> {
        let step = QueuedStep::queue(&mut self.runner.state, &self.runner.model, batch)?;
        self.runner.state.count_step();
        self.read_queued()?;
        self.queued = Some(step);
        let Runner { state, options, .. } = &self.runner;
        // What a hook on one rank alone has asked for counts only once all have agreed.
        let is_needed_now = state.step().is_multiple_of(options.log_every)
            || state.step() >= state.max_steps()
            || state.step_in_epoch() == state.steps_per_epoch()
            || self.workflow.validates_after(state.step())
            || self.checkpoint_is_due()
            || self.interruption.is_some();
        if is_needed_now { self.read_queued() } else { Ok(()) }
    }

    fn read_queued(&mut self) -> Result<()> {
        let Runner { state, model, .. } = &mut self.runner;
        self.queued
            .take()
            .map_or(Ok(()), |step| step.read(state, model).map(|summary| state.record(summary)))
    }

    /// The time limit counts only after a training step, so that every start makes some progress.
    fn agree_on_stopping(&mut self, after_step: bool) -> Result<()> {
        self.folder.as_mut().map_or(Ok(()), |(writer, _)| writer.check())?;
        let Runner { state, options, .. } = &mut self.runner;
        let signalled = self.signals.as_ref().is_some_and(StopSignals::received);
        let late =
            after_step && options.time_limit.is_some_and(|limit| self.began.elapsed() >= limit);
        let mut wishes = [state.stop, signalled, late];
        state.group().host().all_reduce(&mut wishes, ReduceOp::Max)?;
        state.stop = wishes[0];
        self.interruption = self
            .interruption
            .or(wishes[1].then_some("a signal"))
            .or(wishes[2].then_some("the time limit"));
        Ok(())
    }

    /// A signal abandons the validation, which the resumed run then does from its start.
    fn validate(&mut self) -> Result<()> {
        let Runner { val: Some(val), state, metrics, .. } = &mut self.runner else { return Ok(()) };
        let began = Stopwatch::start(state.group());
        let mut batches =
            val.epoch(state.replica.shards, 0).fill_empty_shards(state.replica.options.cross_shard);
        let mut outputs = (!metrics.is_empty()).then(Outputs::default);
        state.begin_validation(val.steps_per_epoch(), self.workflow.validates_after(state.step()));
        state.replica.seed_before(Mode::Val);
        self.runner.call(Hook::before_val_epoch)?;
        while let Some(batch) = batches.next() {
            let batch = batch?;
            self.runner.state.unreadable = gather_unreadable(self.runner.state.group(), &batches)?;
            self.agree_on_stopping(false)?;
            if self.interruption.is_some() {
                self.runner.state.end_validation();
                return Ok(());
            }
            self.runner.call(Hook::before_val_step)?;
            let Runner { state, model, .. } = &mut self.runner;
            let summary = state.replica.validate(model, &batch, outputs.as_mut())?;
            state.finish_step(summary);
            self.runner.call(Hook::after_val_step)?;
        }
        self.score(outputs.unwrap_or_default())?;
        self.runner.call(Hook::after_val_epoch)?;
        self.runner.state.end_validation();
        self.unsaved = true;
        self.stopwatch.leave_out(&began, self.runner.state.group());
        self.agree_on_stopping(false)
    }

    fn score(&mut self, outputs: Outputs) -> Result<()> {
        let Runner { state, metrics, options, .. } = &mut self.runner;
        check_anything_was_read(&state.val.summary)?;
        let mut values = Vec::new();
        for metric in metrics.iter_mut().filter(|_| state.group().is_master()) {
            values.extend(metric.compute(&outputs)?);
        }
        for (name, value) in exchange(state.group(), &values)?.swap_remove(0) {
            state.val.summary.set(&name, value);
        }
        let (summary, step) = (state.val.summary.clone(), state.step());
        if let Some(loss) = summary.get("loss").filter(|loss| !loss.is_finite())
            && state.replica.options.non_finite == NonFinite::Stop
        {
            return Err(Error::NonFinite(format!(
                "the validation loss after step {step} is {loss}"
            )));
        }
        if let Some(goal) = &options.goal {
            let score = goal.read(&summary)?;
            if goal.improves(score, state.best.map(|best| best.score), 0.0) {
                state.best = Some(Best { step, score });
            }
        }
        (state.validation, state.validated) = (Some(summary), true);
        Ok(())
    }

    fn save(&mut self) -> Result<()> {
        if self.runner.state.work_dir().is_none() {
            return Ok(());
        }
        self.runner.state.replica.share_buffers()?;
        let start = Instant::now();
        self.folder.as_mut().map_or(Ok(()), |(writer, _)| writer.wait())?;
        let checkpoint = self.runner.snapshot(&self.identity)?;
        if let Some((writer, _)) = &mut self.folder {
            writer.start(checkpoint, self.runner.state.replica.buffer_names())?;
        }
        self.stopwatch.save += start.elapsed();
        self.unsaved = false;
        Ok(())
    }

    fn leave(&mut self) -> Result<()> {
        self.folder.as_mut().map_or(Ok(()), |(writer, _)| writer.wait())?;
        let state = &self.runner.state;
        let Some(folder) = state.work_dir() else {
            state.replica.check_ranks_are_equal()?;
            return self.runner.call(Hook::after_run);
        };
        state.replica.save(&folder.join(WEIGHTS_FILE))?;
        let Some(cause) = self.interruption.filter(|_| !self.is_finished()) else {
            return self.runner.call(Hook::after_run);
        };
        Err(Error::Interrupted(format!(
            "stopped by {cause} after step {} of {}, and saved to {}: \
             run the same command again to go on",
            state.step(),
            state.max_steps(),
            folder.display()
        )))
    }
}
