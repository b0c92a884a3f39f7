//! What follows a phase whose loss or gradient is NaN or infinite.

use serde::{Deserialize, Serialize};

use super::{NonFinite, Recomputation, ShardResult, StepControl};
use crate::agreement::exchange;
use crate::{Error, Result, Summary, notice};

/// Beyond this the weights are at fault, not the batches, and skipping would go on for ever.
const MOST_SKIPS_IN_A_ROW: u32 = 30;

/// If no shard's gradient is larger, neither their sum nor its norm overflows.
const HARMLESS_MAGNITUDE: f64 = 1e3;

/// What this rank found when it computed a failed phase again.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Evidence {
    /// Of its own shards.
    pub own: Vec<ShardResult>,
    /// Of another rank's shard, if [`StepControl::second_opinion`] asked for it.
    pub guest: Option<ShardResult>,
    /// False if the first computation has changed the model's state or the batch.
    pub is_same_step: bool,
}

fn describe(result: &ShardResult) -> Option<String> {
    let what = match &result.parameter {
        _ if !result.loss.is_finite() => format!("the loss is {}", result.loss),
        Some(name) => format!("the gradient of `{name}` is not finite"),
        None => return None,
    };
    Some(format!("{what} in shard {}, on samples {:?}", result.shard, result.indices))
}

/// The shards that are not finite, without those that only got that from a collective.
fn origins(results: &[ShardResult]) -> impl Iterator<Item = &ShardResult> {
    let earliest = results.iter().filter_map(ShardResult::fails_after).min();
    results.iter().filter(move |result| earliest.is_some() && result.fails_after() == earliest)
}

impl StepControl {
    /// True if a non-finite value always ends the run, so that the CPU can queue the next step on a
    /// device without reading this step's loss.
    pub fn always_stops_on_non_finite(&self) -> bool {
        self.scaler.is_none() && self.always_stops()
    }

    fn always_stops(&self) -> bool {
        self.settings.on_non_finite == NonFinite::Stop
    }

    /// Notes that a phase's loss and gradient were finite.
    pub fn accept_phase(&mut self) {
        self.skips_in_a_row = 0;
        self.scaler.iter_mut().for_each(|scaler| scaler.after_sound_phase());
    }

    /// Skips a non-finite phase if fp16's loss scale may be the cause, and then lowers the scale.
    ///
    /// If it returns false, [`reject_phase`](Self::reject_phase) must follow.
    pub fn skip_overflow(&mut self, summary: &mut Summary) -> bool {
        summary.skipped = 1;
        summary.loss().is_finite() && self.scaler.as_mut().is_some_and(|scaler| scaler.back_off())
    }

    /// The first shard that is not finite again, and another rank to try it. Every rank must call it.
    pub fn second_opinion(&self, own: &[ShardResult]) -> Result<Option<Recomputation>> {
        let all = exchange(&self.group, &own.to_vec())?.concat();
        Ok(origins(&all).next().map(|result| self.on_another_rank(result.shard, 0)))
    }

    /// Why a machine is to blame, if a shard that was not finite is so when it is computed again.
    fn blame_machine(
        &self,
        results: &[ShardResult],
        guest: Option<&(usize, ShardResult)>,
    ) -> Option<String> {
        let owner = |shard| self.name_rank(self.rank_of(shard));
        if let Some(fault) = origins(results).next() {
            let gets_further = |at| Some(at) > fault.fails_after();
            let (rank, _) = guest.filter(|(_, own)| own.fails_after().is_none_or(gets_further))?;
            let (what, other) = (describe(fault)?, self.name_rank(*rank));
            return Some(format!("{what}, on {}, but {other} finds it finite", owner(fault.shard)));
        }
        let mut losses =
            self.checks.losses.iter().enumerate().filter(|(_, loss)| !loss.is_finite());
        let may_spread = results.iter().any(|result| !result.sent.is_empty());
        match losses.next() {
            Some((_, loss)) if may_spread && losses.next().is_some() => {
                Some(format!("the loss was {loss}, and is finite when computed again"))
            }
            Some((shard, loss)) => Some(format!(
                "the loss was {loss} in shard {shard}, on {}, and is finite when computed again",
                owner(shard)
            )),
            None => (results
                .iter()
                .all(|result| result.largest.max(result.loss.abs()) < HARMLESS_MAGNITUDE))
            .then(|| "the gradient was not finite, and is finite when computed again".into()),
        }
    }

    /// Names the shard or the machine at fault, and fails unless the phase may be skipped. Every
    /// rank must call it.
    pub fn reject_phase(
        &mut self,
        phase: &str,
        summary: &mut Summary,
        evidence: &Evidence,
    ) -> Result<()> {
        let ranks = exchange(&self.group, evidence)?;
        let is_same_step =
            ranks.iter().all(|rank| rank.is_same_step) && self.has_repeatable_kernels;
        let guest =
            ranks.iter().enumerate().find_map(|(rank, own)| Some((rank, own.guest.clone()?)));
        let mut results = Vec::from_iter(ranks.into_iter().flat_map(|rank| rank.own));
        let blame = self.blame_machine(&results, guest.as_ref()).filter(|_| is_same_step);
        if let Some(blame) = blame.as_ref().filter(|_| self.always_stops() || self.audits()) {
            return Err(Error::invalid(format!(
                "{}: {blame}\nhint: so the data is not at fault. A machine has computed wrongly, unless the model \
                 is not deterministic, which --check would show. Start the job again to go on",
                self.name_phase(phase)
            )));
        }
        for result in &mut results {
            result.loss = self.checks.losses.get(result.shard).copied().unwrap_or(result.loss);
        }
        let mut finding = match &Vec::from_iter(origins(&results).filter_map(describe))[..] {
            [] if summary.loss().is_finite() => "the gradient overflows".to_owned(),
            [] => format!("the loss is {}", summary.loss()),
            [only] => only.clone(),
            [first, others @ ..] => {
                let more = isotrain_comm::wording::count(others.len(), "more shard");
                format!("{first}, and {more} went wrong")
            }
        };
        if let Some(blame) = blame {
            finding = format!("{blame}, so a machine may have computed wrongly");
        } else if let Some((rank, _)) = guest.filter(|_| is_same_step) {
            finding +=
                &format!(". Rank {rank} finds the same, so no machine is at fault in this step");
        }
        let message = format!("{}: {finding}", self.name_phase(phase));
        self.skips_in_a_row += 1;
        if self.skips_in_a_row > MOST_SKIPS_IN_A_ROW {
            return Err(Error::NonFinite(format!(
                "{message}, after {MOST_SKIPS_IN_A_ROW} skips in a row"
            )));
        }
        if self.always_stops() {
            return Err(Error::NonFinite(message));
        }
        if self.group.rank() == 0 {
            notice::warn(format!("skipped {message}"));
        }
        summary.means.clear();
        Ok(())
    }
}
