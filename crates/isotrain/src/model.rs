use tch::Tensor;

use crate::{Error, NamedTensors, Nested, Result, Value};

/// What is computed on one shard's samples.
///
/// A step may depend only on its arguments, the variables in the `VarStore` and libtorch's
/// generator. Other state that it changed would differ with the number of ranks.
///
/// [`Classifier`](crate::Classifier) and [`Supervised`](crate::Supervised) make a model of any tch
/// `ModuleT`.
pub trait Model {
    /// One shard's samples.
    type Batch: Nested;

    /// Computes the loss. The engine runs the backward pass.
    fn train_step(&self, batch: &Self::Batch, info: &StepInfo) -> Result<StepOutput>;

    /// Computes what validation reports. It runs without gradients.
    fn val_step(&self, batch: &Self::Batch, info: &StepInfo) -> Result<StepOutput> {
        let _ = (batch, info);
        Err(Error::invalid("validation was asked for, but the model has no val_step"))
    }

    /// Runs the backward pass from a training step's mean loss, which for fp16 has been scaled.
    fn backward(&self, loss: &Tensor) -> Result<()> {
        Ok(loss.f_backward()?)
    }
}

/// A model whose steps are one function, which finds `"val"` as the phase in validation.
pub struct StepFn<B, F>(F, std::marker::PhantomData<fn(&B)>);

impl<B, F: Fn(&B, &StepInfo) -> Result<StepOutput>> StepFn<B, F> {
    /// Makes a model of `step`.
    pub fn new(step: F) -> Self {
        Self(step, std::marker::PhantomData)
    }
}

impl<B: Nested, F: Fn(&B, &StepInfo) -> Result<StepOutput>> Model for StepFn<B, F> {
    type Batch = B;

    fn train_step(&self, batch: &B, info: &StepInfo) -> Result<StepOutput> {
        self.0(batch, info)
    }

    fn val_step(&self, batch: &B, info: &StepInfo) -> Result<StepOutput> {
        self.0(batch, info)
    }
}

/// Where in the run a step is.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct StepInfo<'a> {
    /// The number of finished training steps.
    pub step: u64,
    /// The name of the [`Phase`](crate::Phase), or `"val"`.
    pub phase: &'a str,
    /// The shard whose samples these are.
    pub shard: usize,
    /// How many samples it has.
    pub samples: usize,
}

/// A shard's loss, what it is to be divided by, and values to log.
///
/// The gradient is that of all shards' losses added up, over all their denominators added up.
#[derive(Debug)]
pub struct StepOutput {
    pub(crate) loss: Option<Tensor>,
    /// What `loss` must be multiplied by to be a sum.
    pub(crate) loss_scale: f64,
    pub(crate) denominator: f64,
    pub(crate) logs: Vec<Logged>,
    pub(crate) outputs: NamedTensors,
}

#[derive(Debug)]
pub(crate) struct Logged {
    pub name: String,
    pub value: Value,
    /// What `value` must be multiplied by to be a sum.
    pub scale: f64,
    pub count: f64,
}

impl StepOutput {
    /// A loss that is the sum over `denominator` things, such as samples, boxes or tokens.
    pub fn sum(loss: Tensor, denominator: f64) -> Self {
        Self { loss: Some(loss), ..Self::without_loss(denominator) }
    }

    /// A loss that is the mean over `num_samples` things.
    pub fn mean(loss: Tensor, num_samples: f64) -> Self {
        Self { loss_scale: num_samples, ..Self::sum(loss, num_samples) }
    }

    /// For a validation step that only logs values.
    pub fn without_loss(denominator: f64) -> Self {
        Self {
            loss: None,
            loss_scale: 1.0,
            denominator,
            logs: Vec::new(),
            outputs: NamedTensors::new(),
        }
    }

    /// Logs a number or a one-element tensor that is a mean over this step's denominator.
    pub fn log(mut self, name: &str, mean: impl Into<Value>) -> Self {
        let count = self.denominator;
        self.logs.push(Logged { name: name.into(), value: mean.into(), scale: count, count });
        self
    }

    /// Hands a tensor of a validation step to the run's [`Metric`](crate::metrics::Metric)s.
    pub fn output(mut self, name: &str, tensor: Tensor) -> Self {
        self.outputs.insert(name.into(), tensor);
        self
    }

    /// Logs `total / count`, with each added up over the shards first. This keeps counts exact.
    pub fn log_ratio(mut self, name: &str, total: impl Into<Value>, count: f64) -> Self {
        self.logs.push(Logged { name: name.into(), value: total.into(), scale: 1.0, count });
        self
    }
}
