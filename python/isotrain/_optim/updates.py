"""From a runner's `optimizer` to the phases of its step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._base import checks as check
from .._base.storable import storable
from .._parallel.replica import Replica
from .._parallel.settings import Phase
from .builtin import Optimizer
from .mmcv_config import build_optimizer
from .split import Split
from .split_torch import parameters_of, split_of
from .torch_adapter import Adapter

AnyOptimizer = Optimizer | torch.optim.Optimizer
ONLY_PHASE = "train"


@dataclass
class Update:
    """One phase of a runner's step: a loss, the clipping of its gradient, and an optimizer."""

    phase: Phase
    given: object
    """What the model's step is given as its optimizer."""
    optimizer: Optimizer | Adapter
    clip_norm: float | None = None
    clip_value: float | None = None

    def apply(self, replica: Replica) -> Tensor | float | None:
        """Clips and steps. Returns the gradient's norm, if that is limited."""
        gradient = replica.gradient
        assert gradient
        if self.clip_value is not None:
            gradient.clip_value(self.clip_value)
        norm = None if self.clip_norm is None else gradient.clip_norm(self.clip_norm)
        if isinstance(self.optimizer, Adapter):
            self.optimizer.step(gradient, replica.hold)
        else:
            self.optimizer._update(gradient, replica.hold)
        return norm

    def settings(self) -> dict[str, Any]:
        """For a run's identity."""
        optimizer = self.optimizer
        return {
            "phase": self.phase.name,
            "optimizer": optimizer.settings
            if isinstance(optimizer, Adapter)
            else optimizer._settings(),
            "trains": self.phase.prefixes,
            "clip_value": self.clip_value,
            "clip_norm": self.clip_norm,
        }

    def current_settings(self) -> dict[str, Any]:
        """The same with the rates that a schedule has left."""
        optimizer = self.optimizer
        now = {"optimizer": optimizer.current_settings()} if isinstance(optimizer, Adapter) else {}
        return self.settings() | now

    def current(self) -> tuple[str, float, float]:
        """The phase's name, and the settings that a schedule may change."""
        return self.phase.name, self.get("lr"), self.get("momentum")

    @property
    def is_split(self) -> bool:
        if isinstance(self.optimizer, Adapter):
            return any(map(split_of, self.optimizer.optimizers.values()))
        return bool(self.optimizer._split)

    def split(self, replica: Replica) -> None:
        """From here on, this rank updates only its share of the parameters."""
        optimizer, layout, phase = self.optimizer, replica.parameters, self.phase
        if isinstance(optimizer, Adapter):
            optimizer.split(replica)
        elif optimizer._split:
            optimizer._split.serve(replica)
        else:
            others = (
                layout.native.slots_outside(phase.name, phase.prefixes) if phase.prefixes else []
            )
            optimized = (own for slot, own in enumerate(layout.tensors) if slot not in others)
            optimizer._take_share(Split(replica, optimized))

    def save(self, gathers: bool = False) -> dict[str, Tensor]:
        """This rank's state, which may share its memory. If all ranks gather, rank 0's is whole."""
        if isinstance(optimizer := self.optimizer, Adapter):
            with optimizer.showing_state(gathers):
                return optimizer.save()
        state = storable(optimizer._state())
        return optimizer._split.gather(state) if gathers and optimizer._split else state

    def load(self, lr: float, momentum: float, state: dict[str, Tensor]) -> None:
        if isinstance(self.optimizer, Adapter):
            self.optimizer.load(state)
        else:
            self.optimizer._load(state)
        self.set("lr", lr)
        self.set("momentum", momentum)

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
        return _resolve_one("optimizer", optimizer, model, model)
    if not optimizer:
        raise ValueError("optimizer must not be an empty dict")
    parts = dict(model.named_modules())
    return {
        check.instance("each key of optimizer", name, str): _resolve_one(
            f"optimizer[{name!r}]", member, parts.get(name), model
        )
        for name, member in optimizer.items()
    }


def _resolve_one(
    name: str, optimizer: object, part: nn.Module | None, model: nn.Module
) -> AnyOptimizer:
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
            Update(Phase(name, [f"{name}."]), member, member)
            if isinstance(member, Optimizer)
            else Update(
                Phase(name, _prefixes(member, model)), member, Adapter({name: member}, model)
            )
            for name, member in optimizer.items()
        ]
    if isinstance(optimizer, Optimizer) and not is_manual:
        return [Update(Phase(ONLY_PHASE), optimizer, optimizer)]
    named: dict[str, Any] = optimizer if isinstance(optimizer, dict) else {ONLY_PHASE: optimizer}
    if any(isinstance(member, Optimizer) for member in named.values()):
        raise ValueError(
            "optimizer must be torch's for manual_optimization, and for several on one loss\n"
            "hint: a step with a `phase` argument is run once for each optimizer"
        )
    return [Update(Phase(ONLY_PHASE), optimizer, Adapter(named, model, steps=not is_manual))]


def _prefixes(optimizer: torch.optim.Optimizer, model: nn.Module) -> list[str]:
    """The outermost modules that hold none but its parameters, and its other parameters."""
    own = set(map(id, parameters_of(optimizer)))

    def within(module: nn.Module, start: str) -> list[str]:
        inside = set(map(id, module.parameters()))
        if inside <= own or not inside & own:
            return [start] if inside & own else []
        direct = module.named_parameters(recurse=False)
        return [start + name for name, tensor in direct if id(tensor) in own] + [
            prefix
            for name, child in module.named_children()
            for prefix in within(child, f"{start}{name}.")
        ]

    return within(model, "")
