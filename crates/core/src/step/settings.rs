use isotrain_comm::Group;
use isotrain_comm::wording::{count, hint_for};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// What all ranks do when a loss or a gradient is NaN or infinite. Either way the shard is named.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum NonFinite {
    /// Fail with the error `NonFinite`.
    #[default]
    Stop,
    /// Leave the parameters and buffers as they were, and go on, up to 30 times in a row.
    Skip,
}

/// In which order the shards' gradients are added.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Reduce {
    /// Along one fixed tree, so that the bits are the same on any ranks.
    #[default]
    Tree,
    /// A rank's shards one after another, and the ranks as Gloo or NCCL likes. The bits then depend on
    /// the ranks, and on where they are.
    Native,
}

/// The type in which a forward pass does its matrix products and convolutions.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// That of the parameters.
    #[default]
    #[serde(alias = "fp32")]
    Full,
    /// bfloat16.
    Bf16,
    /// float16, whose narrow range needs the loss to be scaled.
    Fp16,
}

/// The settings of a data-parallel model. `ParallelOptions` in the crate `isotrain` describes each.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct StepSettings {
    pub shards: usize,
    pub seed: Option<u64>,
    pub threads: usize,
    pub broadcast_buffers: bool,
    pub bucket_cap_mb: f64,
    pub dim: usize,
    pub precision: Precision,
    pub on_non_finite: NonFinite,
    pub cross_shard: bool,
    pub reduce: Reduce,
    pub deterministic: bool,
    /// Python's. A model in Rust calls the kernels itself.
    pub fast_kernels: bool,
}

impl StepSettings {
    /// The defaults, for so many shards.
    pub fn new(shards: usize) -> Self {
        Self {
            shards,
            seed: None,
            threads: 1,
            broadcast_buffers: true,
            bucket_cap_mb: 25.0,
            dim: 0,
            precision: Precision::Full,
            on_non_finite: NonFinite::Stop,
            cross_shard: false,
            reduce: Reduce::Tree,
            deterministic: true,
            fast_kernels: false,
        }
    }

    /// The most bytes in a flat bucket.
    pub fn bucket_cap_bytes(&self) -> usize {
        (self.bucket_cap_mb * f64::from(1 << 20)) as usize
    }

    /// Fails unless each rank has one shard, as the collectives of another library need.
    pub fn require_one_shard_a_rank(&self, group: &Group) -> Result<()> {
        if self.shards == group.world_size() {
            return Ok(());
        }
        Err(Error::Setting(format!(
            "another library's collectives need one shard a rank, and the job has {} on {}\n\
             hint: use --nproc {}{}",
            count(self.shards, "shard"),
            count(group.world_size(), "rank"),
            self.shards,
            if group.hosts() > 1 { " as the total of all hosts" } else { "" },
        )))
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { threads, bucket_cap_mb, .. } = *self;
        if !(1..=1024).contains(&threads) {
            return Err(Error::Setting(format!("threads must be from 1 to 1024, not {threads}")));
        }
        check_openmp_grants(threads)?;
        if bucket_cap_mb.is_nan() || bucket_cap_mb <= 0.0 {
            return Err(Error::Setting(format!(
                "bucket_cap_mb must be above 0, not {bucket_cap_mb}"
            )));
        }
        Ok(())
    }
}

/// Fails if OpenMP may start fewer threads, since oneDNN's kernels would wait for the others for ever.
pub fn check_openmp_grants(threads: usize) -> Result<()> {
    let is_short = |name: &str, value: &str| match name {
        "OMP_THREAD_LIMIT" => value.parse().is_ok_and(|limit| (1..threads).contains(&limit)),
        "OMP_DYNAMIC" => ["true", "1", "yes", "on"].contains(&&*value.to_lowercase()),
        _ => value == "0",
    };
    for name in ["OMP_THREAD_LIMIT", "OMP_DYNAMIC", "OMP_MAX_ACTIVE_LEVELS"] {
        let value = std::env::var(name).unwrap_or_default();
        if threads > 1 && is_short(name, value.trim()) {
            let key = hint_for("train.threads", "threads");
            return Err(Error::Setting(format!(
                "`{key}` is {threads}, but with {name}={value} OpenMP may start fewer\n\
                 hint: unset {name}, or set `{key}` to 1"
            )));
        }
    }
    Ok(())
}
