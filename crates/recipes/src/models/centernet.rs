use isotrain::cross_shard::CrossShard;
use isotrain::tch::nn::{self, Init, ModuleT};
use isotrain::tch::{Kind, Tensor};

use super::layers::{ConvNorm, arange_beside, channels_last, conv};

const STEM: i64 = 16;
/// The channels at strides of 4, 8, 16 and 32 pixels.
const STAGES: [i64; 4] = [32, 64, 96, 128];
const NECK: i64 = 48;
/// The logit of 1%, so that the background does not swamp the first steps.
const PRIOR: f64 = -4.6;
/// In pixels: the unit of a centre's offset, and the side of a box whose outputs are zero.
const OFFSET_UNIT: f64 = 8.0;
const SIDE_UNIT: f64 = 32.0;

/// A small anchor-free detector, which finds each object by its centre.
///
/// It takes any size. A pyramid of features is summed into one map, and each of its cells gives a
/// logit for each class, then the left, top, right and bottom edge of a box in the input's pixels.
#[derive(Debug)]
pub struct CenterNet {
    stem: ConvNorm,
    stages: Vec<Stage>,
    neck: [ConvNorm; 2],
    /// A row for each class, under the name that class maps look for.
    fc: nn::Conv2D,
    boxes: nn::Conv2D,
}

#[derive(Debug)]
struct Stage {
    down: ConvNorm,
    residual: ConvNorm,
    lateral: nn::Conv2D,
}

impl CenterNet {
    /// The side of a cell, in pixels.
    pub const STRIDE: i64 = 4;

    /// With `across`, batch norm is synchronised.
    pub fn new(path: &nn::Path, channels: i64, classes: i64, across: Option<&CrossShard>) -> Self {
        let layer = |path, sizes, stride| ConvNorm::three_by_three(path, sizes, stride, across);
        let stem = layer(path / "stem", [channels, STEM], 2);
        let stage = |(index, (inputs, outputs))| {
            let path = path / "stages" / index;
            Stage {
                down: ConvNorm::three_by_three(&path / "down", [inputs, outputs], 2, across),
                residual: ConvNorm::three_by_three(&path / "residual", [outputs; 2], 1, across),
                lateral: conv(&path / "lateral", [outputs, NECK], 1, 1, 0),
            }
        };
        let stages = [STEM].into_iter().chain(STAGES).zip(STAGES).enumerate().map(stage).collect();
        let neck = [0, 1].map(|index| layer(path / "neck" / index, [NECK; 2], 1));
        let head = |name: &str, outputs, bias| {
            let (ws_init, bs_init) = (Init::Randn { mean: 0.0, stdev: 0.01 }, Init::Const(bias));
            let config = nn::ConvConfig { ws_init, bs_init, ..Default::default() };
            nn::conv2d(path / name, NECK, outputs, 1, config)
        };
        Self { stem, stages, neck, fc: head("fc", classes, PRIOR), boxes: head("boxes", 4, 0.0) }
    }

    /// The x and the y of each cell's middle in a map like this one, as `[2, rows, columns]`.
    pub(crate) fn cell_middles(map: &Tensor) -> Tensor {
        let size = map.size();
        let along = |cells| (arange_beside(map, cells, Kind::Float) + 0.5) * Self::STRIDE;
        let (ys, xs) = (along(size[size.len() - 2]), along(size[size.len() - 1]));
        Tensor::stack(&Tensor::meshgrid_indexing(&[xs, ys], "xy"), 0)
    }
}

impl ModuleT for CenterNet {
    /// Gives `[images, classes + 4, rows, columns]`, in full precision.
    fn forward_t(&self, images: &Tensor, train: bool) -> Tensor {
        let mut features = self.stem.forward_t(&channels_last(images), train).relu_();
        let mut pyramid = Vec::new();
        for Stage { down, residual, lateral } in &self.stages {
            features = down.forward_t(&features, train).relu_();
            features = (residual.forward_t(&features, train) + features).relu_();
            pyramid.push(features.apply(lateral));
        }
        let add = |coarse: Tensor, fine: Tensor| {
            coarse.upsample_nearest2d(&fine.size()[2..], 2.0, 2.0) + fine
        };
        let merged = pyramid.into_iter().rev().reduce(add).unwrap_or(features);
        let map = self.neck.iter().fold(merged, |map, layer| layer.forward_t(&map, train).relu_());

        let [logits, boxes] =
            [&self.fc, &self.boxes].map(|head| map.apply(head).to_kind(Kind::Float));
        let centres = Self::cell_middles(&map) + boxes.narrow(1, 0, 2) * OFFSET_UNIT;
        let halves = boxes.narrow(1, 2, 2).clamp_max(8.0).exp() * (SIDE_UNIT / 2.0);
        Tensor::cat(&[logits, &centres - &halves, centres + halves], 1)
    }
}
