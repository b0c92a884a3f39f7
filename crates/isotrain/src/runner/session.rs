//! The training loop, from one start of the program to its end or interruption.

use std::time::Instant;

use isotrain_core::checkpoint::Manifest;
use isotrain_core::fingerprint::spelled;
use isotrain_core::logs::Logs;
use isotrain_core::run::{Action, Point, RunControl};
use isotrain_core::step::Draws;
use isotrain_core::trial::{self, Trial};

use super::ahead::{QueuedStep, may_run_ahead};
use super::batches::{Feed, fetcher, write_batches};
use super::update::join_phases;
use super::{Finished, Runner, hook};
use crate::checkpoint::Checkpoint;
use crate::data::ShardBatch;
use crate::parallel::{BatchDigests, OutputCollector};
use crate::tensor_bytes::Writable;
use crate::{DataParallel, Error, Model, Outputs, Result, RunState, Summary, WEIGHTS_FILE};

pub(super) struct Session<M: Model> {
    pub runner: Runner<M>,
    pub control: RunControl,
    /// On rank 0, and on any rank that may become that.
    pub logs: Option<Logs>,
    pub has_masters_hook_state: bool,
    runs_ahead: bool,
    queued: Option<(QueuedStep<M::Batch>, BatchDigests)>,
    trial: Option<Trial>,
}

impl<M: Model<Batch: Send + 'static>> Session<M> {
    /// Checks the settings, takes the work folder, and resumes from it.
    pub fn begin(mut runner: Runner<M>) -> Result<Self> {
        let identity = runner.identity();
        runner.hooks.sort_by_key(|hook| hook.priority());
        let RunState { progress, replica, .. } = &mut runner.state;
        progress.work_dir = trial::work_dir_for(progress.work_dir())?;
        let mut logs = Logs::new(&runner.options, progress, &replica.control);
        let (mut control, files) =
            RunControl::begin(runner.options.clone(), identity, progress, &mut replica.control)?;
        replica.seed(Draws::Between);
        let group = replica.group.host().clone();
        if group.is_joining() {
            replica.deal()?;
        }
        if runner.options.splits_optimizer {
            let RunState { replica, updates, .. } = &mut runner.state;
            replica.parameters.split_over(&replica.group);
            updates.iter_mut().try_for_each(|update| update.split(replica))?;
        }
        if let Some(checkpoint) = files.map(Checkpoint::decode).transpose()? {
            runner.restore(&checkpoint)?;
            logs.iter_mut().try_for_each(|logs| logs.load(&checkpoint.0.manifest))?;
            control.finish_resume(&runner.state.progress)?;
        }
        let runs_ahead = group
            .setting_up(|| control.on_all_ranks(may_run_ahead(&runner.state, &runner.hooks)))?;
        Ok(Self {
            runner,
            control,
            logs,
            has_masters_hook_state: false,
            runs_ahead,
            queued: None,
            trial: Trial::current()?,
        })
    }

    pub fn run(mut self) -> Result<Finished<M>> {
        let outcome = self.train_to_the_end();
        self.control.stop_being_elastic();
        // An error must not cut short the checkpoint that came before it.
        let written = self.control.wait_for_writer();
        // All ranks find this one together, so the others can wait for as long as that takes.
        if let (Err(Error::NonFinite(_)), Ok(())) = (&outcome, &written) {
            self.runner.state.group().barrier()?;
        }
        outcome?;
        written?;
        let Runner { model, mut state, .. } = self.runner;
        state.replica.control.leave_run();
        state.replica.parameters.split = None;
        Ok(Finished {
            fingerprint: state.progress.fingerprint.map(spelled),
            validation: state.progress.validation().cloned(),
            best: state.progress.best(),
            net: DataParallel { model, replica: state.replica },
        })
    }

    fn train_to_the_end(&mut self) -> Result<()> {
        self.call(Point::BeforeRun)?;
        self.become_elastic()?;
        self.agree_on_stopping(false)?;
        let mut feed = Feed::default();
        self.control.start_clock();
        loop {
            match self.control.next(&self.runner.state.progress, self.queued.is_some()) {
                Action::Train => self.train_step(&mut feed)?,
                Action::Validate => self.validate()?,
                Action::Save => {
                    self.surviving(Self::save)?;
                    self.agree_on_stopping(false)?;
                }
                Action::Regroup => {
                    self.pause_for_other_ranks()?;
                    self.agree_on_stopping(false)?;
                }
                Action::Leave => return self.leave(),
            }
        }
    }

    fn train_step(&mut self, feed: &mut Feed<M::Batch>) -> Result<()> {
        self.runner.state.replica.seed(Draws::BeforeStep);
        if self.runner.state.progress.begin_epoch_if_due() {
            self.call(Point::BeforeTrainEpoch)?;
        }
        let asked = Instant::now();
        self.surviving(|own| own.load_training_batch(feed))?;
        let data_time = asked.elapsed();
        let (step, control) = (self.runner.state.step() + 1, &self.runner.state.replica.control);
        let is_queued = self.runs_ahead && !control.skips(step);
        if let Some(folder) = self.trial.as_ref().and_then(|trial| trial.batches_of(step)) {
            write_batches(&folder, step, &feed.batch)?;
        }

        self.call(Point::BeforeTrainStep)?;
        if is_queued { self.queue_step(feed.take()) } else { self.run_step(feed) }?;
        self.surviving(|own| {
            Ok(own.control.end_step(&mut own.runner.state.progress, data_time)?)
        })?;
        let RunState { progress, replica, .. } = &self.runner.state;
        if self.control.compares_weights(progress, &replica.control) {
            self.surviving(|own| own.runner.state.replica.check_ranks_are_equal())?;
        }
        self.call(Point::AfterTrainStep)?;
        self.agree_on_stopping(true)?;

        if self.runner.state.progress.ends_epoch() {
            self.read_queued()?;
            self.call(Point::AfterTrainEpoch)?;
            self.agree_on_stopping(true)?;
        }
        Ok(())
    }

    /// Gives `feed` this rank's batch of the current step, unless it has that.
    fn load_training_batch(&mut self, feed: &mut Feed<M::Batch>) -> Result<()> {
        let Runner { train, state, .. } = &mut self.runner;
        let steps = state.step()..state.max_steps();
        if !feed.load(train, state, steps)? {
            return Ok(());
        }
        if state.replica.control.takes_fingerprints() {
            feed.digests = BatchDigests::of(&feed.batch)?;
        }
        if state.replica.control.is_elastic() {
            let own = std::mem::take(&mut feed.digests).read()?;
            feed.digests = BatchDigests::Known(self.control.share_batches(&state.progress, own)?);
        }
        Ok(())
    }

    fn run_step(&mut self, feed: &mut Feed<M::Batch>) -> Result<()> {
        let mut phases = Vec::new();
        for index in 0..self.runner.state.updates.len() {
            let group = self.runner.state.group().host().clone();
            let is_changed = index > 0 && feed.is_changed(&self.runner.state)?;
            let generation = group.generation();
            phases.push(self.surviving(|own| {
                if is_changed && group.generation() != generation {
                    group.start_again("an earlier phase of the step has changed its batch");
                }
                own.load_training_batch(feed)?;
                let Runner { state, model, train, .. } = &mut own.runner;
                let fetch = fetcher(train, state.shards());
                state.updates[index].run(&mut state.replica, (&*model, &feed.batch, &fetch))
            })?);
        }
        let state = &mut self.runner.state;
        let summary = join_phases(&state.updates, phases, state.unreadable().len());
        state.count_training_step();
        record(&mut self.control, state, summary, feed.take().1)
    }

    fn queue_step(
        &mut self,
        (batch, digests): (Vec<ShardBatch<M::Batch>>, BatchDigests),
    ) -> Result<()> {
        let Runner { state, model, train, .. } = &mut self.runner;
        let step = QueuedStep::queue(state, model, batch, &fetcher(train, state.shards()))?;
        state.count_training_step();
        self.read_queued()?;
        self.queued = Some((step, digests));
        let state = &self.runner.state;
        if self.control.needs_values_now(&state.progress, &state.replica.control) {
            self.read_queued()?;
        }
        Ok(())
    }

    fn read_queued(&mut self) -> Result<()> {
        let Runner { state, model, train, .. } = &mut self.runner;
        let Some((step, digests)) = self.queued.take() else { return Ok(()) };
        let summary = step.read(state, model, &fetcher(train, state.shards()))?;
        record(&mut self.control, state, summary, digests)
    }

    fn validate(&mut self) -> Result<()> {
        let Runner { val: Some(val), state, options, .. } = &mut self.runner else { return Ok(()) };
        let (batches, mut feed) = (val.steps_per_epoch(), Feed::default());
        self.control.begin_validation(&mut state.progress, batches);
        let mut outputs = options.has_metrics.then(OutputCollector::default);
        state.replica.seed(Draws::BeforeValidation);
        self.call(Point::BeforeValEpoch)?;
        for number in 0..batches {
            let load = |own: &mut Self, feed: &mut Feed<M::Batch>| {
                let Runner { val, state, .. } = &mut own.runner;
                val.iter().try_for_each(|val| feed.load(val, state, number..batches).map(drop))
            };
            let is_abandoned = self.surviving(|own| {
                load(own, &mut feed)?;
                Ok(own.control.abandons_validation(&mut own.runner.state.progress)?)
            })?;
            if is_abandoned {
                self.runner.state.replica.set_step(self.runner.state.step());
                return Ok(());
            }
            self.call(Point::BeforeValStep)?;
            let mut summary = self.surviving(|own| {
                load(own, &mut feed)?;
                let Runner { state, model, .. } = &mut own.runner;
                state.replica.validate(model, &feed.batch, outputs.as_mut())
            })?;
            let state = &mut self.runner.state;
            summary.set_unreadable(state.unreadable().len());
            state.progress.count_step();
            state.progress.record(summary);
            self.call(Point::AfterValStep)?;
        }
        let outputs = outputs.unwrap_or_default().finish()?;
        self.surviving(|own| own.score(&outputs))?;
        self.call(Point::AfterValEpoch)?;
        let state = &mut self.runner.state;
        state.replica.set_step(state.step());
        self.surviving(|own| Ok(own.control.end_validation(&mut own.runner.state.progress)?))
    }

    fn score(&mut self, outputs: &Outputs) -> Result<()> {
        let Runner { state, metrics, .. } = &mut self.runner;
        state.epoch_summary().require_samples()?;
        let mut values = Vec::new();
        for metric in metrics.iter_mut().filter(|_| state.group().is_master()) {
            values.extend(metric.compute(outputs)?);
        }
        Ok(self.control.score(&mut state.progress, &state.replica.control, values)?)
    }

    fn save(&mut self) -> Result<()> {
        let RunState { progress, replica, .. } = &mut self.runner.state;
        replica.check_ranks_are_equal()?;
        let manifest = self.control.begin_save(progress, &replica.control)?;
        let checkpoint = self.snapshot(manifest)?.0.map(Writable);
        Ok(self.control.end_save(checkpoint, self.runner.state.replica.buffer_names())?)
    }

    pub fn snapshot(&mut self, mut manifest: Manifest) -> Result<Checkpoint> {
        self.logs.iter().try_for_each(|logs| logs.save(&mut manifest))?;
        let engines = Vec::from_iter(manifest.hooks.keys().cloned());
        let checkpoint = self.runner.snapshot(manifest)?;
        self.compare_hooks(&checkpoint, &engines).map(|()| checkpoint)
    }

    fn leave(&mut self) -> Result<()> {
        let state = &self.runner.state;
        if self.control.ends_trial(&state.progress)? {
            return Err(Error::Interrupted(format!(
                "the trial has ended, after step {}",
                state.step()
            )));
        }
        self.surviving(|Self { runner: Runner { state, .. }, .. }| match state.work_dir() {
            Some(folder) => state.replica.save(&folder.join(WEIGHTS_FILE)),
            None => state.replica.check_ranks_are_equal(),
        })?;
        self.control.leave(&self.runner.state.progress)?;
        self.call(Point::AfterRun)
    }

    fn agree_on_stopping(&mut self, after_step: bool) -> Result<()> {
        self.surviving(|own| {
            Ok(own.control.agree_on_stopping(&mut own.runner.state.progress, after_step)?)
        })
    }

    /// Calls the hooks in their order, with the logs among them.
    fn call(&mut self, point: Point) -> Result<()> {
        let Runner { hooks, state, .. } = &mut self.runner;
        let before_logs = hooks.partition_point(|hook| hook.priority() <= Logs::PRIORITY);
        let (early, late) = hooks.split_at_mut(before_logs);
        early.iter_mut().try_for_each(|hook| hook::call(hook.as_mut(), point, state))?;
        if let Some(logs) = &mut self.logs {
            if point == Point::BeforeTrainStep {
                let updates = state.updates.iter();
                logs.set_rates(updates.map(|update| (update.phase.name(), update.optimizer.lr())));
            }
            logs.at(point, &state.progress)?;
        }
        late.iter_mut().try_for_each(|hook| hook::call(hook.as_mut(), point, state))
    }
}

/// Takes in a training step's values, and its fingerprint.
fn record(
    control: &mut RunControl,
    state: &mut RunState,
    summary: Summary,
    batches: BatchDigests,
) -> Result<()> {
    state.progress.record(summary);
    Ok(control.take_fingerprint(
        &mut state.progress,
        &mut state.replica.control,
        batches.read()?,
    )?)
}
