use isotrain_comm::wording;

use super::mix::{Mixing, partner};
use super::{Mix, Normalize, Sample};
use crate::{Error, Result};

/// One shard's samples, with all that is needed to write them as one array.
#[derive(Debug, Clone, PartialEq)]
pub struct ImageBatch {
    samples: Vec<Sample>,
    size: [usize; 2],
    normalize: Normalize,
    may_mix: bool,
    mixing: Option<Mixing>,
}

impl ImageBatch {
    pub(super) fn new(
        mut samples: Vec<Sample>,
        normalize: Normalize,
        mixes: &[Mix],
    ) -> Result<Self> {
        let first = samples.first().ok_or_else(|| Error::other("a batch needs a sample"))?.key;
        if samples.iter().any(|sample| sample.image.channels() != normalize.channels()) {
            let channels = wording::count(normalize.channels(), "channel");
            return Err(Error::other(format!("this batch needs images of {channels}")));
        }
        let largest =
            |axis| samples.iter().map(|sample| sample.image.size()[axis]).fold(1, usize::max);
        let size = [0, 1].map(largest);
        let mixing = Mixing::draw(mixes, size, &mut first.batch_rng())?;
        let mixing = mixing.filter(|_| samples.len() > 1);
        mixing.iter().for_each(|mixing| mixing.mix_boxes(&mut samples));
        Ok(Self { samples, size, normalize, may_mix: !mixes.is_empty(), mixing })
    }

    /// The samples. Their boxes are those of the mixed images, but their pixels are not yet mixed.
    pub fn samples(&self) -> &[Sample] {
        &self.samples
    }

    /// Samples, channels, height and width. The last two are the largest of any sample.
    pub fn shape(&self) -> [usize; 4] {
        [self.samples.len(), self.normalize.channels(), self.size[1], self.size[0]]
    }

    /// What turns the bytes into the values.
    pub fn normalize(&self) -> Normalize {
        self.normalize
    }

    /// Whether the values are just the samples' bytes, normalised: none is mixed or padded.
    pub fn is_plain(&self) -> bool {
        self.mixing.is_none() && self.samples.iter().all(|sample| sample.image.size() == self.size)
    }

    /// Writes the normalised and mixed values in the order of [`shape`](Self::shape).
    ///
    /// Smaller images are padded with zeros at the right and the bottom.
    pub fn write_pixels(&self, out: &mut [f32]) -> Result<()> {
        let shape = self.shape();
        let image_length: usize = shape[1..].iter().product();
        if image_length.checked_mul(shape[0]) != Some(out.len()) {
            return Err(Error::other(format!("{} values are not a {shape:?} batch", out.len())));
        }
        for (sample, out) in self.samples.iter().zip(out.chunks_mut(image_length)) {
            self.normalize.write(&sample.image, self.size[0], out);
        }
        self.mixing.iter().for_each(|mixing| mixing.mix_pixels(out, image_length, self.size));
        Ok(())
    }

    /// [`write_pixels`](Self::write_pixels), into new memory.
    pub fn pixels(&self) -> Result<Vec<f32>> {
        let shape = self.shape();
        let (mut pixels, length) = (Vec::new(), shape.into_iter().fold(1, usize::saturating_mul));
        let too_large = |_| Error::other(format!("there is no memory for a {shape:?} batch"));
        pixels.try_reserve_exact(length).map_err(too_large)?;
        pixels.resize(length, 0.0);
        self.write_pixels(&mut pixels).map(|()| pixels)
    }

    /// Whether the data set mixes, so that [`class_shares`](Self::class_shares) are the labels.
    pub fn may_mix(&self) -> bool {
        self.may_mix
    }

    /// Each sample's class. Fails on other targets.
    pub fn classes(&self) -> Result<Vec<u32>> {
        let classes: Option<_> = self.samples.iter().map(|sample| sample.target.class()).collect();
        classes.ok_or_else(|| Error::other("these images are not labelled with one class each"))
    }

    /// A row for each sample, with the share of each of `classes` classes in it.
    pub fn class_shares(&self, classes: usize) -> Result<Vec<f32>> {
        let (labels, weight) = (self.classes()?, self.mixing.map_or(1.0, |mixing| mixing.weight));
        if let Some(label) = labels.iter().find(|&&label| label as usize >= classes) {
            return Err(Error::other(format!("there is no class {label} among {classes}")));
        }
        let mut shares = vec![0.0; labels.len() * classes];
        for (sample, row) in shares.chunks_mut(classes).enumerate() {
            row[labels[sample] as usize] += weight as f32;
            row[labels[partner(sample, labels.len())] as usize] += (1.0 - weight) as f32;
        }
        Ok(shares)
    }
}
