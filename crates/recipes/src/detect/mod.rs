//! Object detection: a `loss` around each box's centre, the boxes `found` at the peaks, and COCO's
//! average `precision`.

mod details;
mod detector;
mod found;
mod loss;
mod precision;

use detector::Detector;
use found::Found;
use isotrain::cross_shard::CrossShard;
use isotrain::data::images::{BoundingBox, Image, ImageBatch, LabelKind, Source};
use isotrain::data::{self, ImageTensors};
use isotrain::tch::nn;
use isotrain::{DataParallel, Device, Error, Outputs, Result};
use serde::Serialize;

use crate::models::CenterNet;
use crate::task::{Scored, Task, require_labels};
use crate::{Data, Prediction, Recipe, Run};
use isotrain_recipe_core::data::canvas::{encode_png, mark, zoomed};

/// A smaller picture is enlarged towards this, so that the tags do not cover it.
const DRAWN_SIDE: usize = 640;

pub(crate) struct Detection;

/// An object that a model has found.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Detected {
    /// The name of its class.
    pub label: String,
    /// How sure the model is, from 0 to 1.
    pub score: f64,
    /// Its left, top, width and height, in the pixels of the original image.
    pub bbox: [f64; 4],
    #[serde(skip)]
    class: u32,
}

impl Task for Detection {
    type Model = Detector;

    fn class_names(recipe: &Recipe, data: &Data) -> Result<Vec<String>> {
        require_labels(recipe, data, LabelKind::Boxes)?;
        match data.class_names()? {
            names if names.is_empty() => Err(Error::Setting("the data has no categories".into())),
            names => Ok(names),
        }
    }

    fn check_training_data(run: &Run, data: &Data) -> Result<()> {
        let has_boxes = |source: &dyn Source| {
            (0..source.len())
                .any(|index| source.target(index).boxes().iter().any(|found| !found.crowd))
        };
        if !has_boxes(&*data.splits.train) {
            return Err(Error::Setting("no training image has a box".into()));
        }
        match data.splits.val.as_deref() {
            Some(val) if run.recipe.metric() != "loss" && !has_boxes(val) => Err(Error::Setting(
                "no validation image has a box, so there is no precision\nhint: change `data.split_seed` or `data.val_share`, or set `val.metric = \"loss\"`".into(),
            )),
            _ => Ok(()),
        }
    }

    fn tensors(batch: ImageBatch, _: usize, device: Device) -> data::Result<ImageTensors> {
        ImageTensors::on(device, batch)
    }

    fn model(run: &Run, path: &nn::Path, across: Option<&CrossShard>) -> Result<Detector> {
        Ok(Detector(CenterNet::new(path, run.input[0], run.classes.len() as i64, across)))
    }

    fn score(run: &Run, source: &dyn Source, outputs: &Outputs) -> Result<Scored> {
        Ok(details::score(run, source, outputs.indices(), &detector::found_in(outputs)?))
    }

    fn predict(
        run: &Run,
        net: &DataParallel<Detector>,
        image: &ImageTensors,
    ) -> Result<Prediction> {
        let map = net.forward(&image.images)?.f_squeeze_dim(0)?;
        let named = |found: Found| Detected {
            label: run.classes[found.class as usize].clone(),
            score: found.score,
            bbox: found.bbox,
            class: found.class,
        };
        Ok(Prediction::Boxes(
            found::at_peaks(&map, &image.info.0[0])?.into_iter().map(named).collect(),
        ))
    }
}

/// The bytes of a PNG file.
pub(crate) fn draw(image: Image, boxes: &[Detected]) -> Result<Vec<u8>> {
    let zoom = (DRAWN_SIDE / image.width().max(image.height())).max(1) as f64;
    let mut picture = zoomed(&image.into_rgb(), zoom)?;
    // The likeliest last, so that it is on top.
    for Detected { label, score, bbox: [left, top, width, height], class } in boxes.iter().rev() {
        let edges = [*left, *top, left + width, top + height].map(|edge| edge as f32);
        let tag = format!("{label} {:.0}%", 100.0 * score);
        mark(&mut picture, &BoundingBox::new(edges, *class), &tag, zoom);
    }
    Ok(encode_png(&picture)?)
}
