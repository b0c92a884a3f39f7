//! The sections of a recipe. `docs/recipes.md` describes the keys.

use std::collections::BTreeMap;
use std::path::PathBuf;

use isotrain_core::schedule::{Curve, Warmup};
use isotrain_core::step::{NonFinite, Precision, Reduce};
use isotrain_data::OnError;
use isotrain_data::images::{Cache, Format, LabelKind, SourceOptions, Split};
use serde::{Deserialize, Serialize};

use super::{ModelName, TransformSpec};

/// Declares a section, with each key's default beside it.
macro_rules! section {
    ($name:ident, $expecting:literal, { $($(#[$attribute:meta])* $key:ident: $ty:ty = $default:expr,)* }) => {
        #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields, expecting = $expecting)]
        pub struct $name {
            $($(#[$attribute])* pub $key: $ty,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: $default,)* }
            }
        }
    };
}

section!(ModelKeys, "a [model] section", {
    name: Option<ModelName> = None,
    weights: Option<String> = None,
    sync_batch_norm: bool = false,
    freeze: Vec<String> = Vec::new(),
    freeze_statistics: bool = false,
    probe_head: bool = false,
});

section!(LoadKeys, "a [load] section", {
    section: Option<String> = None,
    strict: bool = false,
    force_matching: bool = false,
    map_classes: bool = true,
    class_maps: Vec<Vec<i64>> = Vec::new(),
    heads: Option<Vec<String>> = None,
    angular_heads: Vec<String> = Vec::new(),
    ignore_prefixes: Vec<String> = Vec::new(),
    ignore_suffixes: Vec<String> = Vec::new(),
    show_converted: bool = false,
    rename: BTreeMap<String, String> = BTreeMap::new(),
});

section!(DataKeys, "a [data] section", {
    #[serde(with = "crate::path_text")]
    root: Option<PathBuf> = None,
    format: Option<Format> = None,
    #[serde(with = "crate::path_text")]
    images: Option<PathBuf> = None,
    labels: Option<LabelKind> = None,
    label_column: Option<Column> = None,
    trust_labels: bool = false,
    encoding: Option<String> = None,
    #[serde(with = "crate::path_text")]
    val_root: Option<PathBuf> = None,
    val_split: Split = Split::Val,
    val_share: f64 = SourceOptions::default().val_share,
    split_seed: u64 = 0,
    exif_rotation: bool = true,
    on_error: OnError = OnError::Stop,
    sampler: SamplerName = SamplerName::Shuffle,
    drop_last: bool = true,
    cache: CacheSize = CacheSize::Switch(false),
    classes: Option<Vec<String>> = None,
    size: Option<usize> = None,
    mean: Vec<f64> = vec![0.0],
    std: Vec<f64> = vec![1.0],
    workers: usize = 1,
    train_transforms: Vec<TransformSpec> = Vec::new(),
    val_transforms: Vec<TransformSpec> = Vec::new(),
});

section!(TrainKeys, "a [train] section", {
    epochs: Option<u64> = None,
    steps: Option<u64> = None,
    batch_size: usize = 32,
    shards: Option<usize> = None,
    threads: usize = 1,
    broadcast_buffers: bool = true,
    reduce: Reduce = Reduce::Tree,
    deterministic: bool = true,
    fast_kernels: bool = true,
    precision: Precision = Precision::Full,
    on_non_finite: NonFinite = NonFinite::Stop,
    ema_decay: Option<f64> = None,
    time_limit: Option<String> = None,
});

section!(LossKeys, "a [loss] section", {
    label_smoothing: f64 = 0.0,
    class_weights: Option<Vec<f64>> = None,
});

section!(GanKeys, "a [gan] section", {
    latent_size: usize = 64,
    r1_gamma: f64 = 1.0,
    r1_every: u64 = 4,
    group_size: usize = 4,
    sync_groups: usize = 0,
});

section!(OptimizerKeys, "an [optimizer] section", {
    name: OptimizerName = OptimizerName::Sgd,
    lr: f64 = 0.01,
    momentum: f64 = 0.0,
    nesterov: bool = false,
    betas: [f64; 2] = [0.9, 0.999],
    eps: f64 = 1e-8,
    weight_decay: f64 = 0.0,
    decay_biases_and_norms: bool = true,
    clip_norm: Option<f64> = None,
    clip_value: Option<f64> = None,
    groups: Vec<GroupSpec> = Vec::new(),
});

section!(GroupSpec, "a table such as { prefix = \"fc.\", lr_mult = 10 }", {
    prefix: String = String::new(),
    lr_mult: f64 = 1.0,
    decay_mult: f64 = 1.0,
});

section!(ScheduleKeys, "a [schedule] section", {
    by: TimeUnit = TimeUnit::Step,
    lr: Option<Curve> = None,
    momentum: Option<Curve> = None,
    warmup: Option<Warmup> = None,
});

section!(ValKeys, "a [val] section", {
    every_epochs: Option<u64> = None,
    every_steps: Option<u64> = None,
    top_k: Vec<usize> = Vec::new(),
    metric: Option<String> = None,
    patience: Option<u64> = None,
    min_delta: f64 = 0.0,
});

section!(CheckpointKeys, "a [checkpoint] section", {
    every_steps: Option<u64> = None,
    keep_last: usize = 2,
});

section!(LogKeys, "a [log] section", {
    every_steps: u64 = 50,
    fingerprints: bool = true,
});

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a column's name or number")]
pub enum Column {
    Number(u64),
    Name(String),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected true, false or a size such as \"4 GB\"")]
pub enum CacheSize {
    Switch(bool),
    Bytes(u64),
    Text(String),
}

impl CacheSize {
    /// `None` if this is not a size. A small bare number was surely meant in another unit.
    pub fn bytes(&self) -> Option<u64> {
        match self {
            Self::Switch(true) => Some(Cache::default_bytes()),
            Self::Switch(false) => Some(0),
            Self::Bytes(bytes) => Some(*bytes).filter(|bytes| !(1..1_000_000).contains(bytes)),
            Self::Text(text) => match text.trim().parse() {
                Ok(bytes) => Self::Bytes(bytes).bytes(),
                Err(_) => text.trim().parse().ok().map(|size: bytesize::ByteSize| size.as_u64()),
            },
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SamplerName {
    Shuffle,
    InOrder,
    Group,
    Balanced,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OptimizerName {
    Sgd,
    Adam,
    AdamW,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TimeUnit {
    Step,
    Epoch,
}
