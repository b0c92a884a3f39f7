//! The loader, on isotrain's images or on a Python data set.
//!
//! For a Python data set it gives only *requests*: which samples each shard gets, and their seeds.
//! Python then reads them.

use std::sync::{Arc, Mutex, PoisonError};

use isotrain_comm::Shards;
use isotrain_core::identity::data_settings;
use isotrain_core::{Result, notice};
use isotrain_data::{self as data, Dataset, Loader, LoaderOptions, OnError, SampleKey};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::errors::{without_gil, wrong_setting};
use crate::images::{ImageTensors, Images};
use crate::job::Job;

/// Each sample's index and seed, the batch's seed, the epoch, the shard, and whether it trains.
type Request = (Vec<(usize, usize)>, usize, u64, usize, bool);

pub enum Batch {
    Images(Box<ImageTensors>),
    Request(Request),
}

/// `_data.source.DatasetInfo`.
#[derive(FromPyObject)]
struct DatasetInfo {
    length: usize,
    groups: Option<Vec<u32>>,
    classes: Option<Vec<u32>>,
    fingerprint: u64,
}

struct Requests(Arc<DatasetInfo>);

fn request(keys: &[SampleKey]) -> Request {
    let samples = keys.iter().map(|key| (key.index, key.rng().below(usize::MAX)));
    let first = keys.first().copied().unwrap_or_default();
    let seed = first.batch_rng().below(usize::MAX);
    (samples.collect(), seed, first.epoch, first.shard, first.training)
}

impl Dataset for Requests {
    type Sample = SampleKey;
    type Batch = Batch;

    fn len(&self) -> usize {
        self.0.length
    }

    fn sample(&self, key: &SampleKey) -> data::Result<SampleKey> {
        Ok(*key)
    }

    fn collate(&self, keys: Vec<SampleKey>) -> data::Result<Batch> {
        Ok(Batch::Request(request(&keys)))
    }

    fn groups(&self) -> Option<Vec<u32>> {
        self.0.groups.clone()
    }

    fn classes(&self) -> Option<Vec<u32>> {
        self.0.classes.clone()
    }

    fn fingerprint(&self) -> u64 {
        self.0.fingerprint
    }
}

/// A data set and its order. Each use makes a loader of it.
#[pyclass(module = "isotrain._native", frozen)]
pub struct Loading {
    source: Source,
    options: LoaderOptions,
    #[pyo3(get)]
    steps_per_epoch: u64,
}

enum Source {
    Images(Py<Images>),
    Python(Arc<DatasetInfo>),
}

/// `_data.source.Order`.
#[derive(FromPyObject)]
struct Order {
    batch_size: usize,
    training: bool,
    shuffle: bool,
    balanced: bool,
    drop_last: bool,
    seed: u64,
    num_workers: usize,
    prefetch: usize,
    permutes: bool,
}

impl Loading {
    fn open(&self, as_bytes: bool) -> Result<Loader<Batch>> {
        match &self.source {
            Source::Images(images) => images.get().loader(self.options, as_bytes),
            Source::Python(info) => {
                let options = self.options.workers(0).prefetch(0);
                Loader::new(Requests(Arc::clone(info)), options).map_err(wrong_setting)
            }
        }
    }
}

#[pymethods]
impl Loading {
    #[new]
    fn new(py: Python, source: &Bound<PyAny>, order: Order) -> PyResult<Self> {
        let source = match source.cast::<Images>() {
            Ok(images) => Source::Images(images.clone().unbind()),
            Err(_) => Source::Python(Arc::new(source.extract()?)),
        };
        let mut options = LoaderOptions::training(order.batch_size, order.seed)
            .shuffle(order.shuffle)
            .balanced(order.balanced)
            .drop_last(order.drop_last)
            .workers(order.num_workers)
            .prefetch(order.prefetch);
        (options.training, options.permutes) = (order.training, order.permutes);
        let mut loading = Self { source, options, steps_per_epoch: 0 };
        loading.steps_per_epoch = without_gil(py, || Ok(loading.open(false)?.steps_per_epoch()))?;
        Ok(loading)
    }

    /// JSON for a run's identity. It reads every sample's name and label.
    fn settings(&self, py: Python) -> PyResult<String> {
        without_gil(py, || Ok(data_settings(&self.open(false)?).to_string()))
    }

    fn describe(&self, py: Python) -> PyResult<String> {
        without_gil(py, || Ok(self.open(false)?.describe()))
    }

    fn steps_of_epoch(&self, epoch: u64) -> (u64, u64) {
        let start = |epoch: u64| epoch.saturating_mul(self.steps_per_epoch);
        (start(epoch), start(epoch.saturating_add(1)))
    }

    /// The batches of a range of `steps`, for the shards of one rank: `(shards, rank, ranks)`.
    ///
    /// With `fills`, an empty shard gets a placeholder sample. With `as_bytes`, images that are
    /// neither mixed nor padded are left for a device to normalise.
    #[pyo3(signature = (place, steps, fills = false, as_bytes = false))]
    fn batches(
        &self,
        py: Python,
        place: (usize, usize, usize),
        steps: (u64, u64),
        fills: bool,
        as_bytes: bool,
    ) -> PyResult<Batches> {
        without_gil(py, || {
            let shards = Shards::new(place.0, place.1, place.2)?;
            let batches = self.open(as_bytes)?.steps(shards, steps.0..steps.1);
            Ok(Batches { inner: Some(batches.fill_empty_shards(fills)).into() })
        })
    }
}

#[pyclass(module = "isotrain._native", frozen)]
pub struct Batches {
    inner: Mutex<Option<data::Batches<Batch>>>,
}

/// Each shard's number, its samples' indices, and its images or its request.
type ShardBatches = Vec<(usize, Vec<usize>, Py<PyAny>)>;

#[pymethods]
impl Batches {
    /// The next step's batches, and what was skipped.
    fn next(&self, py: Python) -> PyResult<Option<(ShardBatches, Unreadable)>> {
        let step = without_gil(py, || {
            let mut inner = self.inner.lock().unwrap_or_else(PoisonError::into_inner);
            let Some(batches) = inner.as_mut() else { return Ok(None) };
            let Some(shards) = batches.next().transpose()? else { return Ok(None) };
            let skips = batches.options().on_error != OnError::Stop;
            Ok(Some((shards, Unreadable(skips.then(|| batches.unreadable().into())))))
        })?;
        let Some((shards, unreadable)) = step else { return Ok(None) };
        let to_python = |batch: data::ShardBatch<Batch>| {
            let data = match batch.data {
                Batch::Images(images) => images.into_python(py)?,
                Batch::Request(request) => request.into_py_any(py)?,
            };
            Ok((batch.shard, batch.indices, data))
        };
        let shards = shards.into_iter().map(to_python).collect::<PyResult<_>>()?;
        Ok(Some((shards, unreadable)))
    }

    /// Without the GIL, since it waits for the loader's threads.
    fn close(&self, py: Python) {
        py.detach(|| drop(self.inner.lock().unwrap_or_else(PoisonError::into_inner).take()));
    }
}

/// The samples that this rank skipped in a step, or `None` if its loader never skips any.
#[pyclass(module = "isotrain._native", frozen)]
pub struct Unreadable(Option<Vec<data::Unreadable>>);

impl Unreadable {
    /// Those of all ranks.
    pub fn gather(&self, job: &Job) -> Result<Vec<data::Unreadable>> {
        let Some(own) = &self.0 else { return Ok(Vec::new()) };
        Ok(isotrain_core::agreement::exchange(&job.group, own)?.concat())
    }
}

#[pymethods]
impl Unreadable {
    #[new]
    fn none() -> Self {
        Self(None)
    }

    /// Names each, for a loop that keeps no list of them.
    fn warn(&self, py: Python) -> PyResult<()> {
        crate::logging::capture(py, crate::logging::Delivery::Afterwards, || {
            for sample in self.0.iter().flatten() {
                notice::warn(format!("left out {}: {}", sample.path, sample.reason));
            }
        })
    }
}
