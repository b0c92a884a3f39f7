use tch::nn::{self, ModuleT};
use tch::{Kind, Tensor};

use super::CrossShard;
use crate::{Device, Error, Result};

/// Batch norm with the statistics of all shards' samples together, and PyTorch's variables.
///
/// Shards may have any number of samples, or none. In evaluation it is plain batch norm.
#[derive(Debug)]
pub struct SyncBatchNorm {
    plain: nn::BatchNorm,
    num_batches_tracked: Tensor,
    config: nn::BatchNormConfig,
    across: CrossShard,
    name: String,
}

impl SyncBatchNorm {
    /// For inputs of `[samples, channels, …]`. tch's default `config` starts the weight at random.
    pub fn new(
        path: nn::Path,
        channels: i64,
        config: nn::BatchNormConfig,
        across: &CrossShard,
    ) -> Self {
        let zero = Tensor::zeros([], (Kind::Int64, path.device()));
        Self {
            plain: nn::batch_norm1d(&path, channels, config),
            num_batches_tracked: path.add("num_batches_tracked", zero, false),
            config,
            across: across.clone(),
            name: path.components().collect::<Vec<_>>().join("."),
        }
    }

    /// [`forward_t`](ModuleT::forward_t), which panics where this fails.
    pub fn try_forward(&self, input: &Tensor, train: bool) -> Result<Tensor> {
        let nn::BatchNorm { running_mean, running_var, ws, bs, .. } = &self.plain;
        let nn::BatchNormConfig { momentum, eps, cudnn_enabled, .. } = self.config;
        check_channels(&self.name, input, running_mean.numel() as i64)?;
        if !train {
            let (mean, variance) = (Some(running_mean), Some(running_var));
            return Ok(input.f_batch_norm(
                ws.as_ref(),
                bs.as_ref(),
                mean,
                variance,
                false,
                momentum,
                eps,
                cudnn_enabled,
            )?);
        }
        let running = Some([running_mean, running_var]);
        let norm = Norm { running, affine: ws.as_ref().zip(bs.as_ref()), momentum, eps };
        let output = self.across.batch_norm(&self.name, input, norm)?;
        let _ = self.num_batches_tracked.f_detach()?.f_add_scalar_(1)?;
        Ok(output)
    }
}

/// The variables and settings of a batch norm, for [`CrossShard::batch_norm`].
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Norm<'a> {
    /// The mean and the variance that are updated.
    pub running: Option<[&'a Tensor; 2]>,
    /// The weight and the bias.
    pub affine: Option<(&'a Tensor, &'a Tensor)>,
    /// The share of this batch in the running values.
    pub momentum: f64,
    /// What is added to the variance.
    pub eps: f64,
}

impl Norm<'_> {
    /// Without variables.
    pub fn new(momentum: f64, eps: f64) -> Self {
        Self { running: None, affine: None, momentum, eps }
    }
}

fn check_channels(name: &str, input: &Tensor, channels: i64) -> Result<()> {
    match input.size() {
        shape if shape.get(1) == Some(&channels) && channels > 0 => Ok(()),
        shape => {
            Err(Error::invalid(format!("`{name}` needs {channels} channels, and got {shape:?}")))
        }
    }
}

impl CrossShard {
    /// What [`SyncBatchNorm`] does in training, with variables that are kept elsewhere.
    pub fn batch_norm(&self, name: &str, input: &Tensor, norm: Norm) -> Result<Tensor> {
        let (Norm { running, affine, momentum, eps }, shape) = (norm, input.size());
        let variable = running.map(|[mean, _]| mean).or(affine.map(|(weight, _)| weight));
        let channels =
            variable.map(|variable| variable.numel() as i64).or(shape.get(1).copied()).unwrap_or(1);
        check_channels(name, input, channels)?;
        let kind = if input.f_kind()? == Kind::Double { Kind::Double } else { Kind::Float };
        let values =
            input.f_to_kind(kind)?.f_reshape([shape[0], channels, shape[2..].iter().product()])?;
        let by_channel = |values: &Tensor| values.f_sum_dim_intlist(&[0, 2][..], false, kind);
        let spread = |by_channel: &Tensor| by_channel.f_view([1, channels, 1]);

        // The count travels with the sums, in a type that holds it exactly.
        let own_count = Device::of(input)
            .place(&Tensor::f_from_slice(&[(input.numel() as i64 / channels) as f64])?)?;
        let sums = Tensor::f_cat(&[by_channel(&values)?.f_to_kind(Kind::Double)?, own_count], 0)?;
        let sums = self.sum(name, &sums)?;
        let rows = sums.f_double_value(&[channels])?;
        if rows == 1.0 {
            return Err(Error::Setting(format!(
                "`{name}` needs more than one value a channel, and the batch has one sample\n\
                 hint: raise the batch size, or drop an epoch's short last batch"
            )));
        }
        // If no shard has a row, the output is empty, and the running values stay as they are.
        let (count, running) = (rows.max(1.0), running.filter(|_| rows > 0.0));
        let mean = sums.f_narrow(0, 0, channels)?.f_div_scalar(count)?.f_to_kind(kind)?;
        // A second exchange, since the mean of squares less the squared mean would cancel.
        let centred = values.f_sub(&spread(&mean)?)?;
        let squares = self.sum(name, &by_channel(&centred.f_square()?)?)?;
        let scale = squares.f_div_scalar(count)?.f_add_scalar(eps)?.f_rsqrt()?;

        for (running, now) in
            running.into_iter().flatten().zip([mean, squares.f_div_scalar(count - 1.0)?])
        {
            let _ = running
                .f_detach()?
                .f_lerp_(&now.f_detach()?.f_to_kind(running.f_kind()?)?, momentum)?;
        }
        let output = match affine {
            Some((weight, bias)) => {
                spread(bias)?.f_addcmul(&centred, &spread(&scale.f_mul(weight)?)?)?
            }
            _ => centred.f_mul(&spread(&scale)?)?,
        };
        Ok(output.f_reshape(shape)?.f_to_kind(input.f_kind()?)?)
    }
}

impl ModuleT for SyncBatchNorm {
    fn forward_t(&self, input: &Tensor, train: bool) -> Tensor {
        self.try_forward(input, train).unwrap_or_else(|error| panic!("{error}"))
    }
}
