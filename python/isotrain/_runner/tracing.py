"""Looks inside the steps of a replay: their batches, a debugger, and for `--check` traces.

A trace has digests of what a shard's step was given and what it made, by name.
`crates/commands/src/check/traces.rs` compares two runs' traces, once their fingerprints differ.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from .._base.compiler import is_compiling
from .._base.context import Now
from .._base.errors import logger
from .._data.batches import ShardBatch
from .._data.hashing import DEEPEST, digest_of, members_of
from .._native import Trial
from .._parallel.gradients import GRAD
from .._parallel.passes import ShardObserver
from .._parallel.replica import Replica
from .._parallel.values import ShardValues

_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}

Trace = dict[str, list[tuple[str, int]]]


def show_step(trial: Trial, replica: Replica, batches: list[ShardBatch]) -> None:
    """For `--write-batches` and `--pdb`."""
    step = replica.control.step + 1
    for batch in batches if (folder := trial.batches_of(step)) else []:
        contents = {"indices": batch.indices, "data": batch.on_device(replica.device)}
        torch.save(contents, f"{folder}/step-{step}-shard-{batch.shard}.pt")
    if trial.pauses_before(step) and replica.place.rank == 0:
        logger.info("before step %d: set a breakpoint in your own code, and continue", step)
        breakpoint()  # noqa: T100


def _is_by_sample(value: Any, samples: int) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.shape[:1] == (samples,)


def _parts_of_sample(value: Any, number: int, samples: int, depth: int = 0) -> Iterator[Any]:
    """Its rows and items in a batch. A pair of tensors may be as long as a batch of two."""
    is_list = isinstance(value, list | tuple) and len(value) == samples
    if _is_by_sample(value, samples) or (
        is_list and not all(_is_by_sample(item, samples) for item in value)
    ):
        yield value[number]
    elif depth < DEEPEST and not isinstance(value, Tensor):
        for member in members_of(value):
            yield from _parts_of_sample(member, number, samples, depth + 1)


class Tracer(ShardObserver):
    # So that a check takes the way of the run that it is for.
    needs_whole_gradient = False

    def __init__(self, replica: Replica, folder: Path) -> None:
        self._replica, self._folder, self._module = replica, folder, replica.steps.variables.module
        self._names = {id(layer): name for name, layer in self._module.named_modules()}
        self._traces: dict[tuple[int, int], Trace] = {}
        self._running: dict[int, Trace] = {}
        self._released: dict[int, int] = {}
        """The digests of the gradients that the running shard has freed."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._folder.mkdir(exist_ok=True)
        self._replica.passes.observers.append(self)
        with register_module_forward_hook(self._note_output):
            yield

    def _digest(self, value: Any) -> int:
        return digest_of(value, self._replica.device).read()

    def _state(self) -> Iterator[tuple[str, Any]]:
        for path, layer in self._module.named_modules():
            own = {key: value for key, value in vars(layer).items() if key not in _MODULE_INTERNALS}
            for key, value in sorted((layer._parameters | layer._buffers | own).items()):
                yield f"{path}.{key}".lstrip("."), value

    def before(self, batch: ShardBatch) -> None:
        key, count = (self._replica.control.step + 1, batch.shard), len(batch.indices)
        if key not in self._traces:
            samples = [
                (
                    f"sample {index}, number {at + 1} of its shard's batch",
                    self._digest(list(_parts_of_sample(batch.data, at, count))),
                )
                for at, index in enumerate(batch.indices)
            ]
            state = [(name, self._digest(value)) for name, value in self._state()]
            self._traces[key] = {"samples": samples, "state": state, "modules": [], "gradients": []}
        self._running[batch.shard], self._released = self._traces[key], {}

    def before_release(self, slot: int) -> None:
        self._released[slot] = self._digest(GRAD.__get__(self._replica.parameters.tensors[slot]))

    def _note_output(self, layer: nn.Module, _: Any, output: Any) -> None:
        if not is_compiling() and Now.step and (trace := self._running.get(Now.step.shard)):
            name, kind = self._names.get(id(layer)), type(layer).__name__
            label = f"the module `{name}` ({kind})" if name else f"a {kind}"
            trace["modules"].append((label, self._digest(output)))

    def after(self, batch: ShardBatch, values: ShardValues) -> None:
        trace, layout = self._running.pop(batch.shard), self._replica.parameters
        for slot, (name, own) in enumerate(zip(layout.names, layout.tensors, strict=True)):
            is_freed = own.grad is None and slot in self._released
            digest = self._released[slot] if is_freed else self._digest(own.grad)
            trace["gradients"].append((name, digest))
        name = f"{self._replica.control.step + 1}-{batch.shard}.json"
        (self._folder / name).write_text(json.dumps(trace))
