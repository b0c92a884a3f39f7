//! What the ranks tell each other after their shards have run, and the totals that follow.

use indexmap::{IndexMap, IndexSet};
use isotrain_comm::tree_sum;
use isotrain_torch::Reading;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::agreement::exchange;
use crate::nested::{check_scalar, scalar};
use crate::{Device, Error, Mean, ProcessGroup, Result, StepOutput, Summary, Value};

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct ShardReport {
    samples: usize,
    denominator: f64,
    means: IndexMap<String, Mean>,
    /// The totals that a device has yet to deliver: each one's place, value and scale.
    #[serde(skip)]
    unread: Vec<(usize, Reading, f64)>,
}

impl ShardReport {
    pub fn loss(mut self) -> Result<f64> {
        self.read().map(|()| self.means.get("loss").map_or(0.0, Mean::value))
    }

    fn read(&mut self) -> Result<()> {
        for (place, reading, scale) in self.unread.drain(..) {
            self.means[place].total = scalar(&reading.finish()?)? * scale;
        }
        Ok(())
    }

    /// The value of a tensor on the CPU. That of any other is read later.
    fn value_of(&mut self, tensor: &Tensor, scale: f64) -> Result<f64> {
        check_scalar(tensor)?;
        if Device::of(tensor).is_cpu() {
            return scalar(tensor);
        }
        if scale != 0.0 {
            self.unread.push((self.means.len(), Reading::start(tensor)?, scale));
        }
        Ok(0.0)
    }

    fn record(&mut self, name: &str, value: Result<f64>, scale: f64, count: f64) -> Result<()> {
        let value = value.map_err(|error| Error::invalid(format!("`{name}`: {error}")))?;
        // A mean of nothing is NaN, and must not spoil the other shards' values.
        let total = if scale == 0.0 { 0.0 } else { value * scale };
        match self.means.insert(name.to_owned(), Mean { total, count }) {
            None => Ok(()),
            Some(_) => Err(Error::invalid(format!("a step logged `{name}` twice"))),
        }
    }

    pub fn new(output: &StepOutput, samples: usize) -> Result<Self> {
        let denominator = output.denominator;
        if !(denominator >= 0.0 && denominator.is_finite()) {
            return Err(Error::invalid(format!(
                "a step's denominator must be 0 or more, not {denominator}"
            )));
        }
        let mut report = Self { samples, denominator, ..Self::default() };
        if let Some(loss) = &output.loss {
            let value = report.value_of(loss, output.loss_scale);
            report.record("loss", value, output.loss_scale, denominator)?;
        }
        for logged in &output.logs {
            let value = match &logged.value {
                Value::Tensor(tensor) => report.value_of(tensor, logged.scale),
                other => other.number(),
            };
            report.record(&logged.name, value, logged.scale, logged.count)?;
        }
        Ok(report)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct RankReport {
    /// The phase and the step in words, which must be the same on all ranks.
    pub position: String,
    /// For each parameter, whether this rank has a gradient. Empty in validation.
    pub used: Vec<bool>,
    /// Whether a part of a gradient came after the rest had left.
    pub sum_is_short: bool,
    /// One for each of this rank's shards, empty ones too.
    pub shards: Vec<ShardReport>,
}

pub(super) struct Totals {
    pub summary: Summary,
    pub denominator: f64,
    pub used: Vec<bool>,
    pub sum_is_short: bool,
}

impl RankReport {
    /// Waits for the device's values, and adds up all ranks'.
    pub fn read(mut self, group: &ProcessGroup) -> Result<Summary> {
        self.shards.iter_mut().try_for_each(ShardReport::read)?;
        Ok(self.total(group)?.summary)
    }

    /// Values that are still on a device count as zero.
    pub fn total(&self, group: &ProcessGroup) -> Result<Totals> {
        let ranks = exchange(group, self)?;
        if let Some(rank) = ranks.iter().position(|theirs| theirs.position != ranks[0].position) {
            let (first, other) = (&ranks[0].position, &ranks[rank].position);
            return Err(Error::invalid(format!(
                "rank 0 is in {first}, but rank {rank} is in {other}"
            )));
        }
        let shards: Vec<_> = ranks.iter().flat_map(|rank| &rank.shards).collect();
        let sum = |part: &dyn Fn(&ShardReport) -> f64| {
            tree_sum(&shards.iter().map(|shard| part(shard)).collect::<Vec<_>>())
        };
        let names: IndexSet<_> = shards.iter().flat_map(|shard| shard.means.keys()).collect();
        let total = |name: &String| {
            let of = |shard: &ShardReport| shard.means.get(name).copied().unwrap_or_default();
            (
                name.clone(),
                Mean { total: sum(&|shard| of(shard).total), count: sum(&|shard| of(shard).count) },
            )
        };
        let samples = shards.iter().map(|shard| shard.samples).sum();
        let anywhere = |slot| ranks.iter().any(|rank| rank.used.get(slot) == Some(&true));
        Ok(Totals {
            summary: Summary {
                samples,
                means: names.into_iter().map(total).collect(),
                ..Summary::default()
            },
            denominator: sum(&|shard| shard.denominator),
            sum_is_short: ranks.iter().any(|rank| rank.sum_is_short),
            used: (0..self.used.len()).map(anywhere).collect(),
        })
    }
}
