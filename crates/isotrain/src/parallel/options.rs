use isotrain_torch::Precision;
use serde::{Deserialize, Serialize};

use crate::cross_shard::CrossShard;
use crate::{Error, ProcessGroup, Result};

/// What all ranks do when a loss or a gradient is NaN or infinite. Either way the shard is named.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum NonFinite {
    /// Fail with [`Error::NonFinite`](crate::Error::NonFinite).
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

/// The settings of a [`DataParallel`](crate::DataParallel) model. All ranks must give the same.
#[derive(Debug, Clone, PartialEq)]
pub struct ParallelOptions {
    pub(crate) shards: usize,
    pub(crate) seed: Option<u64>,
    pub(crate) threads: usize,
    pub(crate) broadcast_buffers: bool,
    pub(crate) bucket_cap_mb: f64,
    pub(crate) dim: usize,
    pub(crate) precision: Precision,
    pub(crate) non_finite: NonFinite,
    pub(crate) cross_shard: bool,
    pub(crate) whole_stand_ins: bool,
    pub(crate) reduce: Reduce,
    pub(crate) deterministic: bool,
}

impl ParallelOptions {
    /// Cuts each batch into `shards` logical replicas, which from 1 to `shards` ranks can run.
    ///
    /// A shard is what one GPU would be in PyTorch DDP. Their number is part of the result.
    pub fn new(shards: usize) -> Self {
        Self {
            shards,
            seed: None,
            threads: 1,
            broadcast_buffers: true,
            bucket_cap_mb: 25.0,
            dim: 0,
            precision: Precision::Full,
            non_finite: NonFinite::Stop,
            cross_shard: false,
            whole_stand_ins: false,
            reduce: Reduce::Tree,
            deterministic: true,
        }
    }

    /// Seeds dropout and the other draws in a step.
    ///
    /// By default the seed is drawn from rank 0's generator, and so follows `tch::manual_seed`.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Sets libtorch's threads on each rank, which change its rounding. The default is 1.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Whether all ranks take shard 0's buffers after each phase, as they do by default.
    ///
    /// Otherwise each rank keeps those of its first shard until validation, and the result may
    /// depend on the number of ranks.
    pub fn broadcast_buffers(self, broadcast_buffers: bool) -> Self {
        Self { broadcast_buffers, ..self }
    }

    /// Sets the order in which gradients are added.
    pub fn reduce(self, reduce: Reduce) -> Self {
        Self { reduce, ..self }
    }

    /// Whether a GPU runs only kernels that repeat their bits, as it does by default.
    ///
    /// Otherwise it runs the fastest ones, and no two runs need agree. This holds for the process.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { deterministic, ..self }
    }

    /// Sets mixed precision for the forward pass. With fp16 the loss is scaled as in PyTorch, and
    /// a phase whose gradient overflows is skipped.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Sets what happens on a loss or gradient that is not finite. The default is to stop.
    pub fn on_non_finite(self, non_finite: NonFinite) -> Self {
        Self { non_finite, ..self }
    }

    /// Returns what [layers that talk across shards](crate::cross_shard) are built with, and has the
    /// engine run shards without samples too. Fails unless each rank has one shard.
    pub fn cross_shard(&mut self, group: &ProcessGroup) -> Result<CrossShard> {
        let (shards, ranks) = (self.shards, group.world_size());
        if shards != ranks {
            return Err(Error::Setting(format!(
                "layers that talk across shards need one shard a rank, and there are {shards} shard(s) on {ranks} rank(s)\nhint: use --nproc {shards}{}",
                if group.host().hosts() > 1 { " as the total of all hosts" } else { "" }
            )));
        }
        self.cross_shard = true;
        Ok(CrossShard { group: group.clone() })
    }

    /// Like [`cross_shard`](Self::cross_shard), for a step that calls collectives of another library.
    ///
    /// A loader's shard without samples then keeps its stand-in sample, since such a step may not
    /// take an empty batch. Where [`StepInfo::samples`](crate::StepInfo) is 0, the step must count nothing.
    pub fn foreign_collectives(&mut self, group: &ProcessGroup) -> Result<()> {
        self.cross_shard(group).map(|_| self.whole_stand_ins = true)
    }

    /// Sets the most MiB in a flat bucket of variables. The default is 25.
    pub fn bucket_cap_mb(self, bucket_cap_mb: f64) -> Self {
        Self { bucket_cap_mb, ..self }
    }

    /// Sets the dimension along which a global batch's tensors hold the samples. The default is 0.
    pub fn dim(self, dim: usize) -> Self {
        Self { dim, ..self }
    }
}

/// One loss and update within a step. Most steps have one phase; a GAN's has two.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Phase {
    pub(crate) name: String,
    pub(crate) prefixes: Option<Vec<String>>,
}

impl Phase {
    /// A phase that trains all parameters. The model finds `name` in its [`StepInfo`](crate::StepInfo).
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), prefixes: None }
    }

    /// Trains only the parameters whose names start with one of `prefixes`.
    pub fn training(self, prefixes: &[&str]) -> Self {
        Self { prefixes: Some(prefixes.iter().map(|&prefix| prefix.into()).collect()), ..self }
    }

    /// The name that the phase was given.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl Default for Phase {
    /// The phase of a step that has only one, named `train`.
    fn default() -> Self {
        Self::new("train")
    }
}
