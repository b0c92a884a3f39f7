use isotrain::cross_shard::CrossShard;
use isotrain::tch::Tensor;
use isotrain::tch::nn::{self, ModuleT};

use super::layers::{Conv, ConvNorm, linear};

/// The ResNets that are built in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    Layers18,
    Layers34,
    Layers50,
}

/// A residual network with the variables of torchvision's.
#[derive(Debug)]
pub struct ResNet {
    stem: ConvNorm,
    blocks: Vec<Block>,
    fc: nn::Linear,
}

#[derive(Debug)]
struct Block {
    branch: Vec<ConvNorm>,
    downsample: Option<ConvNorm>,
}

impl ResNet {
    /// Makes a classifier for images of any size with `channels` channels.
    ///
    /// With `across`, batch norm is synchronised.
    pub fn new(
        path: &nn::Path,
        depth: Depth,
        channels: i64,
        classes: i64,
        across: Option<&CrossShard>,
    ) -> Self {
        let conv = |outputs, kernel, stride| Conv { outputs, kernel, stride, across };
        let stem = ConvNorm::new(path / "conv1", path / "bn1", channels, conv(64, 7, 2));
        let repeats = if depth == Depth::Layers18 { [2, 2, 2, 2] } else { [3, 4, 6, 3] };
        let (mut blocks, mut inputs) = (Vec::new(), 64);
        for (stage, repeats) in repeats.into_iter().enumerate() {
            let (stage_path, width) = (path / format!("layer{}", stage + 1), 64 << stage);
            for index in 0..repeats {
                let stride = if stage > 0 && index == 0 { 2 } else { 1 };
                let branch = match depth {
                    Depth::Layers50 => {
                        vec![conv(width, 1, 1), conv(width, 3, stride), conv(4 * width, 1, 1)]
                    }
                    _ => vec![conv(width, 3, stride), conv(width, 3, 1)],
                };
                blocks.push(Block::new(&(&stage_path / index), &mut inputs, &branch, stride));
            }
        }
        Self { stem, blocks, fc: linear(path / "fc", inputs, classes) }
    }
}

impl ModuleT for ResNet {
    fn forward_t(&self, images: &Tensor, train: bool) -> Tensor {
        let stem = self.stem.forward_t(images, train).relu_().max_pool2d(3, 2, 1, 1, false);
        let features =
            self.blocks.iter().fold(stem, |features, block| block.forward_t(&features, train));
        features.adaptive_avg_pool2d([1, 1]).flatten(1, -1).apply(&self.fc)
    }
}

impl Block {
    /// Takes `channels` channels, and leaves there the number that it gives.
    fn new(path: &nn::Path, channels: &mut i64, convs: &[Conv], stride: i64) -> Self {
        let inputs = *channels;
        let layer = |(conv, number): (&Conv, u8)| {
            let inputs = std::mem::replace(channels, conv.outputs);
            ConvNorm::new(
                path / format!("conv{number}"),
                path / format!("bn{number}"),
                inputs,
                *conv,
            )
        };
        let branch = convs.iter().zip(1..).map(layer).collect();
        let downsample = (stride != 1 || inputs != *channels).then(|| {
            let path = path / "downsample";
            ConvNorm::new(
                &path / 0,
                &path / 1,
                inputs,
                Conv { outputs: *channels, kernel: 1, stride, ..convs[0] },
            )
        });
        Self { branch, downsample }
    }
}

impl ModuleT for Block {
    fn forward_t(&self, input: &Tensor, train: bool) -> Tensor {
        let mut output = self.branch[0].forward_t(input, train);
        for layer in &self.branch[1..] {
            output = layer.forward_t(&output.relu_(), train);
        }
        output += input.apply_opt_t(&self.downsample, train);
        output.relu_()
    }
}
