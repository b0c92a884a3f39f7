"""Batch norm with the statistics of all shards: isotrain's layer, and torch's inside a step."""

import copy
import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from .._base import checks as check
from .._base.compiler import never_compiled
from .._base.context import Now
from .._base.errors import Error
from .._base.patching import patched
from .differentiable import differentiable_sum
from .job import InStep, world_for

PLAIN = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_TORCHS_FORWARD = nn.SyncBatchNorm.forward


def working_dtype(tensor: Tensor) -> torch.dtype:
    """Statistics need at least single precision."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def _is_placeholder() -> bool:
    return bool(Now.step and not Now.step.samples)


def _by_channel(rows: Tensor) -> Tensor:
    return (rows[:0] if _is_placeholder() else rows).sum([0, 2], dtype=rows.dtype)


def _check_count(name: str, totals: Tensor) -> float:
    count = totals[-1].item()
    if count == 1:
        raise ValueError(
            f"`{name}` needs more than one value a channel, and the batch has one sample"
        )
    return count


def _batch_norm(
    name: str,
    meets_once: bool,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`F.batch_norm` on the rows of all shards.

    isotrain's own layer takes two exchanges, and so rounds as the crate's does. torch's
    `meets_once`.
    """
    if not training:
        return nn.functional.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    world, channels = world_for(f"`{name}`"), input.shape[1]
    variable = running_mean if weight is None else weight
    if not channels or (variable is not None and channels != len(variable)):
        needed = "some" if variable is None else len(variable)
        raise Error(f"`{name}` needs {needed} channels, and got {list(input.shape)}")
    dtype = working_dtype(input)
    values = input.to(dtype).reshape(len(input), channels, math.prod(input.shape[2:]))

    # The count travels with the sums, in a type that holds it exactly. MPS has no such type.
    wide = dtype if input.is_mps else torch.float64
    own_count = 0 if _is_placeholder() else input.numel() // channels
    counted = values.new_full([1], own_count, dtype=wide)
    sums = _by_channel(values)
    if meets_once and wide == torch.float64:
        # The mean of squares less the squared mean would cancel, but not from the shard's own mean
        # and in double precision.
        own_mean = sums / (own_count or 1)
        centred = values - own_mean.view(1, channels, 1)
        own_sums = own_mean.to(wide) * own_count
        raw_squares = _by_channel(centred.square()).to(wide) + own_sums * own_mean
        totals = differentiable_sum(world, name, torch.cat([own_sums, raw_squares, counted]))
        count = _check_count(name, totals)
        wide_mean = totals[:channels] / (count or 1)
        squares = (totals[channels:-1] - totals[:channels] * wide_mean).clamp(min=0).to(dtype)
        mean, offset = wide_mean.to(dtype), (own_mean - wide_mean).to(dtype)
    else:
        totals = differentiable_sum(world, name, torch.cat([sums.to(wide), counted]))
        count = _check_count(name, totals)
        mean, offset = (totals[:channels] / (count or 1)).to(dtype), None
        centred = values - mean.view(1, channels, 1)
        squares = differentiable_sum(world, name, _by_channel(centred.square()))
    scale = (squares / (count or 1) + eps).rsqrt()
    if count and running_mean is not None and running_var is not None:
        for running, now in [(running_mean, mean), (running_var, squares / (count - 1))]:
            running.detach().lerp_(now.detach().to(running.dtype), momentum)

    scale = scale if weight is None else scale * weight
    if offset is not None:
        bias = offset * scale if bias is None else bias + offset * scale
    scale = scale.view(1, channels, 1)
    output = centred * scale if bias is None else bias.view(1, channels, 1).addcmul(centred, scale)
    return output.reshape(input.shape).to(input.dtype)


class _Synchronising(TorchFunctionMode):
    """Within it, this thread's batch norms see all shards. A subclass's own forward thus works."""

    def __init__(self, name: str, meets_once: bool) -> None:
        super().__init__()
        self.name, self.meets_once = name, meets_once

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is nn.functional.batch_norm:
            return _batch_norm(self.name, self.meets_once, *args, **kwargs or {})
        return function(*args, **kwargs or {})


def is_synchronising() -> bool:
    """True if a batch norm that this thread calls now sees all shards."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(isinstance(mode, _Synchronising) for mode in modes)


def _synchronised(name: str, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with _Synchronising(name, meets_once=False):
        return forward(*args, **kwargs)


class SyncBatchNorm(_BatchNorm):
    """Batch norm with the statistics of all shards together, on any device.

    It takes the arguments of torch's batch norm: `num_features`, `eps`, `momentum`, `affine`,
    `track_running_stats`, `device` and `dtype`. Shards may have any number of samples, or none.
    In evaluation it is plain batch norm.

    Examples:
        Each shard has one sample, and the statistics are those of both:

        >>> norm = isotrain.SyncBatchNorm(1, momentum=1.0)
        >>> net = isotrain.DataParallel(norm, shards=2, step=lambda model, x: model(x).mean())
        >>> outputs = net.train_step(torch.tensor([[1.0], [3.0]]))
        >>> norm.running_mean
        tensor([2.])
    """

    name = "SyncBatchNorm"

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"`{self.name}` needs samples and channels, not {list(input.shape)}")

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Normalises the input. In training, every shard must make the call.

        Args:
            input: A tensor of samples, channels and any further dimensions.
            *args: Further arguments of a converted subclass's own `forward`.
            **kwargs: Keywords of that `forward`.
        """
        forward = super().forward
        if isinstance(self, nn.SyncBatchNorm):
            forward = functools.partial(_BatchNorm.forward, self)
        if not self.training:
            return forward(input, *args, **kwargs)
        return never_compiled(_synchronised)(self.name, forward, input, *args, **kwargs)

    @classmethod
    def convert(cls, module: nn.Module) -> nn.Module:
        """Replaces every batch norm in a module, and keeps its parameters and buffers.

        A subclass, such as timm's with an activation, keeps what it adds.

        Args:
            module: The model, which is changed in place.

        Returns:
            The module, or its replacement if it is itself a batch norm.

        Examples:
            >>> model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.BatchNorm1d(4))
            >>> model = isotrain.SyncBatchNorm.convert(model)
            >>> isinstance(model[1], isotrain.SyncBatchNorm)
            True
        """
        replaced: dict[nn.Module, nn.Module] = {}

        def convert(layer: nn.Module) -> nn.Module:
            if layer not in replaced:
                for name, child in layer._modules.items():
                    if child is not None and (new := convert(child)) is not child:
                        layer._modules[name] = new
                replaced[layer] = _converted(cls, layer)
            return replaced[layer]

        return convert(check.instance("module", module, nn.Module))


def _converted(synchronised: type, layer: nn.Module) -> nn.Module:
    kind: Any = type(layer)
    if not isinstance(layer, _BatchNorm) or isinstance(layer, SyncBatchNorm | LazyModuleMixin):
        return layer
    if isinstance(layer, nn.SyncBatchNorm) and kind.forward is not nn.SyncBatchNorm.forward:
        # It is synchronised as it is.
        return layer
    converted = copy.copy(layer)
    converted.__class__ = synchronised if kind in PLAIN else _subclass(synchronised, kind)
    return converted


@functools.cache
def _subclass(synchronised: type, kind: type) -> type[SyncBatchNorm]:
    def reduce(self: nn.Module, _protocol: int) -> tuple[object, ...]:
        # Pickle cannot find this class by its name.
        return _blank, (synchronised, kind), vars(self)

    return type(f"Sync{kind.__name__}", (synchronised, kind), {"__reduce_ex__": reduce})


def _blank(synchronised: type, kind: type) -> SyncBatchNorm:
    return object.__new__(_subclass(synchronised, kind))


def synchronising_torchs_layers(names: dict[nn.Module, str]) -> AbstractContextManager[None]:
    """Has `nn.SyncBatchNorm` and its subclasses see all shards in a step, on any device."""

    def in_step(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        name, world = names.get(self) or type(self).__name__, InStep.world
        if not world or world.size == 1:
            return (
                _TORCHS_FORWARD(self, input) if input.is_cuda else _BatchNorm.forward(self, input)
            )
        if input.is_cuda:
            # torch's own kernels, whose collectives reach the shards as any other's do.
            if _is_placeholder():
                return input + _TORCHS_FORWARD(self, input[:0]).sum()
            return _TORCHS_FORWARD(self, input)
        group = self.process_group
        if group is not None and dist.get_world_size(group) != world.size:
            raise Error(f"`{name}` has a process_group of some ranks, which only CUDA can honour")
        with _Synchronising(name, meets_once=True):
            return _BatchNorm.forward(self, input)

    def forward(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        return (uncompiled if self.training and Now.step else _TORCHS_FORWARD)(self, input)

    uncompiled = never_compiled(in_step)
    return patched(nn.SyncBatchNorm, {"forward": forward})
