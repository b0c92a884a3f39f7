use crate::rng::Purpose;
use crate::{Result, Rng};

/// One use of one sample.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SampleKey {
    /// The sample's number in the data set.
    pub index: usize,
    /// The pass over the data, from 0.
    pub epoch: u64,
    /// Where the sample comes in this epoch's order.
    pub position: usize,
    /// The loader's seed.
    pub seed: u64,
    /// The shard that gets the sample.
    pub shard: usize,
    /// False in validation.
    pub training: bool,
}

impl SampleKey {
    /// The key for reading a sample outside a loader, as validation would.
    pub fn new(index: usize) -> Self {
        Self { index, position: index, ..Self::default() }
    }

    /// The source of all randomness for this use of the sample.
    pub fn rng(&self) -> Rng {
        Rng::keyed(Purpose::Sample, self.seed, self.epoch, self.position as u64)
    }

    /// The source of all randomness for the shard's batch that begins with this sample.
    pub fn batch_rng(&self) -> Rng {
        Rng::keyed(Purpose::Batch, self.seed, self.epoch, self.position as u64)
    }

    /// The entry for this sample's shard, counting round the list. Validation takes the first.
    pub fn scale<'a, T>(&self, scales: &'a [T]) -> Option<&'a T> {
        scales.get(if self.training { self.shard.checked_rem(scales.len())? } else { 0 })
    }
}

/// Numbered samples that can be read in any order, from several threads.
///
/// Results must depend on the arguments alone. Draw random numbers from [`SampleKey::rng`], not
/// from libtorch, whose generator belongs to the model.
pub trait Dataset: Send + Sync + 'static {
    /// One sample, ready to be joined with others.
    type Sample;
    /// What the model gets.
    type Batch: Send + 'static;

    /// The number of samples.
    fn len(&self) -> usize;

    /// Reads one sample. A loader may skip it after an [`Error::Unreadable`](crate::Error).
    fn sample(&self, key: &SampleKey) -> Result<Self::Sample>;

    /// Joins the samples of one shard, at least one.
    fn collate(&self, samples: Vec<Self::Sample>) -> Result<Self::Batch>;

    /// Says that a shard's batch of these samples will soon be read, for a data set that loads ahead
    /// by its own means.
    fn expect(&self, _keys: &[SampleKey]) {}

    /// Each sample's group. With groups, a shuffling loader never mixes two in a shard's batch.
    fn groups(&self) -> Option<Vec<u32>> {
        None
    }

    /// Each sample's class, which [`LoaderOptions::balanced`](crate::LoaderOptions) needs.
    fn classes(&self) -> Option<Vec<u32>> {
        None
    }

    /// A cheap summary of the contents, by which ranks check that they see the same data.
    fn fingerprint(&self) -> u64 {
        0
    }

    /// Whether there are no samples.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Passes each batch through `convert`, on the loader's threads.
    fn map<B, F>(self, convert: F) -> Mapped<Self, F>
    where
        Self: Sized,
        F: Fn(Self::Batch) -> Result<B>,
    {
        Mapped { inner: self, convert }
    }
}

/// See [`Dataset::map`].
#[derive(Debug)]
pub struct Mapped<D, F> {
    inner: D,
    convert: F,
}

impl<D, F, B> Dataset for Mapped<D, F>
where
    D: Dataset,
    F: Fn(D::Batch) -> Result<B> + Send + Sync + 'static,
    B: Send + 'static,
{
    type Sample = D::Sample;
    type Batch = B;

    fn len(&self) -> usize {
        self.inner.len()
    }

    fn sample(&self, key: &SampleKey) -> Result<D::Sample> {
        self.inner.sample(key)
    }

    fn collate(&self, samples: Vec<D::Sample>) -> Result<B> {
        (self.convert)(self.inner.collate(samples)?)
    }

    fn expect(&self, keys: &[SampleKey]) {
        self.inner.expect(keys);
    }

    fn groups(&self) -> Option<Vec<u32>> {
        self.inner.groups()
    }

    fn classes(&self) -> Option<Vec<u32>> {
        self.inner.classes()
    }

    fn fingerprint(&self) -> u64 {
        self.inner.fingerprint()
    }
}
