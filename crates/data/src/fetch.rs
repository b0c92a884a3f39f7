//! Loads one shard's batch, and deals with the samples in it that cannot be read.

use std::sync::Arc;

use isotrain_comm::catch_panic;
use serde::{Deserialize, Serialize};

use crate::rng::Purpose;
use crate::sampler::Sampler;
use crate::{Dataset, Error, OnError, Result, Rng, SampleKey, ShardBatch};

/// If this many random samples fail in a row, the data as a whole is at fault.
const MOST_SUBSTITUTES: usize = 100;

/// A sample that could not be read.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Unreadable {
    /// Its number in the data set.
    pub index: usize,
    /// Its file, or its place in one.
    pub path: String,
    /// What is wrong with it.
    pub reason: String,
}

pub(crate) struct Fetched<B> {
    /// `None` if validation could read none of the samples.
    pub batch: Option<ShardBatch<B>>,
    pub unreadable: Vec<Unreadable>,
}

/// A [`Dataset`] without its type of sample.
pub(crate) trait Fetch<B>: Send + Sync {
    /// `keys` are one shard's, at least one.
    fn fetch(&self, keys: &[SampleKey]) -> Result<Fetched<B>>;

    fn expect(&self, keys: &[SampleKey]);

    fn fingerprint(&self) -> u64;
}

pub(crate) struct Fetcher<D> {
    pub dataset: D,
    pub sampler: Arc<Sampler>,
}

impl<D: Dataset> Fetcher<D> {
    fn read(
        &self,
        mut key: SampleKey,
        unreadable: &mut Vec<Unreadable>,
    ) -> Result<Option<(usize, D::Sample)>> {
        let (mut rng, known) = (None, unreadable.len());
        for attempt in 0..=MOST_SUBSTITUTES {
            match self.dataset.sample(&key) {
                Err(Error::Unreadable { path, reason })
                    if self.sampler.options.on_error == OnError::Skip =>
                {
                    if unreadable[known..].iter().all(|tried| tried.index != key.index) {
                        unreadable.push(Unreadable { index: key.index, path, reason });
                    }
                }
                sample => return Ok(Some((key.index, sample?))),
            }
            if !key.training {
                return Ok(None);
            }
            let keyed =
                || Rng::keyed(Purpose::Substitute, key.seed, key.epoch, key.position as u64);
            let any_class = attempt >= MOST_SUBSTITUTES / 2;
            key.index =
                self.sampler.substitute(key.index, any_class, rng.get_or_insert_with(keyed));
        }
        let Unreadable { path, reason, .. } = &unreadable[known];
        Err(Error::other(format!(
            "{path}: {reason}; and {MOST_SUBSTITUTES} samples drawn in its place are unreadable too"
        )))
    }

    fn load(&self, keys: &[SampleKey]) -> Result<Fetched<D::Batch>> {
        let mut unreadable = Vec::new();
        let read = keys.iter().filter_map(|key| self.read(*key, &mut unreadable).transpose());
        let (indices, samples): (Vec<_>, Vec<_>) = read.collect::<Result<_>>()?;
        let data = (!samples.is_empty()).then(|| self.dataset.collate(samples)).transpose()?;
        let batch = data.map(|data| ShardBatch { shard: keys[0].shard, indices, data });
        Ok(Fetched { batch, unreadable })
    }
}

impl<D: Dataset> Fetch<D::Batch> for Fetcher<D> {
    fn fetch(&self, keys: &[SampleKey]) -> Result<Fetched<D::Batch>> {
        catch_panic(|| self.load(keys)).unwrap_or_else(|panic| {
            let indices: Vec<_> = keys.iter().map(|key| key.index).collect();
            Err(Error::other(format!("on samples {indices:?}, the data set {panic}")))
        })
    }

    fn expect(&self, keys: &[SampleKey]) {
        self.dataset.expect(keys);
    }

    fn fingerprint(&self) -> u64 {
        self.dataset.fingerprint()
    }
}
