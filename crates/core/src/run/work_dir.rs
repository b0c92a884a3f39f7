//! A run's folder, as rank 0 sees it: who may use it, and what is there to resume.

use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::checkpoint::{CheckpointFiles, CheckpointStore};
use crate::file_names::{
    BEST_WEIGHTS_FILE, CHECKPOINTS_FOLDER, EMA_WEIGHTS_FILE, LOG_FILE, RUN_FILE, WEIGHTS_FILE,
};
use crate::identity::{AllowedChanges, Identity};
use crate::ownership::{Lock, OwnedFolder, file_id, lost};
use crate::{Error, Result, files};

const VERSION: u64 = 1;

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

/// The identity of the last start of the run in a folder.
pub(crate) fn stored_identity(folder: &Path) -> Result<Identity> {
    let path = folder.join(RUN_FILE);
    if !path.is_file() {
        let folder = folder.display();
        return Err(Error::Setting(format!(
            "{folder} is not a run's folder: it has no {RUN_FILE}"
        )));
    }
    files::read_json(&path).map(|run: RunFile| run.identity)
}

/// The kind of device on which the run in a folder was trained, such as `cpu` or `cuda`.
pub fn device_of_run(folder: &Path) -> Result<String> {
    Ok(stored_identity(folder)?.kind_of_device().into())
}

/// The identity that a run in this folder must match, if the folder has anything to lose.
pub fn identity_to_resume(folder: &Path) -> Option<Identity> {
    let is_empty = CheckpointStore::new(folder).is_empty().unwrap_or(true) && !has_logged(folder);
    let run = files::read_json::<RunFile>(&folder.join(RUN_FILE)).ok();
    run.filter(|_| !is_empty).map(|run| run.identity)
}

/// A run that failed before it logged a line has nothing to lose.
fn has_logged(folder: &Path) -> bool {
    folder.join(LOG_FILE).metadata().is_ok_and(|log| log.len() > 0)
}

/// The folder that a run has locked, and the time at which the run first started.
pub(super) struct AcquiredFolder {
    pub folder: Arc<OwnedFolder>,
    pub started: u64,
}

/// Takes the folder for a run, and returns the checkpoint to go on from, if any.
///
/// Nothing in it changes unless it is new, or holds this same run.
pub(super) fn acquire(
    folder: &Path,
    identity: &Identity,
    now: u64,
    allowed: AllowedChanges,
) -> Result<(AcquiredFolder, Option<CheckpointFiles>)> {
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
    let store = CheckpointStore::new(folder);
    if !run_file.exists()
        && store.is_empty()?
        && let Some(name) = present(&weights).or(present(&[LOG_FILE, CHECKPOINTS_FOLDER]))
    {
        return refuse(format!("already holds {name}, and no {RUN_FILE} of a run to resume"));
    }
    fs_err::create_dir_all(folder)?;
    let lock = Lock::take(folder)?;
    let newest = store.newest_sound()?;
    if newest.is_none()
        && let Some(name) = present(&weights)
    {
        return refuse(format!("holds {name}, and no checkpoint to go on from"));
    }
    let earlier = match &newest {
        Some((_, files)) => {
            files.manifest().map(|manifest| Some((manifest.started, manifest.identity)))?
        }
        None if has_logged(folder) => {
            files::read_json(&run_file).map(|run: RunFile| Some((run.started, run.identity)))?
        }
        None => None,
    };
    if let Some((_, earlier)) = &earlier {
        identity.may_continue(earlier, folder, allowed)?;
    }
    let owned = lock.own(folder)?;
    // In a folder that cannot be changed, a finished run still opens.
    let _ = files::remove_partial_files(folder).and(store.remove_partial_files());
    let started = earlier.map_or(now, |(started, _)| started);
    let described = RunFile { format_version: VERSION, started, identity: identity.clone() };
    files::write_atomically(&run_file, &files::to_json(&described)?)?;
    owned.needs(run_file);
    let files = newest.map(|(id, files)| store.set_aside_after(id).map(|()| files)).transpose()?;
    Ok((AcquiredFolder { folder: owned, started }, files))
}

/// What tells a run's folder from any other that is given its name.
pub(super) fn id_of(folder: &Path) -> Option<(u64, u64)> {
    folder.metadata().ok().as_ref().map(file_id)
}

/// Takes the folder of a rank 0 that is gone, if it is still the one with that `id`.
pub(super) fn take_over(
    folder: &Path,
    id: Option<(u64, u64)>,
    started: u64,
) -> Result<AcquiredFolder> {
    let run_file = folder.join(RUN_FILE);
    let is_same_run = files::read_json(&run_file).is_ok_and(|run: RunFile| run.started == started);
    if id_of(folder) != id || !is_same_run {
        return Err(lost(folder));
    }
    let owned = Lock::take_over(folder)?.own(folder)?;
    owned.needs(run_file);
    files::remove_partial_files(folder).and(CheckpointStore::new(folder).remove_partial_files())?;
    Ok(AcquiredFolder { folder: owned, started })
}
