//! A run's folder, as `train` leaves it.

use std::path::{Path, PathBuf};

use isotrain::checkpoint::Checkpoint;
use isotrain::files::load_tensors;
use isotrain::hooks::Ema;
use isotrain::weights::WeightFile;
use isotrain::{
    BEST_WEIGHTS_FILE, CHECKPOINTS_FOLDER, Device, EMA_WEIGHTS_FILE, Error, NamedTensors, Result,
    WEIGHTS_FILE,
};
use isotrain_core::checkpoint::{Manifest, read_manifest};
use isotrain_recipe_core::RunInfo;

/// What is needed, beside weights, to use a trained model.
#[derive(Debug, Clone)]
pub struct Run {
    /// What its folder says.
    pub info: RunInfo,
    /// Where the model computes in this process.
    pub device: Device,
}

impl std::ops::Deref for Run {
    type Target = RunInfo;

    fn deref(&self) -> &RunInfo {
        &self.info
    }
}

/// Which of a run's weights to use.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Weights {
    /// Those of the newest checkpoint.
    Last,
    /// Those of the best validation.
    Best,
    /// The moving average in the newest checkpoint.
    Ema,
    /// A file of weights, or the folder of a checkpoint or a run.
    Path(PathBuf),
}

impl From<&str> for Weights {
    fn from(text: &str) -> Self {
        match text {
            "last" => Self::Last,
            "best" => Self::Best,
            "ema" => Self::Ema,
            path => Self::Path(path.into()),
        }
    }
}

impl Run {
    /// Opens a run's folder, with `--set` overrides of its recipe, for the CPU.
    pub fn open(folder: &Path, overrides: &[String]) -> Result<Self> {
        Ok(Self { info: RunInfo::open(folder, overrides)?, device: Device::CPU })
    }

    /// Says which weights those are, and whether the best ones scored better.
    pub fn describe_weights(&self, which: &Weights) -> String {
        let newest = || {
            let folders = self
                .folder
                .join(CHECKPOINTS_FOLDER)
                .read_dir()
                .ok()?
                .flatten()
                .map(|entry| entry.path());
            let manifests = folders.filter_map(|folder| read_manifest(&folder).ok());
            manifests.max_by_key(|manifest| (manifest.step, manifest.validated))
        };
        let (name, manifest) = match which {
            Weights::Path(path) => return format!("using the weights in {}", path.display()),
            Weights::Last => ("last weights", newest()),
            Weights::Best => ("best weights", newest()),
            Weights::Ema => ("moving average", newest()),
        };
        let Some(Manifest { step, best, validation, .. }) = manifest else {
            return format!("using the {name}");
        };
        let metric = self.recipe.metric();
        let last = validation.and_then(|summary| summary.get(metric));
        match (which, best, last) {
            (Weights::Best, Some(best), _) => {
                format!("using the {name}, of step {}: {metric} {:.4}", best.step, best.score)
            }
            (Weights::Last, Some(best), Some(last)) if best.score != last => format!(
                "using the {name}, of step {step}\n\
                 hint: `--weights best` has those of step {}, whose {metric} was {:.4}, against {last:.4} in the last validation",
                best.step, best.score
            ),
            _ => format!("using the {name}, of step {step}"),
        }
    }

    /// A checkpoint comes first, since a killed run's other files are older.
    pub(crate) fn weights(&self, which: &Weights) -> Result<NamedTensors> {
        let shared = |tensors: &NamedTensors| {
            tensors.iter().map(|(name, tensor)| (name.clone(), tensor.shallow_clone())).collect()
        };
        let file = |name: &str, why: &str| match self.folder.join(name) {
            path if path.exists() => load_tensors(&path),
            _ => Err(Error::Setting(format!("{} has no {name}: {why}", self.folder.display()))),
        };
        match which {
            Weights::Last => match Checkpoint::newest(&self.folder)? {
                Some(checkpoint) => Ok(shared(checkpoint.weights())),
                None => file(WEIGHTS_FILE, "the run has not saved yet"),
            },
            Weights::Ema => match Checkpoint::newest(&self.folder)?
                .as_ref()
                .and_then(|checkpoint| checkpoint.tensors(Ema::TENSORS))
            {
                Some(average) => Ok(shared(average)),
                None => file(EMA_WEIGHTS_FILE, "the run needs `train.ema_decay`"),
            },
            Weights::Best => file(BEST_WEIGHTS_FILE, "the run has not been validated"),
            Weights::Path(path) if path.exists() => match WeightFile::open(path)? {
                WeightFile { classes: Some(other), .. } if other != self.classes => {
                    Err(Error::Setting(format!(
                        "{} has other classes than this run, or another order of them\nhint: to map them by name, train with it as `model.weights`",
                        path.display()
                    )))
                }
                file => Ok(file.tensors),
            },
            Weights::Path(path) => Err(Error::Setting(format!(
                "the weights must be last, best, ema or a path, and there is no {}",
                path.display()
            ))),
        }
    }
}
