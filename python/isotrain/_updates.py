"""From a runner's `optimizer` to the phases of its step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from . import _checks as check
from ._mmcv import build_optimizer
from ._native import NativeOptimizer
from ._optim import Optimizer
from ._torch_optim import Adapter, parameters_of

AnyOptimizer = Optimizer | torch.optim.Optimizer
ONLY_PHASE = "train"


@dataclass
class Update:
    phase: str
    # The starts of the names of the parameters that it trains, unless it trains all.
    prefixes: list[str] | None
    # What the model's step is given.
    given: object
    optimizer: Optimizer | Adapter

    @property
    def native(self) -> NativeOptimizer | Adapter:
        return self.optimizer._native if isinstance(self.optimizer, Optimizer) else self.optimizer

    def get(self, setting: str) -> float:
        if isinstance(self.optimizer, Adapter):
            return self.optimizer.get(setting)
        return float(getattr(self.optimizer, setting))

    def set(self, setting: str, value: float) -> None:
        if isinstance(self.optimizer, Adapter):
            self.optimizer.set(setting, value)
        else:
            setattr(self.optimizer, setting, value)


def resolve(optimizer: object, model: nn.Module) -> AnyOptimizer | dict[str, AnyOptimizer]:
    """Builds mmcv's dicts. Among several, each is for the submodule of its name."""
    if not isinstance(optimizer, Mapping) or "type" in optimizer:
        return _one("optimizer", optimizer, model, model)
    if not optimizer:
        raise ValueError("optimizer must not be an empty dict")
    parts = dict(model.named_modules())
    return {
        check.instance("each key of optimizer", name, str): _one(
            f"optimizer[{name!r}]", one, parts.get(name), model
        )
        for name, one in optimizer.items()
    }


def _one(name: str, optimizer: object, part: nn.Module | None, model: nn.Module) -> AnyOptimizer:
    if isinstance(optimizer, Mapping | Optimizer) and part is None:
        raise ValueError(f"{name} trains the submodule of that name, and the model has none")
    if isinstance(optimizer, Mapping) and part is not None:
        return build_optimizer(part, optimizer)
    if isinstance(optimizer, Optimizer):
        return optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise check.wrong_type(
            name, "isotrain's, torch's, mmcv's dict, or a dict of those", optimizer
        )
    if not set(map(id, parameters_of(optimizer))) <= set(map(id, model.parameters())):
        raise ValueError(
            f"{name} has parameters that are not the model's, so no rank would share them"
        )
    return optimizer


def plan_updates(
    optimizer: AnyOptimizer | dict[str, AnyOptimizer],
    model: nn.Module,
    has_phases: bool,
    is_manual: bool,
) -> list[Update]:
    if isinstance(optimizer, dict) and has_phases and not is_manual:
        if "val" in optimizer:
            raise ValueError("no optimizer can be named 'val', which is validation's phase")
        return [
            Update(name, [f"{name}."], one, one)
            if isinstance(one, Optimizer)
            else Update(name, _prefixes(one, model), one, Adapter({name: one}, model))
            for name, one in optimizer.items()
        ]
    if isinstance(optimizer, Optimizer) and not is_manual:
        return [Update(ONLY_PHASE, None, optimizer, optimizer)]
    named: dict[str, Any] = optimizer if isinstance(optimizer, dict) else {ONLY_PHASE: optimizer}
    if any(isinstance(one, Optimizer) for one in named.values()):
        raise ValueError(
            "optimizer must be torch's for manual_optimization, and for several on one loss\n"
            "hint: a step with a `phase` argument is run once for each optimizer"
        )
    return [Update(ONLY_PHASE, None, optimizer, Adapter(named, model, steps=not is_manual))]


def _prefixes(optimizer: torch.optim.Optimizer, model: nn.Module) -> list[str]:
    """The outermost modules that hold none but its parameters, and its other parameters."""
    own = set(map(id, parameters_of(optimizer)))

    def within(module: nn.Module, start: str) -> list[str]:
        inside = set(map(id, module.parameters()))
        if inside <= own or not inside & own:
            return [start] if inside & own else []
        direct = module.named_parameters(recurse=False)
        return [start + name for name, one in direct if id(one) in own] + [
            prefix
            for name, child in module.named_children()
            for prefix in within(child, f"{start}{name}.")
        ]

    return within(model, "")
