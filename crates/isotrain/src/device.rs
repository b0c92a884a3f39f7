//! Which device a rank computes on. See `docs/devices.md`.

use isotrain_comm::wording;
use isotrain_core::notice;
use isotrain_torch::{has_device_plugin, has_gpu_driver, load_cuda, other_accelerators};
use tch::nn::VarStore;

use crate::{DataParallel, Device, Error, ParallelOptions, ProcessGroup, Result};

/// The devices that a name such as `cuda`, `cuda:1` or `auto` stands for. The default is the CPU.
///
/// Make it before any other use of libtorch, which cannot take CUDA in later.
///
/// ```no_run
/// # use isotrain::{Classifier, DeviceChoice, ParallelOptions, tch::{self, nn}};
/// let device = DeviceChoice::new("auto")?;
/// isotrain::launch(device.count().unwrap_or(2), |group| {
///     let vs = nn::VarStore::new(tch::Device::Cpu);
///     let model = Classifier::new(nn::linear(vs.root(), 784, 10, Default::default()));
///     let options = ParallelOptions::new(8);
///     isotrain::wrap_distributed_model(model, &vs, &device, &group, options).map(drop)
/// })?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct DeviceChoice(Choice);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
enum Choice {
    #[default]
    Cpu,
    /// For every rank.
    One(Device),
    /// One for each rank of a host.
    Each(Vec<Device>),
    /// `auto` on a Mac: its GPU for one process, and the CPU for several.
    MpsIfAlone(Device),
    Ipu,
}

/// The CPU, and then every accelerator that is present.
///
/// It loads CUDA if the host has a GPU's driver. A plug-in's device hides the GPUs, since autograd
/// then knows no other accelerator.
pub fn devices() -> Vec<Device> {
    let others = other_accelerators();
    let gpus = (has_gpu_driver() && others.is_empty()).then(load_cuda).and_then(|gpus| gpus.ok());
    [vec![Device::CPU], others, gpus.unwrap_or_default()].concat()
}

impl DeviceChoice {
    /// Fails, with the devices that are present, if `name` is unknown or absent.
    pub fn new(name: &str) -> Result<Self> {
        let name = name.trim().to_lowercase();
        let (kind, index) =
            name.split_once(':').map_or((&*name, None), |(kind, index)| (kind, Some(index)));
        let absent = |why: &str| {
            let present = Vec::from_iter(devices().iter().map(Device::to_string)).join(", ");
            let (why, hint) = why.split_at(why.find('\n').unwrap_or(why.len()));
            Error::Setting(format!(
                "there is no device `{name}`{why}; those present are: {present}{hint}"
            ))
        };
        let mut found = match (kind, index) {
            ("cpu", None | Some("0")) => return Ok(Self(Choice::Cpu)),
            ("ipu", None | Some("0")) => return Ok(Self(Choice::Ipu)),
            ("auto", None) => return Self::best(),
            ("cuda", _) if !other_accelerators().is_empty() => {
                return Err(absent(": libtorch cannot train on it beside another accelerator"));
            }
            ("cuda", _) => load_cuda().map_err(|why| absent(&format!(": {why}")))?,
            _ => other_accelerators(),
        };
        found.retain(|device| device.kind() == kind);
        let numbered = |index: &str| found.get(index.parse::<usize>().ok()?).copied();
        match (index, kind) {
            (None, _) if !found.is_empty() => Ok(Self(Choice::Each(found))),
            (Some(index), _) if !found.is_empty() => {
                numbered(index).map(Self::from).ok_or_else(|| absent(""))
            }
            (_, "cuda") => Err(absent(": no GPU or no driver was found")),
            (_, "npu" | "mlu") if has_device_plugin() => {
                Err(absent(": the plug-in has registered none"))
            }
            (_, "npu" | "mlu") => {
                Err(absent("\nhint: load the vendor's libtorch plug-in with --device-plugin"))
            }
            (_, "mps") => Err(absent("")),
            _ => Err(absent(
                "\nhint: a device is cpu, cuda, mps, npu, mlu, ipu or auto, with or without :INDEX",
            )),
        }
    }

    fn best() -> Result<Self> {
        if has_gpu_driver()
            && other_accelerators().is_empty()
            && let Err(why) = load_cuda()
        {
            notice::warn(format!("this host has a GPU's driver, but {why}"));
        }
        Ok(Self(match devices().get(1) {
            None => Choice::Cpu,
            Some(best) if best.kind() == "mps" => Choice::MpsIfAlone(*best),
            Some(best) => Choice::Each(best.siblings()),
        }))
    }

    /// How many accelerators of this host the ranks can spread over, or `None` for the CPU.
    pub fn count(&self) -> Option<usize> {
        match &self.0 {
            Choice::Cpu => None,
            Choice::Each(devices) => Some(devices.len()),
            _ => Some(1),
        }
    }

    /// The device of this rank. A world of one counts as no group.
    pub fn for_rank(&self, group: &ProcessGroup) -> Result<Device> {
        let (ranks, number) = (group.world_size(), group.host().device_number());
        let local_ranks = group.host().local_ranks().len().max(number + 1);
        let refuse = |kind: &str, why: &str| {
            Err(Error::Setting(format!(
                "`{kind}` cannot be used by {ranks} ranks: {why}\nhint: use --nproc 1, or --device cpu"
            )))
        };
        let devices = match &self.0 {
            Choice::Cpu => return Ok(Device::CPU),
            Choice::MpsIfAlone(mps) => return Ok(if ranks == 1 { *mps } else { Device::CPU }),
            Choice::Ipu if ranks > 1 => return refuse("ipu", "libtorch has no back end for IPUs"),
            Choice::Ipu => {
                notice::warn("libtorch cannot compute on an IPU, so the model stays on the CPU");
                return Ok(Device::CPU);
            }
            Choice::One(device) => std::slice::from_ref(device),
            Choice::Each(devices) => devices,
        };
        let kind = devices[0].kind();
        match &self.0 {
            _ if kind == "mps" && ranks > 1 => {
                refuse("mps", "a Mac has one GPU, and c10d has no back end for it")
            }
            Choice::Each(_) if local_ranks > devices.len() => Err(Error::Setting(format!(
                "{local_ranks} ranks are too many for this host's {}\n\
                 hint: start one rank a device, or have ranks share one with --device {kind}:0{}",
                wording::count(devices.len(), &format!("{kind} device")),
                if kind == "cuda" {
                    "\nhint: if the launcher shows each rank only its own GPU, add --backend nccl"
                } else {
                    ""
                }
            ))),
            Choice::Each(_) => Ok(devices[number]),
            _ => Ok(devices[0]),
        }
    }
}

impl From<Device> for DeviceChoice {
    fn from(device: Device) -> Self {
        Self(if device.is_cpu() { Choice::Cpu } else { Choice::One(device) })
    }
}

/// Moves the variables of `vs` to the chosen device, and wraps `model` for this process alone.
pub fn wrap_non_distributed_model<M>(
    model: M,
    vs: &VarStore,
    device: &DeviceChoice,
    options: ParallelOptions,
) -> Result<DataParallel<M>> {
    wrap_distributed_model(model, vs, device, &ProcessGroup::single(), options)
}

/// Moves the variables of `vs` to this rank's device, and wraps `model` for all ranks of `group`.
///
/// A model that is built on the CPU starts from the same weights on every device.
pub fn wrap_distributed_model<M>(
    model: M,
    vs: &VarStore,
    device: &DeviceChoice,
    group: &ProcessGroup,
    options: ParallelOptions,
) -> Result<DataParallel<M>> {
    let device = device.for_rank(group)?;
    device.make_current()?;
    for mut variable in
        vs.variables().into_values().filter(|variable| Device::of(variable) != device)
    {
        variable.f_set_data(&device.place(&variable.f_detach()?)?)?;
    }
    DataParallel::new(model, vs, group, options)
}
