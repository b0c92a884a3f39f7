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
pub struct Goal {
    pub(crate) metric: String,
    maximize: bool,
}

impl Goal {
    /// Higher is better.
    pub fn maximize(metric: &str) -> Self {
        Self { metric: metric.into(), maximize: true }
    }

    /// Lower is better.
    pub fn minimize(metric: &str) -> Self {
        Self { metric: metric.into(), maximize: false }
    }

    /// For a usual name, such as `loss`, `mse`, `accuracy` or `map`. Any other is an error.
    pub fn by_name(metric: &str) -> Result<Self> {
        const LOWER: &str = "err mse rmse mae nll wer cer ppl perplexity fid";
        const HIGHER: &str =
            "accuracy acc precision recall auc auroc ap map iou miou dice psnr ssim bleu";
        // These make another thing of it, as in `neg_log_loss` and `accuracy_gap`.
        const UNCLEAR: &str = "neg negative gap drop std diff distance l";
        let name = metric.to_lowercase();
        let words = || name.split(|letter: char| !letter.is_alphabetic());
        let has_one_of = |known: &str| words().any(|word| known.split(' ').any(|one| one == word));
        let is_lower = name.contains("loss") || name.contains("error") || has_one_of(LOWER);
        // As in `top5` and `f1`.
        let is_numbered = name.ends_with(|last: char| last.is_ascii_digit())
            && matches!(words().rfind(|word| !word.is_empty()), Some("top" | "f"));
        match (is_lower, has_one_of(HIGHER) || is_numbered) {
            (true, _) if !has_one_of("neg negative") => Ok(Self::minimize(metric)),
            (_, true) if !has_one_of(UNCLEAR) => Ok(Self::maximize(metric)),
            _ => Err(Error::Setting(format!(
                "it is not known whether a higher or a lower `{metric}` is better\n\
                 hint: give `maximize` to a plateau, and otherwise the mode, \"min\" or \"max\""
            ))),
        }
    }

    /// Without `maximize`, the name decides.
    pub fn new(metric: &str, maximize: Option<bool>) -> Result<Self> {
        maximize.map_or_else(
            || Self::by_name(metric),
            |maximize| Ok(Self { metric: metric.into(), maximize }),
        )
    }

    pub(crate) fn read(&self, validation: &crate::Summary) -> Result<f64> {
        validation.get(&self.metric).ok_or_else(|| {
            let names: Vec<_> = validation.iter().map(|(name, _)| name).collect();
            Error::Setting(format!(
                "validation has no `{}` to watch, only {}",
                self.metric,
                names.join(", ")
            ))
        })
    }

    /// Whether `score` is finite, and better than `best` by more than `margin`.
    pub(crate) fn improves(&self, score: f64, best: Option<f64>, margin: f64) -> bool {
        score.is_finite()
            && best.is_none_or(|best| {
                if self.maximize { score > best + margin } else { score < best - margin }
            })
    }
}

impl std::fmt::Display for Goal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", if self.maximize { "highest" } else { "lowest" }, self.metric)
    }
}
