"""Layers that look at the samples of all shards. They need one shard a rank."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .._base import checks as check
from .._base.errors import Error
from .differentiable import gather_rows, sum_over_ranks
from .job import group_for


def _working_dtype(tensor: Tensor) -> torch.dtype:
    """Statistics need at least single precision."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def all_gather(tensor: Tensor, *, name: str = "all_gather") -> Tensor:
    """Joins all ranks' rows, whose counts may differ. A row gets every rank's gradient for it.

    In a step, it needs `cross_shard=True`. Messages about it give the `name`.
    """
    check.instance("tensor", tensor, Tensor)
    return gather_rows(group_for("all_gather"), check.instance("name", name, str), tensor)[0]


class SyncBatchNorm(_BatchNorm):
    """Batch norm with the statistics of all shards together, on any device.

    Shards may have any number of samples, or none. In evaluation it is plain batch norm.
    """

    name = "SyncBatchNorm"

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"`{self.name}` needs samples and channels, not {list(input.shape)}")

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        group, channels = group_for(f"`{self.name}`"), input.shape[1] if input.dim() > 1 else 0
        has_variables = self.affine or self.running_mean is not None
        if not channels or (has_variables and channels != self.num_features):
            raise Error(
                f"`{self.name}` needs {self.num_features} channels, and got {list(input.shape)}"
            )
        dtype = _working_dtype(input)
        values = input.to(dtype).reshape(len(input), channels, math.prod(input.shape[2:]))

        # The count travels with the sums, in a type that holds it exactly. MPS has no such type.
        wide = dtype if input.is_mps else torch.float64
        own_count = values.new_full([1], input.numel() // channels, dtype=wide)
        sums = torch.cat([values.sum([0, 2], dtype=dtype).to(wide), own_count])
        sums = sum_over_ranks(group, self.name, sums)
        count = sums[channels].item()
        if count == 1:
            raise ValueError(
                f"`{self.name}` needs more than one value a channel, and the batch has one sample"
            )
        mean = (sums[:channels] / count).to(dtype)
        # A second exchange, since the mean of squares less the squared mean would cancel.
        centred = values - mean.view(1, channels, 1)
        squares = sum_over_ranks(group, self.name, centred.square().sum([0, 2], dtype=dtype))
        scale = (squares / count + self.eps).rsqrt()
        self._update_running_statistics(mean.detach(), squares.detach() / (count - 1))

        if self.affine:
            bias = torch.zeros_like(self.weight) if self.bias is None else self.bias
            output = bias.view(1, channels, 1).addcmul(
                centred, (scale * self.weight).view(1, channels, 1)
            )
        else:
            output = centred * scale.view(1, channels, 1)
        return output.reshape(input.shape).to(input.dtype)

    def _update_running_statistics(self, mean: Tensor, variance: Tensor) -> None:
        if self.running_mean is None or self.running_var is None or not self.track_running_stats:
            return
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, now in [(self.running_mean, mean), (self.running_var, variance)]:
            running.detach().lerp_(now.to(running.dtype), momentum)

    @classmethod
    def convert(cls, module: nn.Module) -> nn.Module:
        """Replaces every batch norm in the module, and keeps its parameters and buffers."""
        for name, child in check.instance("module", module, nn.Module).named_children():
            setattr(module, name, cls.convert(child))
        plain = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
        # A subclass may do more, such as an activation.
        if not isinstance(module, plain) or type(module).forward not in {
            layer.forward for layer in plain
        }:
            return module
        settings: Any = module.eps, module.momentum, module.affine, module.track_running_stats
        layer = cls(module.num_features, *settings).train(module.training)
        layer._parameters, layer._buffers = module._parameters, module._buffers
        return layer


class MinibatchStdDev(nn.Module):
    """StyleGAN2's layer, which adds `channel_groups` channels that say how varied the batch is.

    With `sync_std`, it compares a window of `sync_groups` rows of the global batch.
    """

    name = "MinibatchStdDev"

    def __init__(
        self,
        group_size: int = 4,
        channel_groups: int = 1,
        *,
        sync_std: bool = False,
        sync_groups: int | None = None,
        eps: float = 1e-8,
    ) -> None:
        super().__init__()
        self.group_size = check.whole("group_size", group_size)
        self.channel_groups = check.whole("channel_groups", channel_groups)
        self.sync_std = bool(sync_std)
        self.sync_groups = None if sync_groups is None else check.whole("sync_groups", sync_groups)
        self.eps = check.number("eps", eps)

    def forward(self, input: Tensor) -> Tensor:
        if check.instance("input", input, Tensor).dim() != 4:
            raise ValueError(
                f"`{self.name}` needs [samples, channels, height, width], not {list(input.shape)}"
            )
        samples, channels, height, width = input.shape
        if channels % self.channel_groups:
            raise ValueError(
                f"`{self.name}` cannot cut {channels} channels into {self.channel_groups} slices,"
                f" for groups of {self.group_size}"
            )
        if self.sync_std:
            group = group_for(f"`{self.name}`")
            rows, by_rank = gather_rows(group, self.name, input)
            windows = [self._window(own, len(rows)) for own in by_rank]
            for rank, window in enumerate(windows):
                self._check_window(window, f" in the window of rank {rank}")
            own, window = by_rank[group.job.rank], windows[group.job.rank]
        else:
            rows, own, window = input, range(samples), range(samples)
            self._check_window(window, "")
        compared = rows.narrow(0, window.start, len(window))
        if samples:
            added = self._deviations(compared).narrow(0, own.start - window.start, samples)
        else:
            # Still made from the gathered rows, so that this rank joins the backward pass.
            added = compared.narrow(1, 0, self.channel_groups)
        added = added.expand(samples, self.channel_groups, height, width)
        return torch.cat([input, added.to(input.dtype)], 1)

    def _window(self, own: range, total: int) -> range:
        """The rows of the global batch that are compared for a shard's own."""
        length = min(total, max(self.sync_groups or self.group_size, len(own))) if own else 0
        start = min(own.start, total - length)
        return range(start, start + length)

    def _check_window(self, window: range, whose: str) -> None:
        size = min(len(window), self.group_size)
        if size and len(window) % size:
            raise ValueError(
                f"`{self.name}` cannot cut {len(window)} samples{whose} into groups of {size}"
            )

    def _deviations(self, rows: Tensor) -> Tensor:
        """Of the shape `[rows, channel_groups, 1, 1]`."""
        size, dtype = min(len(rows), self.group_size), _working_dtype(rows)
        groups = rows.to(dtype).reshape(size, len(rows) // size, self.channel_groups, -1)
        centred = groups - groups.mean(0, keepdim=True, dtype=dtype)
        deviation = (centred.square().mean(0, dtype=dtype) + self.eps).sqrt()
        by_group = deviation.mean(2, dtype=dtype)
        return by_group.repeat(size, 1).view(len(rows), self.channel_groups, 1, 1)


def name_cross_shard_layers(model: nn.Module) -> bool:
    """Gives them their places in the model, for messages. Says whether any talks across shards."""
    found = False
    for name, layer in model.named_modules():
        if isinstance(layer, SyncBatchNorm | MinibatchStdDev):
            layer.name = name or layer.name
            found |= isinstance(layer, SyncBatchNorm) or layer.sync_std
    return found
