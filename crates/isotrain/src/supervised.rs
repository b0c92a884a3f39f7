//! Models made of a tch module and a loss.

use std::fmt;

use tch::nn::ModuleT;
use tch::{Kind, Reduction, Tensor};

use crate::{Device, Error, Model, Result, StepInfo, StepOutput};

/// Trains a module from inputs to logits with cross-entropy, and logs `accuracy`.
///
/// A batch is the inputs, and for each an `i64` class number or a row of the classes' shares, as
/// after mixup. Validation outputs `logits` and `labels`.
#[derive(Debug)]
pub struct Classifier<M> {
    module: M,
    label_smoothing: f64,
    class_weights: Option<Tensor>,
    outputs_logits: bool,
}

impl<M: ModuleT> Classifier<M> {
    /// With plain cross-entropy.
    pub fn new(module: M) -> Self {
        Self { module, label_smoothing: 0.0, class_weights: None, outputs_logits: true }
    }

    /// Spreads this share of each label over all classes.
    pub fn with_label_smoothing(self, label_smoothing: f64) -> Self {
        Self { label_smoothing, ..self }
    }

    /// Weights each sample's loss by its class. As in PyTorch, the mean is over the weights.
    pub fn with_class_weights(self, weights: &[f64]) -> Self {
        Self { class_weights: Some(Tensor::from_slice(weights)), ..self }
    }

    /// Has validation output a few numbers for each sample in place of its `logits`, which rank 0
    /// would keep for every class.
    ///
    /// They are `guesses`, their probabilities as `scores`, and as `ranks` how many classes come before
    /// the label. The built-in [`metrics`](crate::metrics) take these too, but for `Confusion`.
    pub fn without_logits(self) -> Self {
        Self { outputs_logits: false, ..self }
    }

    /// The module that is trained.
    pub fn module(&self) -> &M {
        &self.module
    }

    fn step(
        &self,
        (inputs, labels): &(Tensor, Tensor),
        train: bool,
        _: &StepInfo,
    ) -> Result<StepOutput> {
        let logits = self.module.forward_t(inputs, train);
        let are_shares = labels.f_is_floating_point()? && labels.size() == logits.size();
        if logits.dim() != 2 || !(are_shares || labels.size() == logits.size()[..1]) {
            let (logits, labels) = (logits.size(), labels.size());
            return Err(Error::invalid(format!(
                "a classifier needs logits of [samples, classes] and labels of [samples], not {logits:?} and {labels:?}"
            )));
        }
        let samples = logits.size()[0] as f64;
        let logits = if logits.f_kind()? == Kind::Double {
            logits
        } else {
            logits.f_to_kind(Kind::Float)?
        };
        let weights = self
            .class_weights
            .as_ref()
            .map(|weights| Device::of(&logits).place(&weights.f_to_kind(logits.f_kind()?)?))
            .transpose()?;
        // No label is ignored, so that every sample counts in the denominator.
        let loss = logits.f_cross_entropy_loss(
            labels,
            weights.as_ref(),
            Reduction::Sum,
            i64::MIN,
            self.label_smoothing,
        )?;
        let labels = &if are_shares { labels.f_argmax(1, false)? } else { labels.shallow_clone() };
        // With shares, PyTorch's mean is over the samples and not over their weights.
        let denominator = match weights.filter(|_| !are_shares) {
            Some(weights) => {
                // On the host, since MPS has no f64.
                crate::nested::to_cpu(&weights.f_index_select(0, labels)?)?
                    .f_sum(Kind::Double)?
                    .f_double_value(&[])?
            }
            None => samples,
        };
        let correct = logits.f_argmax(1, false)?.f_eq_tensor(labels)?.f_sum(Kind::Int64)?;
        let output = StepOutput::sum(loss, denominator).log_ratio("accuracy", correct, samples);
        if train {
            return Ok(output);
        }
        let output = output.output("labels", labels.shallow_clone());
        if self.outputs_logits {
            return Ok(output.output("logits", logits));
        }
        let (logits, labels) = (crate::nested::to_cpu(&logits)?, crate::nested::to_cpu(labels)?);
        Ok(output
            .output("guesses", logits.f_argmax(1, false)?)
            .output("scores", logits.f_softmax(1, Kind::Double)?.f_amax(1, false)?)
            .output("ranks", crate::metrics::ranks(&logits, &labels)?))
    }
}

/// Trains a module with any loss. A batch is the inputs and their targets.
pub struct Supervised<M> {
    module: M,
    loss: Box<Loss>,
}

type Loss = dyn Fn(&Tensor, &Tensor) -> Tensor + Send;

impl<M: ModuleT> Supervised<M> {
    /// `loss` takes the module's output and the targets, and returns the mean over the samples.
    pub fn new(module: M, loss: impl Fn(&Tensor, &Tensor) -> Tensor + Send + 'static) -> Self {
        Self { module, loss: Box::new(loss) }
    }

    fn step(
        &self,
        (inputs, targets): &(Tensor, Tensor),
        train: bool,
        info: &StepInfo,
    ) -> Result<StepOutput> {
        let loss = (self.loss)(&self.module.forward_t(inputs, train), targets);
        Ok(StepOutput::mean(loss, info.samples as f64))
    }
}

impl<M: fmt::Debug> fmt::Debug for Supervised<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Supervised").field(&self.module).finish()
    }
}

macro_rules! module_models {
    ($($model:ident),*) => {$(
        impl<M: ModuleT> Model for $model<M> {
            type Batch = (Tensor, Tensor);

            fn train_step(&self, batch: &Self::Batch, info: &StepInfo) -> Result<StepOutput> {
                self.step(batch, true, info)
            }

            fn val_step(&self, batch: &Self::Batch, info: &StepInfo) -> Result<StepOutput> {
                self.step(batch, false, info)
            }
        }

        impl<M: ModuleT> ModuleT for $model<M> {
            fn forward_t(&self, inputs: &Tensor, train: bool) -> Tensor {
                self.module.forward_t(inputs, train)
            }
        }
    )*};
}

module_models!(Classifier, Supervised);
