//! A run's `checkpoints/` folder. Whatever has a checkpoint's name there was once whole.

use std::io;
use std::path::{Path, PathBuf};

use super::format::{self, CheckpointFiles, Unusable};
use super::frozen::is_frozen_file;
use super::{Checkpoint, SCORED, open_frozen};
use crate::file_names::{
    BEST_WEIGHTS_FILE, CHECKPOINTS_FOLDER, FINGERPRINTS_FILE, LOG_FILE, WEIGHTS_FILE,
};
use crate::tensor::{HostTensor, Named, TensorBytes};
use crate::{Error, Result, files, notice, ownership, tensor_file};

/// Where a checkpoint is until it is whole, and where an old one goes to be removed.
const PARTIAL: &str = ".partial";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id {
    step: u64,
    /// Above 0 while a step that is saved again, after its validation, replaces the earlier save.
    revision: u64,
}

impl Id {
    fn name(self) -> String {
        let revision =
            if self.revision > 0 { format!(".{}", self.revision) } else { String::new() };
        format!("step-{:08}{revision}", self.step)
    }

    fn parse(name: &str) -> Option<Self> {
        let numbers = name.strip_prefix("step-")?;
        let (step, revision) = numbers.split_once('.').unwrap_or((numbers, "0"));
        Some(Self { step: step.parse().ok()?, revision: revision.parse().ok()? })
            .filter(|id| id.name() == name)
    }
}

#[derive(Debug, Clone)]
pub struct CheckpointStore {
    work_dir: PathBuf,
    folder: PathBuf,
}

impl CheckpointStore {
    pub fn new(work_dir: &Path) -> Self {
        Self { work_dir: work_dir.into(), folder: work_dir.join(CHECKPOINTS_FOLDER) }
    }

    fn path(&self, id: Id) -> PathBuf {
        self.folder.join(id.name())
    }

    /// Oldest first.
    fn list(&self) -> io::Result<Vec<Id>> {
        let mut ids = Vec::new();
        if self.folder.exists() {
            for entry in fs_err::read_dir(&self.folder)? {
                ids.extend(entry?.file_name().to_str().and_then(Id::parse));
            }
        }
        ids.sort();
        Ok(ids)
    }

    /// Each checkpoint's step and folder, oldest first.
    pub fn all(&self) -> io::Result<Vec<(u64, PathBuf)>> {
        Ok(self.list()?.into_iter().map(|id| (id.step, self.path(id))).collect())
    }

    /// The files of frozen weights, which the checkpoints share.
    pub fn frozen_files(&self) -> Vec<PathBuf> {
        let entries = self.folder.read_dir().into_iter().flatten().flatten();
        let frozen = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_frozen_file));
        frozen.map(|entry| entry.path()).collect()
    }

    pub fn is_empty(&self) -> io::Result<bool> {
        Ok(self.list()?.is_empty())
    }

    /// Fails if there are checkpoints and none is sound, since starting again would lose the run.
    pub fn newest_sound(&self) -> Result<Option<(Id, CheckpointFiles)>> {
        let ids = self.list()?;
        for &id in ids.iter().rev() {
            let path = self.path(id);
            match CheckpointFiles::read(&path) {
                Ok(files) => return Ok(Some((id, files))),
                Err(Unusable::Damaged(problem)) => notice::warn(format!(
                    "{} is damaged, and is passed over: {problem}",
                    path.display()
                )),
                Err(Unusable::Unreadable(problem)) => {
                    return Err(Error::invalid(format!("{}: {problem}", path.display())));
                }
            }
        }
        if ids.is_empty() {
            return Ok(None);
        }
        Err(Error::invalid(format!("every checkpoint in {} is damaged", self.folder.display())))
    }

    /// Renames the damaged checkpoints that follow `sound`, so that the run can take their steps again.
    pub fn set_aside_after(&self, sound: Id) -> Result<()> {
        for id in self.list()?.into_iter().filter(|&id| id > sound) {
            let names =
                (1..).map(|number| self.folder.join(format!("damaged-{number}-{}", id.name())));
            fs_err::rename(
                self.path(id),
                names.into_iter().find(|name| !name.exists()).unwrap_or_default(),
            )?;
        }
        Ok(())
    }

    /// Writes a checkpoint, and only then removes those that are no longer needed.
    pub fn commit(
        &self,
        checkpoint: &Checkpoint<impl TensorBytes>,
        keep_last: usize,
    ) -> Result<()> {
        let step = checkpoint.manifest.step;
        let revision =
            self.list()?.iter().rfind(|id| id.step == step).map_or(0, |id| id.revision + 1);
        let path = self.path(Id { step, revision });
        ownership::check(&self.folder)?;
        let written = self.write_partial(checkpoint);
        ownership::check(&self.folder)?;
        written.and_then(|partial| Ok(files::rename_durably(&partial, &path)?)).map_err(|error| {
            let _ = self.clear_partial();
            io::Error::other(format!("cannot write {}: {error}\nhint: earlier checkpoints are intact; run again to go on from the last", path.display()))
        })?;
        self.export_if_best(checkpoint)?;
        self.prune(keep_last, checkpoint.manifest.step_with_best())
    }

    /// Removes the checkpoints that are no longer needed, and gives the others their plain names.
    pub fn prune(&self, keep_last: usize, best_step: Option<u64>) -> Result<()> {
        for id in surplus(&self.list()?, keep_last, best_step) {
            ownership::check(&self.folder)?;
            // Renamed first, so that no half-removed folder is taken for a damaged checkpoint.
            fs_err::rename(self.path(id), self.folder.join(PARTIAL))?;
            self.clear_partial()?;
        }
        ownership::check(&self.folder)?;
        for id in self.list()?.into_iter().filter(|id| id.revision > 0) {
            fs_err::rename(self.path(id), self.path(Id { revision: 0, ..id }))?;
        }
        self.remove_unused_frozen_files()
    }

    /// Removes what a killed save has left unfinished.
    pub fn remove_partial_files(&self) -> io::Result<()> {
        self.clear_partial().and(files::remove_partial_files(&self.folder))
    }

    fn remove_unused_frozen_files(&self) -> Result<()> {
        let mut unused = self.frozen_files();
        for id in if unused.is_empty() { Vec::new() } else { self.list()? } {
            // A checkpoint that cannot be read just now may need any of them.
            let Ok(manifest) = format::read_manifest(&self.path(id)) else { return Ok(()) };
            unused.retain(|file| {
                manifest.frozen.values().all(|frozen| !file.ends_with(&frozen.file))
            });
        }
        unused.iter().try_for_each(|file| Ok(fs_err::remove_file(file)?))
    }

    fn export_if_best(&self, checkpoint: &Checkpoint<impl TensorBytes>) -> Result<()> {
        if checkpoint.manifest.holds_best() {
            self.export(checkpoint, checkpoint.tensors(SCORED), BEST_WEIGHTS_FILE)?;
        }
        Ok(())
    }

    /// Writes all of a checkpoint's weights into one file, with some `replaced`. A file that has
    /// them already is left alone, so that a resume needs no room on the disk.
    fn export<T: TensorBytes>(
        &self,
        checkpoint: &Checkpoint<T>,
        replaced: Option<&Named<T>>,
        file: &str,
    ) -> Result<()> {
        let frozen = open_frozen(&self.folder, &checkpoint.manifest.frozen)?;
        let mut all: Named<&dyn TensorBytes> = Named::new();
        all.extend(frozen.iter().map(|(name, tensor)| (name.clone(), tensor as _)));
        let own = checkpoint.weights().iter().chain(replaced.into_iter().flatten());
        all.extend(own.map(|(name, tensor)| (name.clone(), tensor as _)));
        for (name, source) in &checkpoint.manifest.tied {
            let lacking = || Error::invalid(format!("the checkpoint lacks `{source}`"));
            all.insert(name.clone(), *all.get(source).ok_or_else(lacking)?);
        }
        let path = self.work_dir.join(file);
        if tensor_file::is_saved(&path, &all) {
            Ok(())
        } else {
            tensor_file::save(&path, &all, &[])
        }
    }

    /// Writes the run's file of weights from its newest checkpoint.
    pub fn export_newest(&self) -> Result<()> {
        let Some((_, files)) = self.newest_sound()? else { return Ok(()) };
        self.export(&files.decode_own(HostTensor::new)?, None, WEIGHTS_FILE)
    }

    fn write_partial(&self, checkpoint: &Checkpoint<impl TensorBytes>) -> Result<PathBuf> {
        let partial = self.folder.join(PARTIAL);
        self.clear_partial()?;
        std::fs::create_dir_all(&partial)?;
        format::write(checkpoint, &partial)?;
        // The checkpoint counts on the logs so far, and on its own folder's name.
        let logs = [LOG_FILE, FINGERPRINTS_FILE].map(|name| self.work_dir.join(name));
        for earlier in logs.iter().chain([&self.work_dir]).filter(|path| path.exists()) {
            std::fs::File::open(earlier)?.sync_all()?;
        }
        Ok(partial)
    }

    fn clear_partial(&self) -> io::Result<()> {
        match std::fs::remove_dir_all(self.folder.join(PARTIAL)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    /// Brings the file of the best weights up to date, in case a kill came just before it was written.
    pub fn restore_best_weights(&self, step: u64) -> Result<()> {
        let id = self.list()?.into_iter().rfind(|id| id.step == step);
        match id.and_then(|id| CheckpointFiles::read(&self.path(id)).ok()) {
            Some(files) => self.export_if_best(&files.decode_own(HostTensor::new)?),
            None => Ok(()),
        }
    }
}

/// Of `ids`, oldest first, those that are superseded, or neither among the last nor the best.
fn surplus(ids: &[Id], keep_last: usize, best_step: Option<u64>) -> Vec<Id> {
    let latest =
        ids.chunk_by(|a, b| a.step == b.step).rev().filter_map(|revisions| revisions.last());
    let kept: Vec<_> = latest
        .enumerate()
        .filter(|(age, id)| *age < keep_last || Some(id.step) == best_step)
        .map(|(_, id)| id)
        .collect();
    ids.iter().filter(|id| !kept.contains(id)).copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_and_the_best_stay() {
        let ids = [
            "step-00000001",
            "step-00000002",
            "step-00000002.1",
            "step-00000003",
            "step-100000000",
        ]
        .map(|name| Id::parse(name).unwrap());
        assert!(ids.is_sorted());
        assert_eq!(surplus(&ids, 2, Some(2)), [ids[0], ids[1]]);
        assert_eq!(surplus(&ids, 3, None), [ids[0], ids[1]]);
        assert_eq!(surplus(&ids, 9, Some(1)), [ids[1]]);
    }

    #[test]
    fn other_names_are_not_checkpoints() {
        assert!(
            ["step-1", "step-00000001.bak", "step-00000001 copy", PARTIAL]
                .iter()
                .all(|name| Id::parse(name).is_none())
        );
    }
}
