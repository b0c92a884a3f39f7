//! What a run asks of its steps beside training: digests, audits, and batches to skip.

use super::newcomer_audit::NewcomerAudit;
use super::{ShardResult, StepControl, Totals};
use crate::agreement::exchange;
use crate::run::SkippedSteps;
use crate::{Result, Summary};

/// This rank's part of a phase's fingerprint.
#[derive(Debug)]
pub(crate) struct PhaseDigests {
    /// Of all shards.
    pub losses: Vec<u64>,
    pub gradient_share: u64,
}

/// Outside a run, it asks for nothing.
#[derive(Debug, Default)]
pub(crate) struct Checks {
    pub takes_fingerprints: bool,
    pub is_elastic: bool,
    /// Those of the step whose values are being read.
    pub phases: Vec<PhaseDigests>,
    /// Each shard's loss in the last phase.
    pub losses: Vec<f64>,
    pub audit_every: Option<u64>,
    pub has_warned_of_staying: bool,
    /// What this rank has computed in the audit that is under way.
    pub audited: Vec<ShardResult>,
    pub newcomer_audit: NewcomerAudit,
    pub skipped: SkippedSteps,
}

impl StepControl {
    /// True if [`note_phase`](Self::note_phase) needs the gradient's digest.
    pub fn takes_fingerprints(&self) -> bool {
        self.checks.takes_fingerprints
    }

    /// Takes a training phase's values, once they are known.
    ///
    /// `gradient_share` is this rank's part of the gradient's digest. It is 0 for a gradient that is
    /// not finite, since the bits of a NaN depend on the order of the sum.
    pub fn note_phase(&mut self, totals: &Totals, mut gradient_share: u64) -> Result<()> {
        self.checks.losses = totals.losses.iter().map(|loss| loss.value).collect();
        if self.checks.takes_fingerprints {
            // At once, since a rank that is lost later would take its share with it.
            if self.is_elastic() {
                gradient_share =
                    exchange(&self.group, &gradient_share)?.into_iter().fold(0, u64::wrapping_add);
            }
            let losses = totals.losses.iter().map(|loss| loss.digest).collect();
            self.checks.phases.push(PhaseDigests { losses, gradient_share });
        }
        Ok(())
    }

    /// The values of the current phase, if a rewind has asked to skip its step's batch.
    pub fn skipped_phase(&self) -> Option<Summary> {
        self.skips(self.step() + 1).then(|| Summary { skipped: 1, ..Summary::default() })
    }

    /// True if a step, counted from 1, is to compute nothing.
    pub fn skips(&self, step: u64) -> bool {
        self.checks.skipped.iter().any(|&[first, last]| (first..=last).contains(&step))
    }

    /// For a model that goes on in a loop of the user's own.
    pub fn leave_run(&mut self) {
        self.checks = Checks::default();
    }
}
