//! Runs of a program that are only tests: `isotrain verify`, and `--check`.
//!
//! The command makes a scratch folder with a [`Request`], and starts the user's program with that
//! folder in [`VARIABLE`]. The program's first run then works there, in place of its own folder. It
//! is steered by its `control`, and leaves an [`Outcome`]. For a replay, `plan` first fills the folder
//! from the run that is to be verified.

mod control;
mod plan;

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

pub(crate) use control::TrialControl;
use serde::{Deserialize, Serialize};

use crate::fingerprint::Difference;
use crate::{Result, files};

/// It names the scratch folder.
pub const VARIABLE: &str = "ISOTRAIN_TRIAL";

const REQUEST_FILE: &str = "request.json";
const OUTCOME_FILE: &str = "outcome.json";
/// Links, since a path need not be text.
const SOURCE_LINK: &str = "source";
const BATCHES_LINK: &str = "batches";

/// What a trial is to do.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Request {
    /// Trains so many steps of a new run, with a checkpoint halfway. Without it, a run is replayed.
    pub new_steps: Option<u64>,
    /// The first step to replay, from 1. The replay begins at the last checkpoint before it.
    pub from: Option<u64>,
    /// The last step to replay.
    pub to: Option<u64>,
    /// The processes, in place of the command's own number.
    pub nproc: Option<usize>,
    /// True if loaders without workers get two, and the others none.
    pub changes_workers: bool,
    /// True if the loop writes down what each sample, attribute and module had.
    pub traces: bool,
    /// True if the loop enters the debugger before the step `from`.
    pub pauses: bool,
}

/// What a trial has found.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// The steps that were finished when it began.
    pub after: u64,
    /// And when it ended.
    pub reached: u64,
    /// The job's.
    pub shards: usize,
    /// This trial's.
    pub ranks: usize,
    /// How many steps matched their fingerprints.
    pub steps_compared: u64,
    /// The steps whose checkpoints matched.
    pub checkpoints_compared: Vec<u64>,
    /// The last step whose fingerprint or checkpoint matched.
    pub last_compared: u64,
    /// The steps whose checkpoints differ, but were saved at another point of the step.
    pub incomparable_checkpoints: Vec<u64>,
    /// The chain's head.
    pub fingerprint: Option<String>,
    /// The first that was found.
    pub difference: Option<Difference>,
    /// How this machine differs from the one that computed that step.
    pub machine: Vec<String>,
}

/// A scratch folder.
#[derive(Debug, Clone)]
pub struct Trial {
    folder: PathBuf,
    /// What it is for.
    pub request: Request,
}

impl Trial {
    /// Makes an empty folder a trial's. Without a `source`, a replay is of the program's own folder.
    pub fn create(
        folder: &Path,
        request: Request,
        source: Option<&Path>,
        batches: Option<&Path>,
    ) -> Result<Self> {
        let trial = Self { folder: std::path::absolute(folder)?, request };
        files::write_atomically(&folder.join(REQUEST_FILE), &files::to_json(&trial.request)?)?;
        if let Some(batches) = batches {
            symlink(std::path::absolute(batches)?, folder.join(BATCHES_LINK))?;
        }
        if source.is_some() {
            trial.prepare(source)?;
        }
        Ok(trial)
    }

    /// The one that this process was started for, if any.
    pub fn current() -> Result<Option<Self>> {
        let Some(folder) = std::env::var_os(VARIABLE).map(PathBuf::from) else { return Ok(None) };
        Ok(Some(Self { request: files::read_json(&folder.join(REQUEST_FILE))?, folder }))
    }

    /// The value for [`VARIABLE`].
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Where the run works.
    pub fn work_dir(&self) -> PathBuf {
        self.folder.join("isotrain-trial")
    }

    /// Where the loop writes its traces.
    pub fn traces(&self) -> PathBuf {
        self.folder.join("traces")
    }

    /// `None` if the program has not got to the trial's end.
    pub fn outcome(&self) -> Option<Outcome> {
        files::read_json(&self.folder.join(OUTCOME_FILE)).ok()
    }

    /// Where the batches of a step, counted from 1, are to be written, if anywhere.
    pub fn batches_of(&self, step: u64) -> Option<PathBuf> {
        let folder = self.folder.join(BATCHES_LINK).read_link().ok()?;
        let Request { from, to, .. } = self.request;
        (from.unwrap_or(1)..=to.unwrap_or(u64::MAX)).contains(&step).then_some(folder)
    }
}

/// The folder that a run works in, given the one that its program names. In a trial it is another.
pub fn work_dir_for(named: Option<&Path>) -> Result<Option<PathBuf>> {
    match Trial::current()? {
        Some(trial) => trial.prepare(named).map(|()| Some(trial.work_dir())),
        None => Ok(named.map(Path::to_owned)),
    }
}
