"""A process group of `torch.distributed` whose ranks are the shards.

Each collective is done when it is called, so one with `async_op` returns work that has finished.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.compiler import never_compiled
from .._base.errors import Error, count
from .job import InStep
from .world import World, describe, row_ranges

FOLDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "PRODUCT": torch.mul,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
CACHED_SIZE = (
    "hint: inside a step the world is the shards, so call get_world_size() there, and do not keep"
    " the number of processes from before"
)


def _world() -> World:
    if not InStep.world:
        raise Error("a process group that was taken inside a step cannot be used outside one")
    if InStep.world.cached_rank:
        raise InStep.world.cached_rank
    return InStep.world


def _finished(result: object = None) -> Any:
    future: torch.futures.Future[object] = torch.futures.Future()
    future.set_result(result)
    c10d: Any = torch._C._distributed_c10d
    return c10d._create_work_from_future(future)


def _write(name: str, target: Tensor, values: Tensor) -> None:
    if target.numel() != values.numel():
        raise Error(
            f"{name} gives {describe(values)}, and its output is {describe(target)}\n"
            "hint: a short last batch leaves the shards unequal, since nothing is padded. Use"
            " isotrain.all_gather, or in training give the loader drop_last=True"
        )
    # Like a back end, this is no operation that autograd sees.
    target.data.copy_(values.reshape(target.shape))


def _one_for_each_shard(name: str, tensors: list[Tensor]) -> list[Tensor]:
    if len(tensors) != _world().size:
        raise Error(
            f"the step gives {name} a list of {count(len(tensors), 'tensor')}, and there are"
            f" {count(_world().size, 'shard')}\n{CACHED_SIZE}"
        )
    return tensors


def _equal_parts(name: str, whole: Tensor, part: Tensor) -> list[Tensor]:
    size = _world().size
    if whole.numel() != size * part.numel():
        raise Error(
            f"the step gives {name} {describe(whole)}, which is not {describe(part)} for each of"
            f" {count(size, 'shard')}\n{CACHED_SIZE}"
        )
    return list(whole.reshape(size, part.numel()))


def _root(options: Any) -> int:
    if not 0 <= options.rootRank < _world().size:
        raise Error(f"there is no shard {options.rootRank} among {_world().size}")
    return int(options.rootRank)


def _reduced(name: str, tensor: Tensor, options: Any) -> Tensor:
    world, ops = _world(), ["SUM", "AVG", *FOLDS]
    given = options.reduceOp if options else dist.ReduceOp.SUM
    op = next((op for op in ops if given == getattr(dist.ReduceOp, op)), None)
    if op is None:
        raise Error(f"inside a step, the op of {name} must be one of {', '.join(ops)}")
    if op in FOLDS:
        return world.fold(f"{name} ({op})", tensor.detach(), FOLDS[op])
    total = world.sum(name if op == "SUM" else f"{name} ({op})", tensor.detach())
    return total / world.size if op == "AVG" else total


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _all_to_all(outputs: list[Tensor], inputs: list[Tensor]) -> None:
    """Every shard gets all parts, and keeps those that are meant for it."""
    name, world = "all_to_all", _world()
    lengths = world.exchange(name, [part.numel() for part in _one_for_each_shard(name, inputs)])
    sent = world.gather(name, _joined(inputs))
    for output, whole, own in zip(_one_for_each_shard(name, outputs), sent, lengths, strict=True):
        _write(name, output, whole.split(own)[world.rank])


def _rows(tensor: Tensor, counts: list[int] | None) -> list[Tensor]:
    size = _world().size
    counts = counts or [len(tensor) // size] * size
    if sum(counts) != len(tensor):
        raise Error(
            f"all_to_all_single cannot cut {len(tensor)} rows for {count(size, 'shard')}"
            f" into {counts}\n{CACHED_SIZE}"
        )
    return [tensor.data[rows.start : rows.stop] for rows in row_ranges(counts)]


class Collectives:
    """The methods of a `ProcessGroup` that the shards can do, by their names in all torches."""

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Any:
        for tensor in tensors:
            _write("all_reduce", tensor, _reduced("all_reduce", tensor, opts))
        return _finished(tensors)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Any:
        total = _reduced(f"reduce to shard {_root(opts)}", tensors[0], opts)
        if _world().rank == _root(opts):
            _write("reduce", tensors[0], total)
        return _finished(tensors)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Any:
        world, root, (tensor,) = _world(), _root(opts), tensors
        own = tensor.detach() if world.rank == root else tensor.new_empty(0)
        name = f"broadcast of {describe(tensor)} from shard {root}"
        _write(name, tensor, world.gather(name, own)[root])
        return _finished(tensors)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Any:
        name = "all_gather"
        targets = _one_for_each_shard(name, outputs[0])
        for target, part in zip(targets, _world().gather(name, inputs[0].detach()), strict=True):
            _write(name, target, part)
        return _finished(targets)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        name = "all_gather_into_tensor"
        _equal_parts(name, output, input)
        parts = _world().gather(f"{name} of {describe(input)}", input.detach())
        _write(name, output, _joined(parts))
        return _finished([output])

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Any:
        name = f"gather to shard {_root(opts)}"
        parts = _world().gather(name, inputs[0].detach())
        if _world().rank == _root(opts):
            for target, part in zip(_one_for_each_shard(name, outputs[0]), parts, strict=True):
                _write(name, target, part)
        return _finished()

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Any:
        name = f"gather to shard {_root(opts)}"
        parts = _world().gather(name, input.detach())
        if _world().rank == _root(opts):
            _equal_parts(name, output, input)
            _write(name, output, _joined(parts))
        return _finished()

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Any:
        world, root, (output,) = _world(), _root(opts), outputs
        name = f"scatter of {describe(output)} from shard {root}"
        is_root = world.rank == root
        own = _joined(_one_for_each_shard(name, inputs[0])) if is_root else output.new_empty(0)
        _write(name, output, _equal_parts(name, world.gather(name, own)[root], output)[world.rank])
        return _finished(outputs)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Any:
        name = "reduce_scatter"
        parts = _one_for_each_shard(name, inputs[0])
        totals = _reduced(name, _joined(parts), opts).split([part.numel() for part in parts])
        _write(name, outputs[0], totals[_world().rank])
        return _finished(outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        name = "reduce_scatter_tensor"
        _write(name, output, _equal_parts(name, _reduced(name, input, opts), output)[_world().rank])
        return _finished([output])

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:
        _all_to_all(outputs, inputs)
        return _finished(outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        received: list[int] | None,
        sent: list[int] | None,
        opts: Any = None,
    ) -> Any:
        _all_to_all(_rows(output, received), _rows(input, sent))
        return _finished([output])

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Any:
        for output, input in zip(outputs, inputs, strict=True):
            Collectives.all_gather_single(self, output, input)
        return _finished(outputs)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Any:
        for output, input in zip(outputs, inputs, strict=True):
            Collectives.reduce_scatter_single(self, output, input, opts)
        return _finished(outputs)

    def barrier(self, opts: Any = None) -> Any:
        _world().exchange("barrier")
        return _finished()

    allreduce_coalesced = allreduce
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced


COLLECTIVES = {name: method for name, method in vars(Collectives).items() if callable(method)}
POINT_TO_POINT = ["send", "recv", "recv_anysource"]


def new_shard_group(shards: int, backend: str, name: str) -> Any:
    """The class is made here, since a torch without `torch.distributed` lacks its base."""

    def point_to_point(*_: object) -> None:
        raise Error(
            "the step calls send or recv, which only a process of the script's own group can do\n"
            f"hint: use all_gather or all_to_all; or call init_process_group, on {shards} ranks"
        )

    methods = {
        "rank": lambda _: _world().rank,
        "getRank": lambda _: _world().rank,
        "getGroupName": lambda _: name,
        "getBackendName": lambda _: backend,
        "_get_backend_name": lambda _: backend,
    }
    members = COLLECTIVES | methods | dict.fromkeys(POINT_TO_POINT, point_to_point)
    uncompiled = {key: never_compiled(method) for key, method in members.items()}
    return type("ShardGroup", (dist.ProcessGroup,), uncompiled | {"group_name": name})(0, shards)
