use isotrain_core::step::StepSettings;

use crate::cross_shard::CrossShard;
use crate::{NonFinite, Precision, ProcessGroup, Reduce, Result};

/// The settings of a [`DataParallel`](crate::DataParallel) model. All ranks must give the same.
#[derive(Debug, Clone, PartialEq)]
pub struct ParallelOptions {
    pub(crate) settings: StepSettings,
    /// True if an empty shard's step gets a placeholder sample, and not an empty batch.
    pub(crate) keeps_placeholders: bool,
}

impl ParallelOptions {
    /// Cuts each batch into `shards` logical replicas, which from 1 to `shards` ranks can run.
    ///
    /// A shard is what one GPU would be in PyTorch DDP. Their number is part of the result.
    pub fn new(shards: usize) -> Self {
        Self { settings: StepSettings::new(shards), keeps_placeholders: false }
    }

    /// Seeds dropout and the other draws in a step.
    ///
    /// By default the seed is drawn from rank 0's generator, and so follows `tch::manual_seed`.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = Some(seed);
        self
    }

    /// Sets libtorch's threads on each rank, which change its rounding. The default is 1.
    pub fn threads(mut self, threads: usize) -> Self {
        self.settings.threads = threads;
        self
    }

    /// Whether all shards take shard 0's buffers after each phase, as they do by default.
    ///
    /// Otherwise each keeps its own until a validation. Between steps, the model has those of the
    /// rank's first shard.
    pub fn broadcast_buffers(mut self, broadcast_buffers: bool) -> Self {
        self.settings.broadcast_buffers = broadcast_buffers;
        self
    }

    /// Sets the order in which gradients are added.
    pub fn reduce(mut self, reduce: Reduce) -> Self {
        self.settings.reduce = reduce;
        self
    }

    /// Whether a GPU runs only kernels that repeat their bits, as it does by default.
    ///
    /// Otherwise it runs the fastest ones, and no two runs need agree. This holds for the process.
    pub fn deterministic(mut self, deterministic: bool) -> Self {
        self.settings.deterministic = deterministic;
        self
    }

    /// Sets mixed precision for the forward pass. With fp16 the loss is scaled as in PyTorch, and
    /// a phase whose gradient overflows is skipped.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.settings.precision = precision;
        self
    }

    /// Sets what happens on a loss or gradient that is not finite. The default is to stop.
    pub fn on_non_finite(mut self, non_finite: NonFinite) -> Self {
        self.settings.on_non_finite = non_finite;
        self
    }

    /// Returns what [layers that talk across shards](crate::cross_shard) are built with, and has the
    /// engine run shards without samples too.
    pub fn cross_shard(&mut self, group: &ProcessGroup) -> Result<CrossShard> {
        self.settings.cross_shard = true;
        Ok(CrossShard { group: group.clone(), shards: self.settings.shards })
    }

    /// Like [`cross_shard`](Self::cross_shard), for a step that calls collectives of another library.
    ///
    /// That library knows only processes, so this fails unless each rank has one shard. A loader's
    /// shard without samples keeps its placeholder sample, since such a step may not take an empty
    /// batch. Where [`StepInfo::samples`](crate::StepInfo) is 0, the step must count nothing.
    pub fn foreign_collectives(&mut self, group: &ProcessGroup) -> Result<()> {
        self.settings.require_one_shard_a_rank(group.host())?;
        self.cross_shard(group).map(|_| self.keeps_placeholders = true)
    }

    /// Sets the most MiB in a flat bucket of variables. The default is 25.
    pub fn bucket_cap_mb(mut self, bucket_cap_mb: f64) -> Self {
        self.settings.bucket_cap_mb = bucket_cap_mb;
        self
    }

    /// Sets the dimension along which a global batch's tensors hold the samples. The default is 0.
    pub fn dim(mut self, dim: usize) -> Self {
        self.settings.dim = dim;
        self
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
