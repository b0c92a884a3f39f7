use std::collections::HashMap;
use std::sync::Arc;

use super::decode::decoded_size;
use super::transforms::Transform;
use super::{
    Cache, DecodeOptions, Image, ImageBatch, Mix, Normalize, Sample, Source, Stored, Target,
};
use crate::parallel::map_indices;
use crate::{Dataset, Error, Result, SampleKey};

/// A source whose images are decoded, transformed and joined into batches.
pub struct ImageDataset {
    source: Arc<dyn Source>,
    normalize: Normalize,
    transforms: Vec<Box<dyn Transform>>,
    mixes: Vec<Mix>,
    decoding: DecodeOptions,
    cache: Option<Cache>,
    pads: bool,
    groups: Option<Vec<u32>>,
}

impl ImageDataset {
    /// Images are made grey or RGB to suit `normalize`.
    pub fn new(source: Arc<dyn Source>, normalize: Normalize) -> Self {
        Self {
            source,
            normalize,
            transforms: Vec::new(),
            mixes: Vec::new(),
            decoding: DecodeOptions::default(),
            cache: None,
            pads: false,
            groups: None,
        }
    }

    /// Adds a transform after the earlier ones.
    pub fn transform(mut self, transform: impl Transform) -> Self {
        self.transforms.push(Box::new(transform));
        self
    }

    /// Adds a way to mix each shard's batch. Of several, each batch draws one.
    pub fn mix(mut self, mix: Mix) -> Self {
        self.mixes.push(mix);
        self
    }

    /// Sets how files are decoded.
    pub fn decoding(self, decoding: DecodeOptions) -> Self {
        Self { decoding, ..self }
    }

    /// Keeps decoded images in `cache`, which then refuses any other source or decoding.
    pub fn cache(self, cache: impl Into<Option<Cache>>) -> Self {
        Self { cache: cache.into(), ..self }
    }

    /// How its batches' bytes become values.
    pub fn normalize(&self) -> Normalize {
        self.normalize
    }

    /// Pads a shard's images to its largest. Without this, differing sizes are an error.
    pub fn pad_batches(self, pads: bool) -> Self {
        Self { pads, ..self }
    }

    /// Gives each sample a group, so that a shuffling loader uses the group sampler.
    pub fn group_by(self, groups: Vec<u32>) -> Self {
        Self { groups: Some(groups), ..self }
    }

    /// Puts images that are wider than high in group 1, and the others in group 0.
    ///
    /// Unless the source knows the sizes, this reads every file, as the decoding is set by now.
    pub fn group_by_aspect(self) -> Result<Self> {
        let size = |index: usize| match self.source.size(index) {
            Some(size) => Ok(Some(size)),
            None => match self.source.read(index) {
                Ok(Stored::Pixels(image)) => Ok(Some(image.size())),
                Ok(Stored::Encoded(bytes)) => Ok(decoded_size(&bytes, self.decoding).ok()),
                Err(Error::Unreadable { .. }) => Ok(None),
                Err(error) => Err(Box::new(error)),
            },
        };
        let is_wide = |index| size(index).map(|size| size.map(|[width, height]| width > height));
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(8);
        let found = map_indices(self.len(), threads, is_wide).into_iter();
        let found: Vec<_> =
            found.map(|found| found.map_err(|error| *error)).collect::<Result<_>>()?;
        // An unreadable image joins the larger group, where others can stand in for it.
        let count = |wide: bool| found.iter().filter(|found| **found == Some(wide)).count();
        let usual = count(true) > count(false);
        Ok(self.group_by(found.iter().map(|wide| wide.unwrap_or(usual).into()).collect()))
    }

    fn image(&self, index: usize) -> Result<Image> {
        if let Some(cache) = &self.cache {
            cache.check_use(&self.source, self.decoding, self.normalize.channels())?;
            if let Some(image) = cache.get(index) {
                return Ok(image);
            }
        }
        let stored = self.source.read(index)?;
        let cache = self.cache.as_ref().filter(|_| matches!(stored, Stored::Encoded(_)));
        let image = self.source.unpack(index, stored, self.decoding)?;
        let image =
            if self.normalize.channels() == 1 { image.into_grey() } else { image.into_rgb() };
        cache.iter().for_each(|cache| cache.put(index, &image));
        Ok(image)
    }

    fn check_sizes(&self, samples: &[Sample]) -> Result<()> {
        let Some([first, other]) =
            samples.array_windows().find(|[first, other]| first.image.size() != other.image.size())
        else {
            return Ok(());
        };
        let [first, other] = [first, other].map(|Sample { key, image, .. }| {
            format!("{} is {} × {}", self.source.describe(key.index), image.width(), image.height())
        });
        Err(Error::other(format!(
            "after the transforms {other}, but in the same batch {first}\n\
             hint: end the transforms with a crop, or pad the batches"
        )))
    }
}

impl Dataset for ImageDataset {
    type Sample = Sample;
    type Batch = ImageBatch;

    fn len(&self) -> usize {
        self.source.len()
    }

    fn sample(&self, key: &SampleKey) -> Result<Sample> {
        if key.index >= self.len() {
            return Err(Error::other(format!("there is no image {} of {}", key.index, self.len())));
        }
        let mut sample = Sample::new(*key, self.image(key.index)?, self.source.target(key.index));
        let mut rng = key.rng();
        self.transforms
            .iter()
            .try_for_each(|transform| transform.apply(&mut sample, &mut rng))
            .map_err(|error| match error {
                Error::Other(_) => {
                    Error::other(format!("{}: {error}", self.source.describe(key.index)))
                }
                Error::Unreadable { path, reason } if path.is_empty() => {
                    Error::unreadable(self.source.describe(key.index), reason)
                }
                named => named,
            })?;
        Ok(sample)
    }

    fn collate(&self, samples: Vec<Sample>) -> Result<ImageBatch> {
        if !self.pads {
            self.check_sizes(&samples)?;
        }
        let is_text = |sample: &Sample| matches!(sample.target, Target::Text(_));
        if !self.mixes.is_empty() && samples.iter().any(is_text) {
            return Err(Error::other("mixup and CutMix need classes or boxes, not text"));
        }
        ImageBatch::new(samples, self.normalize, &self.mixes)
    }

    fn groups(&self) -> Option<Vec<u32>> {
        self.groups.clone()
    }

    /// An image with boxes counts for its rarest class, and those without form a class.
    fn classes(&self) -> Option<Vec<u32>> {
        let targets = || (0..self.len()).map(|index| self.source.target(index));
        let mut counts = HashMap::<u32, usize>::new();
        for target in targets() {
            target.boxes().iter().for_each(|found| *counts.entry(found.class).or_default() += 1);
        }
        let class = |target: Target| match target {
            Target::Boxes(boxes) => {
                let classes = boxes.iter().map(|found| found.class);
                Some(classes.min_by_key(|class| (counts[class], *class)).unwrap_or(u32::MAX))
            }
            other => other.class(),
        };
        targets().map(class).collect()
    }

    fn fingerprint(&self) -> u64 {
        self.source.fingerprint()
    }
}
