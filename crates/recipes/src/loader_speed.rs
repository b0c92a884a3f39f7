//! Times the training loader on its own.

use std::time::{Duration, Instant};

use isotrain::data::{Dataset, ImageTensors};
use isotrain::{Result, Shards};

use isotrain_recipe_core::data::{Data, loader};

const WARM_UP: Duration = Duration::from_millis(500);
/// A large data set would take too long to get into the cache.
const LONGEST_FILLING: Duration = Duration::from_secs(30);

/// What [`time_loader`] measured.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct LoaderSpeed {
    /// From files, or from the cache, to normalised tensors.
    pub samples_per_s: f64,
    /// How many of the training images were in the cache when the timing began.
    pub cached: usize,
}

/// Loads all shards' batches on `workers` threads for about `time`, after filling any cache.
pub fn time_loader(data: &Data, workers: usize, time: Duration) -> Result<LoaderSpeed> {
    let options = data.recipe.train_loading().workers(workers);
    let loader = loader(data.train_dataset()?.map(ImageTensors::new), options)?;
    let shards = Shards::new(data.recipe.shards().unwrap_or(1), 0, 1)?;
    // Each stretch has its own threads, so that nothing timed was loaded ahead of the clock.
    let load = |first_step: u64, is_enough: &dyn Fn(u64, Duration) -> bool| -> Result<_> {
        let (began, mut samples) = (Instant::now(), 0);
        for (done, step) in (1..).zip(loader.steps(shards, first_step..u64::MAX)) {
            samples += step?.iter().map(|batch| batch.indices.len()).sum::<usize>();
            if is_enough(done, began.elapsed()) {
                return Ok((done, samples as f64 / began.elapsed().as_secs_f64()));
            }
        }
        Ok((0, 0.0))
    };
    // Two epochs, since each leaves out a short batch.
    let filling = data.caches[0].as_ref().map_or(0, |_| 2 * loader.steps_per_epoch());
    let is_warm = |done, spent| spent >= if done >= filling { WARM_UP } else { LONGEST_FILLING };
    let (done, _) = load(0, &is_warm)?;
    let cached = data.caches[0].as_ref().map_or(0, |cache| cache.images());
    let (_, samples_per_s) = load(done, &|_, spent| spent >= time)?;
    Ok(LoaderSpeed { samples_per_s, cached })
}
