//! Metrics over all of a validation's outputs, so exact on any number of ranks.

use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use crate::{Error, Outputs, Result};

/// Computes named values from a validation's outputs, on rank 0. All ranks then get them.
pub trait Metric {
    /// The values join those that `val_step` logged.
    fn compute(&mut self, outputs: &Outputs) -> Result<Vec<(String, f64)>>;
}

impl<F: FnMut(&Outputs) -> Result<Vec<(String, f64)>>> Metric for F {
    fn compute(&mut self, outputs: &Outputs) -> Result<Vec<(String, f64)>> {
        self(outputs)
    }
}

/// `top<k>`: how often the label is among the k highest `logits`. Ties go to the lower class.
#[derive(Debug, Clone, Copy)]
pub struct TopK(pub usize);

impl Metric for TopK {
    fn compute(&mut self, outputs: &Outputs) -> Result<Vec<(String, f64)>> {
        let (logits, labels) =
            (outputs.concat("logits")?, outputs.concat("labels")?.f_unsqueeze(1)?);
        let own = logits.f_gather(1, &labels, false)?;
        let classes = Tensor::f_arange(logits.size2()?.1, (Kind::Int64, tch::Device::Cpu))?;
        let tied_and_lower =
            logits.f_eq_tensor(&own)?.f_logical_and(&classes.f_lt_tensor(&labels)?)?;
        let ahead = logits.f_gt_tensor(&own)?.f_logical_or(&tied_and_lower)?.f_sum_dim_intlist(
            1,
            true,
            Kind::Int64,
        )?;
        let hits = ahead.f_lt(self.0 as i64)?.f_logical_and(&own.f_isnan()?.f_logical_not()?)?;
        Ok(vec![(
            format!("top{}", self.0),
            hits.f_sum(Kind::Int64)?.f_double_value(&[])? / labels.numel() as f64,
        )])
    }
}

/// `precision` and `recall`, each the plain mean over the classes for which it is defined.
#[derive(Debug, Clone, Copy)]
pub struct PrecisionRecall;

impl Metric for PrecisionRecall {
    fn compute(&mut self, outputs: &Outputs) -> Result<Vec<(String, f64)>> {
        let confusion = Confusion::of(outputs)?;
        let mean = |of_class: fn(&Confusion, usize) -> Option<f64>| {
            let defined: Vec<_> =
                (0..confusion.0.len()).filter_map(|class| of_class(&confusion, class)).collect();
            defined.iter().sum::<f64>() / defined.len() as f64
        };
        Ok(vec![
            ("precision".into(), mean(Confusion::precision)),
            ("recall".into(), mean(Confusion::recall)),
        ])
    }
}

/// How many samples of each true class (row) were taken for each class (column).
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confusion(pub Vec<Vec<u32>>);

impl Confusion {
    /// Counts the `logits` and `labels` that a [`Classifier`](crate::Classifier) outputs.
    pub fn of(outputs: &Outputs) -> Result<Self> {
        let logits = outputs.concat("logits")?;
        let classes = logits.size2()?.1 as usize;
        let (labels, guesses) = (
            Vec::<i64>::try_from(outputs.concat("labels")?)?,
            Vec::<i64>::try_from(logits.f_argmax(1, false)?)?,
        );
        let mut counts = vec![vec![0; classes]; classes];
        for (label, guess) in labels.into_iter().zip(guesses) {
            let row = counts.get_mut(label as usize).ok_or_else(|| {
                Error::invalid(format!("label {label} is not one of {classes} classes"))
            })?;
            row[guess as usize] += 1;
        }
        Ok(Self(counts))
    }

    /// The share of a class's samples that were found, unless it has none.
    pub fn recall(&self, class: usize) -> Option<f64> {
        self.share_correct(class, self.0.get(class)?.iter().sum())
    }

    /// The share of the guesses of a class that were right, unless there were none.
    pub fn precision(&self, class: usize) -> Option<f64> {
        self.share_correct(class, self.0.iter().filter_map(|row| row.get(class)).sum())
    }

    fn share_correct(&self, class: usize, total: u32) -> Option<f64> {
        self.0
            .get(class)?
            .get(class)
            .filter(|_| total > 0)
            .map(|&correct| f64::from(correct) / f64::from(total))
    }
}

/// A validation value to watch, and which way is better.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Goal(pub(crate) isotrain_core::Goal);

impl Goal {
    /// Higher is better.
    pub fn maximize(metric: &str) -> Self {
        Self(isotrain_core::Goal::maximize(metric))
    }

    /// Lower is better.
    pub fn minimize(metric: &str) -> Self {
        Self(isotrain_core::Goal::minimize(metric))
    }

    /// For a usual name, such as `loss`, `mse`, `accuracy` or `map`. Any other is an error.
    pub fn by_name(metric: &str) -> Result<Self> {
        Self::new(metric, None)
    }

    /// Without `maximize`, the name decides.
    pub fn new(metric: &str, maximize: Option<bool>) -> Result<Self> {
        Ok(Self(isotrain_core::Goal::new(metric, maximize)?))
    }
}

impl std::fmt::Display for Goal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
