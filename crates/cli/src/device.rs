//! The flags that say where the model computes.

use std::path::PathBuf;

use isotrain::{DeviceChoice, Failure};

use crate::usage_error;

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceFlags {
    /// Where the model computes: cpu, cuda, mps, npu, mlu, ipu or auto. With an index, as in cuda:1, all ranks use that one [default: cpu]
    #[arg(long, value_name = "D")]
    device: Option<String>,
    /// Load a vendor's libtorch plug-in, such as libtorch_npu.so. It may be given several times
    #[arg(long = "device-plugin", value_name = "FILE")]
    plugins: Vec<PathBuf>,
}

impl DeviceFlags {
    /// Says so if the CPU was only the default, and there may be something better.
    pub fn mention_accelerators(&self) {
        if self.device.is_none() && (isotrain::has_gpu_driver() || !self.plugins.is_empty()) {
            tracing::info!("training on the CPU: --device auto uses this host's accelerators");
        }
    }

    /// It must come before any other use of libtorch.
    pub fn open(&self) -> Result<DeviceChoice, Failure> {
        self.plugins
            .iter()
            .try_for_each(|path| isotrain::load_device_plugin(path).map_err(usage_error))?;
        DeviceChoice::new(self.device.as_deref().unwrap_or("cpu")).map_err(Failure::from)
    }
}
