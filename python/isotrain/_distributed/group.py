"""Collectives on the tensors of any device."""

import json
import pickle
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.state import bytes_of
from .._native import Job, decode_tensors, encode_tensors
from .gloo import FOR_EVER
from .link import Link, has_nccl, has_torch_group

_ALONE = Job.single()


def all_gather_json(job: Job, value: object) -> list[Any]:
    """Every rank's value, which JSON must be able to hold."""
    return list(map(json.loads, job.all_gather_bytes(json.dumps(value).encode())))


def of_rank_0(job: Job, value: object) -> Any:
    """Gives every rank rank 0's value. A process that is joining a running job keeps its own."""
    return all_gather_json(job, value if job.rank == 0 or job.is_joining else None)[0]


def settled(job: Job, key: str, value: object) -> Any:
    """Gives every rank rank 0's value, and so a process that joins the job later."""
    return json.loads(job.settle(key, json.dumps(value)))


def gather_parts(job: Job, parts: list[bytes]) -> list[bytes]:
    """Gives rank 0 every rank's parts. In an elastic job all get them: any may become 0."""
    if not job.is_elastic:
        return job.gather_parts(parts)
    return [part for own in job.all_gather_bytes(pickle.dumps(parts)) for part in pickle.loads(own)]


def tensors_of_rank_0(job: Job, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives every rank rank 0's tensors, whose names and shapes the others need not know."""
    if job.world_size == 1:
        return tensors
    return decode_tensors(
        job.all_gather_bytes(encode_tensors(tensors) if job.rank == 0 else b"")[0]
    )


def divide(values: Tensor, divisor: float) -> None:
    """Divides a flat sum as `Group.sum_shards` does, since a device may round differently."""
    if values.is_cpu:
        _ALONE.sum_shards(1, [values], divisor)
    elif divisor != 1:
        values.div_(divisor)


def _nccl(store: object, rank: int, size: int) -> object:
    backend: Any = dist.ProcessGroupNCCL
    # So that a sum does not queue behind the backward pass.
    options = backend.Options(is_high_priority_stream=True)
    options._timeout = FOR_EVER
    return backend(store, rank, size, options)


# By the kind of device, what makes its back end from a store, the rank and the world size.
BACKENDS = {"cuda": _nccl}


class Group:
    """The ranks of a job. Every rank must make the same calls, on flat, contiguous tensors.

    Tensors on the CPU go through the native module: shared memory within a host, and Gloo between
    hosts. A device's go over its `Link`, or else through the host's memory, to the same bits.
    """

    def __init__(self, job: Job, external_group: object = None) -> None:
        """`external_group` is the script's own, if that is to carry the tensors."""
        self.job, self._external_group = job, external_group
        self._links: dict[torch.device, Link] = {}
        # Kept, since other ranks' back ends may still use a store, and a destructor may wait.
        self._aborted: list[Link] = []

    def connect(self, device: torch.device) -> str | None:
        """Gives a device its link. If it gets none against the user's wish, returns the reason."""
        job, is_gpu = self.job, device.type == "cuda"
        if job.backend == "nccl" and not (is_gpu and has_nccl()):
            why = f"torch {torch.__version__} lacks it" if is_gpu else f"the model is on {device}"
            raise ValueError(f"the back end is NCCL, which connects GPUs, but {why}")
        is_vendors = device.type not in ("cpu", "cuda")
        if job.is_joining:
            return None
        if self._external_group is not None:
            self._links[device] = Link(job, self._external_group)
        elif is_vendors and job.world_size > 1 and has_torch_group():
            self._links[device] = Link(job, dist.group.WORLD)
        elif job.backend == "nccl" and device not in self._links:
            self._links[device] = Link.open(job, _nccl)
        elif job.backend == "auto" and job.world_size > 1 and device.type != "cpu":
            return self._connect_by_default(device)
        return None

    def _connect_by_default(self, device: torch.device) -> str | None:
        if device.type not in BACKENDS:
            self._links.pop(device, None)
            return "call torch.distributed.init_process_group with the vendor's back end first"
        if device in self._links:
            return None
        places = all_gather_json(self.job, [self.job.local_ranks[0], device.index, has_nccl()])
        if not all(has_it for _, _, has_it in places):
            return "this torch has no NCCL"
        if len(set(map(tuple, places))) < len(places):
            return "ranks share a device"
        self._links[device] = Link.open(self.job, BACKENDS[device.type])
        return None

    def reconnect(self, device: torch.device) -> None:
        """Follows a change of the ranks. Every rank must call it."""
        while self._links:
            self._aborted.append(self._links.popitem()[1])
            self.job.abort_in_time(self._aborted[-1].abort)
        self.connect(device)

    def is_connected(self, device: torch.device) -> bool:
        return device in self._links

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def broadcast(self, values: Tensor, root: int = 0) -> None:
        """Gives every rank the values of rank `root`."""
        if self.job.world_size == 1 or not len(values):
            return
        if link := self._link("broadcast", values):
            with link.surviving_a_loss(values.device):
                link.broadcast(values.view(torch.uint8), root)
        else:
            self._on_host([values], lambda copies: self.job.broadcast(copies[0], root))

    def sum_shards(self, shards: int, partials: list[Tensor], divisor: float) -> None:
        """Finishes the tree over all ranks' partial sums. The result replaces the first."""
        first = partials[0]
        if link := self._link(f"sum of {shards} shards", first):
            with link.surviving_a_loss(first.device):
                link.sum_shards(shards, partials)
        elif first.is_cpu:
            return self.job.sum_shards(shards, partials, divisor)
        elif self.job.world_size > 1:
            self._on_host(partials, lambda copies: self.job.sum_shards(shards, copies, 1))
        return divide(first, divisor)

    def sum_natively(self, values: Tensor, divisor: float) -> None:
        """Adds over the ranks in the back end's own order."""
        if link := self._link("native sum", values):
            with link.surviving_a_loss(values.device):
                link.sum_natively(values)
        elif values.is_cpu:
            return self.job.sum_natively(values, divisor)
        elif self.job.world_size > 1:
            self._on_host([values], lambda copies: self.job.sum_natively(copies[0], 1))
        return divide(values, divisor)

    def all_gather(self, values: Tensor, lengths: list[int]) -> Tensor:
        """All ranks' values, one rank after another. Each has as many as `lengths` says."""
        if self.job.world_size == 1 or not any(lengths):
            return values
        own, size = values.view(torch.uint8), values.element_size()
        if link := self._links.get(values.device):
            with link.surviving_a_loss(values.device):
                parts = link.all_gather(own, [length * size for length in lengths])
        else:
            sent = self.job.all_gather_bytes(bytes_of(own.cpu()))
            parts = [torch.frombuffer(bytearray().join(sent), dtype=torch.uint8).to(own.device)]
        return torch.cat(parts).view(values.dtype)

    def _link(self, call: str, values: Tensor) -> Link | None:
        """The hosts compare the call first, since a back end would hang on a mismatch."""
        link = self._links.get(values.device) if self._links and len(values) else None
        if link:
            self.job.meet(f"{call}({len(values)} × {values.dtype} on {values.device.type})")
        return link

    @staticmethod
    def _on_host(tensors: list[Tensor], collective: Callable[[list[Tensor]], None]) -> None:
        copies = [tensor.cpu() for tensor in tensors]
        collective(copies)
        if not tensors[0].is_cpu:
            tensors[0].copy_(copies[0])
