"""`isotrain doctor` where there is no recipes' engine. Each rank runs this module.

Its arguments are the launcher's name, the device, and `init`'s back end and two time limits.
"""

import os
import platform
import sys

import torch
import torch.distributed as dist
from torch import Tensor

from . import __version__
from ._base.errors import Error, count
from ._device.choice import accelerators, choose_device
from ._device.device import Device
from ._distributed.group import Group
from ._distributed.job import all_ranks, init
from ._distributed.link import has_nccl

TEST_VALUES = 1 << 20


def _check_kernels(device: torch.device) -> None:
    """A convolution, a matrix product and their backward pass, each of its own library."""

    def ones(*shape: int) -> Tensor:
        return torch.ones(shape, device=device)

    weight = ones(1, 1, 3, 3).requires_grad_()
    (torch.conv2d(ones(2, 1, 4, 4), weight).view(2, 4) @ ones(4, 1)).sum().backward()
    if weight.grad is None or weight.grad.sum().item() != 72:
        raise Error(f"a gradient on {device} came out wrong")


def _check_device(group: Group, device: Device) -> list[str]:
    device.make_current()
    detour = group.connect(device.torch)
    if device.is_cpu:
        return []
    _check_kernels(device.torch)
    ranks = group.job.world_size
    values = torch.full([TEST_VALUES], group.job.rank + 1.0, device=device.torch)
    group.sum_shards(group.job.world_size, [values], 1)
    if (values != ranks * (ranks + 1) // 2).any():
        raise Error(f"a sum on {device.type} came out wrong")
    through = ""
    if group.is_connected(device.torch):
        through = ", through NCCL"
    elif ranks > 1:
        through = ", through the host's memory" + (f": {detour}" if detour else "")
    return [f"check       a sum of {count(ranks, 'rank')} on {device.type}{through}"]


def main(launcher: str, device_name: str, backend: str, timeout: str, link_timeout: str) -> None:
    init(backend=backend, timeout=float(timeout), link_timeout=float(link_timeout))
    group = all_ranks()
    device = Device(choose_device(device_name, group.job))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    devices = [f"cpu: {count(cores or 1, 'core')}, {platform.machine()}"]
    devices += [
        Device(found).model().replace(found.type, str(found), 1) for found in accelerators()
    ]
    transports = {
        "shm": sys.platform == "linux",
        "gloo": dist.is_available() and dist.is_gloo_available(),
        "nccl": has_nccl(),
    }
    lines = [
        f"isotrain    {__version__}, on torch {torch.__version__}, without the recipes' engine",
        f"devices     {'; '.join(devices)}",
        f"transports  {', '.join(name for name, is_there in transports.items() if is_there)}",
        f"launcher    {launcher}",
    ]
    if group.job.world_size > 1:
        lines += group.job.check_ranks()
    lines += _check_device(group, device)
    if group.job.rank == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (ValueError, Error) as error:
        all_ranks().job.leave((str(error), 2 if isinstance(error, ValueError) else 1))
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ValueError) else 1)
