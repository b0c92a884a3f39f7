use isotrain::Result;
use isotrain::cross_shard::{CrossShard, MinibatchStdDev};
use isotrain::tch::Tensor;
use isotrain::tch::nn::{self, ModuleT};

use super::layers::{batch_norm, beside, channels_last, conv, default_init, linear};
use crate::ModelName;

const FINEST_CHANNELS: i64 = 32;
const MOST_CHANNELS: i64 = 256;
const SLOPE: f32 = 0.2;

/// The maps between an image and its code, each half as wide and as high as the one before.
struct Pyramid {
    /// From the finest to the coarsest.
    channels: Vec<i64>,
    /// The channels, height and width of the coarsest.
    top: [i64; 3],
}

impl Pyramid {
    /// Halves twice, and then for as long as whole sides of at least 4 are left.
    fn of([_, height, width]: [i64; 3]) -> Result<Self> {
        ModelName::Gan.check_sides(width, height)?;
        let halves = |times: &i64| {
            [height, width].iter().all(|side| side % (1 << times) == 0 && side >> times >= 4)
        };
        let levels = (3..).take_while(halves).last().unwrap_or(2);
        let width_at = |level: i64| (FINEST_CHANNELS << level).min(MOST_CHANNELS);
        let top = [width_at(levels - 1), height >> levels, width >> levels];
        Ok(Self { channels: (0..levels).map(width_at).collect(), top })
    }
}

/// Turns normal noise of `[images, latent_size]` into pixels from -1 to 1, as DCGAN's does.
#[derive(Debug)]
pub struct Generator {
    project: nn::Linear,
    top: [i64; 3],
    blocks: Vec<(Box<dyn ModuleT>, nn::ConvTranspose2D)>,
}

impl Generator {
    /// For images of `[channels, height, width]`. With `across`, batch norm is synchronised.
    pub fn new(
        path: &nn::Path,
        latent_size: i64,
        image: [i64; 3],
        across: Option<&CrossShard>,
    ) -> Result<Self> {
        let Pyramid { channels, top } = Pyramid::of(image)?;
        let project = linear(path / "project", latent_size, top.iter().product());
        let widths = Vec::from_iter(channels.into_iter().rev().chain([image[0]]));
        let block = |(index, &[inputs, outputs]): (usize, &[i64; 2])| {
            let (path, init) = (path / "blocks" / index, default_init(inputs * 4 * 4));
            let config = nn::ConvTransposeConfig {
                stride: 2,
                padding: 1,
                ws_init: init,
                ..Default::default()
            };
            (
                batch_norm(&path / "bn", inputs, across),
                nn::conv_transpose2d(&path / "conv", inputs, outputs, 4, config),
            )
        };
        Ok(Self { project, top, blocks: widths.array_windows().enumerate().map(block).collect() })
    }
}

impl ModuleT for Generator {
    fn forward_t(&self, latents: &Tensor, train: bool) -> Tensor {
        let top = channels_last(&latents.apply(&self.project).unflatten(1, self.top));
        let up = |map: Tensor, (norm, conv): &(Box<dyn ModuleT>, _)| {
            norm.forward_t(&map, train).relu_().apply(conv)
        };
        self.blocks.iter().fold(top, up).tanh()
    }
}

/// Gives each image a logit of its being real, after a look at how varied the batch is.
#[derive(Debug)]
pub struct Discriminator {
    blocks: Vec<nn::Conv2D>,
    stddev: MinibatchStdDev,
    last: nn::Conv2D,
    score: nn::Linear,
}

impl Discriminator {
    /// For images of `[channels, height, width]`. `stddev` must add one channel.
    pub fn new(path: &nn::Path, image: [i64; 3], stddev: MinibatchStdDev) -> Result<Self> {
        let Pyramid { channels, top } = Pyramid::of(image)?;
        let widths = Vec::from_iter([image[0]].into_iter().chain(channels));
        let block =
            |(index, sizes): (usize, &[i64; 2])| conv(path / "blocks" / index, *sizes, 4, 2, 1);
        Ok(Self {
            blocks: widths.array_windows().enumerate().map(block).collect(),
            stddev,
            last: conv(path / "last", [top[0] + 1, top[0]], 3, 1, 1),
            score: linear(path / "score", top.iter().product(), 1),
        })
    }

    /// The logits, of `[images]`. It fails if the batch cannot be cut into the deviation's groups.
    pub fn judge(&self, images: &Tensor) -> Result<Tensor> {
        // tch's leaky ReLU has a fixed slope.
        let slope = beside(images, &Tensor::f_from_slice(&[SLOPE])?);
        let leaky = |map: Tensor| map.prelu(&slope);
        let features =
            self.blocks.iter().fold(channels_last(images), |map, conv| leaky(map.apply(conv)));
        let features = leaky(self.stddev.try_forward(&features)?.apply(&self.last));
        Ok(features.flatten(1, -1).apply(&self.score).squeeze_dim(1))
    }
}
