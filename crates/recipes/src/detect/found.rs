//! From the detector's map to boxes in the original image.

use isotrain::Result;
use isotrain::data::ImageInfo;
use isotrain::data::images::{BoundingBox, Window};
use isotrain::tch::Tensor;

use crate::models::CenterNet;

/// As many as COCO scores in an image.
const MOST_BOXES: i64 = 100;
const LOWEST_SCORE: f64 = 0.01;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Found {
    pub class: u32,
    pub score: f64,
    /// Left, top, width and height.
    pub bbox: [f64; 4],
}

impl Found {
    pub fn to_row(self) -> [f64; 6] {
        let [left, top, width, height] = self.bbox;
        [self.class.into(), self.score, left, top, width, height]
    }

    pub fn from_row(&[class, score, ref bbox @ ..]: &[f64; 6]) -> Self {
        Self { class: class as u32, score, bbox: *bbox }
    }
}

/// The boxes of the cells that beat their eight neighbours, each in its best class. The likeliest
/// comes first.
pub(super) fn at_peaks(map: &Tensor, info: &ImageInfo) -> Result<Vec<Found>> {
    let [columns, rows] =
        info.unpadded_size.map(|side| side.max(1).div_ceil(CenterNet::STRIDE as usize) as i64);
    let map = map.f_slice(1, 0, rows, 1)?.f_slice(2, 0, columns, 1)?;
    let (logits, edges) =
        (map.f_slice(0, 0, -4, 1)?, map.f_slice(0, -4, None, 1)?.f_flatten(1, 2)?);
    let is_peak = logits.f_amax(0, true)?.f_max_pool2d(3, 1, 1, 1, false)?.f_eq_tensor(&logits)?;
    let scores = logits.f_sigmoid()?.f_where_scalarother(&is_peak, 0.0)?.f_flatten(0, -1)?;
    let (scores, places) = scores.f_topk(MOST_BOXES.min(scores.size1()?), 0, true, true)?;
    let cells = edges.size2()?.1;
    let edges = edges
        .f_index_select(1, &places.f_remainder(cells)?)?
        .f_transpose(0, 1)?
        .f_flatten(0, -1)?;

    let (edges, back) = (Vec::<f32>::try_from(edges)?, info.mapping.inverse());
    let found = |((score, place), edges): ((f64, i64), &[f32; 4])| {
        let inside = BoundingBox::new(back.edges(*edges), 0).within(Window::of(info.original_size));
        let [left, top, right, bottom] = inside.edges.map(f64::from);
        // To a hundredth of a pixel, as COCO's own files are.
        let bbox =
            [left, top, right - left, bottom - top].map(|length| (100.0 * length).round() / 100.0);
        let is_box = bbox[2] > 0.0 && bbox[3] > 0.0;
        (is_box && score >= LOWEST_SCORE).then_some(Found {
            class: (place / cells) as u32,
            score,
            bbox,
        })
    };
    let peaks = Vec::<f64>::try_from(scores)?.into_iter().zip(Vec::<i64>::try_from(places)?);
    Ok(peaks.zip(edges.as_chunks().0).filter_map(found).collect())
}
