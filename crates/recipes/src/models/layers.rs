//! Layers that start, and are saved, as PyTorch's are. tch's defaults differ.

use isotrain::cross_shard::{CrossShard, SyncBatchNorm};
use isotrain::tch::nn::{self, Init, ModuleT};
use isotrain::tch::{Kind, Tensor};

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
