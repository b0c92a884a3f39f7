//! Chooses the folder that a run writes to.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use isotrain::Failure;
use isotrain_recipes::RUN_FILES;

use crate::usage_error;

/// A run's folder. If this process made it and the run leaves it empty, it is removed again.
pub struct RunFolder {
    pub path: PathBuf,
    made: bool,
}

impl RunFolder {
    /// The folder that the user named, unless the run would overwrite something there.
    pub fn named(path: &Path) -> Result<Self, Failure> {
        if let Some(taken) = RUN_FILES.iter().find(|name| path.join(name).exists()) {
            let path = path.display();
            return Err(usage_error(format!(
                "{path} already holds a run ({taken})\nhint: choose another --out, or remove that folder"
            )));
        }
        let made = !path.exists();
        std::fs::create_dir_all(path).map_err(|error| cannot_make(path, &error))?;
        Ok(Self { path: path.into(), made })
    }

    /// The first of `runs/NAME`, `runs/NAME-2`, … that this process manages to make.
    pub fn fresh(recipe: &Path) -> Result<Self, Failure> {
        let (runs, name) =
            (Path::new("runs"), recipe.file_stem().unwrap_or_default().to_string_lossy());
        std::fs::create_dir_all(runs).map_err(|error| cannot_make(runs, &error))?;
        let mut path = runs.join(&*name);
        for number in 2_u64.. {
            match std::fs::create_dir(&path) {
                Ok(()) => break,
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    path = runs.join(format!("{name}-{number}"))
                }
                Err(error) => return Err(cannot_make(&path, &error)),
            }
        }
        Ok(Self { path, made: true })
    }
}

fn cannot_make(path: &Path, error: &std::io::Error) -> Failure {
    Failure::new(format!(
        "cannot make the folder {}: {error}\nhint: choose another with --out",
        path.display()
    ))
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        if self.made {
            // Fails, as it should, unless the folder is empty.
            let _ = std::fs::remove_dir(&self.path);
        }
    }
}
