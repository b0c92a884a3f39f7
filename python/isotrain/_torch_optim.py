"""`torch.optim`'s optimizers, as the engine calls them."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from . import _state
from ._averaging import average_gradients
from ._context import Now, follow_torch
from ._native import Job


def _setting(group: Mapping[str, Any], name: str) -> float:
    if name == "momentum" and "betas" in group:
        return float(group["betas"][0])
    return float(group.get(name) or 0)


class Adapter:
    """One phase's optimizers. Its rate is one group's, and the others keep their ratio to that."""

    def __init__(self, optimizers: Mapping[str, torch.optim.Optimizer], steps: bool = True) -> None:
        self.optimizers, self.steps = optimizers, steps
        for optimizer in optimizers.values():
            closure = inspect.signature(optimizer.step).parameters.get("closure")
            needs_closure = closure is not None and closure.default is closure.empty
            if steps and (needs_closure or isinstance(optimizer, torch.optim.SparseAdam)):
                raise ValueError(
                    f"optimizer cannot be {type(optimizer).__name__}, since it is given"
                    " the dense gradient of all shards, and no closure"
                )
        self.description = " and ".join(map(_describe, optimizers.values()))
        self.take_ratios()

    def groups(self) -> list[dict[str, Any]]:
        return [group for one in self.optimizers.values() for group in one.param_groups]

    def take_ratios(self) -> None:
        self._initial = {
            name: [_setting(group, name) for group in self.groups()] for name in ["lr", "momentum"]
        }

    def _leader(self, name: str) -> int:
        return next((at for at, value in enumerate(self._initial[name]) if value), 0)

    def get(self, name: str) -> float:
        return _setting(self.groups()[self._leader(name)], name)

    def set(self, name: str, value: float) -> None:
        # A resume sets what it has just loaded, and must not undo a scheduler's own ratios.
        if value == self.get(name):
            return
        leading = self._initial[name][self._leader(name)]
        for group, initial in zip(self.groups(), self._initial[name], strict=False):
            own = value * (initial / leading) if leading else value
            if name == "momentum" and "betas" in group:
                group["betas"] = (own, *group["betas"][1:])
            elif isinstance(group.get(name), Tensor):
                group[name].fill_(own)
            elif name in group:
                group[name] = own

    def step(self) -> None:
        follow_torch()
        for optimizer in self.optimizers.values() if self.steps else []:
            optimizer.step()

    def save(self) -> dict[str, Tensor]:
        states = {name: one.state_dict() for name, one in self.optimizers.items()}
        return _state.encode(states, "the optimizer")

    def load(self, tensors: dict[str, Tensor]) -> None:
        for name, state in _state.decode(tensors).items():
            self.optimizers[name].load_state_dict(state)

    @contextmanager
    def watching_steps(self, job: Job) -> Iterator[None]:
        """An optimizer that a model's step calls must first get the mean gradient of all ranks."""

        def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
            if Now.step and self.steps:
                raise ValueError(
                    "the step calls its optimizer, which the runner does itself\n"
                    "hint: return the loss, or pass manual_optimization=True, with one shard a rank"
                )
            if Now.step:
                average_gradients(job, parameters_of(optimizer))

        with ExitStack() as stack:
            for optimizer in self.optimizers.values():
                stack.enter_context(optimizer.register_step_pre_hook(before_step))
            yield


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _describe(optimizer: torch.optim.Optimizer) -> str:
    """Without the settings that are off, so that a torch with further ones can resume the run."""

    def settings(group: dict[str, Any]) -> str:
        # A scheduler may have changed the rate already, by the length of the run.
        own = group | {"lr": group.get("initial_lr", group.get("lr")), "initial_lr": None}
        plain = bool | int | float | str | tuple
        return ", ".join(
            f"{key} {own[key]}" for key in sorted(own) if isinstance(own[key], plain) and own[key]
        )

    groups = "; ".join(dict.fromkeys(map(settings, optimizer.param_groups)))
    return f"{type(optimizer).__name__} on {len(parameters_of(optimizer))} tensors with {groups}"
