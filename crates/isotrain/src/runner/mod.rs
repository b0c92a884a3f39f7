//! The runner: how one is set up (here), its loop (`session`), and its way into and out of
//! checkpoints (`resume`).

mod ahead;
mod batches;
mod elastic;
mod hook;
mod resume;
mod session;
mod split;
mod state;
mod update;

use std::path::PathBuf;
use std::time::Duration;

pub use hook::Hook;
use isotrain_core::agreement::Description;
use isotrain_core::run::RunOptions;
pub use state::RunState;
pub use update::Update;

use crate::checkpoint::Best;
use crate::data::Loader;
use crate::metrics::{Goal, Metric};
use crate::{DataParallel, Model, Result, Stage, Summary};

/// How long a run is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Length {
    /// This many passes over the training data.
    Epochs(u64),
    /// This many steps, wherever in an epoch they end.
    Steps(u64),
}

/// Trains a wrapped model on a loader's batches, validates, saves, and calls [`Hook`]s.
///
/// Every rank builds the same runner. Rank 0 shows the progress and writes the files.
pub struct Runner<M: Model> {
    model: M,
    state: RunState,
    train: Loader<M::Batch>,
    val: Option<Loader<M::Batch>>,
    hooks: Vec<Box<dyn Hook>>,
    metrics: Vec<Box<dyn Metric>>,
    options: RunOptions,
    settings: Description,
    start_after: Option<u64>,
}

/// A run that reached its end, or that a hook stopped.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finished<M> {
    /// The trained model.
    pub net: DataParallel<M>,
    /// The last validation.
    pub validation: Option<Summary>,
    /// The best one, with [`Runner::keep_best`].
    pub best: Option<Best>,
    /// The head of the chain of all steps' fingerprints, in hexadecimal. Equal runs have the same.
    pub fingerprint: Option<String>,
}

impl<M: Model<Batch: Send + 'static>> Runner<M> {
    /// A runner whose steps begin with `update`, which may be just an optimizer.
    ///
    /// It counts its steps from 0, also for a model that has been trained before.
    pub fn new(
        net: DataParallel<M>,
        update: impl Into<Update>,
        train: Loader<M::Batch>,
        length: Length,
    ) -> Self {
        let steps_per_epoch = train.steps_per_epoch();
        let max_steps = match length {
            Length::Epochs(epochs) => epochs.saturating_mul(steps_per_epoch),
            Length::Steps(steps) => steps,
        };

        let state = RunState::new(
            net.replica,
            std::any::type_name::<M>(),
            update.into(),
            steps_per_epoch,
            max_steps,
        );
        Self {
            model: net.model,
            state,
            train,
            val: None,
            hooks: Vec::new(),
            metrics: Vec::new(),
            options: RunOptions::default(),
            settings: Description::new(),
            start_after: None,
        }
    }

    /// Adds a later phase to each step, on the same batch: a GAN's second.
    pub fn then_update(mut self, update: Update) -> Self {
        self.state.updates.push(update);
        self
    }

    /// Validates on `val` as the workflow says, and after the last step.
    pub fn validate_on(mut self, val: Loader<M::Batch>) -> Self {
        self.val = Some(val);
        self.options.validates = true;
        self
    }

    /// Sets the stages that repeat. The default is one epoch, then validation.
    pub fn workflow(mut self, stages: &[Stage]) -> Self {
        self.options.workflow = stages.into();
        self
    }

    /// Adds a metric over each validation's outputs. All ranks must add the same ones.
    pub fn metric(mut self, metric: impl Metric + 'static) -> Self {
        self.metrics.push(Box::new(metric));
        self.options.has_metrics = true;
        self
    }

    /// Adds a hook.
    pub fn hook(mut self, hook: impl Hook + 'static) -> Self {
        self.hooks.push(Box::new(hook));
        self
    }

    /// Keeps the logs, the checkpoints and the weights in a folder, which is made if it is missing.
    ///
    /// If the folder holds this same run, it is resumed. If it holds another, the run is refused.
    /// SIGINT, SIGTERM, SIGUSR1 and SIGHUP then make the run save and return
    /// [`Error::Interrupted`](crate::Error::Interrupted).
    pub fn work_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.state.progress.work_dir = Some(folder.into());
        self
    }

    /// Saves once in this many steps. With `None`, the default, it saves after each epoch.
    pub fn checkpoint_every(mut self, steps: impl Into<Option<u64>>) -> Self {
        self.options.checkpoint_every = steps.into();
        self
    }

    /// Sets how many of the newest checkpoints stay. The default is 2, in case one gets damaged.
    pub fn keep_last(mut self, checkpoints: usize) -> Self {
        self.options.keep_last = checkpoints;
        self
    }

    /// Also saves and keeps the checkpoint of the best validation, and its weights as a file.
    pub fn keep_best(mut self, goal: Goal) -> Self {
        self.options.goal = Some(goal.0);
        self
    }

    /// Stops as on a signal, after the first step that ends this long after `run` was called.
    pub fn time_limit(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.options.time_limit = limit.into();
        self
    }

    /// Lets a run resume with another number of shards, which changes its bits.
    pub fn allow_reshard(mut self, allow: bool) -> Self {
        self.options.allowed.reshard = allow;
        self
    }

    /// Lets a run resume on data that has changed, such as after a broken file was removed.
    pub fn allow_new_data(mut self, allow: bool) -> Self {
        self.options.allowed.new_data = allow;
        self
    }

    /// Records a setting of your own that decides the result. A run resumes only if it is unchanged.
    pub fn setting(mut self, name: &str, value: impl ToString) -> Self {
        self.settings.insert(name.into(), value.to_string());
        self
    }

    /// Has a new run begin after so many steps, which another program has trained.
    ///
    /// The data and the schedules go on from there. Load the weights and the optimizers' state first.
    pub fn start_after(mut self, steps: u64) -> Self {
        self.state.progress.go_to(steps);
        self.start_after = Some(steps);
        self
    }

    /// Sets data of your own that goes into every checkpoint.
    pub fn metadata(mut self, metadata: serde_json::Value) -> Self {
        self.state.progress.metadata = metadata;
        self
    }

    /// Sets how many steps a line of the log covers. The default is 50.
    pub fn log_every(mut self, steps: u64) -> Self {
        self.options.log_every = steps;
        self
    }

    /// Sets whether each step gets a fingerprint, by which the run can be verified. By default it does.
    pub fn fingerprints(mut self, takes: bool) -> Self {
        self.options.takes_fingerprints = takes;
        self
    }

    /// Once in this many steps, has another rank compute a shard again, and fails if the two differ.
    pub fn audit_every(mut self, steps: impl Into<Option<u64>>) -> Self {
        self.options.audit_every = steps.into();
        self
    }

    /// Has each rank update a share of the parameters, and keep only their optimizer's state (ZeRO-1).
    ///
    /// The weights and the checkpoints are those of an unsplit run. It is for [`Sgd`](crate::Sgd)
    /// and [`Adam`](crate::Adam), whose [`state`](crate::Optimizer::state) hooks then cannot read.
    pub fn split_optimizer(mut self, splits: bool) -> Self {
        self.options.splits_optimizer = splits;
        self
    }

    /// Sets whether progress is shown on standard error, as it is by default.
    pub fn progress(mut self, show: bool) -> Self {
        self.options.shows_progress = show;
        self
    }

    /// Trains to the end.
    pub fn run(self) -> Result<Finished<M>> {
        session::Session::begin(self)?.run()
    }
}
