use std::time::Duration;

use isotrain_comm::Group;

use super::{RunProgress, Stage};
use crate::agreement::agree;
use crate::identity::{AllowedChanges, Identity};
use crate::step::StepControl;
use crate::{Error, Goal, Result};

/// How `isotrain launch --audit-every` reaches a script's runs.
pub const AUDIT_VARIABLE: &str = "ISOTRAIN_AUDIT_EVERY";

/// How a run validates, logs, saves and stops.
#[derive(Debug, Clone)]
pub struct RunOptions {
    /// The stages that repeat.
    pub workflow: Vec<Stage>,
    /// True if there is validation data.
    pub validates: bool,
    /// True if metrics need the validation's outputs on rank 0.
    pub has_metrics: bool,
    /// True if hooks may swap the weights for a validation. A checkpoint then comes before each.
    pub saves_before_validation: bool,
    /// Steps in a line of the log.
    pub log_every: u64,
    /// True if progress is shown on standard error.
    pub shows_progress: bool,
    /// Steps between checkpoints, or `None` for an epoch.
    pub checkpoint_every: Option<u64>,
    /// How many of the newest checkpoints stay.
    pub keep_last: usize,
    /// The value whose best checkpoint stays too.
    pub goal: Option<Goal>,
    /// The time after which the run saves and stops.
    pub time_limit: Option<Duration>,
    /// What may differ from the run that is resumed.
    pub allowed: AllowedChanges,
    /// True if each step gets a fingerprint.
    pub takes_fingerprints: bool,
    /// Steps between audits, if there are any.
    pub audit_every: Option<u64>,
    /// True if each rank updates a share of the parameters, and keeps only their optimizer's state.
    pub splits_optimizer: bool,
}

impl Default for RunOptions {
    fn default() -> Self {
        Self {
            workflow: vec![Stage::TrainEpochs(1), Stage::Validate],
            validates: false,
            has_metrics: false,
            saves_before_validation: false,
            log_every: 50,
            shows_progress: true,
            checkpoint_every: None,
            keep_last: 2,
            goal: None,
            time_limit: None,
            allowed: AllowedChanges::default(),
            takes_fingerprints: true,
            audit_every: None,
            splits_optimizer: false,
        }
    }
}

impl RunOptions {
    pub(super) fn check(&self, run: &RunProgress, steps: &StepControl) -> Result<()> {
        let counts = [
            ("log_every", self.log_every),
            ("checkpoint_every", self.checkpoint_every.unwrap_or(1)),
            ("audit_every", self.audit_every.unwrap_or(1)),
            ("keep_last", self.keep_last as u64),
        ];
        if let Some((name, _)) = counts.iter().find(|(_, count)| *count == 0) {
            return Err(Error::Setting(format!("{name} must be at least 1")));
        }
        if self.time_limit.is_some() && run.work_dir().is_none() {
            return Err(Error::Setting("time_limit needs a work_dir, to save the run in".into()));
        }
        if self.audit_every.is_some() && !steps.has_repeatable_kernels {
            return Err(Error::Setting(
                "an audit needs kernels that repeat their bits, and `deterministic` is off".into(),
            ));
        }
        Ok(())
    }

    pub(super) fn compare_ranks(
        &self,
        group: &Group,
        identity: &Identity,
        run: &RunProgress,
    ) -> Result<()> {
        let mut job = identity.description();
        job.insert("workflow".into(), format!("{:?}", self.workflow));
        job.insert("log_every".into(), self.log_every.to_string());
        job.insert("checkpoint_every".into(), format!("{:?}", self.checkpoint_every));
        job.insert("fingerprints".into(), self.takes_fingerprints.to_string());
        job.insert("audit_every".into(), format!("{:?}", self.audit_every));
        job.insert("split_optimizer".into(), self.splits_optimizer.to_string());
        // Only rank 0 uses these, but every rank takes part in saving and in gathering outputs.
        job.extend(run.work_dir().map(|_| ("work_dir".into(), "given".into())));
        job.extend(self.has_metrics.then(|| ("metrics".into(), "given".into())));
        agree(group, "runs", &job)
    }
}
