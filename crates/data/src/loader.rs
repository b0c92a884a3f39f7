use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use isotrain_comm::Shards;

use crate::prefetch::{Pending, Workers};
use crate::rng::Purpose;
use crate::{Dataset, Error, Result, Rng, SampleKey};

/// How a [`Loader`] batches a data set. `workers` and `prefetch` never change what it yields.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoaderOptions {
    /// Samples in a step, on all shards together.
    pub batch_size: usize,
    /// Whether each epoch has an order of its own.
    pub shuffle: bool,
    /// Whether an epoch's short last batch is left out.
    pub drop_last: bool,
    /// Decides the order and the augmentation.
    pub seed: u64,
    /// Loading threads on each rank. With 0, the caller's thread loads.
    pub workers: usize,
    /// How many steps are loaded ahead.
    pub prefetch: usize,
}

impl LoaderOptions {
    /// Shuffled, without the short last batch.
    pub fn training(batch_size: usize, seed: u64) -> Self {
        Self { batch_size, shuffle: true, drop_last: true, seed, workers: 1, prefetch: 2 }
    }

    /// Every sample exactly once, in order.
    pub fn validation(batch_size: usize) -> Self {
        Self { shuffle: false, drop_last: false, ..Self::training(batch_size, 0) }
    }

    /// Sets the number of loading threads.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }
}

/// One shard's part of a step.
#[derive(Debug)]
pub struct ShardBatch<B> {
    /// The shard's number.
    pub shard: usize,
    /// The samples' numbers in the data set.
    pub indices: Vec<usize>,
    /// The samples.
    pub data: B,
}

/// Gives each shard its samples for any step, without loading the steps before.
pub struct Loader<B> {
    dataset: Arc<dyn Dataset<Batch = B>>,
    options: LoaderOptions,
}

impl<B: Send + 'static> Loader<B> {
    /// Fails if an epoch would have no step.
    pub fn new(dataset: impl Dataset<Batch = B>, options: LoaderOptions) -> Result<Self> {
        if options.batch_size == 0 {
            return Err(Error::other("the batch size must be at least 1"));
        }
        let loader = Self { dataset: Arc::new(dataset), options };
        match loader.steps_per_epoch() {
            0 => Err(Error::TooFewSamples {
                samples: loader.samples(),
                batch_size: options.batch_size,
            }),
            _ => Ok(loader),
        }
    }

    /// The size of the data set.
    pub fn samples(&self) -> usize {
        self.dataset.len()
    }

    /// See [`Dataset::fingerprint`].
    pub fn fingerprint(&self) -> u64 {
        self.dataset.fingerprint()
    }

    /// The options that the loader was made with.
    pub fn options(&self) -> LoaderOptions {
        self.options
    }

    /// Steps in one pass over the data.
    pub fn steps_per_epoch(&self) -> u64 {
        match self.options.drop_last {
            true => (self.samples() / self.options.batch_size) as u64,
            false => self.samples().div_ceil(self.options.batch_size) as u64,
        }
    }

    /// The batches of this rank's shards for one epoch, counted from 0.
    pub fn epoch(&self, shards: Shards, epoch: u64) -> Batches<B> {
        let start = |epoch: u64| epoch.saturating_mul(self.steps_per_epoch());
        self.steps(shards, start(epoch)..start(epoch.saturating_add(1)))
    }

    /// The batches of this rank's shards for steps counted from the first epoch's start.
    pub fn steps(&self, shards: Shards, steps: Range<u64>) -> Batches<B> {
        Batches {
            workers: Workers::start(Arc::clone(&self.dataset), self.options.workers),
            order: Order { samples: self.samples(), options: self.options, shuffled: None },
            steps_per_epoch: self.steps_per_epoch(),
            shards,
            steps,
            requested: VecDeque::new(),
        }
    }
}

/// The order of the samples in the epoch that was last asked for.
struct Order {
    samples: usize,
    options: LoaderOptions,
    shuffled: Option<(u64, Vec<usize>)>,
}

impl Order {
    fn keys(&mut self, epoch: u64, positions: Range<usize>) -> Vec<SampleKey> {
        let LoaderOptions { seed, shuffle, .. } = self.options;
        if shuffle && self.shuffled.as_ref().is_none_or(|(made_for, _)| *made_for != epoch) {
            let mut indices: Vec<_> = (0..self.samples).collect();
            Rng::keyed(Purpose::Order, seed, epoch, 0).shuffle(&mut indices);
            self.shuffled = Some((epoch, indices));
        }
        let index =
            |position: usize| self.shuffled.as_ref().map_or(position, |(_, at)| at[position]);
        positions
            .map(|position| SampleKey { index: index(position), epoch, position, seed })
            .collect()
    }
}

/// Yields, for each step, a batch for each of this rank's shards that has samples.
pub struct Batches<B> {
    requested: VecDeque<Vec<ShardBatch<Pending<B>>>>,
    workers: Workers<B>,
    order: Order,
    steps_per_epoch: u64,
    shards: Shards,
    steps: Range<u64>,
}

impl<B: Send + 'static> Batches<B> {
    fn request(&mut self, step: u64) {
        let batch_size = self.order.options.batch_size;
        let first = (step % self.steps_per_epoch) as usize * batch_size;
        let size = batch_size.min(self.order.samples - first);
        let request_shard = |shard: usize| {
            let Range { start, end } = self.shards.samples(size, shard);
            let keys = self.order.keys(step / self.steps_per_epoch, first + start..first + end);
            let indices = keys.iter().map(|key| key.index).collect();
            (start < end).then(|| ShardBatch { shard, indices, data: self.workers.request(keys) })
        };
        let batches = self.shards.local().filter_map(request_shard).collect();
        self.requested.push_back(batches);
    }
}

impl<B: Send + 'static> Iterator for Batches<B> {
    type Item = Result<Vec<ShardBatch<B>>>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.requested.len() <= self.order.options.prefetch
            && let Some(step) = self.steps.next()
        {
            self.request(step);
        }
        let wait = |ShardBatch { shard, indices, data }| {
            Ok(ShardBatch { shard, indices, data: self.workers.wait(data)? })
        };
        Some(self.requested.pop_front()?.into_iter().map(wait).collect())
    }
}
