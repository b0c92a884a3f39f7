//! isotrain's own image data sets, and the text-line resize.

use std::sync::Arc;

use isotrain_core::Result;
use isotrain_core::tensor::{ElementType, HostTensor};
use isotrain_data::images::transforms::{LineScale, TextLine, Transform};
use isotrain_data::images::{BoundingBox, Image, ImageBatch, LabelKind, Normalize, Sample, Target};
use isotrain_data::{Dataset, Loader, LoaderOptions, OnError, SampleKey};
use isotrain_recipe_core::{Data, Recipe};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyDict};

use crate::data::Batch;
use crate::errors::{parse, without_gil, without_gil_logging_at_once, wrong_setting};
use crate::job::Job;
use crate::tensors::to_torch;

/// Width and height.
type Size = (usize, usize);

/// One shard's images and labels, made on the loader's threads.
pub struct ImageTensors {
    images: HostTensor,
    /// What a device has yet to apply, if `images` are bytes in rows of pixels.
    normalize: Option<Normalize>,
    tensors: Vec<(&'static str, HostTensor)>,
    lists: Vec<(&'static str, Vec<HostTensor>)>,
    texts: Option<Vec<String>>,
    /// Each image's size without padding, and its index. Classes come without them.
    info: Option<(Vec<Size>, Vec<usize>)>,
}

fn pixels(batch: &ImageBatch, as_bytes: bool) -> Result<HostTensor> {
    let [samples, channels, height, width] = batch.shape().map(|side| side as i64);
    if !as_bytes {
        let mut values = HostTensor::zeros(ElementType::F32, &[samples, channels, height, width])?;
        batch.write_pixels(values.values_mut())?;
        return Ok(values);
    }
    let mut bytes = HostTensor::zeros(ElementType::U8, &[samples, height, width, channels])?;
    let rooms = bytes.values_mut().chunks_mut((height * width * channels) as usize);
    rooms
        .zip(batch.samples())
        .for_each(|(room, sample)| room.copy_from_slice(sample.image.pixels()));
    Ok(bytes)
}

fn integers(values: impl IntoIterator<Item = u32>) -> Result<HostTensor> {
    let values = Vec::from_iter(values.into_iter().map(i64::from));
    HostTensor::new(ElementType::I64, &[values.len() as i64], &values)
}

fn edges(boxes: Vec<&BoundingBox>) -> Result<HostTensor> {
    let edges = Vec::from_iter(boxes.iter().flat_map(|object| object.edges));
    HostTensor::new(ElementType::F32, &[boxes.len() as i64, 4], &edges)
}

impl ImageTensors {
    fn new(batch: &ImageBatch, labels: LabelKind, classes: usize, as_bytes: bool) -> Result<Self> {
        let as_bytes = as_bytes && batch.is_plain();
        let samples = batch.samples();
        let size_and_index = |sample: &Sample| (Size::from(sample.unpadded_size), sample.key.index);
        let mut own = Self {
            images: pixels(batch, as_bytes)?,
            normalize: as_bytes.then(|| batch.normalize()),
            tensors: Vec::new(),
            lists: Vec::new(),
            texts: None,
            info: matches!(labels, LabelKind::Text | LabelKind::Boxes)
                .then(|| samples.iter().map(size_and_index).collect()),
        };
        match labels {
            LabelKind::Text => {
                let text = |sample: &Sample| match &sample.target {
                    Target::Text(text) => text.clone(),
                    _ => String::new(),
                };
                own.texts = Some(samples.iter().map(text).collect());
            }
            LabelKind::Boxes => {
                let each = |crowd: bool, convert: fn(Vec<&BoundingBox>) -> Result<HostTensor>| {
                    let of = |sample: &Sample| {
                        let boxes = sample.target.boxes().iter();
                        convert(boxes.filter(|object| object.crowd == crowd).collect())
                    };
                    samples.iter().map(of).collect::<Result<Vec<_>>>()
                };
                own.lists = vec![
                    ("boxes", each(false, edges)?),
                    (
                        "labels",
                        each(false, |boxes| integers(boxes.iter().map(|object| object.class)))?,
                    ),
                    ("crowd_boxes", each(true, edges)?),
                ];
            }
            _ if batch.may_mix() => {
                let shape = [samples.len() as i64, classes as i64];
                let shares =
                    HostTensor::new(ElementType::F32, &shape, &batch.class_shares(classes)?)?;
                own.tensors.push(("labels", shares));
            }
            _ => own.tensors.push(("labels", integers(batch.classes()?)?)),
        }
        Ok(own)
    }

    /// The fields by name, and the mean and the deviation if the images are still bytes.
    pub fn into_python(self, py: Python) -> PyResult<Py<PyAny>> {
        let fields = PyDict::new(py);
        fields.set_item("images", to_torch(py, self.images)?)?;
        for (name, tensor) in self.tensors {
            fields.set_item(name, to_torch(py, tensor)?)?;
        }
        for (name, tensors) in self.lists {
            let tensors = tensors.into_iter().map(|tensor| to_torch(py, tensor));
            fields.set_item(name, tensors.collect::<PyResult<Vec<_>>>()?)?;
        }
        if let Some(texts) = self.texts {
            fields.set_item("texts", texts)?;
        }
        if let Some((sizes, indices)) = self.info {
            fields.set_item("sizes", sizes)?;
            fields.set_item("indices", indices)?;
        }
        let constants = self.normalize.map(|own| (own.mean().to_vec(), own.std().to_vec()));
        Ok((fields, constants).into_pyobject(py)?.into_any().unbind())
    }
}

/// The training or the validation images of some data.
#[pyclass(module = "isotrain", frozen)]
pub struct Images {
    data: Arc<Data>,
    is_val: bool,
    on_error: OnError,
    #[pyo3(get)]
    classes: Vec<String>,
    length: usize,
}

impl Images {
    pub fn loader(&self, options: LoaderOptions, as_bytes: bool) -> Result<Loader<Batch>> {
        let (labels, classes) = (self.data.splits.labels, self.classes.len());
        let dataset = match self.data.val_dataset()?.filter(|_| self.is_val) {
            Some(val) => val,
            None => self.data.train_dataset()?,
        };
        let dataset =
            if labels == LabelKind::Classes { dataset } else { dataset.pad_batches(true) };
        let tensors = move |batch: ImageBatch| {
            let tensors = ImageTensors::new(&batch, labels, classes, as_bytes);
            tensors
                .map(|tensors| Batch::Images(tensors.into()))
                .map_err(isotrain_data::Error::other)
        };
        Loader::new(dataset.map(tensors), options.on_error(self.on_error)).map_err(wrong_setting)
    }
}

#[pymethods]
impl Images {
    /// `keys` are those of a recipe's `[data]`. Returns the training and any validation images.
    #[staticmethod]
    fn open(py: Python, job: &Job, keys: &str) -> PyResult<(Self, Option<Self>)> {
        let keys: serde_json::Value = parse("ImageData", keys)?;
        without_gil_logging_at_once(py, || {
            let recipe = Recipe::of_data(&keys, "ImageData").map_err(wrong_setting)?;
            let mut data = Data::open(&recipe)?;
            if job.group.rank() == 0 {
                data.announce();
            }
            if keys.get("cache").is_some() {
                data.share_cache(&job.group)?;
            }
            let on_error = serde_json::from_value(keys["on_error"].clone()).unwrap_or_default();
            let (classes, data) = (data.class_names()?, Arc::new(data));
            let split = |is_val, length| Self {
                data: Arc::clone(&data),
                is_val,
                on_error,
                classes: classes.clone(),
                length,
            };
            Ok((
                split(false, data.splits.train.len()),
                data.splits.val.as_ref().map(|val| split(true, val.len())),
            ))
        })
    }

    #[getter]
    fn is_val(&self) -> bool {
        self.is_val
    }

    fn __len__(&self) -> usize {
        self.length
    }
}

#[derive(FromPyObject)]
pub struct LineOptions {
    #[pyo3(attribute("_scales"))]
    scales: Vec<(usize, Option<usize>, Option<usize>)>,
    keep_aspect_ratio: bool,
    width_divisor: usize,
    pad_value: u8,
}

/// The pixels, their height and width, the width without padding, and the valid ratio.
type Line<'py> = (Bound<'py, PyByteArray>, usize, usize, usize, f64);

#[pyfunction]
pub fn resize_text_line<'py>(
    py: Python<'py>,
    pixels: &[u8],
    shape: (usize, usize, usize),
    options: LineOptions,
    shard: usize,
) -> PyResult<Line<'py>> {
    let (height, width, channels) = shape;
    let LineOptions { scales, keep_aspect_ratio, width_divisor, pad_value } = options;
    let scale = |(height, min_width, max_width)| LineScale { height, min_width, max_width };
    let line = TextLine::new(scales.into_iter().map(scale).collect())
        .keep_aspect_ratio(keep_aspect_ratio)
        .width_divisor(width_divisor)
        .pad_value(pad_value);
    let mut key = SampleKey::new(0);
    (key.shard, key.training) = (shard, true);
    let resize = || {
        let mut sample =
            Sample::new(key, Image::new(width, height, channels, pixels.into())?, Target::None);
        line.apply(&mut sample, &mut key.rng()).map(|()| sample)
    };
    let Sample { image, unpadded_size, valid_ratio, .. } =
        without_gil(py, || resize().map_err(wrong_setting))?;
    Ok((
        PyByteArray::new(py, image.pixels()),
        image.height(),
        image.width(),
        unpadded_size[0],
        valid_ratio,
    ))
}
