"""Keeps what one shard writes to the buffers, such as batch-norm statistics, from the others."""

import torch
from torch import Tensor

from .._distributed.group import Group
from .flat import Flat, Layout


class Buffers:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        # As the phase began, and as the rank's first shard left them.
        self._start, self._kept = Flat(layout), Flat(layout)
        self._has_kept = False

    def begin_phase(self) -> None:
        self._has_kept = False
        if self.layout.tensors:
            self._start.read_variables()

    def end_shard(self, keeps: bool) -> None:
        """Undoes a shard's changes, after noting them if it `keeps` them."""
        if self.layout.tensors:
            if keeps:
                self._kept.read_variables()
                self._has_kept = True
            self._start.write_variables()

    def end_phase(self, is_finite: bool, hold: Tensor | None, group: Group | None) -> None:
        """Takes the kept values, and with a `group` those of rank 0, which runs shard 0.

        They stay as the phase began unless it `is_finite`, or if the device finds `hold` true.
        """
        if not self.layout.tensors:
            return
        result = self._kept if is_finite and self._has_kept else self._start
        if hold is not None:
            for index in range(len(self.layout.buckets)):
                own = result.bucket(index)
                own.copy_(torch.where(hold, self._start.bucket(index), own))
        if group:
            result.broadcast(group)
        result.write_variables()
