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

    def __init__(
        self,
        optimizers: Mapping[str, torch.optim.Optimizer],
        model: torch.nn.Module,
        steps: bool = True,
    ) -> None:
        self.optimizers, self.model, self.steps = optimizers, model, steps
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

    def move_state(self) -> None:
        """Adagrad's, or what was loaded, is from before the model went to its device."""
        for one in self.optimizers.values():
            for parameter, state in one.state.items():
                for name, value in state.items():
                    if (
                        isinstance(value, Tensor)
                        and name != "step"
                        and value.shape == parameter.shape
                    ):
                        state[name] = value.to(parameter.device)

    def take_ratios(self) -> None:
        self._initial = {
            name: [
                [_setting(group, name) for group in one.param_groups]
                for one in self.optimizers.values()
            ]
            for name in ["lr", "momentum"]
        }

    def _with_initial(self, name: str) -> list[tuple[dict[str, Any], float]]:
        return [
            pair
            for one, initial in zip(self.optimizers.values(), self._initial[name], strict=True)
            for pair in zip(one.param_groups, initial, strict=False)
        ]

    def _leader(self, name: str) -> tuple[dict[str, Any], float]:
        pairs = self._with_initial(name)
        return next((pair for pair in pairs if pair[1]), pairs[0])

    def get(self, name: str) -> float:
        return _setting(self._leader(name)[0], name)

    def set(self, name: str, value: float) -> None:
        now, leading = self.get(name), self._leader(name)[1]
        # A resume sets what it has just loaded, and must not undo a scheduler's own ratios.
        if value == now:
            return
        for one, initial in zip(self.optimizers.values(), self._initial[name], strict=True):
            added = one.param_groups[len(initial) :]
            initial += [_setting(group, name) * (leading / now if now else 1) for group in added]
        for group, first in self._with_initial(name):
            own = value * (first / leading) if leading else value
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
        names = {id(one): name for name, one in self.model.named_parameters()}
        states = {
            name: one.state_dict()
            | {
                "names": [
                    [names.get(id(each)) for each in group["params"]] for group in one.param_groups
                ]
            }
            for name, one in self.optimizers.items()
        }
        return _state.encode({"optimizers": states, "initial": self._initial}, "the optimizer")

    def load(self, tensors: dict[str, Tensor]) -> None:
        saved = _state.decode(tensors)
        for name, state in saved["optimizers"].items():
            optimizer = self.optimizers[name]
            # A hook has added these since the run began.
            for names in state.pop("names")[len(optimizer.param_groups) :]:
                optimizer.add_param_group({"params": list(map(self.model.get_parameter, names))})
            optimizer.load_state_dict(state)
        self._initial = saved["initial"]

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
        plain = bool, int, float, str, tuple
        return ", ".join(
            f"{key} {own[key]}" for key in sorted(own) if isinstance(own[key], plain) and own[key]
        )

    groups = "; ".join(dict.fromkeys(map(settings, optimizer.param_groups)))
    return f"{type(optimizer).__name__} on {len(parameters_of(optimizer))} tensors with {groups}"
