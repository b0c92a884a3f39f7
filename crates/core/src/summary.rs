use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

/// A mean that is kept as its two parts, so that means can be joined exactly.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Mean {
    /// The values, added up.
    #[serde(deserialize_with = "null_as_nan")]
    pub total: f64,
    /// Their number or weight.
    #[serde(deserialize_with = "null_as_nan")]
    pub count: f64,
}

/// JSON holds what is not finite as `null`.
fn null_as_nan<'de, D: serde::Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    if input.is_human_readable() {
        Ok(Option::deserialize(input)?.unwrap_or(f64::NAN))
    } else {
        f64::deserialize(input)
    }
}

impl Mean {
    /// The total over the count, or over 1 if that is zero.
    pub fn value(&self) -> f64 {
        self.total / divisor(self.count)
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.total += other.total;
        self.count += other.count;
    }
}

/// What a total is divided by: its denominator, or 1 if that is zero.
pub fn divisor(denominator: f64) -> f64 {
    if denominator == 0.0 { 1.0 } else { denominator }
}

/// The loss and the logged values of one or more steps, over all shards. All ranks get the same.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub(crate) skipped: u64,
    pub(crate) samples: usize,
    #[serde(default)]
    pub(crate) unreadable: usize,
    pub(crate) means: IndexMap<String, Mean>,
}

impl Summary {
    /// How many samples went in.
    pub fn samples(&self) -> usize {
        self.samples
    }

    /// How many phases made no update, because their loss or gradient was not finite, or a rewind
    /// had asked to skip them.
    pub fn skipped(&self) -> u64 {
        self.skipped
    }

    /// How many unreadable samples the loaders replaced, or in validation left out.
    pub fn unreadable(&self) -> usize {
        self.unreadable
    }

    /// The count of samples in words, with those that validation left out.
    #[doc(hidden)]
    pub fn describe_samples(&self) -> String {
        match self.unreadable {
            0 => format!("{} samples", self.samples),
            count => format!("{} samples ({count} unreadable left out)", self.samples),
        }
    }

    /// Adds or replaces a value that holds for the summary as a whole.
    pub fn set(&mut self, name: &str, value: f64) {
        self.means.insert(name.into(), Mean { total: value, count: 1.0 });
    }

    /// The loss, or NaN if no shard gave one.
    pub fn loss(&self) -> f64 {
        self.get("loss").unwrap_or(f64::NAN)
    }

    /// A logged value.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.means.get(name).map(Mean::value)
    }

    /// The loss and the logged values, in the order in which they were logged.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Mean)> {
        self.means.iter().map(|(name, mean)| (name.as_str(), *mean))
    }

    /// Notes how many unreadable samples the step had.
    #[doc(hidden)]
    pub fn set_unreadable(&mut self, samples: usize) {
        self.unreadable = samples;
    }

    /// The values of a step, from those of its named phases.
    ///
    /// With several phases, each value is named `PHASE.NAME`, and `loss` is the sum of the losses.
    #[doc(hidden)]
    pub fn of_phases(mut phases: Vec<(&str, Self)>) -> Self {
        if phases.len() == 1 {
            return phases.remove(0).1;
        }
        let mut joined = Self::default();
        let loss: f64 = phases.iter().filter_map(|(_, summary)| summary.get("loss")).sum();
        let count = phases.last().map_or(0, |(_, summary)| summary.samples) as f64;
        joined.means.insert("loss".into(), Mean { total: loss * count, count });
        for (phase, summary) in phases {
            joined.samples = summary.samples;
            joined.skipped += summary.skipped;
            let means = summary.means.into_iter();
            joined.means.extend(means.map(|(name, mean)| (format!("{phase}.{name}"), mean)));
        }
        joined
    }

    /// The same with each value named `PREFIX/NAME`, for one of several validation sets.
    #[doc(hidden)]
    pub fn prefixed(mut self, prefix: &str) -> Self {
        let means = std::mem::take(&mut self.means).into_iter();
        Self {
            means: means.map(|(name, mean)| (format!("{prefix}/{name}"), mean)).collect(),
            ..self
        }
    }

    /// Fails if this is of a validation without a single sample.
    #[doc(hidden)]
    pub fn require_samples(&self) -> crate::Result<()> {
        match self.samples {
            0 => Err(crate::Error::invalid("none of the validation samples can be read")),
            _ => Ok(()),
        }
    }

    /// Extends this summary to cover the steps of `later` too.
    pub fn absorb(&mut self, later: &Self) {
        self.samples += later.samples;
        self.skipped += later.skipped;
        self.unreadable += later.unreadable;
        for (name, mean) in &later.means {
            self.means.entry(name.clone()).or_default().add(*mean);
        }
    }
}

/// Reads like `loss 0.4312, accuracy 0.8450`.
impl std::fmt::Display for Summary {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let describe = |(name, mean): (&str, Mean)| match mean.value() {
            value if value == 0.0 || (1e-3..1e6).contains(&value.abs()) => {
                format!("{name} {value:.4}")
            }
            value => format!("{name} {value:.3e}"),
        };
        f.write_str(&self.iter().map(describe).collect::<Vec<_>>().join(", "))
    }
}

/// The summaries of the latest steps.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LogBuffer(std::collections::VecDeque<Summary>);

impl LogBuffer {
    /// How many steps are remembered.
    pub const CAPACITY: usize = 256;

    /// Remembers a step, and forgets the oldest if need be.
    #[doc(hidden)]
    pub fn push(&mut self, summary: Summary) {
        if self.0.len() >= Self::CAPACITY {
            self.0.pop_front();
        }
        self.0.push_back(summary);
    }

    /// The count-weighted means over the last `steps` steps, or over all that are remembered.
    pub fn mean(&self, steps: usize) -> Summary {
        let mut mean = Summary::default();
        self.0.iter().skip(self.0.len().saturating_sub(steps)).for_each(|step| mean.absorb(step));
        mean
    }
}
