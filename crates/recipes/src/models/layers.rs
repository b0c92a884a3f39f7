//! Layers that start, and are saved, as PyTorch's are. tch's defaults differ.

use isotrain::cross_shard::{CrossShard, SyncBatchNorm};
use isotrain::tch::nn::{self, Init, ModuleT};
use isotrain::tch::{self, Kind, Tensor};
use isotrain::{Device, kernels};

/// PyTorch's default for the weights and biases of linear and convolutional layers.
pub(super) fn default_init(fan_in: i64) -> Init {
    let bound = 1.0 / (fan_in as f64).sqrt();
    Init::Uniform { lo: -bound, up: bound }
}

pub(super) fn linear(path: nn::Path, inputs: i64, outputs: i64) -> nn::Linear {
    let init = default_init(inputs);
    nn::linear(
        path,
        inputs,
        outputs,
        nn::LinearConfig { ws_init: init, bs_init: Some(init), bias: true },
    )
}

pub(super) fn conv(
    path: nn::Path,
    [inputs, outputs]: [i64; 2],
    kernel: i64,
    stride: i64,
    padding: i64,
) -> nn::Conv2D {
    let init = default_init(inputs * kernel * kernel);
    let config =
        nn::ConvConfig { stride, padding, ws_init: init, bs_init: init, ..Default::default() };
    nn::conv2d(path, inputs, outputs, kernel, config)
}

/// The numbers below `count`, where `other` is. tch cannot name a plug-in's device.
pub(super) fn arange_beside(other: &Tensor, count: i64, kind: Kind) -> Tensor {
    beside(other, &Tensor::arange(count, (kind, tch::Device::Cpu)))
}

/// A copy of `tensor` where `other` is.
pub(super) fn beside(other: &Tensor, tensor: &Tensor) -> Tensor {
    or_panic(Device::of(other).place(tensor))
}

/// The same values with each pixel's channels together, which later layers keep and are faster on.
pub(super) fn channels_last(images: &Tensor) -> Tensor {
    or_panic(kernels::channels_last(images))
}

/// The maximum of each 2 × 2 pixels.
pub(super) fn pool(features: &Tensor) -> Tensor {
    or_panic(kernels::max_pool_2x2(features))
}

/// A module cannot return an error, so tch's methods panic, and the engine catches that.
fn or_panic(result: Result<Tensor, impl std::fmt::Display>) -> Tensor {
    result.unwrap_or_else(|error| panic!("{error}"))
}

#[derive(Debug)]
struct BatchNorm {
    inner: nn::BatchNorm,
    num_batches_tracked: Tensor,
}

/// Over a shard's samples, or `across` all shards.
pub(super) fn batch_norm(
    path: nn::Path,
    channels: i64,
    across: Option<&CrossShard>,
) -> Box<dyn ModuleT> {
    let config = nn::BatchNormConfig { ws_init: Init::Const(1.0), ..Default::default() };
    if let Some(across) = across {
        return Box::new(SyncBatchNorm::new(path, channels, config, across));
    }
    let zero = Tensor::zeros([], (Kind::Int64, path.device()));
    Box::new(BatchNorm {
        inner: nn::batch_norm2d(&path, channels, config),
        num_batches_tracked: path.add("num_batches_tracked", zero, false),
    })
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, features: &Tensor, train: bool) -> Tensor {
        if train {
            let _ = self.num_batches_tracked.shallow_clone().g_add_scalar_(1);
        }
        self.inner.forward_t(features, train)
    }
}

/// A convolution that keeps the size, but for its stride, and batch norm.
#[derive(Debug)]
pub(super) struct ConvNorm {
    conv: nn::Conv2D,
    stride: i64,
    padding: i64,
    norm: Box<dyn ModuleT>,
}

#[derive(Clone, Copy)]
pub(super) struct Conv<'a> {
    pub outputs: i64,
    pub kernel: i64,
    pub stride: i64,
    /// For the batch norm that follows.
    pub across: Option<&'a CrossShard>,
}

impl ConvNorm {
    /// Of 3 × 3, under `path` as `conv` and `bn`.
    pub fn three_by_three(
        path: nn::Path,
        [inputs, outputs]: [i64; 2],
        stride: i64,
        across: Option<&CrossShard>,
    ) -> Self {
        Self::new(&path / "conv", &path / "bn", inputs, Conv { outputs, kernel: 3, stride, across })
    }

    pub fn new(
        conv_path: nn::Path,
        norm_path: nn::Path,
        inputs: i64,
        Conv { outputs, kernel, stride, across }: Conv,
    ) -> Self {
        // He's initialisation, by fan-out.
        let ws_init =
            Init::Randn { mean: 0.0, stdev: (2.0 / (outputs * kernel * kernel) as f64).sqrt() };
        let config = nn::ConvConfig {
            stride,
            padding: kernel / 2,
            bias: false,
            ws_init,
            ..Default::default()
        };
        Self {
            conv: nn::conv2d(conv_path, inputs, outputs, kernel, config),
            stride,
            padding: config.padding,
            norm: batch_norm(norm_path, outputs, across),
        }
    }
}

impl ModuleT for ConvNorm {
    fn forward_t(&self, features: &Tensor, train: bool) -> Tensor {
        let convolved =
            or_panic(kernels::convolve(features, &self.conv.ws, self.stride, self.padding));
        self.norm.forward_t(&convolved, train)
    }
}
