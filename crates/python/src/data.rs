//! The loader, on isotrain's images or on a Python data set.

use std::sync::{Arc, Mutex};

use isotrain::data::{self, Dataset, Loader, LoaderOptions, OnError, SampleKey, ShardBatch};
use isotrain::{Device, Error, Result, Shards};
use pyo3::prelude::*;

use crate::batch::Batch;
use crate::errors::{engine, lock, python};
use crate::images::Images;

/// Its `reader` has processes of its own, so the loader needs no threads, and waits in Python.
#[derive(FromPyObject)]
struct PythonData {
    length: usize,
    groups: Option<Vec<u32>>,
    classes: Option<Vec<u32>>,
    fingerprint: u64,
    reader: Py<PyAny>,
}

struct Shared(Arc<PythonData>);

impl Shared {
    fn call(&self, method: &str, keys: &[SampleKey]) -> Result<Py<PyAny>> {
        let samples = keys.iter().map(|key| (key.index, key.rng().below(usize::MAX)));
        let first = keys.first().copied().unwrap_or_default();
        let request = (
            Vec::from_iter(samples),
            first.batch_rng().below(usize::MAX),
            first.epoch,
            first.shard,
            first.training,
        );
        python(|py| self.0.reader.call_method1(py, method, request))
    }
}

impl Dataset for Shared {
    type Sample = SampleKey;
    type Batch = Batch;

    fn len(&self) -> usize {
        self.0.length
    }

    fn expect(&self, keys: &[SampleKey]) {
        // The next call of Python fails in its place.
        let _ = self.call("expect", keys);
    }

    fn sample(&self, key: &SampleKey) -> data::Result<SampleKey> {
        Ok(*key)
    }

    fn collate(&self, keys: Vec<SampleKey>) -> data::Result<Batch> {
        self.call("read", &keys).map(Batch::Python).map_err(data::Error::other)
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

/// A data set and its order. Each use makes a loader of it, for the device at hand.
#[pyclass(module = "isotrain._native", frozen)]
pub struct Loading {
    source: Source,
    options: LoaderOptions,
    #[pyo3(get)]
    steps_per_epoch: u64,
}

enum Source {
    Images(Py<Images>),
    Python(Arc<PythonData>),
}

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
}

impl Loading {
    pub fn open(&self, device: Device) -> Result<Loader<Batch>> {
        match &self.source {
            Source::Images(images) => images.get().loader(self.options, device),
            Source::Python(data) => {
                let ahead = self.options.prefetch.max(self.options.workers);
                let options = self.options.workers(0).prefetch(ahead).on_error(OnError::Stop);
                Loader::new(Shared(Arc::clone(data)), options)
                    .map_err(|error| Error::Setting(error.to_string()))
            }
        }
    }

    pub fn epoch_on(
        &self,
        device: Device,
        shards: Shards,
        epoch: u64,
        fills: bool,
    ) -> Result<Batches> {
        Ok(Batches(Some(self.open(device)?.epoch(shards, epoch).fill_empty_shards(fills)).into()))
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
        let Order {
            batch_size,
            training,
            shuffle,
            balanced,
            drop_last,
            seed,
            num_workers,
            prefetch,
        } = order;
        let mut options = LoaderOptions::training(batch_size, seed)
            .shuffle(shuffle)
            .balanced(balanced)
            .drop_last(drop_last);
        (options.training, options.workers, options.prefetch) = (training, num_workers, prefetch);
        let mut loading = Self { source, options, steps_per_epoch: 0 };
        loading.steps_per_epoch = engine(py, || Ok(loading.open(Device::CPU)?.steps_per_epoch()))?;
        Ok(loading)
    }

    /// It reads every sample's name and label.
    fn describe(&self, py: Python) -> PyResult<String> {
        engine(py, || Ok(self.open(Device::CPU)?.describe()))
    }

    /// With one shard a rank, on the CPU.
    fn epoch(&self, py: Python, epoch: u64, rank: usize, ranks: usize) -> PyResult<Batches> {
        engine(py, || self.epoch_on(Device::CPU, Shards::new(ranks, rank, ranks)?, epoch, false))
    }
}

#[pyclass(module = "isotrain._native", frozen)]
pub struct Batches(Mutex<Option<data::Batches<Batch>>>);

#[pymethods]
impl Batches {
    fn next(&self, py: Python) -> PyResult<Option<ShardedBatch>> {
        engine(py, || {
            let Some(mut batches) = lock(&self.0).take() else { return Ok(None) };
            let step = batches.next().transpose()?;
            for sample in batches.unreadable() {
                tracing::warn!("left out {}: {}", sample.path, sample.reason);
            }
            *lock(&self.0) = step.is_some().then_some(batches);
            Ok(step.map(|shards| ShardedBatch(shards.into())))
        })
    }

    /// Without the GIL, since it waits for the loader's threads.
    fn close(&self, py: Python) {
        py.detach(|| drop(lock(&self.0).take()));
    }
}

/// This rank's shards of one step.
#[pyclass(module = "isotrain", frozen)]
pub struct ShardedBatch(Mutex<Vec<ShardBatch<Batch>>>);

impl ShardedBatch {
    /// Lends the shards without holding the lock, since `work` may call Python.
    pub fn with<R>(&self, work: impl FnOnce(&[ShardBatch<Batch>]) -> R) -> R {
        let shards = std::mem::take(&mut *lock(&self.0));
        let result = work(&shards);
        *lock(&self.0) = shards;
        result
    }
}

#[pymethods]
impl ShardedBatch {
    /// Each shard's samples' numbers, and its batch.
    #[pyo3(name = "_shards")]
    fn shards(&self, py: Python) -> PyResult<Vec<(Vec<usize>, Py<PyAny>)>> {
        self.with(|shards| {
            shards
                .iter()
                .map(|shard| Ok((shard.indices.clone(), shard.data.to_python(py)?)))
                .collect()
        })
    }
}
