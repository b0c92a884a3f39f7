//! What Python has planned for a run, as the core's options and identity.

use std::path::PathBuf;
use std::time::Duration;

use isotrain_core::agreement::Description;
use isotrain_core::identity::{AllowedChanges, Identity};
use isotrain_core::run::{RunOptions, RunProgress, Stage};
use isotrain_core::tensor::Named;
use pyo3::prelude::*;

use crate::errors::parse;
use crate::schedule::{GoalSpec, goal};
use crate::steps::StepControl;

/// `_runner.plan.RunPlan`.
#[derive(FromPyObject)]
pub(super) struct RunPlan {
    /// JSON, as are the validation sets'. A set without a name is the only one.
    train: String,
    val: Named<String>,
    /// Steps or epochs of training, with 0 for a validation.
    workflow: Vec<u64>,
    workflow_counts_epochs: bool,
    saves_before_validation: bool,
    pub start_after: u64,
    pub meta: String,
    pub options: Options,
    identity: IdentityParts,
}

/// `_runner.plan.RunOptions`.
#[derive(FromPyObject)]
pub(super) struct Options {
    pub work_dir: Option<PathBuf>,
    has_metrics: bool,
    checkpoint_every: Option<u64>,
    keep_last: usize,
    keep_best: Option<GoalSpec>,
    time_limit: Option<f64>,
    log_every: u64,
    shows_progress: bool,
    allow_reshard: bool,
    allow_new_data: bool,
    fingerprints: bool,
    audit_every: Option<u64>,
    split_optimizer: bool,
}

/// `_runner.plan.IdentityParts`. The lists are of JSON texts.
#[derive(FromPyObject)]
struct IdentityParts {
    settings: Description,
    frozen_parameters: usize,
    device: Option<String>,
    updates: Vec<String>,
    hooks: Vec<String>,
    torch_schedulers: Vec<String>,
}

impl RunPlan {
    pub fn run_options(&self) -> PyResult<RunOptions> {
        let options = &self.options;
        let stage = |&count: &u64| match count {
            0 => Stage::Validate,
            _ if self.workflow_counts_epochs => Stage::TrainEpochs(count),
            _ => Stage::TrainSteps(count),
        };
        Ok(RunOptions {
            workflow: self.workflow.iter().map(stage).collect(),
            validates: !self.val.is_empty(),
            saves_before_validation: self.saves_before_validation,
            has_metrics: options.has_metrics,
            log_every: options.log_every,
            shows_progress: options.shows_progress,
            checkpoint_every: options.checkpoint_every,
            keep_last: options.keep_last,
            goal: options.keep_best.as_ref().map(goal).transpose()?,
            time_limit: options
                .time_limit
                .and_then(|limit| Duration::try_from_secs_f64(limit).ok()),
            takes_fingerprints: options.fingerprints,
            audit_every: options.audit_every,
            splits_optimizer: options.split_optimizer,
            allowed: AllowedChanges {
                reshard: options.allow_reshard,
                new_data: options.allow_new_data,
            },
        })
    }

    pub fn identity(&self, steps: &StepControl, run: &RunProgress) -> PyResult<Identity> {
        let parts = &self.identity;
        let mut identity = Identity::new(
            steps.0.shards.count(),
            run.length_in_epochs().unwrap_or(run.max_steps()),
            parts.settings.clone(),
            steps.0.settings(parts.frozen_parameters),
            parts.device.clone(),
        );
        if run.length_in_epochs().is_some() {
            identity.count_epochs();
        }
        let val = self.val.get("").map(|val| parse("data", val)).transpose()?;
        identity.set_data(parse("data", &self.train)?, val);
        for (name, val) in self.val.iter().filter(|(name, _)| !name.is_empty()) {
            identity.add_named_validation(name, parse("data", val)?);
        }
        for update in &parts.updates {
            identity.add_update(parse("optimizer", update)?);
        }
        for hook in &parts.hooks {
            identity.add_hook(parse("hook", hook)?);
        }
        for scheduler in &parts.torch_schedulers {
            identity.add_torch_scheduler(parse("scheduler", scheduler)?);
        }
        if self.start_after > 0 {
            identity.set_start_after(self.start_after);
        }
        Ok(identity)
    }
}
