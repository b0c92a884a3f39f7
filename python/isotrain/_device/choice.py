"""From a name such as `cuda` or `auto` to this rank's device. See `docs/devices.md`."""

import torch

from .._base.errors import count, logger
from .._native import Job

CPU = torch.device("cpu")


def _count(kind: str) -> int:
    module = getattr(torch, kind, None)
    if kind == "mps":
        return int(torch.backends.mps.is_available())
    if module is None or not hasattr(module, "device_count") or not module.is_available():
        return 0
    return int(module.device_count())


def accelerators() -> list[torch.device]:
    """Those that are present, the best kind first."""
    vendors = torch._C._get_privateuse1_backend_name()
    return [
        torch.device(kind, index)
        for kind in [vendors, "cuda", "mps"]
        for index in range(_count(kind))
    ]


def choose_device(name: str, job: Job) -> torch.device:
    """Without an index, each rank of a host gets a device of its own."""
    name = name.strip().lower()
    kind, has_index, index = name.partition(":")
    if name in ("cpu", "cpu:0"):
        return CPU
    if name in ("ipu", "ipu:0"):
        _require_one_rank("ipu", job, "torch has no back end for IPUs")
        logger.warning("torch cannot compute on an IPU, so the model stays on the CPU")
        return CPU
    present = accelerators()
    if name == "auto":
        if not present or (present[0].type == "mps" and job.world_size > 1):
            return CPU
        kind = present[0].type
    found = [
        device
        for device in present
        if device.type == kind and (not has_index or str(device.index) == index)
    ]
    if not found:
        raise _absent(name, kind, present)
    if kind == "mps":
        _require_one_rank("mps", job, "a Mac has one GPU, and torch has no back end for it")
    if has_index:
        return found[0]
    local_ranks = max(len(job.local_ranks), job.device_number + 1)
    if local_ranks > len(found):
        devices = count(len(found), f"{kind} device")
        raise ValueError(
            f"{local_ranks} ranks are too many for this host's {devices}\n"
            f'hint: start one rank a device, or have ranks share one with device="{kind}:0"'
            + (
                "\nhint: if the launcher shows each rank only its own GPU, also call"
                ' isotrain.init(backend="nccl")'
                if kind == "cuda"
                else ""
            )
        )
    return found[job.device_number]


def _require_one_rank(kind: str, job: Job, why: str) -> None:
    if job.world_size > 1:
        raise ValueError(
            f"`{kind}` cannot be used by {job.world_size} ranks: {why}\n"
            'hint: start one rank, or pass device="cpu"'
        )


def _absent(name: str, kind: str, present: list[torch.device]) -> ValueError:
    hint = "\nhint: a device is cpu, cuda, mps, npu, mlu, ipu or auto, with or without :INDEX"
    if kind in ("npu", "mlu") and not hasattr(torch, kind):
        hint = f"\nhint: import torch_{kind} first"
    elif kind == "cuda" and not torch.backends.cuda.is_built():
        hint = f"\nhint: torch {torch.__version__} was built without CUDA"
    elif kind in ("cuda", "mps", "npu", "mlu", *(device.type for device in present)):
        hint = ""
    listed = ", ".join(map(str, [CPU, *present]))
    return ValueError(f"there is no device `{name}`; those present are: {listed}{hint}")
