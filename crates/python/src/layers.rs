//! The cross-shard layers, as functions of a module's tensors.

use isotrain::cross_shard::{CrossShard, MinibatchStdDev, Norm};
use isotrain::{ParallelOptions, Result};
use pyo3::prelude::*;

use crate::errors::engine;
use crate::job::Job;
use crate::tensors::PyTensor;

/// Python has checked that each rank has one shard.
fn across(job: &Job) -> Result<CrossShard> {
    ParallelOptions::new(job.group.world_size()).cross_shard(&job.group)
}

#[pyfunction]
pub fn all_gather(py: Python, job: &Job, name: &str, tensor: PyTensor) -> PyResult<PyTensor> {
    engine(py, move || Ok(PyTensor(across(job)?.all_gather(name, &tensor.0)?.all)))
}

type Pair = Option<(PyTensor, PyTensor)>;

#[pyfunction]
pub fn sync_batch_norm(
    py: Python,
    job: &Job,
    name: &str,
    input: PyTensor,
    variables: (Pair, Pair),
    settings: (f64, f64),
) -> PyResult<PyTensor> {
    let ((running, affine), (momentum, eps)) = (variables, settings);
    engine(py, move || {
        let mut norm = Norm::new(momentum, eps);
        norm.running = running.as_ref().map(|(mean, variance)| [&mean.0, &variance.0]);
        norm.affine = affine.as_ref().map(|(weight, bias)| (&weight.0, &bias.0));
        across(job)?.batch_norm(name, &input.0, norm).map(PyTensor)
    })
}

#[derive(FromPyObject)]
pub struct StdDevOptions {
    name: String,
    group_size: usize,
    channel_groups: usize,
    eps: f64,
    sync_groups: Option<usize>,
}

/// With a `job`, the samples of all its ranks are compared.
#[pyfunction]
pub fn minibatch_std_dev(
    py: Python,
    job: Option<&Job>,
    input: PyTensor,
    options: StdDevOptions,
) -> PyResult<PyTensor> {
    engine(py, move || {
        let StdDevOptions { name, group_size, channel_groups, eps, sync_groups } = options;
        let mut layer = MinibatchStdDev::new(&name, group_size)
            .with_channel_groups(channel_groups)
            .with_eps(eps);
        if let Some(job) = job {
            layer = layer.sync_std(&across(job)?, sync_groups);
        }
        layer.try_forward(&input.0).map(PyTensor)
    })
}
