"""Adds up the gradients of the steps that a script's own loop makes before an update.

A loop need not call `zero_grad`, so a gradient is dropped once its parameter has been updated.
Within a run, only an optimizer's step counts as that. Outside one, a step promises a fresh gradient
after an update of any kind, so there any change to a parameter drops all of its phase.
"""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._state.cells import checksum
from .replica import Replica

_ALL: "weakref.WeakSet[Accumulation]" = weakref.WeakSet()


@functools.cache
def _watch_optimizers() -> None:
    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for accumulation in _ALL:
            accumulation.stepped[id(optimizer)] = optimizer

    register_optimizer_step_post_hook(after_step)


@dataclass(frozen=True)
class _Held:
    """The parameters that have a gradient from one phase, as they were then."""

    slots: list[int]
    versions: list[int]
    checksums: list[int] | None
    """An update through `data` leaves no other trace. They are taken until one has left a trace."""


class Accumulation:
    def __init__(self, replica: Replica) -> None:
        self._replica, self._parameters = replica, replica.parameters.tensors
        self._held: dict[str, _Held] = {}
        self._leaves_trace: set[str] = set()
        self.stepped: dict[int, torch.optim.Optimizer] = {}
        """The optimizers that have made an update since the last step."""
        self.is_in_run = False
        _ALL.add(self)

    def note_update(self) -> None:
        """For one of isotrain's optimizers, which takes every gradient."""
        self._leaves_trace.update(self._held)
        self._held.clear()

    def _drop_what_was_used(self) -> None:
        optimizers, self.stepped = self.stepped.values(), {}
        updated = {
            id(own) for at in optimizers for group in at.param_groups for own in group["params"]
        }
        if self.is_in_run:
            waiting = {at for at in self._gradients() if id(self._parameters[at]) not in updated}
            self._hold(
                {name: sorted(waiting.intersection(own.slots)) for name, own in self._held.items()}
            )
            return
        for phase, held in list(self._held.items()):
            tensors = [self._parameters[slot] for slot in held.slots]
            versions = [tensor._version for tensor in tensors]
            if not updated.isdisjoint(map(id, tensors)) or versions != held.versions:
                self._leaves_trace.add(phase)
            elif all(tensor.grad is None for tensor in tensors):
                pass
            elif held.checksums is None or held.checksums == list(map(checksum, tensors)):
                continue
            del self._held[phase]

    def _gradients(self) -> dict[int, Tensor]:
        slots = sorted({slot for held in self._held.values() for slot in held.slots})
        return {at: grad for at in slots if (grad := self._parameters[at].grad) is not None}

    def _hold(self, by_phase: dict[str, list[int]]) -> None:
        self._held = {}
        for phase, slots in by_phase.items():
            tensors = [self._parameters[slot] for slot in slots]
            is_traced = self.is_in_run or phase in self._leaves_trace
            checksums = None if is_traced else list(map(checksum, tensors))
            self._held[phase] = _Held(slots, [tensor._version for tensor in tensors], checksums)

    @contextmanager
    def around_step(self, phase: str) -> Iterator[None]:
        _watch_optimizers()
        self._drop_what_was_used()
        replica, earlier = self._replica, self._gradients()
        by_phase = {name: held.slots for name, held in self._held.items()}
        with replica.adding_to(earlier):
            yield
            used = replica.gradient.used if replica.gradient else []
            own = {slot for slot, is_used in enumerate(used) if is_used}
        self.stepped = {}
        self._hold(by_phase | {phase: sorted(own.union(by_phase.get(phase, [])))})

    def state(self) -> dict[str, Any]:
        """The gradients that no update has used yet. Every rank must call it."""
        self._drop_what_was_used()
        names, gradients = self._replica.parameters.names, self._gradients()
        if not gradients:
            return {}
        return {
            "phases": {phase: [names[at] for at in own.slots] for phase, own in self._held.items()},
            "gradients": {names[slot]: gradient for slot, gradient in gradients.items()},
            "rows": {names[at]: rows for at, rows in self._replica.sparse.of_all_ranks().items()},
        }

    def load_state(self, state: dict[str, Any]) -> None:
        replica = self._replica
        slots = {name: slot for slot, name in enumerate(replica.parameters.names)}
        device = replica.device.torch
        _watch_optimizers()
        gradients = state.get("gradients", {}).items()
        with replica.adding_to({slots[name]: own.to(device) for name, own in gradients}):
            pass
        replica.sparse.rows = {slots[name]: [own] for name, own in state.get("rows", {}).items()}
        self.stepped, phases = {}, state.get("phases", {}).items()
        self._hold({phase: [slots[name] for name in names] for phase, names in phases})
