//! The core's control of a run, for the loop in `_runner/base.py`.

mod plan;
mod progress;

use std::path::PathBuf;
use std::time::Duration;

use isotrain_comm::LiveChanges;
use isotrain_core::fingerprint::ShardDigest;
use isotrain_core::logs::Logs;
use isotrain_core::run::{self, Action, Point, RunProgress};
use isotrain_core::tensor::{HostTensor, Named};
use isotrain_core::{Error, Result, checkpoint};
pub use progress::Progress;
use pyo3::prelude::*;

use self::plan::RunPlan;
use crate::checkpoint::Checkpoint;
use crate::errors::{exception, parse, parse_name, without_gil};
use crate::steps::{StepControl, Summary};
use crate::tensors::copy_all;

#[pyclass(module = "isotrain._native")]
pub struct RunControl {
    /// Empty after `close`.
    control: Option<run::RunControl>,
    logs: Option<Logs>,
    progress: Py<Progress>,
}

/// A shard's number, its batch's digest, and its samples.
type Digest = (usize, u64, Vec<usize>);

fn shard_digests(batches: Vec<Digest>) -> Vec<ShardDigest> {
    batches
        .into_iter()
        .map(|(shard, digest, samples)| ShardDigest { shard, digest, samples })
        .collect()
}

impl RunControl {
    fn checkpoint_of(
        &self,
        py: Python,
        mut manifest: checkpoint::Manifest,
        weights: Named<Bound<PyAny>>,
    ) -> PyResult<Checkpoint> {
        self.logs.iter().try_for_each(|logs| logs.save(&mut manifest)).map_err(exception)?;
        Ok(Checkpoint(Some(checkpoint::Checkpoint::new(manifest, copy_all(py, weights)?))))
    }

    /// Runs `work` without the GIL.
    fn with<T: Send>(
        &mut self,
        py: Python,
        work: impl FnOnce(&mut run::RunControl, &mut RunProgress) -> Result<T> + Send,
    ) -> PyResult<T> {
        let Self { control, progress, .. } = self;
        without_gil(py, || {
            let control = control.as_mut().ok_or_else(|| Error::invalid("the run has ended"))?;
            work(control, &mut progress.get().lock())
        })
    }
}

#[pymethods]
impl RunControl {
    /// Takes the run's folder. Also returns the checkpoint to go on from, if there is one.
    #[staticmethod]
    fn begin(
        py: Python,
        plan: RunPlan,
        progress: Py<Progress>,
        steps: &mut StepControl,
    ) -> PyResult<(Self, Option<Checkpoint>)> {
        let options = plan.run_options()?;
        let metadata = parse("meta", &plan.meta)?;
        let identity = plan.identity(steps, &progress.get().lock_attached(py))?;
        let (control, logs, checkpoint) = without_gil(py, || {
            let mut run = progress.get().lock();
            run.work_dir = plan.options.work_dir;
            run.metadata = metadata;
            run.tolerates_missing_values = true;
            run.go_to(plan.start_after);
            let mut logs = Logs::new(&options, &run, &steps.0);
            let (control, files) =
                run::RunControl::begin(options, identity, &mut run, &mut steps.0)?;
            let checkpoint = files.map(|files| files.decode_own(HostTensor::new)).transpose()?;
            if let Some((logs, checkpoint)) = logs.as_mut().zip(checkpoint.as_ref()) {
                logs.load(&checkpoint.manifest)?;
            }
            Ok((control, logs, checkpoint))
        })?;
        let checkpoint = checkpoint.map(|contents| Checkpoint(Some(contents)));
        Ok((Self { control: Some(control), logs, progress }, checkpoint))
    }

    fn finish_resume(&mut self, py: Python) -> PyResult<()> {
        self.with(py, |control, run| control.finish_resume(run))
    }

    fn on_all_ranks(&mut self, py: Python, condition: bool) -> PyResult<bool> {
        self.with(py, |control, _| control.on_all_ranks(condition))
    }

    fn start_clock(&mut self) {
        self.control.iter_mut().for_each(run::RunControl::start_clock);
    }

    fn next(&mut self, py: Python, has_queued_step: bool) -> PyResult<&'static str> {
        Ok(match self.with(py, |control, run| Ok(control.next(run, has_queued_step)))? {
            Action::Train => "train",
            Action::Validate => "validate",
            Action::Save => "save",
            Action::Regroup => "regroup",
            Action::Leave => "leave",
        })
    }

    fn needs_values_now(&mut self, py: Python, steps: &StepControl) -> PyResult<bool> {
        self.with(py, |control, run| Ok(control.needs_values_now(run, &steps.0)))
    }

    fn take_fingerprint(
        &mut self,
        py: Python,
        steps: &mut StepControl,
        batches: Vec<Digest>,
    ) -> PyResult<()> {
        self.with(py, |control, run| {
            control.take_fingerprint(run, &mut steps.0, shard_digests(batches))
        })
    }

    fn share_batches(&mut self, py: Python, own: Vec<Digest>) -> PyResult<Vec<Digest>> {
        let all = self.with(py, |control, run| control.share_batches(run, shard_digests(own)))?;
        Ok(all.into_iter().map(|own| (own.shard, own.digest, own.samples)).collect())
    }

    fn become_elastic(
        &mut self,
        py: Python,
        steps: &mut StepControl,
        only_shrinks: bool,
        obstacle: Option<&str>,
    ) -> PyResult<bool> {
        let changes = if only_shrinks { LiveChanges::Shrinking } else { LiveChanges::All };
        self.with(py, |control, run| control.become_elastic(run, &mut steps.0, changes, obstacle))
    }

    fn can_recover(&self) -> bool {
        self.control.as_ref().is_some_and(run::RunControl::can_recover)
    }

    /// As `begin_save`, for the checkpoint that newcomers get.
    fn begin_hand_over(
        &mut self,
        py: Python,
        steps: &StepControl,
        weights: Named<Bound<PyAny>>,
    ) -> PyResult<Checkpoint> {
        let manifest = self.with(py, |control, run| control.begin_hand_over(run, &steps.0))?;
        self.checkpoint_of(py, manifest, weights)
    }

    fn end_hand_over(&mut self, py: Python, checkpoint: &mut Checkpoint) -> PyResult<()> {
        let contents = checkpoint.0.take();
        self.with(py, |control, _| contents.map_or(Ok(()), |all| control.end_hand_over(&all)))
    }

    /// Returns whether newcomers have come, and whether rank 0 is another process.
    fn regroup(&mut self, py: Python, steps: &mut StepControl) -> PyResult<(bool, bool)> {
        let mut logs = self.logs.take();
        let change =
            self.with(py, |control, run| control.regroup(run, &mut steps.0, logs.as_mut()));
        self.logs = logs;
        change.map(|change| (change.newcomers > 0, change.has_new_master))
    }

    fn compare_machines(&mut self, py: Python, steps: &mut StepControl) -> PyResult<()> {
        self.with(py, |control, run| control.compare_machines(run, &mut steps.0))
    }

    fn send_run(&mut self, py: Python, any: bool) -> PyResult<()> {
        self.with(py, |control, _| control.send_run(any))
    }

    fn meet_after_pause(&mut self, py: Python) -> PyResult<()> {
        self.with(py, |control, _| control.meet_after_pause())
    }

    fn ends_trial(&mut self, py: Python) -> PyResult<bool> {
        self.with(py, |control, run| control.ends_trial(run))
    }

    fn end_step(&mut self, py: Python, data_seconds: f64) -> PyResult<()> {
        self.with(py, |control, run| control.end_step(run, Duration::from_secs_f64(data_seconds)))
    }

    fn compares_weights(&mut self, py: Python, steps: &StepControl) -> bool {
        let run = self.progress.get().lock_attached(py);
        self.control.as_ref().is_some_and(|control| control.compares_weights(&run, &steps.0))
    }

    fn end_epoch(&mut self, py: Python) -> PyResult<()> {
        self.with(py, |control, run| {
            control.end_epoch(run);
            Ok(())
        })
    }

    fn export_newest(&mut self, py: Python) -> PyResult<()> {
        self.with(py, |control, run| control.export_newest(run))
    }

    /// Logs values that came from a device after their step's `after_train_step`.
    fn log_late(&mut self, summary: &Summary) {
        self.logs.iter_mut().for_each(|logs| logs.add_late(&summary.0));
    }

    fn agree_on_stopping(&mut self, py: Python, after_step: bool) -> PyResult<()> {
        self.with(py, |control, run| control.agree_on_stopping(run, after_step))
    }

    fn begin_validation(&mut self, py: Python, batches: u64) -> PyResult<()> {
        self.with(py, |control, run| {
            control.begin_validation(run, batches);
            Ok(())
        })
    }

    fn abandons_validation(&mut self, py: Python) -> PyResult<bool> {
        self.with(py, run::RunControl::abandons_validation)
    }

    fn score(
        &mut self,
        py: Python,
        steps: &StepControl,
        metrics: Vec<(String, f64)>,
    ) -> PyResult<()> {
        self.with(py, |control, run| control.score(run, &steps.0, metrics))
    }

    fn end_validation(&mut self, py: Python) -> PyResult<()> {
        self.with(py, run::RunControl::end_validation)
    }

    /// A checkpoint with a copy of `weights`, which only rank 0 needs to give.
    fn begin_save(
        &mut self,
        py: Python,
        steps: &StepControl,
        weights: Named<Bound<PyAny>>,
    ) -> PyResult<Checkpoint> {
        let manifest = self.with(py, |control, run| control.begin_save(run, &steps.0))?;
        self.checkpoint_of(py, manifest, weights)
    }

    fn end_save(
        &mut self,
        py: Python,
        checkpoint: &mut Checkpoint,
        may_be_infinite: Vec<String>,
        may_be_nan: Vec<String>,
    ) -> PyResult<()> {
        let allowed = checkpoint::NonFiniteWeights { may_be_infinite, may_be_nan };
        let contents = checkpoint.0.take();
        self.with(py, |control, _| contents.map_or(Ok(()), |all| control.end_save(all, allowed)))
    }

    fn wait_for_writer(&mut self, py: Python) -> PyResult<()> {
        self.with(py, |control, _| control.wait_for_writer())
    }

    fn leave(&mut self, py: Python) -> PyResult<()> {
        self.with(py, |control, run| control.leave(run))
    }

    /// Notes each phase's learning rate for the log, before a training step.
    fn set_rates(&mut self, rates: Vec<(String, f64)>) {
        if let Some(logs) = &mut self.logs {
            logs.set_rates(rates.iter().map(|(phase, rate)| (phase.as_str(), *rate)));
        }
    }

    /// Writes and shows whatever is due at a hook's `point`.
    fn log(&mut self, py: Python, point: &str) -> PyResult<()> {
        let Self { logs: Some(logs), progress, .. } = self else { return Ok(()) };
        let point: Point = parse_name("point", point)?;
        without_gil(py, || logs.at(point, &progress.get().lock()))
    }

    /// Gives up the folder and the signals, which a traceback might otherwise keep.
    fn close(&mut self) {
        self.control.iter().for_each(run::RunControl::stop_being_elastic);
        self.logs = None;
        self.control = None;
    }
}

#[pyfunction]
pub fn shards_of_run(folder: PathBuf) -> Option<usize> {
    run::shards_of_run(&folder)
}

/// The fields of `_runner.plan.StoredChoices`, if the folder has a run to resume.
#[pyfunction]
pub fn choices_of_run(folder: PathBuf) -> Option<(Option<u64>, bool, Vec<bool>)> {
    let identity = run::identity_to_resume(&folder)?;
    Some((identity.seed(), identity.shuffles_a_list(), identity.schedulers_by_epoch()))
}

/// Fails if `path` is in the folder of a run, and that has been moved, removed or replaced.
#[pyfunction]
pub fn check_folder(path: PathBuf) -> PyResult<()> {
    isotrain_core::ownership::check(&path).map_err(exception)
}
