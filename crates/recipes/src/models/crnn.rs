use isotrain::cross_shard::CrossShard;
use isotrain::tch::nn::{self, ModuleT};
use isotrain::tch::{Kind, Tensor};
use isotrain_recipe_core::alphabet;

use super::layers::{ConvNorm, arange_beside, beside, channels_last, default_init, linear};

/// Each block's channels and stride, and the height and width of its pooling.
const BLOCKS: [(i64, i64, [i64; 2]); 4] =
    [(32, 2, [1, 1]), (64, 1, [2, 2]), (96, 1, [2, 1]), (128, 1, [2, 1])];
/// What is left of a line's height when the LSTM gets it.
const ROWS: i64 = 2;
const HIDDEN: i64 = 128;

/// Reads a line of text: convolutions in `blocks`, a bidirectional `lstm`, and `fc`.
///
/// It takes any height and width. In evaluation, a line's padding has no effect on its frames.
#[derive(Debug)]
pub struct Crnn {
    blocks: Vec<ConvNorm>,
    /// The variables of each direction, as `torch.nn.LSTM` has them.
    lstm: [[Tensor; 4]; 2],
    fc: nn::Linear,
}

impl Crnn {
    /// The pixels of a line's width that give one frame.
    pub const FRAME_WIDTH: i64 = alphabet::FRAME_WIDTH;

    /// `classes` counts CTC's blank. With `across`, batch norm is synchronised.
    pub fn new(path: &nn::Path, channels: i64, classes: i64, across: Option<&CrossShard>) -> Self {
        let mut inputs = channels;
        let block = |(index, (outputs, stride, _))| {
            let sizes = [std::mem::replace(&mut inputs, outputs), outputs];
            ConvNorm::three_by_three(path / "blocks" / index, sizes, stride, across)
        };
        let blocks = BLOCKS.into_iter().enumerate().map(block).collect();
        let direction = |suffix: &str| {
            let shapes: [(_, &[i64]); 4] = [
                ("weight_ih", &[4 * HIDDEN, ROWS * inputs]),
                ("weight_hh", &[4 * HIDDEN, HIDDEN]),
                ("bias_ih", &[4 * HIDDEN]),
                ("bias_hh", &[4 * HIDDEN]),
            ];
            shapes.map(|(name, shape)| {
                (path / "lstm").var(&format!("{name}_l0{suffix}"), shape, default_init(HIDDEN))
            })
        };
        let lstm = ["", "_reverse"].map(direction);
        Self { blocks, lstm, fc: linear(path / "fc", 2 * HIDDEN, classes) }
    }

    /// How many frames a line of this width has.
    pub fn frames(width: i64) -> i64 {
        alphabet::frames(width)
    }

    /// Logits of `[frames, lines, classes]` for lines that fill `widths` of their images.
    ///
    /// Those beyond a line's own [`frames`](Self::frames) mean nothing.
    pub fn read(&self, images: &Tensor, widths: &[i64], train: bool) -> Tensor {
        let lengths = Vec::from_iter(widths.iter().copied().map(Self::frames));
        let frames = lengths.iter().copied().max().unwrap_or(1);
        let [widths, lengths] =
            [widths, &lengths].map(|each| beside(images, &Tensor::from_slice(each)));

        // Negative padding cuts off what no line fills.
        let images = images.constant_pad_nd([0, frames * Self::FRAME_WIDTH - images.size()[3]]);
        let mut features = channels_last(&zero_beyond(&images, &widths));
        for (block, (_, _, pooling)) in self.blocks.iter().zip(BLOCKS) {
            features = block.forward_t(&features, train);
            if pooling != [1, 1] {
                features = features.max_pool2d(pooling, pooling, 0, 1, true);
            }
            features = zero_beyond(&features.relu(), &(&lengths * (features.size()[3] / frames)));
        }
        let sequence = pool_rows(&features).flatten(1, 2).permute([2, 0, 1]);

        let [forward, backward] = &self.lstm;
        let backward = reverse(&lstm(&reverse(&sequence, &lengths), backward), &lengths);
        Tensor::cat(&[lstm(&sequence, forward), backward], 2).apply(&self.fc)
    }
}

/// Adaptive average pooling of the height, whose own backward pass is not deterministic on CUDA.
fn pool_rows(features: &Tensor) -> Tensor {
    let height = features.size()[2];
    let row = |row: i64| {
        let (start, end) = (row * height / ROWS, ((row + 1) * height + ROWS - 1) / ROWS);
        features.slice(2, start, end, 1).mean_dim(2, true, None)
    };
    Tensor::cat(&Vec::from_iter((0..ROWS).map(row)), 2)
}

fn zero_beyond(features: &Tensor, widths: &Tensor) -> Tensor {
    let columns = arange_beside(features, features.size()[3], Kind::Int64);
    features * columns.lt_tensor(&widths.view([widths.size()[0], 1, 1, 1])).to_kind(features.kind())
}

/// Turns each line around within its own length, so that its padding stays last.
fn reverse(sequence: &Tensor, lengths: &Tensor) -> Tensor {
    let frames = arange_beside(sequence, sequence.size()[0], Kind::Int64).unsqueeze(1);
    let sources = (lengths - 1_i64 - &frames).where_self(&frames.lt_tensor(lengths), &frames);
    sequence.gather(0, &sources.unsqueeze(2).expand_as(sequence), false)
}

fn lstm(sequence: &Tensor, weights: &[Tensor; 4]) -> Tensor {
    let start = sequence
        .narrow(0, 0, 1)
        .narrow(2, 0, 1)
        .expand([1, -1, HIDDEN], false)
        .zeros_like()
        .contiguous();
    // Without dropout, training mode only keeps what the backward pass needs.
    sequence.lstm(&[&start, &start], &weights.each_ref(), true, 1, 0.0, true, false, false).0
}

impl ModuleT for Crnn {
    /// [`read`](Self::read) for lines without padding.
    fn forward_t(&self, images: &Tensor, train: bool) -> Tensor {
        let size = images.size();
        self.read(images, &vec![size[3]; size[0] as usize], train)
    }
}
