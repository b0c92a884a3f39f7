//! Recipes: their `keys`, how they are read (`load`), and which values are allowed (`check`).

mod agree;
mod check;
mod error;
mod keys;
mod layers;
mod load;
mod names;
mod shipped;
mod suggest;
mod transforms;

use std::path::Path;

pub use error::RecipeError;
use indexmap::IndexMap;
use keys::{
    CheckpointKeys, GanKeys, LoadKeys, LogKeys, LossKeys, ModelKeys, OptimizerKeys, ScheduleKeys,
    TrainKeys, ValKeys,
};
pub use keys::{Column, DataKeys, OptimizerName, SamplerName, TimeUnit};
pub use names::{ModelName, TaskName};
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use transforms::{Fitting, Step, TransformSpec};

/// Everything that decides a run's result. `docs/recipes.md` describes the keys.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Recipe {
    pub seed: u64,
    pub model: ModelKeys,
    pub load: LoadKeys,
    pub data: DataKeys,
    pub train: TrainKeys,
    pub loss: LossKeys,
    pub gan: GanKeys,
    pub optimizer: OptimizerKeys,
    pub schedule: ScheduleKeys,
    pub val: ValKeys,
    pub checkpoint: CheckpointKeys,
    pub log: LogKeys,
}

/// Keys that may change when a run resumes. The runner has its own rules for the data, the length
/// and the shards.
const FREE_KEYS: [&str; 19] = [
    "load.show_converted",
    "data.root",
    "data.format",
    "data.images",
    "data.trust_labels",
    "data.val_root",
    "data.on_error",
    "data.cache",
    "data.workers",
    "train.epochs",
    "train.steps",
    "train.shards",
    "train.time_limit",
    "train.on_non_finite",
    "val.top_k",
    "checkpoint.every_steps",
    "checkpoint.keep_last",
    "log.every_steps",
    "log.fingerprints",
];

impl Recipe {
    /// Settles the number of ranks, and with it `train.shards` if the recipe leaves that open.
    ///
    /// Unless `requested`, it is the `accelerators` or else `cores` over `train.threads`, and at most the number of shards.
    pub fn settle_ranks(
        &mut self,
        requested: Option<usize>,
        accelerators: Option<usize>,
        cores: usize,
    ) -> isotrain_core::Result<usize> {
        let TrainKeys { shards, threads, batch_size, .. } = &mut self.train;
        let most = shards.unwrap_or(*batch_size / 2).min(isotrain_comm::MAX_RANKS);
        let ranks =
            requested.unwrap_or(accelerators.unwrap_or(cores / (*threads).max(1)).min(most).max(1));
        let dealt = isotrain_comm::Shards::new(*shards.get_or_insert(ranks), 0, ranks);
        dealt.map(|_| ranks).map_err(|error| isotrain_core::Error::Setting(error.to_string()))
    }

    pub fn crosses_shards(&self) -> bool {
        self.model.sync_batch_norm || self.gan.sync_groups > 0
    }

    /// What the model is trained for. Without a model, it is classification.
    pub fn task(&self) -> TaskName {
        self.model.name.map_or(TaskName::Classification, ModelName::task)
    }

    /// `val.metric`, or the task's own.
    pub fn metric(&self) -> &str {
        self.val.metric.as_deref().unwrap_or(self.task().metrics()[0])
    }

    /// `train.shards`, unless it is still open.
    pub fn shards(&self) -> Option<usize> {
        self.train.shards
    }

    /// Takes `train.shards` from the run that is being resumed, if this recipe leaves it open.
    pub fn adopt_shards(&mut self, earlier: &Self) {
        self.train.shards = self.train.shards.or(earlier.train.shards);
    }

    /// `data.root`.
    pub fn data_root(&self) -> Option<&Path> {
        self.data.root.as_deref()
    }

    /// `model.weights`, which an empty text turns off.
    pub fn starting_weights(&self) -> Option<&str> {
        self.model.weights.as_deref().filter(|source| !source.is_empty())
    }

    /// True if batch norm keeps the statistics that it has started with.
    pub fn freezes_statistics(&self) -> bool {
        self.model.freeze_statistics
            && self.starting_weights().is_some()
            && !self.model.sync_batch_norm
    }

    pub fn data_paths(&self) -> [(&'static str, Option<&Path>); 3] {
        let DataKeys { root, images, val_root, .. } = &self.data;
        [("data.root", root), ("data.images", images), ("data.val_root", val_root)]
            .map(|(key, path)| (key, path.as_deref()))
    }

    /// Whether this recipe asks for the `earlier` one's run, at the same length or a greater one.
    pub fn continues(&self, earlier: &Self) -> bool {
        let (now, before) = (&self.train, &earlier.train);
        let is_no_shorter = now.epochs >= before.epochs && now.steps >= before.steps;
        let same_shards = now.shards.is_none() || now.shards == before.shards;
        is_no_shorter
            && same_shards
            && self.data_paths() == earlier.data_paths()
            && self.settings() == earlier.settings()
    }

    /// The same recipe, with `train.shards` left open.
    pub fn with_any_shards(&self) -> Self {
        let mut recipe = self.clone();
        recipe.train.shards = None;
        recipe
    }

    /// Every key, with its section.
    pub fn keys() -> impl Iterator<Item = String> {
        Self::default().values().into_keys()
    }

    /// Whether both recipes ask for as many epochs or steps.
    pub fn is_as_long_as(&self, other: &Self) -> bool {
        (self.train.epochs, self.train.steps) == (other.train.epochs, other.train.steps)
    }

    /// The recipe with every default filled in, as TOML that [`from_toml`](Self::from_toml) reads.
    pub fn to_toml(&self) -> Result<String, RecipeError> {
        toml::to_string(self).map_err(|error| RecipeError::new("the recipe", error))
    }

    /// Every key with its section, unset ones too.
    pub fn values(&self) -> IndexMap<String, Value> {
        // Unlike TOML, JSON keeps the keys that are unset.
        let Ok(Value::Object(sections)) = serde_json::to_value(self) else {
            return IndexMap::new();
        };
        let values_of = |(name, section): (String, Value)| match section {
            Value::Object(keys) => {
                keys.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)).collect()
            }
            value => vec![(name, value)],
        };
        sections.into_iter().flat_map(values_of).collect()
    }

    /// The values that a resumed run must keep. Defaults are left out, so that a release can add keys.
    pub fn settings(&self) -> IndexMap<String, Value> {
        let (mut values, defaults) = (self.values(), Self::default().values());
        values.retain(|key, value| !FREE_KEYS.contains(&key.as_str()) && defaults[key] != *value);
        values
    }
}
