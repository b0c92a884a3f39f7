"""The moving average of the weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from .. import _native
from .._base.errors import Error
from .._base.storable import restored, storable
from .._distributed.averaging import in_one_piece
from .._distributed.group import of_rank_0
from .._parallel.replica import Replica
from .._parallel.variables import buffer_places
from .._state.cells import data_of
from .hooks import LoopHook

FILE = "ema"


def _wide(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype in (torch.float64, torch.complex64, torch.complex128) else torch.float32


class Averaging(LoopHook):
    """The average starts as the initial weights, and lives on any rank that is or may become 0.

    A parameter joins it once it is trained, so a frozen base model takes no memory or time.
    """

    def __init__(
        self, decay: float, validates: bool, replica: Replica, work_dir: str | None
    ) -> None:
        self._decay, self._replica, self._work_dir = decay, replica, work_dir
        self._variables, self._job = replica.steps.variables, replica.group.job
        self._keeps_average = self._job.keeps_masters_state
        self.swaps_weights = validates
        own = {"type": "ema", "decay": decay} | ({"validate": True} if validates else {})
        self.settings = json.dumps(own)
        self._average: dict[str, Tensor] = {}
        self._statistics = {
            at.name for at in buffer_places(self._variables.module) if at.is_statistic
        }
        self._may_be_infinite: set[str] = set()

    def _join(self, name: str, own: Tensor, values: Tensor) -> None:
        # In the model's own memory order, which may decide how a kernel rounds.
        like = own if own.shape == values.shape else values.to(own.device)
        self._average[name] = torch.empty_like(like, dtype=_wide(own.dtype)).copy_(values)
        is_buffer = not isinstance(own, nn.Parameter) and name not in self._statistics
        if is_buffer or not values.isfinite().all():
            self._may_be_infinite.add(name)

    def _weights(self) -> dict[str, Tensor]:
        """Those that can be averaged, a tied one under its first name."""
        distinct = {
            id(own): (name, own) for name, own in reversed(self._variables.weights().items())
        }
        return {
            name: own
            for name, own in reversed(distinct.values())
            if (own.is_floating_point() or own.is_complex())
            and own.layout == torch.strided
            and own.element_size() > 1
        }

    @torch.no_grad()
    def call(self, point: str) -> None:
        if not self._keeps_average:
            return
        if point in ("before_run", "before_train_step"):
            self._admit()
        elif point == "after_train_step":
            self._blend()
        elif point == "after_run" and self._work_dir and self._job.rank == 0:
            weights = self._variables.weights()
            by_id = {id(weights[name]): own for name, own in self._average.items()}
            whole = {name: by_id.get(id(own), own).to(own.dtype) for name, own in weights.items()}
            _native.save_tensors(Path(self._work_dir, _native.EMA_WEIGHTS_FILE), storable(whole))

    def _admit(self) -> None:
        for name, own in self._weights().items():
            if name not in self._average and (
                own.requires_grad or not isinstance(own, nn.Parameter)
            ):
                self._join(name, own, own)

    def _blend(self) -> None:
        weights, share = self._weights(), 1 - self._decay
        averages, values = [], []
        for name, own in weights.items():
            average = self._average.get(name)
            if average is None and not own.requires_grad:
                continue
            if average is None or average.shape != own.shape:
                self._join(name, own, own)
            elif name in self._may_be_infinite:
                wide = own.to(average.dtype)
                blended = average.lerp(wide, share)
                average.copy_(blended.where(blended.isfinite(), wide))
            else:
                averages.append(average)
                values.append(own.to(average.dtype))
        if averages:
            torch._foreach_lerp_(averages, values, share)

    @contextmanager
    def validating(self) -> Iterator[None]:
        if not self.swaps_weights:
            yield
            return
        replica = self._replica
        replica.turns.between_passes()
        if not replica.settings.broadcast_buffers and replica.turns.buffer_of_each_shard():
            # The validation would do so too, but only after these values have been put aside.
            replica.turns.share_statistics()
        # Without broadcast_buffers, a shard keeps its own buffers, other than a norm's statistics.
        names = [
            name
            for name, own in self._weights().items()
            if replica.settings.broadcast_buffers
            or isinstance(own, nn.Parameter)
            or name in self._statistics
            if name in self._average and own.shape == self._average[name].shape
        ]
        only_rank_0_has_it = not self._job.is_elastic
        names = of_rank_0(self._job, names) if only_rank_0_has_it else names
        kept = {
            name: data_of(own).clone() for name, own in self._weights().items() if name in names
        }
        self._write({name: self._average[name] for name in names if self._keeps_average})
        if only_rank_0_has_it:
            weights = self._weights()
            in_one_piece([weights[name] for name in names], replica.group.broadcast)
        try:
            yield
        finally:
            self._write(kept)

    def _write(self, values: dict[str, Tensor]) -> None:
        weights = self._weights()
        for name, own in values.items():
            data_of(weights[name]).copy_(own)

    @torch.no_grad()
    def start_from(self, averages: dict[str, Tensor]) -> None:
        """Takes those of another program's checkpoint."""
        for name, own in self._weights().items() if self._keeps_average else []:
            if name in averages:
                self._join(name, own, averages[name])

    def save(self, checkpoint: _native.Checkpoint) -> None:
        if self._job.rank == 0:
            checkpoint.put_tensors(FILE, storable(self._average))

    @torch.no_grad()
    def load(self, checkpoint: _native.Checkpoint) -> None:
        if not self._keeps_average:
            return
        saved, weights = restored(checkpoint.take_tensors(FILE)), self._weights()
        if not saved and any(own.requires_grad for own in weights.values()):
            raise Error("the checkpoint lacks the moving average")
        self._average = {}
        for name in weights.keys() & saved.keys():
            self._join(name, weights[name], saved[name])
