//! Finds the ranks that keep the others waiting in a collective over a network.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::Failure;
use crate::elastic::Id;
use crate::notice::{self, WarningBackoff};

/// A waiting rank says so every second.
const STILL_WAITING: Duration = Duration::from_secs(3);
const CALL: &str = "a collective";

#[derive(Default)]
pub(super) struct Stalls {
    /// When each rank last said that it was waiting.
    waiting: BTreeMap<Id, Instant>,
    backoff: WarningBackoff,
}

impl Stalls {
    /// Takes the word of one of the `ranks` that it has `waited`. Fails if that is over the `limit`.
    pub fn record(
        &mut self,
        (id, waited): (Id, Duration),
        ranks: &[Id],
        limit: Duration,
        name: impl Fn(&[Id]) -> String,
    ) -> Result<(), Failure> {
        if waited.is_zero() {
            self.waiting.remove(&id);
            self.backoff = WarningBackoff::default();
            return Ok(());
        }
        self.waiting.insert(id, Instant::now());
        // By then, every rank that waits has said so.
        let is_over = waited >= limit.max(2 * STILL_WAITING);
        if !is_over && !self.backoff.is_due(waited) {
            return Ok(());
        }
        let is_late =
            |id: &Id| self.waiting.get(id).is_none_or(|said| said.elapsed() > STILL_WAITING);
        let late = Vec::from_iter(ranks.iter().copied().filter(is_late));
        match (is_over, late.is_empty()) {
            (true, true) => Err(Failure::new(format!(
                "all ranks are in {CALL}, and it did not finish within {limit:?}: a link between two hosts is too slow"
            ))),
            (true, false) => Err(Failure::new(notice::stuck(&name(&late), CALL, limit))),
            (false, true) => Ok(()),
            (false, false) => {
                notice::warn(notice::waiting(&name(&late), CALL, waited));
                Ok(())
            }
        }
    }
}
