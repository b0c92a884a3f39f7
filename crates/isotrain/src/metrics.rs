//! Metrics over all of a validation's outputs, so exact on any number of ranks.

use std::collections::BTreeMap;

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

/// How many classes come before each sample's label. With a NaN there, all do.
pub(crate) fn ranks(logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
    let labels = labels.f_unsqueeze(1)?;
    let own = logits.f_gather(1, &labels, false)?;
    let classes = Tensor::f_arange(logits.size2()?.1, (Kind::Int64, tch::Device::Cpu))?;
    let tied_and_lower = logits.f_eq_tensor(&own)?.f_logical_and(&classes.f_lt_tensor(&labels)?)?;
    let ahead = logits.f_gt_tensor(&own)?.f_logical_or(&tied_and_lower)?;
    let ranks = ahead.f_sum_dim_intlist(1, true, Kind::Int64)?;
    Ok(ranks.f_masked_fill(&own.f_isnan()?, i64::MAX)?.f_squeeze_dim(1)?)
}

/// The output `name` of a classifier that has no `logits`, or else what `derive` makes of those.
fn from_logits(
    outputs: &Outputs,
    name: &str,
    derive: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    match outputs.concat("logits") {
        Ok(logits) => derive(&logits),
        Err(no_logits) => outputs.concat(name).map_err(|_| no_logits),
    }
}

impl Metric for TopK {
    fn compute(&mut self, outputs: &Outputs) -> Result<Vec<(String, f64)>> {
        let ranks =
            from_logits(outputs, "ranks", |logits| ranks(logits, &outputs.concat("labels")?))?;
        let hits = ranks.f_lt(self.0 as i64)?.f_sum(Kind::Int64)?.f_double_value(&[])?;
        Ok(vec![(format!("top{}", self.0), hits / ranks.numel() as f64)])
    }
}

/// `precision` and `recall`, each the plain mean over the classes for which it is defined.
#[derive(Debug, Clone, Copy)]
pub struct PrecisionRecall;

impl Metric for PrecisionRecall {
    fn compute(&mut self, outputs: &Outputs) -> Result<Vec<(String, f64)>> {
        let pairs = ConfusionPairs::of(outputs)?;
        let mean = |totals: &BTreeMap<u32, u32>| {
            let shares = totals.keys().filter_map(|&class| pairs.share_correct(class, totals));
            shares.sum::<f64>() / totals.len() as f64
        };
        Ok(vec![
            ("precision".into(), mean(&pairs.guessed)),
            ("recall".into(), mean(&pairs.labelled)),
        ])
    }
}

/// A [`Confusion`] without its zeros, whose size follows the samples and not the classes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ConfusionPairs {
    counts: BTreeMap<[u32; 2], u32>,
    labelled: BTreeMap<u32, u32>,
    guessed: BTreeMap<u32, u32>,
}

impl ConfusionPairs {
    /// Counts what a [`Classifier`](crate::Classifier) outputs.
    pub fn of(outputs: &Outputs) -> Result<Self> {
        let guesses = from_logits(outputs, "guesses", |logits| Ok(logits.f_argmax(1, false)?))?;
        let logits = outputs.batches().first().and_then(|batch| batch.get("logits"));
        let classes =
            logits.and_then(|logits| logits.size().last().copied()).unwrap_or(u32::MAX.into());
        let (labels, mut own) = (Vec::<i64>::try_from(outputs.concat("labels")?)?, Self::default());
        for (label, guess) in labels.into_iter().zip(Vec::<i64>::try_from(guesses)?) {
            if !(0..classes).contains(&label) {
                return Err(Error::invalid(format!(
                    "label {label} is not one of {classes} classes"
                )));
            }
            *own.counts.entry([label as u32, guess as u32]).or_default() += 1;
            *own.labelled.entry(label as u32).or_default() += 1;
            *own.guessed.entry(guess as u32).or_default() += 1;
        }
        Ok(own)
    }

    /// The true class, the guessed class and the count of each pair that occurs, in that order.
    pub fn iter(&self) -> impl Iterator<Item = [u32; 3]> {
        self.counts.iter().map(|(&[label, guess], &count)| [label, guess, count])
    }

    /// How many samples a class has.
    pub fn samples_of(&self, class: u32) -> u32 {
        self.labelled.get(&class).copied().unwrap_or(0)
    }

    /// The share of a class's samples that were found, unless it has none.
    pub fn recall(&self, class: u32) -> Option<f64> {
        self.share_correct(class, &self.labelled)
    }

    /// The share of the guesses of a class that were right, unless there were none.
    pub fn precision(&self, class: u32) -> Option<f64> {
        self.share_correct(class, &self.guessed)
    }

    fn share_correct(&self, class: u32, totals: &BTreeMap<u32, u32>) -> Option<f64> {
        let correct = self.counts.get(&[class; 2]).copied().unwrap_or(0);
        Some(f64::from(correct) / f64::from(*totals.get(&class)?))
    }
}

/// How many samples of each true class (row) were taken for each class (column).
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confusion(pub Vec<Vec<u32>>);

impl Confusion {
    /// Counts the `logits` and `labels` that a [`Classifier`](crate::Classifier) outputs.
    pub fn of(outputs: &Outputs) -> Result<Self> {
        let classes = outputs.concat("logits")?.size2()?.1 as usize;
        let mut counts = vec![vec![0; classes]; classes];
        for [label, guess, count] in ConfusionPairs::of(outputs)?.iter() {
            counts[label as usize][guess as usize] = count;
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
