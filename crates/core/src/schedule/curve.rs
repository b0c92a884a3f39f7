//! How a rate or a momentum changes over a run, as pure functions of the position.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A multiple of a setting's initial value, at each step or epoch `t` of `total`.
///
/// The formulas are those of `torch.optim.lr_scheduler`. `end` is the multiple at `t = total`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(
    tag = "type",
    rename_all = "snake_case",
    deny_unknown_fields,
    expecting = "a table such as { type = \"cosine\" }"
)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Curve {
    /// Always 1.
    #[default]
    Constant,
    /// Times `gamma` once in `every`.
    Step { every: u64, gamma: f64 },
    /// Times `gamma` at each of the `milestones`.
    MultiStep { milestones: Vec<u64>, gamma: f64 },
    /// `gamma` to the power of `t`.
    Exponential { gamma: f64 },
    /// From 1 to `end`, as what is left of the run to the `power`.
    Polynomial {
        power: f64,
        #[serde(default)]
        end: f64,
    },
    /// From 1 to `end`, along half a cosine.
    Cosine {
        #[serde(default)]
        end: f64,
    },
    /// Cosines of which the first lasts `period`, and each later one `growth` times the one before.
    CosineRestarts {
        period: u64,
        growth: u64,
        #[serde(default)]
        end: f64,
    },
    /// From `start` to 1 over the share `peak_at` of the run, then to `end`, along cosines.
    OneCycle { start: f64, peak_at: f64, end: f64 },
    /// Times `gamma` whenever more than `patience` validations in a row fail to improve `metric`.
    Plateau {
        metric: String,
        gamma: f64,
        patience: u64,
        /// Whether higher is better, if the name does not say.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        maximize: Option<bool>,
    },
}

/// How a warm-up rises from its `start` to 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum WarmupShape {
    Constant,
    Linear,
    Exponential,
}

/// A second multiple, on top of the curve, for the first steps of a run.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table such as { type = \"linear\", steps = 500, start = 0.1 }"
)]
#[non_exhaustive]
pub struct Warmup {
    /// How it rises.
    #[serde(rename = "type")]
    pub shape: WarmupShape,
    /// How long it lasts.
    pub steps: u64,
    /// The multiple at the first step.
    pub start: f64,
}

impl Warmup {
    /// Rises from the multiple `start` to 1 over `steps`.
    pub fn new(shape: WarmupShape, steps: u64, start: f64) -> Self {
        Self { shape, steps, start }
    }
}

/// A [`Curve`], its unit of time and its warm-up. A [`Scheduler`](super::Scheduler) applies it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Schedule {
    pub(super) curve: Curve,
    pub(super) by_epoch: bool,
    warmup: Option<Warmup>,
}

impl Schedule {
    /// Moves along the curve at every step.
    pub fn by_step(curve: Curve) -> Self {
        Self { curve, by_epoch: false, warmup: None }
    }

    /// Moves along the curve at every epoch.
    pub fn by_epoch(curve: Curve) -> Self {
        Self { by_epoch: true, ..Self::by_step(curve) }
    }

    /// Sets the warm-up, which always counts steps.
    pub fn with_warmup(self, warmup: impl Into<Option<Warmup>>) -> Self {
        Self { warmup: warmup.into(), ..self }
    }

    /// Fails if a number is out of range.
    pub fn check(&self) -> Result<()> {
        let sound = |number: &f64| *number >= 0.0 && number.is_finite();
        let (holds, rule) = match &self.curve {
            _ if self.warmup.is_some_and(|warmup| !(0.0..=1.0).contains(&warmup.start)) => {
                (false, "a warm-up's `start` must be from 0 to 1")
            }
            Curve::Constant => (true, ""),
            Curve::Step { every: 0, .. } => (false, "`every` must be at least 1"),
            Curve::Step { gamma, .. }
            | Curve::MultiStep { gamma, .. }
            | Curve::Exponential { gamma }
            | Curve::Plateau { gamma, .. } => (sound(gamma), "`gamma` must be 0 or more"),
            Curve::Polynomial { power, end } => {
                (sound(power) && sound(end), "`power` and `end` must be 0 or more")
            }
            Curve::CosineRestarts { period, growth, .. } if *period.min(growth) == 0 => {
                (false, "`period` and `growth` must be at least 1")
            }
            Curve::Cosine { end } | Curve::CosineRestarts { end, .. } => {
                (sound(end), "`end` must be 0 or more")
            }
            Curve::OneCycle { start, peak_at, end } => (
                sound(start) && sound(end) && (0.0..1.0).contains(peak_at),
                "`start` and `end` must be 0 or more, and `peak_at` from 0 to below 1",
            ),
        };
        if holds { Ok(()) } else { Err(Error::Setting(rule.into())) }
    }

    /// The multiple for the step that follows `step` finished ones. A plateau's cuts come on top.
    pub fn multiple(&self, step: u64, steps_per_epoch: u64, max_steps: u64) -> f64 {
        let unit = if self.by_epoch { steps_per_epoch.max(1) } else { 1 };
        let warmup = self.warmup.filter(|warmup| step < warmup.steps).map_or(
            1.0,
            |Warmup { shape, steps, start }| {
                let left = 1.0 - step as f64 / steps as f64;
                match shape {
                    WarmupShape::Constant => start,
                    WarmupShape::Linear => 1.0 - left * (1.0 - start),
                    WarmupShape::Exponential => start.powf(left),
                }
            },
        );
        warmup * self.curve.at(step / unit, max_steps.div_ceil(unit).max(1))
    }
}

impl Curve {
    fn at(&self, t: u64, total: u64) -> f64 {
        let cosine =
            |from: f64, to: f64, done: f64| to + (from - to) * (1.0 + (PI * done).cos()) / 2.0;
        let done = (t as f64 / total as f64).min(1.0);
        match *self {
            Self::Constant | Self::Plateau { .. } => 1.0,
            Self::Step { every, gamma } => gamma.powf((t / every.max(1)) as f64),
            Self::MultiStep { ref milestones, gamma } => {
                gamma.powf(milestones.iter().filter(|&&at| at <= t).count() as f64)
            }
            Self::Exponential { gamma } => gamma.powf(t as f64),
            Self::Polynomial { power, end } => end + (1.0 - end) * (1.0 - done).powf(power),
            Self::Cosine { end } => cosine(1.0, end, done),
            Self::CosineRestarts { period, growth, end } => {
                let (mut t, mut period) = (t, period.max(1));
                while growth > 1 && t >= period {
                    (t, period) = (t - period, period.saturating_mul(growth));
                }
                cosine(1.0, end, (t % period) as f64 / period as f64)
            }
            Self::OneCycle { start, peak_at, end } => {
                match (t as f64, peak_at * total as f64 - 1.0) {
                    (t, peak) if t < peak => cosine(start, 1.0, t / peak),
                    (t, peak) => cosine(1.0, end, (t - peak) / (total as f64 - 1.0 - peak)),
                }
            }
        }
    }
}
