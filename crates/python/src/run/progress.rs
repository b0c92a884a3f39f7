//! Where a run stands, as Python sees it.

use std::sync::{Mutex, MutexGuard, PoisonError};

use isotrain_core::fingerprint::spelled;
use isotrain_core::run::{Mode, OpenEpochs, RunProgress};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use crate::data::Unreadable;
use crate::errors::without_gil;
use crate::job::Job;
use crate::steps::Summary;

/// It has a lock, since any of the user's threads may read it.
#[pyclass(module = "isotrain._native", frozen)]
pub struct Progress(Mutex<RunProgress>);

impl Progress {
    /// For use without the GIL.
    pub fn lock(&self) -> MutexGuard<'_, RunProgress> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For use with the GIL, which the lock's holder may need in order to reach other hosts.
    pub fn lock_attached(&self, py: Python) -> MutexGuard<'_, RunProgress> {
        self.0.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Progress {
    #[new]
    fn new(rank: usize, steps_per_epoch: u64, max_steps: u64) -> Self {
        Self(RunProgress::new(rank, steps_per_epoch, max_steps).into())
    }

    #[staticmethod]
    fn with_open_epochs(
        rank: usize,
        expected_steps: Option<u64>,
        max_epochs: Option<u64>,
        max_steps: u64,
    ) -> Self {
        let open = OpenEpochs { expected_steps, max_epochs };
        Self(RunProgress::with_open_epochs(rank, open, max_steps).into())
    }

    fn data_position(&self, py: Python) -> (u64, u64) {
        self.lock_attached(py).data_position()
    }

    fn is_between_epochs(&self, py: Python) -> bool {
        self.lock_attached(py).is_between_epochs()
    }

    fn is_validated(&self, py: Python) -> bool {
        self.lock_attached(py).is_validated()
    }

    fn is_over(&self, py: Python) -> bool {
        self.lock_attached(py).is_over()
    }

    /// The fields of `_runner.state.Position`.
    fn position(&self, py: Python) -> (u64, u64, u64, bool, bool, u64) {
        let run = self.lock_attached(py);
        let (validates, is_extra) = (run.mode() == Mode::Val, run.is_extra_validation());
        (run.step(), run.epoch(), run.step_in_epoch(), validates, is_extra, run.timestamp())
    }

    fn step_summary(&self, py: Python) -> Summary {
        Summary(self.lock_attached(py).step_summary().clone())
    }

    fn epoch_summary(&self, py: Python) -> Summary {
        Summary(self.lock_attached(py).epoch_summary().clone())
    }

    fn recent_summary(&self, py: Python, steps: usize) -> Summary {
        Summary(self.lock_attached(py).log_buffer().mean(steps))
    }

    fn validation(&self, py: Python) -> Option<Summary> {
        self.lock_attached(py).validation().cloned().map(Summary)
    }

    /// The step and the score of the best validation.
    fn best(&self, py: Python) -> Option<(u64, f64)> {
        self.lock_attached(py).best().map(|best| (best.step, best.score))
    }

    fn fingerprint(&self, py: Python) -> Option<String> {
        self.lock_attached(py).fingerprint.map(spelled)
    }

    fn stop(&self, py: Python) {
        self.lock_attached(py).stop();
    }

    fn choose_validation(&self, py: Python, is_due: bool) {
        self.lock_attached(py).validation_choice = Some(is_due);
    }

    fn request_checkpoint(&self, py: Python) {
        self.lock_attached(py).wants_checkpoint = true;
    }

    fn begin_epoch_if_due(&self, py: Python) -> bool {
        self.lock_attached(py).begin_epoch_if_due()
    }

    fn ends_epoch(&self, py: Python) -> bool {
        self.lock_attached(py).ends_epoch()
    }

    /// Notes what all ranks have skipped in this step, and returns their number.
    fn gather_unreadable(&self, py: Python, job: &Job, own: &Unreadable) -> PyResult<usize> {
        without_gil(py, || {
            let all = own.gather(job)?;
            let count = all.len();
            self.lock().unreadable = all;
            Ok(count)
        })
    }

    fn count_step(&self, py: Python) {
        self.lock_attached(py).count_step();
    }

    fn record(&self, py: Python, summary: Summary, unreadable: usize) {
        let Summary(mut summary) = summary;
        summary.set_unreadable(unreadable);
        self.lock_attached(py).record(summary);
    }
}
