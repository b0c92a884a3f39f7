//! What the ranks tell each other after their shards have run, and the totals that follow.

use std::collections::BTreeSet;

use indexmap::{IndexMap, IndexSet};
use isotrain_comm::{Group, tree_sum};
use serde::{Deserialize, Serialize};

use crate::agreement::exchange;
use crate::fingerprint::hash;
use crate::{Error, Mean, Result, Summary};

/// One shard's loss and logged values. The default is that of a shard without samples.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ShardReport {
    samples: usize,
    denominator: f64,
    means: IndexMap<String, Mean>,
}

impl ShardReport {
    /// `denominator` is what the shard's loss is a sum or a mean over, such as samples or tokens.
    pub fn new(samples: usize, denominator: f64) -> Result<Self> {
        if !(denominator >= 0.0 && denominator.is_finite()) {
            return Err(Error::invalid(format!(
                "a step's denominator must be 0 or more, not {denominator}"
            )));
        }
        Ok(Self { samples, denominator, means: IndexMap::new() })
    }

    /// Adds a value, which times `scale` is a sum over `count` things.
    pub fn record(&mut self, name: &str, value: f64, scale: f64, count: f64) -> Result<()> {
        // A mean of nothing is NaN, and must not spoil the other shards' values.
        let total = if scale == 0.0 { 0.0 } else { value * scale };
        match self.means.insert(name.to_owned(), Mean { total, count }) {
            None => Ok(()),
            Some(_) => Err(Error::invalid(format!("a step logged `{name}` twice"))),
        }
    }

    /// The shard's mean loss, or 0 if it has none.
    pub fn loss(&self) -> f64 {
        self.means.get("loss").map_or(0.0, Mean::value)
    }

    /// A step that optimizes for itself only logs its losses. Other values may be timings.
    fn digest_losses(&self) -> ShardLoss {
        let has_own = self.means.contains_key("loss");
        let losses = self
            .means
            .iter()
            .filter(|(name, _)| *name == "loss" || (!has_own && name.contains("loss")));
        let bits = |total: f64| if total.is_nan() { f64::NAN } else { total }.to_le_bytes();
        let hashes = losses.map(|(_, mean)| hash(&bits(mean.total), 0));
        ShardLoss { value: self.loss(), digest: hashes.fold(0, u64::wrapping_add) }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct ShardLoss {
    pub value: f64,
    pub digest: u64,
}

/// What one rank has found in a phase or a validation batch.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RankReport {
    /// The phase and the step in words, which must be the same on all ranks.
    pub position: String,
    /// For each parameter, whether this rank has a gradient. Empty in validation.
    pub used: Vec<bool>,
    /// The parameters that one of this rank's steps has itself changed.
    pub changed: Vec<usize>,
    /// True if a part of a gradient came after its bucket had been sent.
    pub has_late_gradient: bool,
    /// One for each of this rank's shards, empty ones too.
    pub shards: Vec<ShardReport>,
}

/// All ranks' reports together.
#[derive(Debug)]
pub struct Totals {
    /// The loss and the logged values.
    pub summary: Summary,
    /// What the losses are a sum over.
    pub denominator: f64,
    /// For each parameter, whether any shard has a gradient.
    pub used: Vec<bool>,
    /// The parameters that any shard's step has changed, in order.
    pub changed: Vec<usize>,
    /// True if any rank had a late gradient. The sum must then be repeated without overlap.
    pub has_late_gradient: bool,
    /// One for each shard.
    pub(super) losses: Vec<ShardLoss>,
}

impl RankReport {
    /// Adds up all ranks' reports along the fixed tree. Every rank must call it.
    pub fn total(&self, group: &Group) -> Result<Totals> {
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
            let total = sum(&|shard| of(shard).total);
            (name.clone(), Mean { total, count: sum(&|shard| of(shard).count) })
        };
        let samples = shards.iter().map(|shard| shard.samples).sum();
        let means = names.into_iter().map(total).collect();
        let anywhere = |slot| ranks.iter().any(|rank| rank.used.get(slot) == Some(&true));
        let changed = BTreeSet::from_iter(ranks.iter().flat_map(|rank| &rank.changed));
        Ok(Totals {
            changed: changed.into_iter().copied().collect(),
            losses: shards.iter().map(|shard| shard.digest_losses()).collect(),
            summary: Summary { samples, means, ..Summary::default() },
            denominator: sum(&|shard| shard.denominator),
            has_late_gradient: ranks.iter().any(|rank| rank.has_late_gradient),
            used: (0..self.used.len()).map(anywhere).collect(),
        })
    }
}
