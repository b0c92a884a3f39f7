//! `isotrain._native`, which `python/isotrain` drives and `_native.pyi` there describes.
//!
//! It does not link libtorch, and so works with any torch. Python calls in, and whatever may wait
//! or take long runs without the GIL, through `errors::without_gil`. Tensors come in as pointers,
//! and go out through DLPack: see `tensors`. Rust calls back only for `logging`, and to reach other
//! hosts through the `network` of `torch.distributed`.

mod checkpoint;
mod data;
mod errors;
mod floats;
mod images;
mod job;
mod kernels;
mod layout;
mod logging;
mod network;
mod run;
mod schedule;
mod steps;
mod tensors;
mod verifying;
mod weights;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Makes this process one that trains from Python. The command, which also loads the module, does not.
#[pyfunction]
fn prepare_for_training() {
    isotrain_comm::StopSignals::leave_to_the_program();
    isotrain_comm::wording::address_python_users();
    logging::forward_to_python();
}

/// Runs the `isotrain` command, and returns its exit status.
#[pyfunction]
fn run_command(py: Python, args: Vec<OsString>, without_engine: &str) -> u8 {
    py.detach(|| isotrain_commands::portable::main(&args, without_engine))
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        checkpoint::{Checkpoint, FrozenFiles, store_frozen},
        data::{Batches, Loading, Unreadable},
        images::{Images, resize_text_line},
        job::{
            AbortWatchdog, Heartbeat, Job, ask_to_stop, even_cut, is_asked_to_stop,
            release_freed_memory,
        },
        kernels::{Convolution, Kernels, Normalised},
        layout::Layout,
        prepare_for_training,
        run::{Progress, RunControl, check_folder, choices_of_run, shards_of_run},
        run_command,
        schedule::{EarlyStopping, Scheduler},
        steps::{RestorePoint, StepControl, Summary, Totals},
        tensors::{checksum, decode_tensors, encode_tensors, save_tensors},
        verifying::{Trial, digest_all, digest_share, work_dir_for},
        weights::{LoadPlan, class_map, read_weights},
    };

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        module.add("CPU_PIECE", isotrain_core::step::CPU_PIECE)?;
        module.add("ROW_WORDS", isotrain_core::fingerprint::ROW_WORDS)?;
        module.add("LOGS_PRIORITY", isotrain_core::logs::Logs::PRIORITY)?;
        module.add("SCORED", isotrain_core::checkpoint::SCORED)?;
        module.add("WEIGHTS_FILE", isotrain_core::file_names::WEIGHTS_FILE)?;
        module.add("BEST_WEIGHTS_FILE", isotrain_core::file_names::BEST_WEIGHTS_FILE)?;
        module.add("CHECKPOINTS_FOLDER", isotrain_core::file_names::CHECKPOINTS_FOLDER)?;
        module.add("RUN_FILE", isotrain_core::file_names::RUN_FILE)?;
        module.add("CONFIG_RUN_FILE", isotrain_core::file_names::CONFIG_RUN_FILE)?;
        module.add("EMA_WEIGHTS_FILE", isotrain_core::file_names::EMA_WEIGHTS_FILE)
    }
}
