use crate::rng::Purpose;
use crate::{Result, Rng};

/// One use of one sample.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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
}

impl SampleKey {
    /// The source of all randomness for this use of the sample.
    pub fn rng(&self) -> Rng {
        Rng::keyed(Purpose::Sample, self.seed, self.epoch, self.position as u64)
    }
}

/// Numbered samples that can be loaded in any order, from several threads.
pub trait Dataset: Send + Sync + 'static {
    /// What the model gets.
    type Batch: Send + 'static;

    /// The number of samples.
    fn len(&self) -> usize;

    /// Loads the samples of one shard, at least one, as a batch.
    ///
    /// The result must depend on `samples` alone. Draw random numbers from [`SampleKey::rng`],
    /// not from libtorch, whose generator belongs to the model.
    fn load(&self, samples: &[SampleKey]) -> Result<Self::Batch>;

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
    type Batch = B;

    fn len(&self) -> usize {
        self.inner.len()
    }

    fn load(&self, samples: &[SampleKey]) -> Result<B> {
        (self.convert)(self.inner.load(samples)?)
    }

    fn fingerprint(&self) -> u64 {
        self.inner.fingerprint()
    }
}
