//! `isotrain doctor`.

use isotrain_comm::wording;
use isotrain_commands::doctor::{self, TEST_VALUES, check_ranks};

use isotrain::tch::{Kind, Tensor};
use isotrain::{Device, DeviceChoice, Failure, ProcessGroup, ReduceOp};

use crate::device::DeviceFlags;
use crate::{Outcome, cores, print_result};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    ranks: doctor::Args,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(args: &Args) -> Outcome {
    let launcher = args.ranks.launcher_name()?;
    isotrain::launch_with(&args.ranks.hosts.launcher(args.ranks.nproc.unwrap_or(1)), |group| {
        let device = args.device.open()?.for_rank(&group)?;
        let describe = |device: Device| {
            format!("; {}", device.model().replacen(&device.kind(), &device.to_string(), 1))
        };
        let accelerators = Vec::from_iter(isotrain::devices().into_iter().skip(1).map(describe));
        if isotrain::has_gpu_driver()
            && accelerators.is_empty()
            && let Err(why) = DeviceChoice::new("cuda")
        {
            group.master_only(|| tracing::warn!("this host has a GPU's driver, but {why}"));
        }
        let nccl = if isotrain::has_nccl() { ", nccl" } else { "" };
        let [own, libtorch] = [env!("CARGO_PKG_VERSION"), isotrain::libtorch_version()];
        let mut lines = vec![
            format!("isotrain    {own}, on libtorch {libtorch}"),
            format!(
                "devices     cpu: {}, {}{}",
                wording::count(cores(), "core"),
                std::env::consts::ARCH,
                String::from_iter(accelerators)
            ),
            format!(
                "transports  {}gloo{nccl}",
                if cfg!(target_os = "linux") { "shm, " } else { "" }
            ),
            format!("launcher    {launcher}"),
        ];
        if group.world_size() > 1 {
            lines.extend(
                check_ranks(group.host()).map_err(|error| Failure::new(error.to_string()))?,
            );
        }
        lines.extend(check_device(&group, device)?);
        group.master_only(|| print_result(lines.join("\n"))).unwrap_or(Ok(()))
    })
}

fn check_device(group: &ProcessGroup, device: Device) -> isotrain::Result<Option<String>> {
    device.make_current()?;
    let detour =
        group.connect(device).map_err(|error| isotrain::Error::Setting(error.to_string()))?;
    if device.is_cpu() {
        return Ok(None);
    }
    check_kernels(device)?;
    let mut values =
        device.zeros(&[TEST_VALUES as i64], Kind::Float)?.f_fill_(group.rank() as f64 + 1.0)?;
    group.all_reduce(&mut values, ReduceOp::Sum)?;
    let (ranks, kind) = (group.world_size(), device.kind());
    if values.f_ne((ranks * (ranks + 1) / 2) as f64)?.f_any()?.f_int64_value(&[])? != 0 {
        return Err(isotrain::Error::other(format!("a sum on {kind} came out wrong")));
    }
    let through = match (group.is_connected(device), detour) {
        (true, _) if kind == "cuda" => ", through NCCL".into(),
        (true, _) => ", through the plug-in's back end".into(),
        (false, _) if ranks == 1 => String::new(),
        (false, why) => format!(
            ", through the host's memory{}",
            why.map(|why| format!(": {why}")).unwrap_or_default()
        ),
    };
    Ok(Some(format!("check       a sum of {} on {kind}{through}", wording::count(ranks, "rank"))))
}

/// A convolution, a matrix product and their backward pass, which each need a library of their own.
fn check_kernels(device: Device) -> isotrain::Result<()> {
    let ones = |shape: &[i64]| isotrain::Result::Ok(device.zeros(shape, Kind::Float)?.f_fill_(1)?);
    let weight = ones(&[1, 1, 3, 3])?.f_set_requires_grad(true)?;
    let maps = ones(&[2, 1, 4, 4])?.f_conv2d(&weight, None::<Tensor>, 1, 0, 1, 1)?;
    maps.f_view([2, 4])?.f_mm(&ones(&[4, 1])?)?.f_sum(None)?.f_backward()?;
    match weight.f_grad()?.f_sum(None)?.f_double_value(&[])? {
        72.0 => Ok(()),
        _ => Err(isotrain::Error::other(format!("a gradient on {device} came out wrong"))),
    }
}
