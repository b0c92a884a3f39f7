//! Models made of a tch module and a loss.

use std::fmt;

use tch::nn::ModuleT;
use tch::{Kind, Reduction, Tensor};

use crate::{Error, Model, Result, StepInfo, StepOutput};

/// Trains a module from inputs to logits with cross-entropy, and logs `accuracy`.
///
/// A batch is the inputs and one `i64` class number for each.
#[derive(Debug)]
pub struct Classifier<M>(pub M);

impl<M: ModuleT> Classifier<M> {
    fn step(
        &self,
        (inputs, labels): &(Tensor, Tensor),
        train: bool,
        _: &StepInfo,
    ) -> Result<StepOutput> {
        let logits = self.0.forward_t(inputs, train);
        if logits.dim() != 2 || labels.size() != logits.size()[..1] {
            let (logits, labels) = (logits.size(), labels.size());
            return Err(Error::invalid(format!(
                "a classifier needs logits of [samples, classes] and labels of [samples], not {logits:?} and {labels:?}"
            )));
        }
        let samples = labels.numel() as f64;
        // No label is ignored, so that every sample counts in the denominator.
        let loss =
            logits.f_cross_entropy_loss::<Tensor>(labels, None, Reduction::Sum, i64::MIN, 0.0)?;
        let correct = logits.f_argmax(1, false)?.f_eq_tensor(labels)?.f_sum(Kind::Int64)?;
        Ok(StepOutput::sum(loss, samples).log_ratio("accuracy", correct, samples))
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
    ($($model:ident.$module:tt),*) => {$(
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
                self.$module.forward_t(inputs, train)
            }
        }
    )*};
}

module_models!(Classifier.0, Supervised.module);
