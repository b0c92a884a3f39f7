use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use isotrain_comm::Shards;

use crate::fetch::{Fetch, Fetched, Fetcher};
use crate::prefetch::{Pending, Workers};
use crate::sampler::{EpochOrder, Order, Sampler};
use crate::{Dataset, Error, LoaderOptions, Result, SampleKey, Unreadable};

/// One shard's part of a step.
#[derive(Debug)]
#[non_exhaustive]
pub struct ShardBatch<B> {
    /// The shard's number.
    pub shard: usize,
    /// The samples' numbers in the data set.
    pub indices: Vec<usize>,
    /// The samples.
    pub data: B,
}

impl<B> ShardBatch<B> {
    /// For a loader of your own.
    pub fn new(shard: usize, indices: Vec<usize>, data: B) -> Self {
        Self { shard, indices, data }
    }
}

type Finish<B> = Arc<dyn Fn(B) -> Result<B> + Send + Sync>;

/// Gives each shard its samples for any step, without loading the steps before.
pub struct Loader<B> {
    fetcher: Arc<dyn Fetch<B>>,
    finish: Finish<B>,
    sampler: Arc<Sampler>,
}

impl<B: Send + 'static> Loader<B> {
    /// Picks the sampler that `options` describe. Fails if an epoch would have no step.
    pub fn new(dataset: impl Dataset<Batch = B>, options: LoaderOptions) -> Result<Self> {
        let sampler = Arc::new(Sampler::choose(&dataset, options)?);
        let fetcher = Arc::new(Fetcher { dataset, sampler: Arc::clone(&sampler) });
        Ok(Self { fetcher, finish: Arc::new(Ok), sampler })
    }

    /// Passes each batch through `finish` only when its step asks for it, on the thread that asks.
    #[doc(hidden)]
    pub fn finish_with(self, finish: impl Fn(B) -> Result<B> + Send + Sync + 'static) -> Self {
        Self { finish: Arc::new(finish), ..self }
    }

    /// The size of the data set.
    pub fn samples(&self) -> usize {
        self.sampler.samples
    }

    /// The options that the loader was made with.
    pub fn options(&self) -> LoaderOptions {
        self.sampler.options
    }

    /// Steps in one pass over the data.
    pub fn steps_per_epoch(&self) -> u64 {
        self.sampler.steps_per_epoch()
    }

    /// The data set's [fingerprint](Dataset::fingerprint).
    pub fn fingerprint(&self) -> u64 {
        self.fetcher.fingerprint()
    }

    #[doc(hidden)]
    pub fn order(&self) -> Order {
        self.sampler.kind_of_order()
    }

    /// The data and its order in words, by which ranks compare their loaders.
    pub fn describe(&self) -> String {
        let (samples, contents) = (self.samples(), self.fetcher.fingerprint());
        let batches =
            format!("{} batches of {}", self.steps_per_epoch(), self.options().batch_size);
        let shuffled = format!("shuffled by seed {}", self.options().seed);
        let order = match self.order() {
            Order::InOrder => "in order".into(),
            Order::Shuffled | Order::Permuted => shuffled,
            Order::Grouped { groups_hash } => format!("in groups ({groups_hash:x}), {shuffled}"),
            Order::Balanced { classes_hash } => {
                format!("class-balanced ({classes_hash:x}), {shuffled}")
            }
        };
        format!("{samples} samples (fingerprint {contents:x}) in {batches}, {order}")
    }

    /// The batches of this rank's shards for one epoch, counted from 0.
    pub fn epoch(&self, shards: Shards, epoch: u64) -> Batches<B> {
        let start = |epoch: u64| epoch.saturating_mul(self.steps_per_epoch());
        self.steps(shards, start(epoch)..start(epoch.saturating_add(1)))
    }

    /// The batches of this rank's shards for steps counted from the first epoch's start.
    pub fn steps(&self, shards: Shards, steps: Range<u64>) -> Batches<B> {
        let LoaderOptions { workers, prefetch, .. } = self.options();
        Batches {
            requested: VecDeque::new(),
            workers: Workers::start(Arc::clone(&self.fetcher), workers),
            finish: Arc::clone(&self.finish),
            ahead: prefetch.max(workers.div_ceil(shards.local().len())),
            sampler: Arc::clone(&self.sampler),
            order: None,
            shards,
            steps,
            unreadable: Vec::new(),
            fills: false,
        }
    }
}

struct Request<B> {
    pending: Pending<B>,
    first: SampleKey,
    /// Whether it is only for the batch's structure.
    is_stand_in: bool,
}

/// Yields, for each step, a batch for each of this rank's shards that has samples.
pub struct Batches<B> {
    requested: VecDeque<Vec<Request<B>>>,
    workers: Workers<B>,
    finish: Finish<B>,
    ahead: usize,
    sampler: Arc<Sampler>,
    /// The epoch that was last asked for, and its order.
    order: Option<(u64, EpochOrder)>,
    shards: Shards,
    steps: Range<u64>,
    unreadable: Vec<Unreadable>,
    fills: bool,
}

impl<B: Send + 'static> Batches<B> {
    /// With `true`, a shard without samples gets a batch too, for layers that need every shard.
    ///
    /// Its `indices` are empty. Its data is one stand-in sample, which the engine cuts away.
    pub fn fill_empty_shards(self, fills: bool) -> Self {
        Self { fills, ..self }
    }

    /// Those of the loader.
    pub fn options(&self) -> LoaderOptions {
        self.sampler.options
    }

    /// What this rank replaced or left out in the step that was last yielded.
    pub fn unreadable(&self) -> &[Unreadable] {
        &self.unreadable
    }

    fn request(&mut self, step: u64) {
        let LoaderOptions { batch_size, seed, training, .. } = self.sampler.options;
        let per_epoch = self.sampler.steps_per_epoch();
        let (epoch, first) = (step / per_epoch, (step % per_epoch) as usize * batch_size);
        self.order.take_if(|(made_for, _)| *made_for != epoch);
        let make = || (epoch, self.sampler.order(epoch, self.shards.count()));
        let (_, order) = &*self.order.get_or_insert_with(make);
        let size = batch_size.min(self.sampler.positions() - first);
        let request_shard = |shard: usize| {
            let key = |offset: usize| {
                let position = first + offset;
                let index = order.at(position);
                SampleKey { index, epoch, position, seed, shard, training }
            };
            let offsets = self.shards.samples(size, shard);
            let is_stand_in = offsets.is_empty();
            let keys: Vec<_> = if is_stand_in { 0..1 } else { offsets }.map(key).collect();
            (self.fills || !is_stand_in).then(|| Request {
                first: keys[0],
                pending: self.workers.request(keys),
                is_stand_in,
            })
        };
        self.requested.push_back(self.shards.local().filter_map(request_shard).collect());
    }

    fn receive(&mut self, step: Vec<Request<B>>) -> Result<Vec<ShardBatch<B>>> {
        self.unreadable.clear();
        let mut batches = Vec::new();
        for Request { pending, first, is_stand_in } in step {
            let Fetched { mut batch, unreadable } = self.workers.wait(pending)?;
            if self.fills && (is_stand_in || batch.is_none()) {
                let any = batch.map_or_else(|| self.any_readable(first), Ok)?;
                batch = Some(ShardBatch { indices: Vec::new(), ..any });
            }
            if let Some(batch) = batch {
                batches.push(ShardBatch { data: (self.finish)(batch.data)?, ..batch });
            }
            if !is_stand_in {
                self.unreadable.extend(unreadable);
            }
        }
        Ok(batches)
    }

    fn any_readable(&self, key: SampleKey) -> Result<ShardBatch<B>> {
        let read =
            |index| self.workers.wait(self.workers.request(vec![SampleKey { index, ..key }]));
        (0..self.sampler.samples)
            .find_map(|index| read(index).map(|fetched| fetched.batch).transpose())
            .unwrap_or_else(|| Err(Error::other("no validation sample can be read")))
    }
}

impl<B: Send + 'static> Iterator for Batches<B> {
    type Item = Result<Vec<ShardBatch<B>>>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Err(error) = self.sampler.check_cut(self.shards.count()) {
            return self.steps.next().map(|_| Err(error));
        }
        while self.requested.len() <= self.ahead
            && let Some(step) = self.steps.next()
        {
            self.request(step);
        }
        let step = self.requested.pop_front()?;
        Some(self.receive(step))
    }
}
