//! Finds a machine that computes wrongly, by computing a shard again.
//!
//! In an audited phase, the loop first computes one shard on another rank than its own. If a shard
//! cannot move, every rank computes its own shards instead. It then runs the phase itself, and
//! [notes](StepControl::note_result) both results. If a shard is [disputed](StepControl::disputed_shard),
//! every rank computes it once more, and the [verdict](StepControl::verdict) goes by the majority.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::StepControl;
use crate::agreement::exchange;
use crate::{Error, Result};

/// What one computation of a shard gave.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ShardResult {
    /// The shard's number.
    pub shard: usize,
    /// Its samples' numbers.
    pub indices: Vec<usize>,
    /// Its loss.
    pub loss: f64,
    /// The digest of its own gradient.
    pub gradient: u64,
    /// The largest magnitude in that gradient.
    pub largest: f64,
    /// The first parameter whose gradient is not finite, if any.
    pub parameter: Option<String>,
}

impl ShardResult {
    pub(super) fn is_finite(&self) -> bool {
        self.loss.is_finite() && self.parameter.is_none()
    }

    /// Equal for two computations that agree. Any two that are not finite do.
    fn vote(&self) -> Option<[u64; 2]> {
        self.is_finite().then_some([self.loss.to_bits(), self.gradient])
    }
}

/// A shard that another rank than its own is to compute.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Recomputation {
    pub shard: usize,
    pub rank: usize,
}

/// A rank, and what it has computed.
type Vote = (usize, Option<[u64; 2]>);

#[derive(Debug, PartialEq)]
enum Verdict {
    /// One rank has differed from the majority, and did so each time if it is `true`.
    Rank(usize, bool),
    /// Each of two ranks repeats its own result.
    Tie(usize, usize),
    NotDeterministic,
}

fn judge(by_shard: &BTreeMap<usize, Vec<Vote>>) -> Verdict {
    let (mut dissenters, mut is_always) = (BTreeSet::new(), true);
    for votes in by_shard.values() {
        let count = |result| votes.iter().filter(|(_, own)| *own == result).count();
        let Some(&(_, majority)) = votes.iter().find(|(_, own)| 2 * count(*own) > votes.len())
        else {
            let steady = BTreeSet::from_iter(votes.iter().copied());
            return match Vec::from_iter(steady)[..] {
                [(first, _), (second, _)] if first != second => Verdict::Tie(first, second),
                _ => Verdict::NotDeterministic,
            };
        };
        for &(rank, _) in votes.iter().filter(|(_, own)| *own != majority) {
            dissenters.insert(rank);
            let mut own = votes.iter().filter(|(other, _)| *other == rank);
            is_always &= own.all(|(_, result)| *result != majority);
        }
    }
    match Vec::from_iter(dissenters)[..] {
        [only] => Verdict::Rank(only, is_always),
        _ => Verdict::NotDeterministic,
    }
}

impl StepControl {
    /// True if the run has audits.
    pub fn audits(&self) -> bool {
        self.checks.audit_every.is_some()
    }

    /// The audit of the current step, if one is due. The shards and the ranks take turns.
    pub fn audit(&self) -> Option<Recomputation> {
        let (every, step) = (self.checks.audit_every?, self.step() + 1);
        let (number, shards) = ((step / every).saturating_sub(1) as usize, self.shards.count());
        step.is_multiple_of(every).then(|| self.on_another_rank(number % shards, number / shards))
    }

    pub(super) fn on_another_rank(&self, shard: usize, turn: usize) -> Recomputation {
        let ranks = self.group.world_size();
        Recomputation { shard, rank: (self.rank_of(shard) + 1 + turn % (ranks - 1).max(1)) % ranks }
    }

    pub(super) fn rank_of(&self, shard: usize) -> usize {
        let has_it = |&rank: &usize| self.shards.of_rank(rank).contains(&shard);
        (0..self.group.world_size()).find(has_it).unwrap_or(0)
    }

    pub(super) fn name_rank(&self, rank: usize) -> String {
        format!("rank {rank} on {}", self.group.host_names()[rank])
    }

    /// Takes one of this rank's computations in an audit.
    pub fn note_result(&mut self, result: ShardResult) {
        self.checks.audited.push(result);
    }

    fn votes(&self) -> Result<BTreeMap<usize, Vec<Vote>>> {
        let own = Vec::from_iter(self.checks.audited.iter().map(|own| (own.shard, own.vote())));
        let mut by_shard = BTreeMap::<_, Vec<_>>::new();
        for (rank, results) in exchange(&self.group, &own)?.into_iter().enumerate() {
            for (shard, result) in results {
                by_shard.entry(shard).or_default().push((rank, result));
            }
        }
        by_shard.retain(|_, votes| votes.iter().any(|(_, own)| *own != votes[0].1));
        Ok(by_shard)
    }

    /// The first shard whose results differ. Without one, the audit ends. Every rank must call it.
    pub fn disputed_shard(&mut self) -> Result<Option<usize>> {
        let disputed = self.votes()?.into_keys().next();
        if disputed.is_none() {
            self.checks.audited.clear();
        }
        Ok(disputed)
    }

    /// Ends a disputed audit with the error that names its cause. Every rank must call it.
    pub fn verdict(&mut self, phase: &str) -> Result<()> {
        let votes = self.votes()?;
        self.checks.audited.clear();
        let Some((shard, own)) = votes.first_key_value() else { return Ok(()) };
        let losses =
            BTreeSet::from_iter(own.iter().map(|(_, result)| result.map(|[loss, _]| loss)));
        let what = if losses.len() > 1 { "loss" } else { "gradient" };
        let resume = "This step was not taken: start the job again to go on";
        let finding = match judge(&votes) {
            Verdict::Rank(rank, true) => format!(
                "{} is at fault: it gives shard {shard} another {what} than the other ranks do\n\
                 hint: leave that machine out, unless the program gives that rank another model. {resume}",
                self.name_rank(rank)
            ),
            Verdict::Rank(rank, false) => format!(
                "{} is at fault: it once gave shard {shard} a {what} that no other computation gives\n\
                 hint: test that machine, unless the step keeps state outside the model, which --check would show. {resume}",
                self.name_rank(rank)
            ),
            Verdict::Tie(first, second) => format!(
                "{} and {} each give shard {shard} a {what} of their own, again and again\n\
                 hint: one of the machines is at fault, or the program gives the ranks different models. \
                 With three ranks or more, the majority decides",
                self.name_rank(first),
                self.name_rank(second)
            ),
            Verdict::NotDeterministic => format!(
                "the model is not deterministic: the {what} of shard {shard} differs from one computation to the next\n\
                 hint: --check names the module. If it finds none, several machines are at fault, or one's fault has spread through a cross-shard layer"
            ),
        };
        Err(Error::invalid(format!("the audit of {}: {finding}", self.name_phase(phase))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(shards: &[&[(usize, u64)]]) -> Verdict {
        let votes = |own: &[(usize, u64)]| {
            own.iter().map(|&(rank, bits)| (rank, Some([0, bits]))).collect()
        };
        judge(&shards.iter().map(|own| votes(own)).enumerate().collect())
    }

    #[test]
    fn the_majority_names_a_rank_and_no_majority_names_the_model() {
        assert_eq!(verdict(&[&[(0, 9), (1, 5), (0, 5), (1, 5)]]), Verdict::Rank(0, false));
        assert_eq!(verdict(&[&[(0, 5), (1, 9), (0, 5), (1, 9), (2, 5)]]), Verdict::Rank(1, true));
        assert_eq!(verdict(&[&[(0, 5), (1, 9), (0, 5), (1, 9)]]), Verdict::Tie(0, 1));
        assert_eq!(verdict(&[&[(0, 1), (1, 2), (0, 3), (1, 4)]]), Verdict::NotDeterministic);
        assert_eq!(verdict(&[&[(0, 5), (0, 9), (0, 5)]]), Verdict::Rank(0, false));
        assert_eq!(verdict(&[&[(0, 5), (0, 6), (0, 7)]]), Verdict::NotDeterministic);
        let two_ranks: [&[_]; 2] = [&[(0, 5), (0, 9), (0, 5)], &[(1, 3), (1, 4), (1, 3)]];
        assert_eq!(verdict(&two_ranks), Verdict::NotDeterministic);
    }
}
