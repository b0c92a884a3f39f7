//! Recipes: their keys (here), how they are read (`load`), and which values are allowed (`check`).

mod check;
mod error;
mod load;
mod suggest;
mod transforms;

use std::path::PathBuf;

pub use error::RecipeError;
use serde::{Deserialize, Serialize};
pub(crate) use transforms::TransformSpec;

/// Everything that decides a run's result. `docs/recipes.md` describes the keys.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Recipe {
    pub(crate) seed: u64,
    pub(crate) model: ModelKeys,
    pub(crate) data: DataKeys,
    pub(crate) train: TrainKeys,
    pub(crate) optimizer: OptimizerKeys,
    pub(crate) log: LogKeys,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [model] section")]
pub(crate) struct ModelKeys {
    pub name: Option<ModelName>,
}

/// The built-in models.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum ModelName {
    LeNet,
    ResNet18,
    ResNet34,
    ResNet50,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [data] section")]
pub(crate) struct DataKeys {
    pub root: Option<PathBuf>,
    pub classes: Option<Vec<String>>,
    pub size: Option<usize>,
    pub mean: Vec<f64>,
    pub std: Vec<f64>,
    pub workers: usize,
    pub train_transforms: Vec<TransformSpec>,
    pub val_transforms: Vec<TransformSpec>,
}

impl Default for DataKeys {
    fn default() -> Self {
        Self {
            root: None,
            classes: None,
            size: None,
            mean: vec![0.0],
            std: vec![1.0],
            workers: 1,
            train_transforms: Vec::new(),
            val_transforms: Vec::new(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [train] section")]
pub(crate) struct TrainKeys {
    pub epochs: Option<u64>,
    pub steps: Option<u64>,
    pub batch_size: usize,
    pub shards: Option<usize>,
    pub threads: usize,
    pub broadcast_buffers: bool,
}

impl Default for TrainKeys {
    fn default() -> Self {
        Self {
            epochs: None,
            steps: None,
            batch_size: 32,
            shards: None,
            threads: 1,
            broadcast_buffers: true,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an [optimizer] section")]
pub(crate) struct OptimizerKeys {
    pub name: OptimizerName,
    pub lr: f64,
    pub momentum: f64,
    pub nesterov: bool,
    pub weight_decay: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum OptimizerName {
    Sgd,
}

impl Default for OptimizerKeys {
    fn default() -> Self {
        Self {
            name: OptimizerName::Sgd,
            lr: 0.01,
            momentum: 0.0,
            nesterov: false,
            weight_decay: 0.0,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [log] section")]
pub(crate) struct LogKeys {
    pub every_steps: u64,
}

impl Default for LogKeys {
    fn default() -> Self {
        Self { every_steps: 50 }
    }
}

impl Recipe {
    /// Settles the number of ranks, and with it `train.shards` if the recipe leaves that open.
    ///
    /// Unless `requested`, it is `cores` over `train.threads`, and at most the number of shards.
    pub fn settle_ranks(
        &mut self,
        requested: Option<usize>,
        cores: usize,
    ) -> isotrain::comm::Result<usize> {
        let TrainKeys { shards, threads, batch_size, .. } = &mut self.train;
        let most = shards.unwrap_or(*batch_size / 2).min(isotrain::comm::MAX_RANKS);
        let ranks = requested.unwrap_or((cores / (*threads).max(1)).min(most).max(1));
        isotrain::Shards::new(*shards.get_or_insert(ranks), 0, ranks).map(|_| ranks)
    }

    /// The recipe with every default filled in, as TOML that [`from_toml`](Self::from_toml) reads.
    pub fn to_toml(&self) -> Result<String, RecipeError> {
        toml::to_string(self).map_err(|error| RecipeError::new("the recipe", error))
    }
}
