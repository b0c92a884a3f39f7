//! The training loop.

mod hook;
mod state;

use std::path::PathBuf;

pub use hook::Hook;
pub use state::{Mode, RunState};

use crate::data::{Batches, Loader, ShardBatch};
use crate::hooks::{JsonLog, Progress};
use crate::parallel::agree;
use crate::{DataParallel, Error, Model, Optimizer, Phase, Result, Summary};

/// How long a run is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Length {
    /// This many passes over the training data.
    Epochs(u64),
    /// This many steps, wherever in an epoch they end.
    Steps(u64),
}

/// Trains a wrapped model on a loader's batches, validates after each epoch, and calls [`Hook`]s.
///
/// Every rank builds the same runner. Rank 0 shows the progress and writes the files.
pub struct Runner<M: Model> {
    model: M,
    state: RunState,
    train: Loader<M::Batch>,
    val: Option<Loader<M::Batch>>,
    hooks: Vec<Box<dyn Hook>>,
    log_every: u64,
    progress: bool,
}

impl<M: Model<Batch: Send + 'static>> Runner<M> {
    /// A runner whose steps have one phase.
    pub fn new(
        net: DataParallel<M>,
        optimizer: impl Optimizer + 'static,
        train: Loader<M::Batch>,
        length: Length,
    ) -> Self {
        let steps_per_epoch = train.steps_per_epoch();
        let max_steps = match length {
            Length::Epochs(epochs) => epochs.saturating_mul(steps_per_epoch),
            Length::Steps(steps) => steps,
        };
        let state = RunState::new(net.replica, Box::new(optimizer), steps_per_epoch, max_steps);
        Self {
            model: net.model,
            state,
            train,
            val: None,
            hooks: Vec::new(),
            log_every: 50,
            progress: true,
        }
    }

    /// Validates on `val` after each epoch, and after the last step.
    pub fn validate_on(mut self, val: Loader<M::Batch>) -> Self {
        self.val = Some(val);
        self
    }

    /// Writes `log.jsonl` and `model.safetensors` to a folder, which is made if it is missing.
    ///
    /// The run fails at its start if either file exists.
    pub fn work_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.state.work_dir = Some(folder.into());
        self
    }

    /// Sets how many steps a line of `log.jsonl` covers. The default is 50.
    pub fn log_every(mut self, steps: u64) -> Self {
        self.log_every = steps;
        self
    }

    /// Sets whether progress is shown on standard error, as it is by default.
    pub fn progress(mut self, show: bool) -> Self {
        self.progress = show;
        self
    }

    /// Adds a hook.
    pub fn hook(mut self, hook: impl Hook + 'static) -> Self {
        self.hooks.push(Box::new(hook));
        self
    }

    /// Trains to the end, and returns the model with the last validation's summary.
    pub fn run(mut self) -> Result<(DataParallel<M>, Option<Summary>)> {
        self.prepare()?;
        self.call(Hook::before_run)?;
        let steps = self.state.step()..self.state.max_steps();
        let mut batches = self.train.steps(self.state.replica.shards, steps);
        while self.state.goes_on()? {
            self.train_epoch(&mut batches)?;
            self.validate()?;
        }
        if let Some(folder) = self.state.work_dir() {
            self.state.replica.save(&folder.join(WEIGHTS_FILE))?;
        }
        self.call(Hook::after_run)?;
        Ok((DataParallel { model: self.model, replica: self.state.replica }, self.state.validation))
    }

    fn prepare(&mut self) -> Result<()> {
        let describe = |loader: &Loader<M::Batch>| {
            let (samples, contents, options) =
                (loader.samples(), loader.fingerprint(), loader.options());
            let order = if options.shuffle {
                format!("shuffled by seed {}", options.seed)
            } else {
                "in order".into()
            };
            let batches = format!("{} batches of {}", loader.steps_per_epoch(), options.batch_size);
            format!("{samples} samples (fingerprint {contents:x}) in {batches}, {order}")
        };
        let mut job = vec![
            ("length", format!("{} steps", self.state.max_steps())),
            ("training data", describe(&self.train)),
        ];
        job.extend(self.val.as_ref().map(|val| ("validation data", describe(val))));
        agree(
            self.state.group(),
            "runs",
            &job.into_iter().map(|(name, value)| (name.into(), value)).collect(),
        )?;

        if self.log_every == 0 {
            return Err(Error::Setting("log_every must be at least 1".into()));
        }
        if self.state.group().rank() == 0 {
            if let Some(folder) = self.state.work_dir() {
                if let Some(taken) =
                    [WEIGHTS_FILE, LOG_FILE].iter().find(|name| folder.join(name).exists())
                {
                    let folder = folder.display();
                    return Err(Error::Setting(format!(
                        "{folder} already holds a run ({taken})\nhint: choose another folder, or remove this one"
                    )));
                }
                fs_err::create_dir_all(folder)?;
                self.hooks.push(Box::new(JsonLog::create(&folder.join(LOG_FILE), self.log_every)?));
            }
            if self.progress {
                self.hooks.push(Box::new(Progress::new()));
            }
        }
        self.hooks.sort_by_key(|hook| hook.priority());
        Ok(())
    }

    fn train_epoch(&mut self, batches: &mut Batches<M::Batch>) -> Result<()> {
        self.state.begin_train_epoch();
        self.call(Hook::before_train_epoch)?;
        for batch in batches {
            self.train_step(&batch?)?;
            if self.state.step_in_epoch() == self.state.steps_per_epoch()
                || !self.state.goes_on()?
            {
                break;
            }
        }
        self.call(Hook::after_train_epoch)
    }

    fn train_step(&mut self, batch: &[ShardBatch<M::Batch>]) -> Result<()> {
        self.call(Hook::before_train_step)?;
        let state = &mut self.state;
        let summary = state.replica.train(&self.model, &Phase::default(), batch)?;
        if !summary.loss().is_finite() {
            let (loss, step) = (summary.loss(), state.step() + 1);
            return Err(Error::invalid(format!(
                "the loss is {loss} at step {step}\nhint: a lower learning rate may help"
            )));
        }
        state.optimizer.step(&state.replica.parameters)?;
        state.finish_step(summary);
        self.call(Hook::after_train_step)
    }

    fn validate(&mut self) -> Result<()> {
        let Some(val) = &self.val else { return Ok(()) };
        let batches = val.epoch(self.state.replica.shards, 0);
        self.state.begin_val_epoch(val.steps_per_epoch());
        self.call(Hook::before_val_epoch)?;
        for batch in batches {
            self.call(Hook::before_val_step)?;
            let summary = self.state.replica.validate(&self.model, &batch?)?;
            self.state.finish_step(summary);
            self.call(Hook::after_val_step)?;
        }
        self.state.validation = Some(self.state.epoch_summary().clone());
        self.call(Hook::after_val_epoch)
    }

    fn call(
        &mut self,
        point: fn(&mut (dyn Hook + 'static), &mut RunState) -> Result<()>,
    ) -> Result<()> {
        self.hooks.iter_mut().try_for_each(|hook| point(hook.as_mut(), &mut self.state))
    }
}

/// The file in a work folder that holds the last weights.
pub const WEIGHTS_FILE: &str = "model.safetensors";
/// The file in a work folder that holds the log.
pub const LOG_FILE: &str = "log.jsonl";
