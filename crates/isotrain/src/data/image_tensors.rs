//! Turns an [`ImageBatch`] into tensors, for use with [`Dataset::map`](super::Dataset::map).

use tch::Tensor;

use super::images::{Affine, BoundingBox, ImageBatch, Sample, Target};
use super::{Error, Result, from_torch};
use crate::nested::{Nested, OnHost, PerSample, Visitor};

fn pixels(batch: &ImageBatch) -> Result<Tensor> {
    let shape = batch.shape().map(|size| size as i64);
    let (tensor, written) = isotrain_torch::float_tensor(&shape, |out| batch.write_pixels(out))
        .map_err(|error| Error::other(format!("a batch of shape {shape:?}: {error}")))?;
    written.map(|()| tensor)
}

/// Gives the images and labels that a [`Classifier`](crate::Classifier) of so many classes takes.
///
/// The labels are class numbers or, if the data set mixes samples, each class's share.
pub fn class_tensors(classes: usize) -> impl Fn(ImageBatch) -> Result<(Tensor, Tensor)> {
    move |batch| {
        let labels = match batch.may_mix() {
            true => Tensor::f_from_slice(&batch.class_shares(classes)?)
                .and_then(|shares| shares.f_view([-1, classes as i64])),
            false => {
                Tensor::f_from_slice(&Vec::from_iter(batch.classes()?.into_iter().map(i64::from)))
            }
        };
        Ok((pixels(&batch)?, labels.map_err(from_torch)?))
    }
}

/// A batch of images with boxes or text.
#[derive(Debug)]
#[non_exhaustive]
pub struct ImageTensors {
    /// Samples, channels, height and width.
    pub images: Tensor,
    /// Each image's objects as rows of left, top, right and bottom.
    pub boxes: PerSample<Tensor>,
    /// Their classes.
    pub box_classes: PerSample<Tensor>,
    /// The boxes of crowds, which are not among `boxes`.
    pub crowd_boxes: PerSample<Tensor>,
    /// What else is known of each image.
    pub info: OnHost<ImageInfo>,
}

/// A [`Sample`] without its pixels. The fields are described there.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct ImageInfo {
    pub index: usize,
    pub target: Target,
    pub original_size: [usize; 2],
    pub unpadded_size: [usize; 2],
    /// The image's own width and height, before the batch was padded.
    pub padded_size: [usize; 2],
    pub valid_ratio: f64,
    pub mapping: Affine,
}

impl ImageTensors {
    /// Normalises the images, and sorts the boxes.
    pub fn new(batch: ImageBatch) -> Result<Self> {
        let each = |crowd: bool, convert: fn(Vec<&BoundingBox>) -> _| {
            let of = |sample: &Sample| {
                convert(sample.target.boxes().iter().filter(|one| one.crowd == crowd).collect())
            };
            batch.samples().iter().map(of).collect::<Result<_>>().map(PerSample)
        };
        let info = |sample: &Sample| ImageInfo {
            index: sample.key.index,
            target: sample.target.clone(),
            original_size: sample.original_size,
            unpadded_size: sample.unpadded_size,
            padded_size: sample.image.size(),
            valid_ratio: sample.valid_ratio,
            mapping: sample.mapping,
        };
        Ok(Self {
            images: pixels(&batch)?,
            boxes: each(false, edges)?,
            box_classes: each(false, classes)?,
            crowd_boxes: each(true, edges)?,
            info: OnHost(batch.samples().iter().map(info).collect()),
        })
    }
}

fn edges(boxes: Vec<&BoundingBox>) -> Result<Tensor> {
    let edges: Vec<_> = boxes.iter().flat_map(|one| one.edges).collect();
    Tensor::f_from_slice(&edges)
        .and_then(|all| all.f_view([boxes.len() as i64, 4]))
        .map_err(from_torch)
}

fn classes(boxes: Vec<&BoundingBox>) -> Result<Tensor> {
    Tensor::f_from_slice(&Vec::from_iter(boxes.iter().map(|one| i64::from(one.class))))
        .map_err(from_torch)
}

impl Nested for ImageInfo {
    fn rebuild(&self, _: &mut dyn Visitor) -> crate::Result<Self> {
        Ok(self.clone())
    }
}

impl Nested for ImageTensors {
    fn rebuild(&self, visitor: &mut dyn Visitor) -> crate::Result<Self> {
        Ok(Self {
            images: self.images.rebuild(visitor)?,
            boxes: self.boxes.rebuild(visitor)?,
            box_classes: self.box_classes.rebuild(visitor)?,
            crowd_boxes: self.crowd_boxes.rebuild(visitor)?,
            info: self.info.rebuild(visitor)?,
        })
    }
}
