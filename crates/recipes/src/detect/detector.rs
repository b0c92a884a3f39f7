//! The detector's training and validation steps.

use isotrain::data::ImageTensors;
use isotrain::tch::Tensor;
use isotrain::tch::nn::ModuleT;
use isotrain::{Model, Outputs, Result, StepInfo, StepOutput};

use super::found::{self, Found};
use super::loss::Loss;
use crate::models::CenterNet;

/// A validation's outputs: a row for each box that was found, and each image's number of rows.
const ROWS: &str = "found";
const COUNTS: &str = "counts";

#[derive(Debug)]
pub(crate) struct Detector(pub CenterNet);

impl Model for Detector {
    type Batch = ImageTensors;

    fn train_step(&self, batch: &ImageTensors, _: &StepInfo) -> Result<StepOutput> {
        let maps = self.0.forward_t(&batch.images, true);
        let mut loss = Loss::zero(&maps)?;
        for (image, map) in maps.f_unbind(0)?.iter().enumerate() {
            loss.add(map, batch, image)?;
        }
        Ok(loss.into_output())
    }

    /// Runs each image alone, so that what is found in it does not depend on the batch's padding.
    fn val_step(&self, batch: &ImageTensors, _: &StepInfo) -> Result<StepOutput> {
        let mut loss = Loss::zero(&batch.images)?;
        let (mut rows, mut counts) = (Vec::new(), Vec::new());
        for (image, info) in batch.info.0.iter().enumerate() {
            let [width, height] = info.padded_size.map(|side| side as i64);
            let pixels = batch.images.f_narrow(0, image as i64, 1)?;
            let pixels = pixels.f_narrow(2, 0, height)?.f_narrow(3, 0, width)?;
            let map = self.0.forward_t(&pixels, false).f_squeeze_dim(0)?;
            loss.add(&map, batch, image)?;
            let found = found::at_peaks(&map, info)?;
            counts.push(found.len() as i64);
            rows.extend(found.into_iter().flat_map(Found::to_row));
        }
        let (rows, counts) = (Tensor::f_from_slice(&rows)?, Tensor::f_from_slice(&counts)?);
        Ok(loss.into_output().output(ROWS, rows).output(COUNTS, counts))
    }
}

/// What was found in each image of a validation.
pub(super) fn found_in(outputs: &Outputs) -> Result<Vec<Vec<Found>>> {
    let rows = Vec::<f64>::try_from(outputs.concat(ROWS)?)?;
    let mut found = rows.as_chunks().0.iter().map(Found::from_row);
    let counts = Vec::<i64>::try_from(outputs.concat(COUNTS)?)?;
    Ok(counts.into_iter().map(|count| found.by_ref().take(count as usize).collect()).collect())
}

impl ModuleT for Detector {
    fn forward_t(&self, images: &Tensor, train: bool) -> Tensor {
        self.0.forward_t(images, train)
    }
}
