//! The data-parallel wrapper, around a module's own tensors.

use std::path::PathBuf;
use std::sync::Mutex;

use isotrain::data::ShardBatch;
use isotrain::tch::{self, nn::VarStore};
use isotrain::{DataParallel, Error, ParallelOptions, Phase, Result};
use pyo3::prelude::*;

use crate::batch::Batch;
use crate::data::{Batches, Loading, ShardedBatch};
use crate::errors::{engine, lock, parse};
use crate::job::Job;
use crate::model::{Steps, Values, values};
use crate::tensors::{Named, PyTensor, to_python};

#[pyclass(module = "isotrain._native", frozen)]
pub struct Net {
    /// Empty while a call or a runner has it, so that a second call fails and does not deadlock.
    inner: Mutex<Option<DataParallel<Steps>>>,
    fills_empty_shards: bool,
}

#[derive(FromPyObject)]
struct Options {
    shards: usize,
    seed: u64,
    threads: usize,
    broadcast_buffers: bool,
    bucket_cap_mb: f64,
    dim: usize,
    precision: String,
    on_non_finite: String,
    reduce: String,
    deterministic: bool,
    cross_shard: bool,
    foreign_collectives: bool,
}

/// Each variable's name, and whether it is a parameter.
fn store(variables: Vec<(String, PyTensor, bool)>) -> Result<VarStore> {
    let vs = VarStore::new(tch::Device::Cpu);
    for (name, PyTensor(tensor), is_parameter) in variables {
        let mut parts = name.split('.');
        let (last, needs_gradient) =
            (parts.next_back().unwrap_or_default(), tensor.requires_grad());
        let added =
            parts.fold(vs.root(), |path, part| path.sub(part)).add(last, tensor, is_parameter);
        if is_parameter && !needs_gradient {
            let _ = added.f_set_requires_grad(false)?;
        }
    }
    Ok(vs)
}

/// A name, and the starts of the names of the parameters that it trains, unless it trains all.
pub type PhaseSpec = (String, Option<Vec<String>>);

pub fn phase((name, prefixes): &PhaseSpec) -> Phase {
    match prefixes {
        Some(prefixes) => {
            Phase::new(name).training(&Vec::from_iter(prefixes.iter().map(String::as_str)))
        }
        None => Phase::new(name),
    }
}

impl Net {
    pub fn take(&self) -> Result<DataParallel<Steps>> {
        lock(&self.inner)
            .take()
            .ok_or_else(|| Error::other("the wrapped model is in the middle of a step or a run"))
    }

    pub fn put_back(&self, net: DataParallel<Steps>) {
        *lock(&self.inner) = Some(net);
    }

    pub fn with<R: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut DataParallel<Steps>) -> Result<R> + Send,
    ) -> PyResult<R> {
        engine(py, || {
            let mut net = self.take()?;
            let result = work(&mut net);
            self.put_back(net);
            result
        })
    }

    /// `batch` is a [`ShardedBatch`], or else the global batch.
    fn step_on(
        &self,
        batch: &Bound<PyAny>,
        step: impl FnOnce(&mut DataParallel<Steps>, &[ShardBatch<Batch>]) -> Result<isotrain::Summary>
        + Send,
    ) -> PyResult<Values> {
        let (sharded, whole) = (
            batch.cast::<ShardedBatch>().ok().map(Bound::get),
            Batch::Python(batch.clone().unbind()),
        );
        let summary = self.with(batch.py(), move |net| match sharded {
            Some(sharded) => sharded.with(|shards| step(net, shards)),
            None => net.scatter(&whole).and_then(|shards| step(net, &shards)),
        })?;
        Ok(values(&summary))
    }
}

#[pymethods]
impl Net {
    #[new]
    fn new(
        py: Python,
        job: &Job,
        steps: Py<PyAny>,
        variables: Vec<(String, PyTensor, bool)>,
        options: Options,
    ) -> PyResult<Self> {
        let named = |name: &str| serde_json::json!(name).to_string();
        let mut settings = ParallelOptions::new(options.shards)
            .seed(options.seed)
            .threads(options.threads)
            .broadcast_buffers(options.broadcast_buffers)
            .bucket_cap_mb(options.bucket_cap_mb)
            .dim(options.dim)
            .precision(parse("precision", &named(&options.precision))?)
            .on_non_finite(parse("on_non_finite", &named(&options.on_non_finite))?)
            .reduce(parse("reduce", &named(&options.reduce))?)
            .deterministic(options.deterministic);
        let net = engine(py, move || {
            isotrain_torch::prepare_process();
            if options.cross_shard {
                settings.cross_shard(&job.group)?;
            } else if options.foreign_collectives {
                settings.foreign_collectives(&job.group)?;
            }
            DataParallel::new(Steps(steps), &store(variables)?, &job.group, settings)
        })?;
        Ok(Self {
            inner: Some(net).into(),
            fills_empty_shards: options.cross_shard || options.foreign_collectives,
        })
    }

    fn train_step(&self, batch: &Bound<PyAny>, spec: PhaseSpec, is_last: bool) -> PyResult<Values> {
        self.step_on(batch, |net, shards| {
            let summary = net.train_phase(&phase(&spec), shards)?;
            if is_last {
                net.finish_step();
            }
            Ok(summary)
        })
    }

    fn val_step(&self, batch: &Bound<PyAny>) -> PyResult<Values> {
        self.step_on(batch, |net, shards| net.val_shards(shards))
    }

    /// With the outputs of each shard's batch, on rank 0.
    fn evaluate(&self, py: Python, loading: &Loading) -> PyResult<(Values, Vec<Named>)> {
        self.with(py, |net| {
            let (summary, outputs) = net.evaluate(&loading.open(net.device())?)?;
            Ok((values(&summary), outputs.batches().iter().map(to_python).collect()))
        })
    }

    fn batches(&self, py: Python, loading: &Loading, epoch: u64) -> PyResult<Batches> {
        self.with(py, |net| {
            loading.epoch_on(net.device(), net.shards(), epoch, self.fills_empty_shards)
        })
    }

    fn step(&self, py: Python) -> PyResult<u64> {
        self.with(py, |net| Ok(net.step()))
    }

    fn set_step(&self, py: Python, step: u64) -> PyResult<()> {
        self.with(py, |net| {
            net.set_step(step);
            Ok(())
        })
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        self.with(py, |net| net.save(path))
    }
}
