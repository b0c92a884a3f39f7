//! Refuses images and batches that cannot fit in memory, before any is made.

use bytesize::ByteSize;
use isotrain_core::{Error, Result};

use super::Data;
use crate::Recipe;
use crate::recipe::{SamplerName, TransformSpec};

/// A value of a batch is a byte, and then a float.
const BYTES_A_VALUE: f64 = 5.0;
const BYTES_A_SAMPLE: f64 = 300.0;
/// One is trained on, and two are loaded ahead.
const BATCHES_AT_ONCE: f64 = 3.0;
/// A transform has its input, its output and a step between them, of three channels.
const BYTES_A_TRANSFORMED_PIXEL: f64 = 9.0;

/// `Some` with the amount in words, unless each of so many processes here can have it.
fn lacking(bytes: f64, processes: usize) -> Option<String> {
    let fits_host = isotrain_comm::memory_of_host()
        .is_none_or(|limit| bytes * processes as f64 <= limit as f64);
    // Memory that is never touched costs nothing, and `ulimit` has its say.
    let is_granted =
        || std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(bytes as usize).is_ok();
    (!(fits_host && is_granted())).then(|| ByteSize(bytes as u64).display().si().to_string())
}

impl Recipe {
    pub(super) fn check_images_fit(&self, specs: &[TransformSpec]) -> Result<()> {
        let sizes = specs.iter().filter_map(|spec| spec.largest_size(&self.data));
        let Some([width, height]) = sizes.max_by_key(|[width, height]| width * height) else {
            return Ok(());
        };
        let bytes = (width * height * self.data.workers.max(1)) as f64 * BYTES_A_TRANSFORMED_PIXEL;
        lacking(bytes, 1).map_or(Ok(()), |needed| {
            Err(Error::Setting(format!(
                "images of {width} × {height} need {needed} to be made, which is more memory than there is\n\
                 hint: lower `data.size`, or the size in `data.train_transforms` or `data.val_transforms`"
            )))
        })
    }
}

impl Data {
    /// For images of the shape `input`, on a host that has `local_ranks` of the job's `ranks`.
    pub fn check_batch_fits(
        &self,
        input: [i64; 3],
        ranks: usize,
        local_ranks: usize,
    ) -> Result<()> {
        let (batch, images) = (self.recipe.train.batch_size, self.splits.train.len());
        // Only the group sampler fills a batch with repeats.
        let samples =
            if self.recipe.data.sampler == SamplerName::Group { batch } else { batch.min(images) };
        let each = input.iter().product::<i64>() as f64 * BYTES_A_VALUE + BYTES_A_SAMPLE;
        let [_, height, width] = input;
        lacking(samples.div_ceil(ranks) as f64 * each * BATCHES_AT_ONCE, local_ranks).map_or(Ok(()), |needed| {
            Err(Error::Setting(format!(
                "`train.batch_size` is {batch}, and such batches of {width} × {height} images need {needed} in each process, which is more memory than there is\n\
                 hint: lower `train.batch_size` or `data.size`"
            )))
        })
    }
}
