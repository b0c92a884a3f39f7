//! Data-parallel training for [`tch`] models, with the same bits on any number of processes.
//!
//! [`launch`] runs a function on several processes, the *ranks*, and gives each a
//! [`ProcessGroup`]. There, [`DataParallel`] wraps a [`Model`] and its `VarStore`. It cuts each
//! global batch into a fixed number of *shards*, runs this rank's shards, and adds the gradients of
//! all shards in a fixed order. An [`Optimizer`] then updates the parameters.
//!
//! Call those from your own loop, or let a [`Runner`] do it. It reads batches from a
//! [`Loader`](data::Loader), validates, logs, saves the weights and calls your [`Hook`]s.
//!
//! [`data`] loads batches, and [`nested`] cuts and moves them. [`hooks`] and [`metrics`] plug into
//! the runner, which keeps its [`checkpoint`]s in a work folder. [`weights`] loads other programs'
//! files, and [`files`] writes ours. [`cross_shard`] has layers that see all shards, [`kernels`]
//! has faster ones for the CPU, and [`DeviceChoice`] picks each rank's device.
//!
//! ```
//! use isotrain::tch::{Device, Kind, Tensor, nn};
//! use isotrain::{DataParallel, Optimizer, ParallelOptions, ProcessGroup, Sgd, Supervised};
//!
//! let group = ProcessGroup::single(); // or the group that `launch` gives
//! let vs = nn::VarStore::new(Device::Cpu);
//! let line = nn::linear(vs.root(), 3, 1, Default::default());
//! let model = Supervised::new(line, |output, target| (output - target).square().mean(Kind::Float));
//! let mut net = DataParallel::new(model, &vs, &group, ParallelOptions::new(4))?;
//! let mut sgd = Sgd::new(0.1).with_momentum(0.5);
//!
//! let x = Tensor::randn([32, 3], (Kind::Float, Device::Cpu));
//! let batch = (x.copy(), x.sum_dim_intlist(1, true, None));
//! for _ in 0..100 {
//!     net.train_step(&batch)?;
//!     sgd.step(net.parameters())?;
//! }
//! assert!(net.val_step(&batch)?.loss() < 1e-4);
//! # Ok::<(), isotrain::Error>(())
//! ```

pub mod checkpoint;
pub mod cross_shard;
pub mod data;
mod device;
mod error;
pub mod files;
pub mod hooks;
pub mod kernels;
mod launch;
pub mod metrics;
mod model;
pub mod nested;
mod optim;
mod parallel;
mod runner;
mod supervised;
mod tensor_bytes;
mod variables;
pub mod weights;

pub use device::{DeviceChoice, devices, wrap_distributed_model, wrap_non_distributed_model};
pub use error::{Error, INTERRUPTED, Result};
pub use isotrain_comm::{Failure, Launcher, ReduceOp, Shards};
pub use isotrain_core::file_names::{
    BEST_WEIGHTS_FILE, CHECKPOINTS_FOLDER, EMA_WEIGHTS_FILE, LOG_FILE, RUN_FILE, UNREADABLE_FILE,
    WEIGHTS_FILE,
};
pub use isotrain_core::run::{Mode, Stage, TimeSplit, shards_of_run};
pub use isotrain_core::schedule::{Curve, ParamGroups, Warmup, WarmupShape};
pub use isotrain_core::step::{NonFinite, Precision, Reduce};
pub use isotrain_core::{LogBuffer, Mean, Summary};
pub use isotrain_torch::{
    Device, Error as TensorError, ProcessGroup, has_gpu_driver, has_nccl, libtorch_version,
    load_device_plugin, load_nccl,
};
pub use launch::{launch, launch_with};
pub use model::{Model, StepFn, StepInfo, StepOutput};
pub use nested::{Nested, OnHost, PerSample, Value};
pub use optim::{Adam, Optimizer, Schedule, Sgd};
pub use parallel::{DataParallel, Outputs, ParallelOptions, Phase};
pub use runner::{Finished, Hook, Length, RunState, Runner, Update};
pub use supervised::{Classifier, Supervised};
pub use variables::{NamedTensors, Parameters, freeze};
pub use {indexmap, ndarray, serde_json, tch};

/// What lies under a [`ProcessGroup`] and a [`Launcher`]: collectives on slices, and their settings.
pub mod comm {
    pub use isotrain_comm::{
        Backend, DType, Element, Error, Group, MAX_RANKS, OuterLauncher, Result, Traffic,
    };
    #[doc(hidden)]
    pub use isotrain_comm::{Rank, StopSignals, catch_panic};
}
