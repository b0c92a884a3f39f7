//! Turns an [`ImageBatch`] into tensors, for use with [`Dataset::map`](super::Dataset::map).

use tch::{Kind, Tensor};

use super::images::{Affine, BoundingBox, ImageBatch, Normalize, Sample, Target};
use super::{Error, Result, from_torch};
use crate::Device;
use crate::nested::{Nested, OnHost, PerSample, Visitor, map_tensors};

/// The images in the host's memory, ready to be uploaded to `device`.
///
/// An accelerator gets bytes by pixel where it can, since those are a quarter of the values.
fn staged(batch: &ImageBatch, device: Device) -> Result<Tensor> {
    let shape @ [samples, channels, height, width] = batch.shape().map(|size| size as i64);
    let failed = |error| Error::other(format!("a batch of shape {shape:?}: {error}"));
    if device.is_cpu() || !batch.is_plain() {
        let (values, written) =
            device.staged(&shape, |out| batch.write_pixels(out)).map_err(failed)?;
        return written.map(|()| values);
    }
    let copy = |out: &mut [u8]| {
        for (room, sample) in
            out.chunks_mut((height * width * channels) as usize).zip(batch.samples())
        {
            room.copy_from_slice(sample.image.pixels());
        }
    };
    Ok(device.staged(&[samples, height, width, channels], copy).map_err(failed)?.0)
}

/// Takes staged images to the device, which normalises any bytes.
fn uploaded(
    images: &Tensor,
    normalize: Normalize,
    device: Device,
) -> isotrain_torch::Result<Tensor> {
    let placed = device.place(images)?;
    if placed.f_kind()? != Kind::Uint8 {
        return Ok(placed);
    }
    let constants = Tensor::f_from_slice(&[normalize.mean(), normalize.std()].concat())?;
    let constants = device.place(&constants.f_view([2, -1, 1, 1])?)?;
    let mut values = placed.f_permute([0, 3, 1, 2])?.f_contiguous()?.f_to_kind(Kind::Float)?;
    Ok(values.f_div_scalar_(255.0)?.f_sub_(&constants.f_get(0)?)?.f_div_(&constants.f_get(1)?)?)
}

/// For [`Loader::finish_with`](super::Loader::finish_with): uploads a batch's staged images, which
/// are its tensors of four dimensions.
#[doc(hidden)]
pub fn upload_images<B: Nested>(batch: &B, normalize: Normalize, device: Device) -> Result<B> {
    let upload = |tensor: &Tensor| match tensor.dim() {
        4 => Ok(uploaded(tensor, normalize, device)?),
        _ => Ok(tensor.shallow_clone()),
    };
    map_tensors(batch, upload).map_err(Error::other)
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
        upload_images(&staged_class_tensors(&batch, classes, device)?, batch.normalize(), device)
    }
}

/// [`class_tensors_on`], before [`upload_images`].
#[doc(hidden)]
pub fn staged_class_tensors(
    batch: &ImageBatch,
    classes: usize,
    device: Device,
) -> Result<(Tensor, Tensor)> {
    let labels = if batch.may_mix() {
        let shares = Tensor::f_from_slice(&batch.class_shares(classes)?);
        shares.and_then(|shares| shares.f_view([-1, classes as i64]))
    } else {
        Tensor::f_from_slice(&Vec::from_iter(batch.classes()?.into_iter().map(i64::from)))
    };
    Ok((staged(batch, device)?, labels.map_err(from_torch)?))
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
        let tensors = Self::staged(&batch, device)?;
        let images = uploaded(&tensors.images, batch.normalize(), device).map_err(from_torch)?;
        Ok(Self { images, ..tensors })
    }

    /// [`on`](Self::on), before [`upload_images`].
    #[doc(hidden)]
    pub fn staged(batch: &ImageBatch, device: Device) -> Result<Self> {
        let each = |crowd: bool, convert: fn(Vec<&BoundingBox>) -> _| {
            let of = |sample: &Sample| {
                convert(sample.target.boxes().iter().filter(|bbox| bbox.crowd == crowd).collect())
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
            images: staged(batch, device)?,
            boxes: each(false, edges)?,
            box_classes: each(false, classes)?,
            crowd_boxes: each(true, edges)?,
            info: OnHost(batch.samples().iter().map(info).collect()),
        })
    }
}

fn edges(boxes: Vec<&BoundingBox>) -> Result<Tensor> {
    let edges: Vec<_> = boxes.iter().flat_map(|bbox| bbox.edges).collect();
    Tensor::f_from_slice(&edges)
        .and_then(|all| all.f_view([boxes.len() as i64, 4]))
        .map_err(from_torch)
}

fn classes(boxes: Vec<&BoundingBox>) -> Result<Tensor> {
    Tensor::f_from_slice(&Vec::from_iter(boxes.iter().map(|bbox| i64::from(bbox.class))))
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
