//! isotrain's own image data sets, and the text-line resize.

use std::sync::Arc;

use isotrain::data::images::transforms::{LineScale, TextLine, Transform};
use isotrain::data::images::{Image, ImageBatch, LabelKind, Sample, Target};
use isotrain::data::{
    Dataset, ImageTensors, Loader, LoaderOptions, OnError, SampleKey, class_tensors_on,
};
use isotrain::{Device, Error, Result};
use isotrain_recipes::{Data, Recipe};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::batch::Batch;
use crate::errors::{engine, parse};
use crate::job::Job;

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
    pub fn loader(&self, options: LoaderOptions, device: Device) -> Result<Loader<Batch>> {
        let (labels, classes) = (self.data.splits.labels, self.classes.len());
        let dataset = match self.data.val_dataset()?.filter(|_| self.is_val) {
            Some(val) => val,
            None => self.data.train_dataset()?,
        };
        let dataset =
            if labels == LabelKind::Classes { dataset } else { dataset.pad_batches(true) };
        let tensors = move |batch: ImageBatch| match labels {
            LabelKind::Text => ImageTensors::on(device, batch).map(Batch::Lines),
            LabelKind::Boxes => ImageTensors::on(device, batch).map(Batch::Scenes),
            _ => class_tensors_on(device, classes)(batch).map(Batch::Classes),
        };
        Loader::new(dataset.map(tensors), options.on_error(self.on_error))
            .map_err(|error| Error::Setting(error.to_string()))
    }
}

#[pymethods]
impl Images {
    /// `keys` are those of a recipe's `[data]`. Returns the training and any validation images.
    #[staticmethod]
    fn open(py: Python, job: &Job, keys: &str) -> PyResult<(Self, Option<Self>)> {
        let keys: serde_json::Value = parse("ImageData", keys)?;
        engine(py, || {
            let recipe = Recipe::of_data(&keys, "ImageData")
                .map_err(|error| Error::Setting(error.to_string()))?;
            let mut data = Data::open(&recipe)?;
            job.group.master_only(|| data.announce());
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
        engine(py, || resize().map_err(|error| Error::Setting(error.to_string())))?;
    Ok((
        PyByteArray::new(py, image.pixels()),
        image.height(),
        image.width(),
        unpadded_size[0],
        valid_ratio,
    ))
}
