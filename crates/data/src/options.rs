use serde::{Deserialize, Serialize};

/// What a loader does about a sample that is missing or damaged.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OnError {
    /// The step fails, with an error that names the sample.
    #[default]
    Stop,
    /// Training draws another sample, by the seed and the position alone. Validation leaves it out.
    Skip,
}

/// The builder of a [`Loader`](crate::Loader), which picks the sampler from it.
///
/// | Options | Data set | Sampler |
/// | --- | --- | --- |
/// | not `shuffle` | any | in order |
/// | `shuffle` | without groups | shuffled |
/// | `shuffle` | with [groups](crate::Dataset::groups) | the group sampler |
/// | `balanced` | with [classes](crate::Dataset::classes) | every class equally often |
///
/// `workers` and `prefetch` never change what a loader yields.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoaderOptions {
    /// Samples in a step, on all shards together.
    pub batch_size: usize,
    /// Whether this is for training. See [`OnError::Skip`] and [`SampleKey::scale`](crate::SampleKey).
    pub training: bool,
    /// Whether each epoch has an order of its own.
    pub shuffle: bool,
    /// Whether each class gets an equal share of an epoch, which stays as long as the data set.
    pub balanced: bool,
    /// Whether an epoch's short last batch is left out. The group sampler has none.
    pub drop_last: bool,
    /// Decides the order and the augmentation.
    pub seed: u64,
    /// What happens to unreadable samples.
    pub on_error: OnError,
    /// Loading threads on each rank. With 0, the caller's thread loads.
    pub workers: usize,
    /// How many steps are loaded ahead. It is more if that is needed to keep the workers busy.
    pub prefetch: usize,
    /// Whether a shuffled order is computed for each position, and so is another than the list's.
    #[doc(hidden)]
    pub permutes: bool,
}

impl LoaderOptions {
    /// Shuffled, without the short last batch.
    pub fn training(batch_size: usize, seed: u64) -> Self {
        Self {
            batch_size,
            training: true,
            shuffle: true,
            balanced: false,
            drop_last: true,
            seed,
            on_error: OnError::Stop,
            workers: 1,
            prefetch: 2,
            permutes: false,
        }
    }

    /// [`training`](Self::training) with this many samples for each of so many shards.
    pub fn per_shard(samples: usize, shards: usize, seed: u64) -> Self {
        Self::training(samples.saturating_mul(shards), seed)
    }

    /// Every sample exactly once, in order.
    pub fn validation(batch_size: usize) -> Self {
        Self { training: false, shuffle: false, drop_last: false, ..Self::training(batch_size, 0) }
    }

    /// Sets whether each epoch has an order of its own.
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { shuffle, ..self }
    }

    /// Sets whether every class is drawn equally often.
    pub fn balanced(self, balanced: bool) -> Self {
        Self { balanced, ..self }
    }

    /// Sets whether an epoch's short last batch is left out.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    /// Sets what happens to unreadable samples.
    pub fn on_error(self, on_error: OnError) -> Self {
        Self { on_error, ..self }
    }

    /// Sets the number of loading threads.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    /// Sets how many steps are loaded ahead.
    pub fn prefetch(self, prefetch: usize) -> Self {
        Self { prefetch, ..self }
    }
}
