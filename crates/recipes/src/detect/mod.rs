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
use isotrain::data::images::{BoundingBox, Image, ImageBatch, Source};
use isotrain::data::{self, ImageTensors};
use isotrain::tch::nn;
use isotrain::{DataParallel, Device, Outputs, Result};
use serde::Serialize;

use crate::models::CenterNet;
use crate::task::{Scored, Task};
use crate::{Prediction, Run};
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

    fn tensors(batch: ImageBatch, _: usize, device: Device) -> data::Result<ImageTensors> {
        ImageTensors::staged(&batch, device)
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
