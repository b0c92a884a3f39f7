//! Which validation value is watched, and which way is better.

use serde_json::{Value, json};

use crate::run::RunProgress;
use crate::{Error, Result, notice};

/// A validation value to watch, and which way is better.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Goal {
    metric: String,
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
        let has_one_of =
            |known: &str| words().any(|word| known.split(' ').any(|name| name == word));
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

    /// The name of the watched value.
    pub fn metric(&self) -> &str {
        &self.metric
    }

    pub(crate) fn settings(&self) -> Value {
        json!({"metric": self.metric, "maximize": self.maximize})
    }

    /// The value in the validation that has just ended, unless that is to be passed over.
    pub(crate) fn read(&self, run: &RunProgress) -> Result<Option<f64>> {
        let validation = run.epoch_summary();
        if let Some(score) = validation.get(&self.metric) {
            return Ok(Some(score));
        }
        let names = Vec::from_iter(validation.iter().map(|(name, _)| name)).join(", ");
        let problem = format!("validation has no `{}` to watch, only {names}", self.metric);
        if !run.tolerates_missing_values {
            return Err(Error::Setting(problem));
        }
        if run.is_master() {
            notice::warn(format!("after step {}, {problem}; it is passed over", run.step()));
        }
        Ok(None)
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
