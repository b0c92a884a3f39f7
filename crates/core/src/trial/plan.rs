//! Chooses the steps of a replay, and gives it a folder that looks as the run's did before them.

use std::os::unix::fs::symlink;
use std::path::Path;

use isotrain_comm::wording::shown;
use serde::{Deserialize, Serialize};

use super::{Request, SOURCE_LINK, Trial};
use crate::checkpoint::CheckpointStore;
use crate::file_names::{CHECKPOINTS_FOLDER, FINGERPRINTS_FILE};
use crate::fingerprint::Record;
use crate::run::{Starts, stored_identity};
use crate::{Error, Result, files, notice};

const PLAN_FILE: &str = "plan.json";
/// The files with these endings describe a run. Its weights are not needed.
const COPIED_ENDINGS: [&str; 3] = ["json", "jsonl", "toml"];

/// It is fixed once, since the run may still be training.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Plan {
    pub last: u64,
    /// The steps and names of the checkpoints on the way.
    pub checkpoints: Vec<(u64, String)>,
}

impl Trial {
    pub(super) fn plan(&self) -> Result<Plan> {
        files::read_json(&self.folder.join(PLAN_FILE))
    }

    /// Whichever process comes first does the work.
    pub(super) fn prepare(&self, source: Option<&Path>) -> Result<()> {
        if self.request.new_steps.is_some() || self.folder.join(PLAN_FILE).exists() {
            return Ok(());
        }
        let turn = fs_err::File::open(&self.folder)?;
        turn.file().lock()?;
        if self.folder.join(PLAN_FILE).exists() {
            return Ok(());
        }
        let source = source.ok_or_else(|| {
            Error::Setting("the run has no work_dir, and so no record to verify".into())
        })?;
        stored_identity(source)?;
        let (store, work_dir) = (CheckpointStore::new(source), self.work_dir());
        let kept = store.all()?;
        let end =
            Record::read(source)?.last_step(source).max(kept.last().map_or(0, |(step, _)| *step));
        let steps = Vec::from_iter(kept.iter().map(|(step, _)| *step));
        let (after, last) = self.request.choose_steps(source, &steps, end)?;

        let checkpoints = work_dir.join(CHECKPOINTS_FOLDER);
        fs_err::create_dir_all(&checkpoints)?;
        let start = kept.iter().rfind(|(step, _)| *step == after).map(|(_, path)| path.clone());
        // A replay writes no checkpoint, and all else that it may do there is to remove these links.
        for path in start.into_iter().chain(store.frozen_files()) {
            symlink(
                std::path::absolute(&path)?,
                checkpoints.join(path.file_name().unwrap_or_default()),
            )?;
        }
        for path in fs_err::read_dir(source)?.flatten().map(|entry| entry.path()) {
            let has_ending =
                COPIED_ENDINGS.iter().any(|own| path.extension() == Some(own.as_ref()));
            if (has_ending || path.ends_with(FINGERPRINTS_FILE)) && path.is_file() {
                // Not `copy`, which would keep a read-only file so.
                let mut copy =
                    fs_err::File::create(work_dir.join(path.file_name().unwrap_or_default()))?;
                std::io::copy(&mut fs_err::File::open(&path)?, &mut copy)?;
            }
        }
        symlink(std::path::absolute(source)?, self.folder.join(SOURCE_LINK))?;
        let on_the_way = kept.iter().filter(|(step, _)| (after + 1..=last).contains(step));
        let named = |(step, path): &(u64, std::path::PathBuf)| {
            (*step, path.file_name().unwrap_or_default().to_string_lossy().into_owned())
        };
        let plan = Plan { last, checkpoints: on_the_way.map(named).collect() };
        files::write_atomically(&self.folder.join(PLAN_FILE), &files::to_json(&plan)?)
    }
}

impl Request {
    /// The steps that are finished before the replay, and after it. The run has got to `end`.
    fn choose_steps(&self, source: &Path, kept: &[u64], end: u64) -> Result<(u64, u64)> {
        let refuse = |problem: String| {
            Err(Error::Setting(format!("the run in {} {problem}", shown(source))))
        };
        let (first, last) = (self.from.unwrap_or(1), self.to.unwrap_or(end));
        if end == 0 {
            return refuse("has no fingerprint and no checkpoint to verify".into());
        }
        if first.max(last) > end {
            return refuse(format!("has got to step {end}, and not to {}", first.max(last)));
        }
        // The settings that the earlier steps had are gone.
        let change = Starts::read(source).last_change();
        let starts = [0].into_iter().chain(kept.iter().copied()).filter(|&step| step >= change);
        let changed =
            format!("was made longer, or got other shards, data or devices, after step {change}");
        match (starts.clone().rfind(|&step| step < first), starts.min().filter(|&step| step < last))
        {
            (Some(after), _) => Ok((after, last)),
            (None, Some(after)) if self.from.is_none() => {
                notice::info(format!(
                    "the run {changed}, so the replay begins at the checkpoint of step {after}"
                ));
                Ok((after, last))
            }
            _ => refuse(format!(
                "{changed}, and has no checkpoint since then from which to replay these steps"
            )),
        }
    }
}
