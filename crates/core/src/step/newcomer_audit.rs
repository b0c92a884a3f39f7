//! A process that has joined a running job must compute its first step as the others would.
//!
//! It has run the program from the top and got what a checkpoint holds. Whatever else the others
//! have changed since, such as a global variable, it lacks. So that step has an [audit](super::audit).

use super::{Recomputation, StepControl};
use crate::agreement::exchange;
use crate::{Error, Result};

#[derive(Debug, Default)]
pub(crate) struct NewcomerAudit {
    /// After which step this process has joined.
    joined_at: Option<u64>,
    /// A step, and the ranks that have joined after it.
    newcomers: (u64, Vec<usize>),
}

impl StepControl {
    pub(crate) fn note_joining(&mut self) {
        self.checks.newcomer_audit.joined_at = Some(self.step());
    }

    fn has_just_joined(&self) -> bool {
        self.checks.newcomer_audit.joined_at == Some(self.step())
    }

    /// After a change of the ranks. Every rank must call it.
    pub(crate) fn find_newcomers(&mut self) -> Result<()> {
        let all = exchange(&self.group, &self.has_just_joined())?;
        let ranks = (0..all.len()).filter(|&rank| all[rank]).collect();
        self.checks.newcomer_audit.newcomers = (self.step(), ranks);
        Ok(())
    }

    /// The current step's audit, if it is a newcomer's first. All newcomers run one program.
    pub(super) fn audit_of_newcomer(&self) -> Option<Recomputation> {
        let (step, newcomers) = &self.checks.newcomer_audit.newcomers;
        let applies = *step == self.step() && self.is_repeatable() && !self.has_unlike_machines();
        let shard = self.shards.of_rank(*newcomers.first().filter(|_| applies)?).start;
        let rank = (0..self.group.world_size()).find(|rank| !newcomers.contains(rank))?;
        Some(Recomputation { shard, rank })
    }

    /// Ends the newcomers. The other ranks get the error of a lost rank, and repeat the step.
    pub(super) fn dismiss_newcomers(&self, phase: &str) -> Error {
        if self.has_just_joined() {
            self.group.give_up_joining(&format!(
                "it computes {} differently from the others\n\
                 hint: keep what changes during the run in the model, or in a hook's saved state. \
                 If the step is not deterministic, --check names the cause",
                self.name_phase(phase)
            ))
        }
        let loss = self.group.meet("the end of an audit").err();
        loss.map_or_else(|| Error::invalid("a new process computes differently"), Error::from)
    }
}
