//! Turns an [`ImageBatch`] into tensors, for use with [`Dataset::map`](super::Dataset::map).

use tch::{Kind, Tensor};

use super::images::{Affine, BoundingBox, ImageBatch, Sample, Target};
use super::{Error, Result, from_torch};
use crate::Device;
use crate::nested::{Nested, OnHost, PerSample, Visitor};

/// An accelerator gets the bytes, which are a quarter of the values, and normalises them itself.
fn pixels(batch: &ImageBatch, device: Device) -> Result<Tensor> {
    let shape = batch.shape().map(|size| size as i64);
    let failed = |error| Error::other(format!("a batch of shape {shape:?}: {error}"));
    if !device.is_cpu() && batch.is_plain() {
        return normalised_on(device, batch, shape).map_err(failed);
    }
    let (tensor, written) = device.staged(&shape, |out| batch.write_pixels(out)).map_err(failed)?;
    written.and_then(|()| device.place(&tensor).map_err(failed))
}

fn normalised_on(
    device: Device,
    batch: &ImageBatch,
    [samples, channels, height, width]: [i64; 4],
) -> isotrain_torch::Result<Tensor> {
    let (bytes, ()) = device.staged(&[samples, height, width, channels], |out: &mut [u8]| {
        let rooms = out.chunks_mut((height * width * channels) as usize);
        rooms
            .zip(batch.samples())
            .for_each(|(room, sample)| room.copy_from_slice(sample.image.pixels()));
    })?;
    let normalize = batch.normalize();
    let constants = Tensor::f_from_slice(&[normalize.mean(), normalize.std()].concat())?;
    let constants = device.place(&constants.f_view([2, channels, 1, 1])?)?;
    let mut values =
        device.place(&bytes)?.f_permute([0, 3, 1, 2])?.f_contiguous()?.f_to_kind(Kind::Float)?;
    Ok(values.f_div_scalar_(255.0)?.f_sub_(&constants.f_get(0)?)?.f_div_(&constants.f_get(1)?)?)
}

/// Gives the images and labels that a [`Classifier`](crate::Classifier) of so many classes takes.
///
/// The labels are class numbers or, if the data set mixes samples, each class's share.
pub fn class_tensors(classes: usize) -> impl Fn(ImageBatch) -> Result<(Tensor, Tensor)> {
    class_tensors_on(Device::CPU, classes)
}

/// [`class_tensors`], with the images normalised on `device` while it works on earlier steps.
pub fn class_tensors_on(
    device: Device,
    classes: usize,
) -> impl Fn(ImageBatch) -> Result<(Tensor, Tensor)> {
    move |batch| {
        let labels = match batch.may_mix() {
            true => Tensor::f_from_slice(&batch.class_shares(classes)?)
                .and_then(|shares| shares.f_view([-1, classes as i64])),
            false => {
                Tensor::f_from_slice(&Vec::from_iter(batch.classes()?.into_iter().map(i64::from)))
            }
        };
        Ok((pixels(&batch, device)?, labels.map_err(from_torch)?))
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
        Self::on(Device::CPU, batch)
    }

    /// The same, with the images normalised on `device` while it works on earlier steps.
    pub fn on(device: Device, batch: ImageBatch) -> Result<Self> {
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
            images: pixels(&batch, device)?,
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
