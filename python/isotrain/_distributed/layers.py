"""Layers that look at the samples of all shards, apart from batch norm."""

import torch
from torch import Tensor, nn

from .._base import checks as check
from .._base.compiler import never_compiled
from .batch_norm import SyncBatchNorm, working_dtype
from .differentiable import gather_rows
from .job import world_for


def _gather(what: str, name: str, tensor: Tensor) -> tuple[Tensor, list[range], int, str]:
    """Also returns the caller's number in its world, and what that world's members are called."""
    world = world_for(what)
    return *gather_rows(world, name, tensor), world.rank, world.noun


def all_gather(tensor: Tensor, *, name: str = "all_gather") -> Tensor:
    """Concatenates all shards' tensors along the first dimension, differentiably.

    A row's gradient is the sum of every shard's gradient for it. In a step, it needs
    `cross_shard=True`. Outside one, it joins the ranks' tensors.

    Args:
        tensor: This shard's rows. Their number may differ between shards.
        name: What error messages call this collective.

    Returns:
        The rows of all shards, in the shards' order.

    Examples:
        >>> def step(model, batch):
        ...     everyone = isotrain.all_gather(model(batch))
        ...     print(len(batch), "of", len(everyone))
        ...     return everyone.mean()
        >>> model = torch.nn.Linear(1, 1)
        >>> net = isotrain.DataParallel(model, shards=2, step=step, cross_shard=True)
        >>> outputs = net.train_step(torch.ones(4, 1))
        2 of 4
        2 of 4
    """
    check.instance("tensor", tensor, Tensor)
    return never_compiled(_gather)("all_gather", check.instance("name", name, str), tensor)[0]


class MinibatchStdDev(nn.Module):
    """StyleGAN2's minibatch standard deviation: adds channels that say how varied the batch is.

    Args:
        group_size: How many samples are compared with each other. The number of samples must be
            a multiple of it, or less than it.
        channel_groups: The channels are cut into so many slices, and each adds one channel.
        sync_std: Compares a window of rows of the global batch, and not only the shard's own.
        sync_groups: The rows in that window, by default `group_size`. It never has fewer than
            the shard's own.
        eps: Added to the variance before its square root is taken.

    Examples:
        >>> isotrain.MinibatchStdDev(group_size=2)(torch.ones(4, 3, 2, 2)).shape
        torch.Size([4, 4, 2, 2])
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
        """Returns the input, with `channel_groups` more channels.

        Args:
            input: A tensor of samples, channels, height and width.
        """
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
            gathered = never_compiled(_gather)(f"`{self.name}`", self.name, input)
            rows, by_member, member, noun = gathered
            windows = [self._window(own, len(rows)) for own in by_member]
            for other, window in enumerate(windows):
                self._check_window(window, f" in the window of {noun} {other}")
            own, window = by_member[member], windows[member]
        else:
            rows, own, window = input, range(samples), range(samples)
            self._check_window(window, "")
        compared = rows.narrow(0, window.start, len(window))
        if samples:
            added = self._deviations(compared).narrow(0, own.start - window.start, samples)
        else:
            # Still made from the gathered rows, so that this shard joins the backward pass.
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
        size, dtype = min(len(rows), self.group_size), working_dtype(rows)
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
