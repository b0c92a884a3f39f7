use super::{Sample, Transform};
use crate::images::Filter;
use crate::{Error, Result, Rng};

/// Resizes so that the shorter side has this length, keeping the proportions.
#[derive(Debug, Clone, Copy)]
pub struct Resize(pub usize, pub Filter);

impl Transform for Resize {
    fn apply(&self, sample: &mut Sample, _: &mut Rng) -> Result<()> {
        let shorter = sample.image.width().min(sample.image.height());
        sample.resize(sample.image.size().map(|side| side.saturating_mul(self.0) / shorter), self.1)
    }
}

/// Resizes to this width and height, whatever the proportions.
#[derive(Debug, Clone, Copy)]
pub struct Stretch(pub [usize; 2], pub Filter);

impl Transform for Stretch {
    fn apply(&self, sample: &mut Sample, _: &mut Rng) -> Result<()> {
        sample.resize(self.0, self.1)
    }
}

with_setters! {
    /// Makes an image as large as fits a scale in either orientation, as MMDetection's `Resize` does.
    #[derive(Debug, Clone)]
    pub struct KeepRatioResize {
        /// Limits on the longer and the shorter side, in either order. Each shard takes its own entry.
        scales: Vec<[usize; 2]>,
        /// Whether each training sample draws an entry instead. Validation always takes the first.
        per_sample: bool,
        /// MMDetection's is [`Filter::Plain`].
        filter: Filter,
    }
}

impl KeepRatioResize {
    /// As MMDetection does it, with one entry of `scales` for each shard.
    pub fn new(scales: Vec<[usize; 2]>) -> Self {
        Self { scales, per_sample: false, filter: Filter::Plain }
    }
}

impl Transform for KeepRatioResize {
    fn apply(&self, sample: &mut Sample, rng: &mut Rng) -> Result<()> {
        let scale = match self.per_sample && sample.key.training {
            true => self.scales.get(rng.below(self.scales.len())),
            false => sample.key.scale(&self.scales),
        };
        let scale = *scale.ok_or_else(|| Error::other("a keep-ratio resize needs a scale"))?;
        let sorted = |[a, b]: [usize; 2]| [a.min(b) as f64, a.max(b) as f64];
        let (limits, sides) = (sorted(scale), sorted(sample.image.size()));
        let factor = (limits[0] / sides[0]).min(limits[1] / sides[1]);
        let size = sample.image.size().map(|side| ((side as f64 * factor + 0.5) as usize).max(1));
        sample.resize(size, self.filter)
    }
}
