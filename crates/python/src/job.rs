//! This process as a rank.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use isotrain::comm::{OuterLauncher, Rank, StopSignals};
use isotrain::{Device, DeviceChoice, Error, Failure, Launcher, ProcessGroup, ReduceOp, Value};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::{engine, lock, parse};
use crate::lent::Lent;
use crate::tensors::{Named, PyTensor};

#[pyclass(module = "isotrain._native", frozen)]
pub struct Job {
    pub group: ProcessGroup,
    rank: Mutex<Option<Rank>>,
}

/// A rank and the world size, the master, and the job's name if it is all on this host.
type Identity = (usize, usize, String, Option<String>);

fn reduce_op(name: &str) -> PyResult<ReduceOp> {
    let all = [ReduceOp::Mean, ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max];
    let found = all.into_iter().find(|op| op.to_string() == name);
    found.ok_or_else(|| {
        PyValueError::new_err(format!("op must be 'mean', 'sum', 'min' or 'max', not '{name}'"))
    })
}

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
        identity: Option<Identity>,
    ) -> PyResult<Self> {
        let launcher = Launcher::new(1)
            .network(&isotrain_torch::C10d)
            .backend(parse("backend", &format!("{backend:?}"))?)
            .timeout(seconds("timeout", timeout)?)
            .link_timeout(seconds("link_timeout", link_timeout)?);
        let rank = engine(py, || {
            let joined = match identity.filter(|_| !Launcher::started_this_process()) {
                Some((rank, size, master, job)) => {
                    OuterLauncher::new("torch.distributed", (rank, size), &master, job)
                        .and_then(|outer| launcher.join_under(&outer))
                }
                None => launcher.join(),
            };
            joined.map_err(|failure| Error::Setting(failure.to_string()))
        })?;
        Ok(Self { group: rank.group().clone().into(), rank: Some(rank).into() })
    }

    #[getter]
    fn rank(&self) -> usize {
        self.group.rank()
    }

    #[getter]
    fn world_size(&self) -> usize {
        self.group.world_size()
    }

    #[staticmethod]
    fn machine() -> String {
        OuterLauncher::machine()
    }

    /// This process alone, beside the job.
    #[staticmethod]
    fn single() -> Self {
        Self { group: ProcessGroup::single(), rank: None.into() }
    }

    fn device(&self, py: Python, name: &str) -> PyResult<String> {
        engine(py, || Ok(DeviceChoice::new(name)?.for_rank(&self.group)?.to_string()))
    }

    /// Has tensors that are where `example` is travel by `collectives`.
    fn connect_through(&self, example: PyTensor, collectives: Py<PyAny>) {
        self.group.connect_through(Device::of(&example.0), Lent(collectives));
    }

    fn barrier(&self, py: Python) -> PyResult<()> {
        engine(py, || Ok(self.group.barrier()?))
    }

    fn broadcast(&self, py: Python, mut tensor: PyTensor) -> PyResult<()> {
        engine(py, move || Ok(self.group.broadcast(&mut tensor.0, 0)?))
    }

    fn all_reduce(&self, py: Python, mut tensor: PyTensor, op: &str) -> PyResult<()> {
        let op = reduce_op(op)?;
        engine(py, move || Ok(self.group.all_reduce(&mut tensor.0, op)?))
    }

    /// Reduces each leaf over the ranks that have one of its name.
    fn reduce(&self, py: Python, leaves: Named, op: &str, count: Option<f64>) -> PyResult<Named> {
        let op = reduce_op(op)?;
        engine(py, move || {
            let value =
                Value::Map(leaves.into_iter().map(|(name, leaf)| (name, leaf.0.into())).collect());
            let reduced = match count {
                Some(count) => value.weighted_mean(&self.group, count),
                None => value.reduce(&self.group, op),
            };
            let Value::Map(reduced) = reduced? else { return Ok(BTreeMap::new()) };
            let tensor = |(name, leaf)| {
                if let Value::Tensor(leaf) = leaf { Some((name, PyTensor(leaf))) } else { None }
            };
            Ok(reduced.into_iter().filter_map(tensor).collect())
        })
    }

    /// With a message and an exit status, it ends the job, and returns only if this rank is alone.
    fn leave(&self, py: Python, failure: Option<(String, u8)>) {
        let Some(rank) = lock(&self.rank).take() else { return };
        py.detach(|| {
            let outcome = match failure {
                Some((message, status)) => Err(Failure::new(message).with_exit_code(status)),
                None => self.group.disconnect().map_err(|error| Failure::new(error.to_string())),
            };
            let _ = rank.leave(outcome);
        });
    }
}

#[pyfunction]
pub fn ask_to_stop(stop: bool) {
    StopSignals::set_received(stop);
}

#[pyfunction]
pub fn shards_of_run(folder: PathBuf) -> Option<usize> {
    isotrain::shards_of_run(&folder)
}
