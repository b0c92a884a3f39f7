//! This process as a rank, and the collectives on host memory.

use std::borrow::Cow;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use isotrain_comm::{
    Cutter, DType, Failure, Group, Launcher, OuterLauncher, Rank, StopSignals, TreeStack,
};
use isotrain_core::Error;
use isotrain_core::agreement::{self, Description};
use isotrain_core::patience;
use isotrain_core::step::{Reduce, SumPlan};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::errors::{exception, parse_name, without_gil, wrong_setting};
use crate::network::{TorchDistributed, open_store};
use crate::tensors::TorchTensor;

#[pyclass(module = "isotrain._native", frozen)]
pub struct Job {
    pub group: Group,
    rank: Mutex<Option<Rank>>,
    /// The seconds for which a stuck rank is waited for.
    #[pyo3(get)]
    timeout: f64,
}

/// While it lives, no rank is taken for stuck.
#[pyclass(module = "isotrain._native")]
pub struct Heartbeat(Option<patience::Heartbeat>);

#[pymethods]
impl Heartbeat {
    #[new]
    fn start(job: &Job, work: String) -> PyResult<Self> {
        let is_needed = job.group.world_size() > 1;
        let heartbeat = is_needed.then(|| patience::Heartbeat::start(&job.group, work));
        heartbeat.transpose().map(Self).map_err(exception)
    }

    fn finish(&mut self, py: Python) -> PyResult<()> {
        let heartbeat = self.0.take();
        without_gil(py, || heartbeat.map_or(Ok(()), patience::Heartbeat::finish))
    }
}

/// See `isotrain_comm::AbortWatchdog`.
#[pyclass(module = "isotrain._native")]
pub struct AbortWatchdog(Mutex<Option<isotrain_comm::AbortWatchdog>>);

#[pymethods]
impl AbortWatchdog {
    fn finish(&self, py: Python, has_succeeded: bool) -> PyResult<()> {
        let watchdog = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        without_gil(py, || Ok(watchdog.map_or(Ok(()), |watchdog| watchdog.finish(has_succeeded))?))
    }
}

fn as_cutter(abort: Py<PyAny>) -> Cutter {
    Box::new(move || Python::attach(|py| drop(abort.call0(py))))
}

/// A rank and the world size, the master, and the job's name if it is all on this host.
type Place = (usize, usize, String, Option<String>);

fn seconds(argument: &str, seconds: f64) -> PyResult<Duration> {
    let time = Duration::try_from_secs_f64(seconds).ok().filter(|time| time.as_secs() >= 1);
    time.ok_or_else(|| {
        PyValueError::new_err(format!("{argument} must be a second or more, not {seconds}"))
    })
}

#[pymethods]
impl Job {
    #[new]
    fn join(
        py: Python,
        backend: &str,
        timeout: f64,
        link_timeout: f64,
        place: Option<Place>,
    ) -> PyResult<Self> {
        let launcher = Launcher::new(1)
            .network(&TorchDistributed)
            .backend(parse_name("backend", backend)?)
            .timeout(seconds("timeout", timeout)?)
            .link_timeout(seconds("link_timeout", link_timeout)?);
        let rank = without_gil(py, || {
            let joined = match place.filter(|_| !Launcher::started_this_process()) {
                Some((rank, size, master, job)) => {
                    OuterLauncher::new("torch.distributed", (rank, size), &master, job)
                        .and_then(|outer| launcher.join_under(&outer))
                }
                None => launcher.join(),
            };
            joined.map_err(wrong_setting)
        })?;
        // The package itself refuses a script's collectives in a process that joins a running job.
        rank.group().set_engines_turn(true);
        let timeout = rank.timeout().map_or(timeout, |limit| limit.as_secs_f64());
        Ok(Self { group: rank.group().clone(), rank: Some(rank).into(), timeout })
    }

    /// This process alone, beside the job.
    #[staticmethod]
    fn single() -> Self {
        Self { group: Group::single(), rank: None.into(), timeout: f64::INFINITY }
    }

    #[staticmethod]
    fn machine() -> String {
        OuterLauncher::machine()
    }

    #[getter]
    fn rank(&self) -> usize {
        self.group.rank()
    }

    #[getter]
    fn world_size(&self) -> usize {
        self.group.world_size()
    }

    #[getter]
    fn default_shards(&self) -> usize {
        self.group.default_shards()
    }

    #[getter]
    fn generation(&self) -> u64 {
        self.group.generation()
    }

    #[getter]
    fn is_elastic(&self) -> bool {
        self.group.is_elastic()
    }

    #[getter]
    fn keeps_masters_state(&self) -> bool {
        self.group.keeps_masters_state()
    }

    /// Gives every rank rank 0's text, and so any process that joins later.
    fn settle(&self, py: Python, key: &str, text: String) -> PyResult<String> {
        without_gil(py, || Ok(self.group.settle(key, text)?))
    }

    #[getter]
    fn is_joining(&self) -> bool {
        self.group.is_joining()
    }

    /// Ends this process, and has the launcher start the ranks again.
    fn start_again(&self, why: &str) {
        self.group.start_again(why)
    }

    fn start_watchdog(&self, py: Python, abort: Py<PyAny>) -> PyResult<Option<AbortWatchdog>> {
        let watchdog = without_gil(py, || Ok(self.group.start_watchdog(|| as_cutter(abort))?))?;
        Ok(watchdog.map(|watchdog| AbortWatchdog(Some(watchdog).into())))
    }

    fn abort_in_time(&self, py: Python, abort: Py<PyAny>) {
        py.detach(|| self.group.abort_in_time(as_cutter(abort)));
    }

    #[getter]
    fn device_number(&self) -> usize {
        self.group.device_number()
    }

    #[getter]
    fn local_ranks(&self) -> Vec<usize> {
        self.group.local_ranks().into()
    }

    #[getter]
    fn hosts(&self) -> usize {
        self.group.hosts()
    }

    #[getter]
    fn uses_network(&self) -> bool {
        self.group.uses_network()
    }

    #[getter]
    fn backend(&self) -> String {
        format!("{:?}", self.group.backend()).to_lowercase()
    }

    #[getter]
    fn seconds_in_collectives(&self) -> f64 {
        self.group.time_in_collectives().as_secs_f64()
    }

    /// Adds `seconds`, which may be negative, for collectives that Python has run or overlapped.
    fn add_seconds_in_collectives(&self, seconds: f64) {
        let total = (self.seconds_in_collectives() + seconds).max(0.0);
        self.group.set_time_in_collectives(Duration::from_secs_f64(total));
    }

    fn barrier(&self, py: Python) -> PyResult<()> {
        without_gil(py, || Ok(self.group.barrier()?))
    }

    /// A barrier that all ranks must call by the same name.
    fn meet(&self, py: Python, name: &str) -> PyResult<()> {
        without_gil(py, || Ok(self.group.meet(name)?))
    }

    /// Gives every rank the values of rank `root`.
    fn broadcast(&self, py: Python, mut tensor: TorchTensor, root: usize) -> PyResult<()> {
        // A copy needs no arithmetic, so any other type can travel as bytes.
        let dtype = tensor.dtype().unwrap_or(DType::U8);
        without_gil(py, || Ok(self.group.broadcast_raw(dtype, tensor.as_bytes_mut(), root)?))
    }

    /// Finishes the tree over this rank's partial sums and the others'. The result replaces the first.
    fn sum_shards(
        &self,
        py: Python,
        shards: usize,
        mut partials: Vec<TorchTensor>,
        divisor: f64,
    ) -> PyResult<()> {
        without_gil(py, || {
            let dtype =
                partials.first().ok_or(Error::invalid("there is no partial sum"))?.dtype()?;
            let mut bytes = TorchTensor::all_bytes_mut(&mut partials)?;
            Ok(self.group.sum_shards(shards, dtype, &mut bytes, divisor)?)
        })
    }

    fn sum_natively(&self, py: Python, mut tensor: TorchTensor, divisor: f64) -> PyResult<()> {
        without_gil(py, || {
            Ok(self.group.sum_natively(tensor.dtype()?, tensor.as_bytes_mut(), divisor)?)
        })
    }

    /// The tree above the ranks' partial sums. For each rank and each of its partial sums, it says
    /// how many times the top two of a stack are added, once that sum has been pushed.
    fn subtree_merges(&self, shards: usize) -> PyResult<Vec<Vec<usize>>> {
        let shards = self.group.shards(shards).map_err(|error| exception(wrong_setting(error)))?;
        let mut tree = TreeStack::new(shards.count());
        let mut merges_after = |subtree| {
            let mut merges = 0;
            tree.push(subtree, (), |(), ()| merges += 1);
            merges
        };
        let of_rank = |rank| shards.subtrees(rank).into_iter().map(&mut merges_after).collect();
        Ok((0..self.world_size()).map(of_rank).collect())
    }

    /// The same for this rank's own shards, below its partial sums.
    fn leaf_merges(&self, shards: usize) -> PyResult<Vec<usize>> {
        let shards = self.group.shards(shards).map_err(|error| exception(wrong_setting(error)))?;
        let placements = SumPlan::new(shards, Reduce::Tree).0;
        Ok(placements.iter().map(|placement| placement.merges()).collect())
    }

    fn all_gather_bytes(&self, py: Python, bytes: &[u8]) -> PyResult<Vec<Cow<'static, [u8]>>> {
        let all = without_gil(py, || Ok(self.group.all_gather_bytes(bytes)?))?;
        Ok(all.into_iter().map(Cow::Owned).collect())
    }

    /// Rank 0 gets every rank's parts, one rank after another. The others get none.
    fn gather_parts(
        &self,
        py: Python,
        parts: Vec<PyBackedBytes>,
    ) -> PyResult<Vec<Cow<'static, [u8]>>> {
        let parts = Vec::from_iter(parts.iter().map(|part| &part[..]));
        let all = without_gil(py, || agreement::gather_parts(&self.group, &parts))?;
        Ok(all.into_iter().map(Cow::Owned).collect())
    }

    fn agree(&self, py: Python, subject: &str, description: Description) -> PyResult<()> {
        without_gil(py, || agreement::agree(&self.group, subject, &description))
    }

    fn same_batch(&self, py: Python, samples: usize, checksum: u64) -> PyResult<()> {
        without_gil(py, || agreement::same_batch(&self.group, samples, checksum))
    }

    fn same_weights(&self, py: Python, checksums: Description) -> PyResult<()> {
        without_gil(py, || agreement::same_weights(&self.group, &checksums))
    }

    /// A `gloo.Store` on a new port of rank 0's host, at which a device's back end can meet.
    fn open_store(&self, py: Python) -> PyResult<Py<PyAny>> {
        without_gil(py, || Ok(self.group.meet_at_new_port(open_store)?.0))
    }

    /// `isotrain doctor`'s lines about the ranks.
    fn check_ranks(&self, py: Python) -> PyResult<Vec<String>> {
        let check = || isotrain_commands::doctor::check_ranks(&self.group);
        without_gil(py, || check().map_err(|error| Error::other(error.to_string())))
    }

    /// With a message and an exit status, it ends the job, and returns only if this rank is alone.
    fn leave(&self, py: Python, failure: Option<(String, u8)>) {
        let rank = self.rank.lock().unwrap_or_else(PoisonError::into_inner).take();
        let failure = failure.map(|(text, status)| Failure::new(text).with_exit_code(status));
        py.detach(|| rank.map(|rank| rank.leave(failure.map_or(Ok(()), Err))));
    }
}

#[pyfunction]
pub fn release_freed_memory(py: Python) {
    py.detach(isotrain_comm::release_freed_memory);
}

#[pyfunction]
pub fn ask_to_stop(stop: bool) {
    StopSignals::set_received(stop);
}

#[pyfunction]
pub fn is_asked_to_stop() -> bool {
    StopSignals::is_pending()
}

/// The range of part `index`, when `total` items are cut into `parts`.
#[pyfunction]
pub fn even_cut(total: usize, parts: std::num::NonZeroUsize, index: usize) -> (usize, usize) {
    let range = isotrain_comm::even_cut(total, parts.get(), index);
    (range.start, range.end)
}
