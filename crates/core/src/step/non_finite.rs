//! What follows a phase whose loss or gradient is NaN or infinite.

use super::{NonFinite, StepControl};
use crate::agreement::exchange;
use crate::{Error, Result, Summary, notice};

/// Beyond this the weights are at fault, not the batches, and skipping would go on for ever.
const MOST_SKIPS_IN_A_ROW: u32 = 30;

/// What one shard gave, when a loop ran the failed phase again to find the cause.
#[derive(Debug)]
pub struct ShardFault {
    /// The shard's number.
    pub shard: usize,
    /// Its samples' numbers.
    pub indices: Vec<usize>,
    /// Its loss.
    pub loss: f64,
    /// The first parameter whose gradient is not finite, if any.
    pub parameter: Option<String>,
}

impl ShardFault {
    fn describe(&self) -> Option<String> {
        let what = match &self.parameter {
            _ if !self.loss.is_finite() => format!("the loss is {}", self.loss),
            Some(name) => format!("the gradient of `{name}` is not finite"),
            None => return None,
        };
        Some(format!("{what} in shard {}, on samples {:?}", self.shard, self.indices))
    }
}

impl StepControl {
    /// True if a non-finite value always ends the run, so that the CPU can queue the next step on a
    /// device without reading this step's loss.
    pub fn always_stops_on_non_finite(&self) -> bool {
        self.scaler.is_none() && self.settings.on_non_finite == NonFinite::Stop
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

    /// Names the shard at fault, and fails unless the phase may be skipped. Every rank must call it.
    pub fn reject_phase(
        &mut self,
        phase: &str,
        summary: &mut Summary,
        shards: &[ShardFault],
    ) -> Result<()> {
        let own = Vec::from_iter(shards.iter().filter_map(ShardFault::describe));
        let finding = match &exchange(&self.group, &own)?.concat()[..] {
            [] if summary.loss().is_finite() => "the gradient overflows".to_owned(),
            [] => format!("the loss is {}", summary.loss()),
            [only] => only.clone(),
            [first, others @ ..] => {
                let more = isotrain_comm::wording::count(others.len(), "more shard");
                format!("{first}, and {more} went wrong")
            }
        };
        let message = format!("{}: {finding}", self.name_phase(phase));
        self.skips_in_a_row += 1;
        if self.skips_in_a_row > MOST_SKIPS_IN_A_ROW {
            return Err(Error::NonFinite(format!(
                "{message}, after {MOST_SKIPS_IN_A_ROW} skips in a row"
            )));
        }
        if self.settings.on_non_finite == NonFinite::Stop {
            return Err(Error::NonFinite(message));
        }
        if self.group.rank() == 0 {
            notice::warn(format!("skipped {message}"));
        }
        summary.means.clear();
        Ok(())
    }
}
