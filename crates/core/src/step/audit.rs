//! Finds a machine that computes wrongly, by computing a shard again.
//!
//! In an audited phase, the loop first computes one shard on another rank than its own, as a
//! **guest**. If steps may call collectives, all ranks first compute their own shards, and the guest
//! gets the collectives' results from that pass. The loop then runs the phase itself, and
//! [notes](StepControl::note_result) all results. If a shard is [disputed](StepControl::disputed_shard),
//! every rank computes it once more, and the [verdict](StepControl::verdict) goes by the majority.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::StepControl;
use crate::agreement::exchange;
use crate::{Error, Result, notice};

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
    /// The digest of what it gave to each collective, or `None` where that was not finite.
    ///
    /// Collectives spread one shard's fault to all, and these show where it began.
    pub sent: Vec<Option<u64>>,
}

impl ShardResult {
    pub(super) fn is_finite(&self) -> bool {
        self.loss.is_finite() && self.parameter.is_none()
    }

    /// After how many collectives it stopped being finite, if it did.
    pub(super) fn fails_after(&self) -> Option<usize> {
        let collectives = self.sent.iter().position(Option::is_none).unwrap_or(self.sent.len());
        (!self.is_finite()).then_some(collectives)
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

/// For each disputed shard, its computations with their ranks.
type Disputes = BTreeMap<usize, Vec<(usize, ShardResult)>>;

/// The votes on the shards whose computations were the first to differ, at the point where they did.
fn at_the_origin(disputes: &Disputes) -> BTreeMap<usize, Vec<Vote>> {
    let first_difference = |results: &[(usize, ShardResult)]| {
        let sent = |index| results.iter().map(move |(_, own)| own.sent.get(index));
        let collectives = results.iter().map(|(_, own)| own.sent.len()).max().unwrap_or(0);
        (0..collectives).find(|&index| sent(index).min() != sent(index).max())
    };
    let earliest = disputes.values().filter_map(|results| first_difference(results)).min();
    let vote = |(rank, result): &(usize, ShardResult)| match earliest {
        Some(index) => (*rank, result.sent.get(index).copied().flatten().map(|sent| [sent, 0])),
        None => (*rank, result.vote()),
    };
    let origins = disputes.iter().filter(|(_, results)| first_difference(results) == earliest);
    origins.map(|(&shard, results)| (shard, results.iter().map(vote).collect())).collect()
}

fn judge(by_shard: &BTreeMap<usize, Vec<Vote>>) -> Verdict {
    let (mut dissenters, mut is_always) = (BTreeSet::new(), true);
    for votes in by_shard.values() {
        // If every rank repeats its own result, each has one vote.
        let distinct = Vec::from_iter(BTreeSet::from_iter(votes.iter().copied()));
        let are_steady = distinct.array_windows().all(|[first, second]| first.0 != second.0);
        let votes = if are_steady { &distinct } else { votes };
        let count = |result| votes.iter().filter(|(_, own)| *own == result).count();
        let Some(&(_, majority)) = votes.iter().find(|(_, own)| 2 * count(*own) > votes.len())
        else {
            return match distinct[..] {
                [(first, _), (second, _)] if are_steady => Verdict::Tie(first, second),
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
        self.audit_of_newcomer().or_else(|| self.regular_audit())
    }

    fn regular_audit(&self) -> Option<Recomputation> {
        let (every, step) = (self.checks.audit_every?, self.step() + 1);
        let (number, shards) = ((step / every).saturating_sub(1) as usize, self.shards.count());
        step.is_multiple_of(every).then(|| self.on_another_rank(number % shards, number / shards))
    }

    pub(super) fn on_another_rank(&self, shard: usize, turn: usize) -> Recomputation {
        let ranks = self.group.world_size();
        Recomputation { shard, rank: (self.rank_of(shard) + 1 + turn % (ranks - 1).max(1)) % ranks }
    }

    /// The rank that runs a shard.
    pub fn rank_of(&self, shard: usize) -> usize {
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

    /// Says once that audits cannot use another rank, and why.
    pub fn warn_that_shards_stay(&mut self, cause: &str) {
        if self.audits()
            && !std::mem::replace(&mut self.checks.has_warned_of_staying, true)
            && self.group.rank() == 0
        {
            notice::warn(format!(
                "an audit cannot compute a shard on another rank, since {cause}\n\
                 hint: each rank repeats its own shards instead, which misses a machine that is always wrong in the same way"
            ));
        }
    }

    fn disputes(&self) -> Result<Disputes> {
        let mut by_shard = Disputes::new();
        for (rank, results) in exchange(&self.group, &self.checks.audited)?.into_iter().enumerate()
        {
            for result in results {
                by_shard.entry(result.shard).or_default().push((rank, result));
            }
        }
        by_shard.retain(|_, all| all.iter().any(|(_, own)| own.vote() != all[0].1.vote()));
        Ok(by_shard)
    }

    /// The first shard whose results differ. Without one, the audit ends. Every rank must call it.
    pub fn disputed_shard(&mut self) -> Result<Option<usize>> {
        let disputed = self.disputes()?.into_keys().next();
        if disputed.is_none() {
            self.checks.audited.clear();
        }
        Ok(disputed)
    }

    /// Ends a disputed audit with the error that names its cause. Every rank must call it.
    pub fn verdict(&mut self, phase: &str) -> Result<()> {
        let disputes = self.disputes()?;
        self.checks.audited.clear();
        let votes = at_the_origin(&disputes);
        let Some(shard) = votes.keys().next() else { return Ok(()) };
        if self.audit_of_newcomer().is_some() {
            return Err(self.dismiss_newcomers(phase));
        }
        let loss = |(_, result): &(usize, ShardResult)| result.vote().map(|[loss, _]| loss);
        let losses = BTreeSet::from_iter(disputes[shard].iter().map(loss));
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
                 hint: --check names the module. If it finds none, several machines are at fault"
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
        let owner_errs = [(2, 9), (0, 5), (2, 9), (2, 9), (0, 5), (1, 5), (2, 9)];
        assert_eq!(verdict(&[&owner_errs]), Verdict::Rank(2, true));
        let two_ranks: [&[_]; 2] = [&[(0, 5), (0, 9), (0, 5)], &[(1, 3), (1, 4), (1, 3)]];
        assert_eq!(verdict(&two_ranks), Verdict::NotDeterministic);
    }

    #[test]
    fn a_fault_that_a_collective_has_spread_is_traced_to_its_shard() {
        let result = |shard, sent: [u64; 2], gradient| ShardResult {
            shard,
            indices: Vec::new(),
            loss: 1.0,
            gradient,
            largest: 0.0,
            parameter: None,
            sent: sent.map(Some).into(),
        };
        // Rank 1 once gives the first collective a wrong term, and all that follows differs.
        let of_shard = |shard, spoilt| {
            let sound = (shard, result(shard, [1, 2], 3));
            (shard, vec![(shard, result(shard, spoilt, 9)), sound.clone(), sound])
        };
        let disputes = Disputes::from([of_shard(0, [1, 8]), of_shard(1, [7, 8])]);
        assert_eq!(judge(&at_the_origin(&disputes)), Verdict::Rank(1, false));
    }
}
