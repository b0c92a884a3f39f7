use isotrain::Result;
use isotrain::tch::Tensor;
use isotrain::tch::nn::{self, Module};

use super::layers::{conv, linear, pool};
use crate::ModelName;

/// LeNet-5 with ReLU and max pooling: `conv1`, `conv2`, `fc1`, `fc2` and `fc3`.
#[derive(Debug)]
pub struct LeNet {
    conv1: nn::Conv2D,
    conv2: nn::Conv2D,
    fc1: nn::Linear,
    fc2: nn::Linear,
    fc3: nn::Linear,
}

impl LeNet {
    /// Makes a classifier for images of `[channels, height, width]`, at least 12 pixels a side.
    pub fn new(path: &nn::Path, [channels, height, width]: [i64; 3], classes: i64) -> Result<Self> {
        ModelName::LeNet.check_sides(width, height)?;
        let pooled = |side: i64| (side / 2 - 4) / 2;
        Ok(Self {
            conv1: conv(path / "conv1", [channels, 6], 5, 1, 2),
            conv2: conv(path / "conv2", [6, 16], 5, 1, 0),
            fc1: linear(path / "fc1", 16 * pooled(height) * pooled(width), 120),
            fc2: linear(path / "fc2", 120, 84),
            fc3: linear(path / "fc3", 84, classes),
        })
    }
}

impl Module for LeNet {
    fn forward(&self, images: &Tensor) -> Tensor {
        // Pooling before ReLU gives the same values and gradients, for a quarter of ReLU's work.
        let features = pool(&images.apply(&self.conv1)).relu_();
        let features = pool(&features.apply(&self.conv2)).relu_();
        features.flatten(1, -1).apply(&self.fc1).relu_().apply(&self.fc2).relu_().apply(&self.fc3)
    }
}
