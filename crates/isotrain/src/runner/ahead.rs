//! Lets the host queue a step while a GPU still works on the one before, so that it never idles.

use isotrain_torch::PendingCopy;

use super::update::{join_phases, note_norm};
use crate::data::ShardBatch;
use crate::parallel::{Fetch, PendingPhase};
use crate::{Hook, Model, Result, RunState, Summary};

/// A training step that has been queued on the device, and whose values have not been read.
pub(super) struct QueuedStep<B> {
    /// Kept so that a shard whose numbers are not finite can be found.
    batch: Vec<ShardBatch<B>>,
    phases: Vec<(PendingPhase, Option<PendingCopy>)>,
    unreadable: usize,
}

/// True if nothing on this rank needs a step's values before the next step is queued.
pub(super) fn may_run_ahead(state: &RunState, hooks: &[Box<dyn Hook>]) -> bool {
    state.replica.can_run_ahead()
        && state.updates.iter().all(|update| update.optimizer.is_fused(state.parameters()))
        && !hooks.iter().any(|hook| hook.waits_for_steps())
}

impl<B> QueuedStep<B> {
    pub fn queue(
        state: &mut RunState,
        model: &impl Model<Batch = B>,
        batch: Vec<ShardBatch<B>>,
        fetch: Fetch<B>,
    ) -> Result<Self> {
        let mut phases = Vec::new();
        for update in &mut state.updates {
            let pending = state.replica.train_ahead(&update.work((model, &batch, fetch)))?;
            phases.push((pending, update.apply(&state.replica)?));
        }
        Ok(Self { batch, phases, unreadable: state.unreadable().len() })
    }

    /// Waits for this step, and for none that was queued after it.
    pub fn read(
        self,
        state: &mut RunState,
        model: &impl Model<Batch = B>,
        fetch: Fetch<B>,
    ) -> Result<Summary> {
        let mut summaries = Vec::new();
        for (update, (pending, norm)) in state.updates.iter().zip(self.phases) {
            let mut summary =
                state.replica.check(pending, &update.work((model, &self.batch, fetch)))?;
            note_norm(&mut summary, norm)?;
            summaries.push(summary);
        }
        Ok(join_phases(&state.updates, summaries, self.unreadable))
    }
}
