//! A run's folder, as rank 0 sees it: who may use it, and what is there to resume.

use std::fs::{File, TryLockError};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Identity;
use super::identity::Allowed;
use crate::checkpoint::{Files, Store, VERSION};
use crate::{Error, Result, files};

/// The file in a work folder that holds the last weights.
pub const WEIGHTS_FILE: &str = "model.safetensors";
/// The file in a work folder that holds the weights of the best validation.
pub const BEST_WEIGHTS_FILE: &str = "model-best.safetensors";
/// The file in a work folder that holds the moving average of the weights.
pub const EMA_WEIGHTS_FILE: &str = "model-ema.safetensors";
/// The file in a work folder that holds the log.
pub const LOG_FILE: &str = "log.jsonl";
/// The file in a work folder that lists the samples that were skipped as unreadable.
pub const UNREADABLE_FILE: &str = "unreadable.jsonl";
/// The folder in a work folder that holds the checkpoints.
pub const CHECKPOINTS_FOLDER: &str = "checkpoints";
/// The file that marks a work folder as a run's.
pub const RUN_FILE: &str = "run.json";
const LOCK_FILE: &str = ".lock";

#[derive(Serialize, Deserialize)]
struct RunFile {
    format_version: u64,
    /// In seconds since 1970.
    started: u64,
    identity: Identity,
}

/// The number of shards of the run in a work folder, if it holds one.
#[doc(hidden)]
pub fn shards_of_run(folder: &Path) -> Option<usize> {
    files::read_json::<RunFile>(&folder.join(RUN_FILE)).ok().map(|run| run.identity.shards)
}

/// No other job can use the folder while this lives. A killed process gives it up by itself.
pub(super) struct Claim {
    _lock: File,
    pub started: u64,
}

/// Takes the folder for a run, and returns the checkpoint to go on from, if any.
///
/// Nothing in it changes unless it is new, or holds this same run.
pub(super) fn claim(
    folder: &Path,
    identity: &Identity,
    now: u64,
    allowed: Allowed,
) -> Result<(Claim, Option<Files>)> {
    let refuse = |why: String| {
        Err(Error::Setting(format!(
            "{} {why}\nhint: choose another folder, or remove this one",
            folder.display()
        )))
    };
    let present =
        |names: &[&'static str]| names.iter().copied().find(|name| folder.join(name).exists());
    let weights = [WEIGHTS_FILE, BEST_WEIGHTS_FILE, EMA_WEIGHTS_FILE];
    let run_file = folder.join(RUN_FILE);
    let store = Store::new(folder);
    if !run_file.exists()
        && store.is_empty()?
        && let Some(name) = present(&weights).or(present(&[LOG_FILE, CHECKPOINTS_FOLDER]))
    {
        return refuse(format!("already holds {name}, and no {RUN_FILE} of a run to resume"));
    }
    fs_err::create_dir_all(folder)?;
    let lock = fs_err::OpenOptions::new()
        .create(true)
        .append(true)
        .open(folder.join(LOCK_FILE))?
        .into_file();
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => {
            return Err(Error::invalid(format!("another job is writing to {}", folder.display())));
        }
        Err(TryLockError::Error(error)) => {
            return Err(Error::invalid(format!("cannot lock {}: {error}", folder.display())));
        }
        Ok(()) => {}
    }

    let newest = store.newest_sound()?;
    if newest.is_none()
        && let Some(name) = present(&weights)
    {
        return refuse(format!("holds {name}, and no checkpoint to go on from"));
    }
    // A run that failed before it logged a line has nothing to lose.
    let has_logged = folder.join(LOG_FILE).metadata().is_ok_and(|log| log.len() > 0);
    let earlier = match &newest {
        Some((_, files)) => {
            files.manifest().map(|manifest| Some((manifest.started, manifest.identity)))?
        }
        None if has_logged => {
            files::read_json(&run_file).map(|run: RunFile| Some((run.started, run.identity)))?
        }
        None => None,
    };
    if let Some((_, earlier)) = &earlier {
        identity.may_continue(earlier, folder, allowed)?;
    }
    let started = earlier.map_or(now, |(started, _)| started);
    let described = RunFile { format_version: VERSION, started, identity: identity.clone() };
    files::write_atomically(&run_file, &files::to_json(&described)?)?;
    let files = newest.map(|(id, files)| store.set_aside_after(id).map(|()| files)).transpose()?;
    Ok((Claim { _lock: lock, started }, files))
}
