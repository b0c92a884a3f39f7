//! `isotrain._native`, which `python/isotrain` wraps and `_native.pyi` there describes.
//!
//! Python enters through `errors::engine`, which releases the GIL. The engine calls back through
//! `errors::python`: to a `model`'s steps, to `hooks`, to an `optim`izer, to a `data` set, and to a
//! process group that was `lent`. `tensors` cross in both directions without a copy.

mod batch;
mod data;
mod errors;
mod hooks;
mod images;
mod job;
mod layers;
mod lent;
mod logging;
mod model;
mod optim;
mod parallel;
mod runner;
mod tensors;
mod weights;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        batch::{cut, stack},
        data::{Batches, Loading, ShardedBatch},
        hooks::{BuiltInHook, Progress},
        images::{Images, resize_text_line},
        job::{Job, ask_to_stop, shards_of_run},
        layers::{all_gather, minibatch_std_dev, sync_batch_norm},
        optim::NativeOptimizer,
        parallel::Net,
        runner::run,
        weights::{class_map, load_weights, read_weights},
    };

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        // Tensors can be wrapped only once torch has made its types.
        module.py().import("torch")?;
        isotrain::comm::StopSignals::leave_to_the_program();
        crate::logging::forward_to_python();
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
