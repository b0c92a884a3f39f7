//! Loading CUDA and NCCL, which needs no GPU.

use isotrain::comm::Backend;
use isotrain::tch::{self, nn};
use isotrain::{Device, DeviceChoice, ParallelOptions, Supervised};

use crate::{Outcome, ranks};

fn has_loaded(library: &str) -> bool {
    std::fs::read_to_string("/proc/self/maps").unwrap().contains(library)
}

fn is_loaded() -> bool {
    has_loaded("libtorch_cuda.so")
}

#[test]
#[ignore = "needs a libtorch with CUDA"]
fn cuda_is_loaded_only_when_wanted_and_too_late_is_an_error_with_cuda_build() {
    let work = |group| -> Outcome {
        tch::manual_seed(0);
        let vs = nn::VarStore::new(tch::Device::Cpu);
        let model =
            Supervised::new(nn::linear(vs.root(), 1, 1, Default::default()), |output, _| {
                output.sum(None)
            });
        let mut net = isotrain::wrap_distributed_model(
            model,
            &vs,
            &DeviceChoice::new("cpu")?,
            &group,
            ParallelOptions::new(1),
        )?;
        net.train_step(&(tch::Tensor::from_slice(&[1.0_f32]).unsqueeze(0), 0.into()))?;
        assert!(!is_loaded());
        let message = DeviceChoice::new("cuda").unwrap_err().to_string();
        assert!(
            is_loaded() && message.ends_with("make the `DeviceChoice` first in the program"),
            "{message}"
        );
        Ok(())
    };
    isotrain::launch_with(&ranks(1), work).unwrap();
}

#[test]
#[ignore = "needs a libtorch with CUDA"]
fn nccl_is_linked_and_its_constructor_runs_with_cuda_build() {
    let work = |group: isotrain::ProcessGroup| -> Outcome {
        isotrain::load_nccl()?;
        assert!(has_loaded("libnvrtc-builtins.so") || !has_loaded("site-packages/nvidia"));
        let gpu = Device::from(tch::Device::Cuda(0));
        match group.connect(gpu) {
            Ok(_) => assert!(group.is_connected(gpu) && !gpu.siblings().is_empty()),
            Err(error) => assert_eq!(
                error.to_string(),
                "ProcessGroupNCCL is only supported with GPUs, no GPUs found!"
            ),
        }
        Ok(())
    };
    isotrain::launch_with(&ranks(1).backend(Backend::Nccl), work).unwrap();
}
