use super::{Image, Source, Transform};
use crate::{Dataset, Error, Result, SampleKey};

/// Maps each channel's bytes to `(byte / 255 - mean) / std`.
#[derive(Debug, Clone)]
pub struct Normalize {
    tables: Vec<[f32; 256]>,
}

impl Normalize {
    /// `mean` and `std` each hold one value a channel, or one for all.
    pub fn new(mean: &[f64], std: &[f64], channels: usize) -> Result<Self> {
        for (name, values) in [("mean", mean), ("std", std)] {
            if ![1, channels].contains(&values.len()) {
                let count = values.len();
                return Err(Error::other(format!(
                    "{name} has {count} values, but the images have {channels} channel(s)"
                )));
            }
        }
        let table = |channel: usize| {
            let [mean, std] = [mean, std].map(|values| values[channel % values.len()] as f32);
            std::array::from_fn(|byte| (byte as f32 / 255.0 - mean) / std)
        };
        Ok(Self { tables: (0..channels).map(table).collect() })
    }

    /// Appends the image one channel after another.
    fn append(&self, image: &Image, out: &mut Vec<f32>) {
        for (channel, table) in self.tables.iter().enumerate() {
            let value = |byte: u8| table[usize::from(byte)];
            match image.channels() {
                1 => out.extend(image.pixels().iter().map(|&byte| value(byte))),
                _ => out.extend(
                    image.pixels().as_chunks::<3>().0.iter().map(|pixel| value(pixel[channel])),
                ),
            }
        }
    }
}

/// Normalised images of one size, and their classes.
#[derive(Debug, Clone, PartialEq)]
pub struct ImageBatch {
    /// Samples, channels, height and width.
    pub shape: [usize; 4],
    /// The values, in the order of `shape`.
    pub pixels: Vec<f32>,
    /// Each sample's class.
    pub labels: Vec<i64>,
}

/// A source whose images are transformed, normalised and stacked.
pub struct ImageDataset {
    source: Box<dyn Source>,
    transforms: Vec<Box<dyn Transform>>,
    normalize: Normalize,
}

impl ImageDataset {
    /// The transforms run in order, and must leave all images the same size.
    pub fn new(
        source: Box<dyn Source>,
        transforms: Vec<Box<dyn Transform>>,
        normalize: Normalize,
    ) -> Self {
        Self { source, transforms, normalize }
    }

    /// The channels, height and width of the first image after the transforms.
    pub fn image_shape(&self) -> Result<[usize; 3]> {
        let first = self.transformed(&SampleKey { index: 0, epoch: 0, position: 0, seed: 0 })?;
        Ok([self.normalize.tables.len(), first.height(), first.width()])
    }

    fn transformed(&self, key: &SampleKey) -> Result<Image> {
        let mut rng = key.rng();
        let image = self.source.image(key.index)?;
        self.transforms
            .iter()
            .try_fold(image, |image, transform| transform.apply(image, &mut rng))
            .map_err(|error| Error::other(format!("{}: {error}", self.source.describe(key.index))))
    }
}

impl Dataset for ImageDataset {
    type Batch = ImageBatch;

    fn len(&self) -> usize {
        self.source.labels().len()
    }

    fn load(&self, samples: &[SampleKey]) -> Result<ImageBatch> {
        let mut batch = ImageBatch { shape: [0; 4], pixels: Vec::new(), labels: Vec::new() };
        for key in samples {
            let image = self.transformed(key)?;
            let shape = [samples.len(), self.normalize.tables.len(), image.height(), image.width()];
            if batch.labels.is_empty() {
                batch.shape = shape;
                let too_large =
                    |_| Error::other(format!("there is no memory for a batch of shape {shape:?}"));
                batch.pixels.try_reserve_exact(shape.iter().product()).map_err(too_large)?;
            } else if shape != batch.shape {
                let (first, this) =
                    (self.source.describe(samples[0].index), self.source.describe(key.index));
                let size = |shape: [usize; 4]| format!("{} × {}", shape[3], shape[2]);
                return Err(Error::other(format!(
                    "{this} is {} after the transforms, but {first} in the same batch is {}\n\
                     hint: end the transforms with a crop",
                    size(shape),
                    size(batch.shape),
                )));
            }
            self.normalize.append(&image, &mut batch.pixels);
            batch.labels.push(self.source.labels()[key.index].into());
        }
        Ok(batch)
    }

    fn fingerprint(&self) -> u64 {
        self.source.fingerprint()
    }
}
