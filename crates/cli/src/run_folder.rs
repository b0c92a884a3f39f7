//! Chooses the folder that a run writes to, and keeps other jobs out of it across restarts.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use isotrain::{CHECKPOINTS_FOLDER, Failure, RUN_FILE};
use isotrain_core::ownership::file_id;
use isotrain_recipes::{Recipe, RunInfo};

use crate::usage_error;

/// Holds the recipe that the launcher has settled, for as long as its ranks may need it.
const LAUNCH_FILE: &str = ".launch.toml";

/// A run's folder, locked. What this process made for it is removed again if it stays empty.
pub struct RunFolder {
    pub path: PathBuf,
    made: Vec<PathBuf>,
    lock: File,
}

impl RunFolder {
    /// The folder that the user named.
    pub fn named(path: &Path, recipe: &Recipe) -> Result<Self, Failure> {
        let taken = RunInfo::FILES.iter().find(|name| path.join(name).exists());
        if let Some(taken) = taken
            .filter(|_| ![RUN_FILE, CHECKPOINTS_FOLDER].iter().any(|name| path.join(name).exists()))
        {
            return Err(usage_error(format!(
                "{} holds a {taken} that is not a run's\nhint: choose another --out",
                path.display()
            )));
        }
        Self::lock(path, recipe)?
            .ok_or_else(|| Failure::new(format!("another job is writing to {}", path.display())))
    }

    /// Of `runs/NAME`, `runs/NAME-2`, …, one that holds this recipe's run, or else a new one.
    ///
    /// A folder that another job is writing to is passed over. To `reshard`, the shards may differ.
    pub fn by_default(recipe_path: &Path, recipe: &Recipe, reshard: bool) -> Result<Self, Failure> {
        let name = recipe_path.file_stem().unwrap_or_default().to_string_lossy();
        let numbered = |number: usize| {
            Path::new("runs").join(if number == 1 {
                name.to_string()
            } else {
                format!("{name}-{number}")
            })
        };
        // Removed runs leave gaps, so the earlier ones are listed and not counted.
        let number_of = |entry: fs::DirEntry| {
            entry.file_name().to_str()?.strip_prefix(&format!("{name}-"))?.parse().ok()
        };
        let mut earlier: Vec<usize> = fs::read_dir("runs")
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(number_of)
            .chain([1])
            .collect();
        earlier.sort_unstable();
        let runs: Vec<_> = earlier
            .into_iter()
            .map(numbered)
            .filter_map(|path| Some((RunInfo::recipe_in(&path)?, path)))
            .collect();
        let continued_by = |recipe: &Recipe| {
            Vec::from_iter(runs.iter().filter(|(earlier, _)| recipe.continues(earlier)))
        };
        let mut resumable = continued_by(recipe);
        if reshard && resumable.is_empty() {
            resumable = continued_by(&recipe.with_any_shards());
        }
        // This very run, even if it is in use, rules out lengthening another.
        if resumable.iter().any(|(earlier, _)| recipe.is_as_long_as(earlier)) {
            resumable.retain(|(earlier, _)| recipe.is_as_long_as(earlier));
        }
        let is_empty =
            |path: &Path| path.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        let unused =
            (1..).map(numbered).filter(|path| path.symlink_metadata().is_err() || is_empty(path));
        for path in resumable.into_iter().map(|(_, path)| path.clone()).chain(unused) {
            if let Some(folder) = Self::lock(&path, recipe)? {
                if path != numbered(1) && is_empty(&path) {
                    tracing::info!(
                        "starting a new run in {}, since {} holds another",
                        path.display(),
                        numbered(1).display()
                    );
                }
                return Ok(folder);
            }
        }
        Err(Failure::new("there is no free folder under runs/"))
    }

    fn lock(path: &Path, recipe: &Recipe) -> Result<Option<Self>, Failure> {
        let cannot_use = |error| {
            Failure::new(format!(
                "cannot use the folder {}: {error}\nhint: choose another with --out",
                path.display()
            ))
        };
        let absolute = std::path::absolute(path).map_err(cannot_use)?;
        let made: Vec<_> = absolute
            .ancestors()
            .take_while(|folder| !folder.exists())
            .map(Path::to_owned)
            .collect();
        let existing = absolute
            .ancestors()
            .nth(made.len())
            .unwrap_or(&absolute)
            .canonicalize()
            .map_err(cannot_use)?;
        if recipe.data_root().is_some_and(|root| existing.starts_with(root)) {
            return Err(usage_error(format!(
                "{} is inside `data.root`, where it would be taken for data\nhint: choose another folder with --out",
                path.display()
            )));
        }
        fs::create_dir_all(path).map_err(cannot_use)?;
        let lock = File::open(path).map_err(cannot_use)?;
        // Some network file systems lock only files. The runner's own lock still holds there.
        let is_taken = matches!(lock.try_lock(), Err(TryLockError::WouldBlock));
        Ok((!is_taken).then(|| Self { path: path.into(), made, lock }))
    }

    /// It tells this folder from any other that is given its name.
    pub fn id(&self) -> String {
        format!("{:?}", self.lock.metadata().map(|found| file_id(&found)).unwrap_or_default())
    }

    /// Leaves `recipe` where [`launch_file`] says.
    pub fn hand_over(&self, recipe: &Recipe) -> Result<(), Failure> {
        let text = recipe.to_toml().map_err(usage_error)?;
        fs::write(launch_file(&self.path), text).map_err(|error| {
            Failure::new(format!("cannot write to {}: {error}", self.path.display()))
        })
    }
}

/// The [`RunFolder::id`] of the folder that is at `path` now.
pub fn id_at(path: &Path) -> Option<String> {
    path.metadata().ok().map(|found| format!("{:?}", file_id(&found)))
}

pub fn launch_file(folder: &Path) -> PathBuf {
    folder.join(LAUNCH_FILE)
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        if id_at(&self.path) != Some(self.id()) {
            return;
        }
        let _ = fs::remove_file(launch_file(&self.path));
        // Fails, as it should, unless a folder is empty.
        self.made.iter().for_each(|folder| drop(fs::remove_dir(folder)));
    }
}
