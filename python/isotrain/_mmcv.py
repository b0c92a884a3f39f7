"""mmcv's `optimizer` and `lr_config` dicts."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from . import _checks as check
from ._hooks import Scheduler

MULTIPLIERS = ["bias_lr_mult", "bias_decay_mult", "norm_decay_mult", "dwconv_decay_mult"]
WARMUPS = {"constant": "constant", "linear": "linear", "exp": "exponential"}


def build_optimizer(model: nn.Module, config: Mapping[str, Any]) -> torch.optim.Optimizer:
    settings = dict(config)
    kinds = {
        name: kind
        for name, kind in vars(torch.optim).items()
        if isinstance(kind, type)
        and issubclass(kind, torch.optim.Optimizer)
        and name != "Optimizer"
    }
    kind: Any = kinds[check.one_of("optimizer's type", settings.pop("type", None), kinds)]
    rules = settings.pop("paramwise_cfg", None)
    parameters = _groups(model, settings, rules) if rules else model.parameters()
    try:
        optimizer: torch.optim.Optimizer = kind(parameters, **settings)
    except (TypeError, ValueError) as error:
        raise type(error)(f"optimizer: {error}") from None
    return optimizer


def _groups(model: nn.Module, settings: Mapping[str, Any], rules: Mapping[str, Any]) -> list[Any]:
    """One for each parameter, which is how mmcv's checkpoints have them."""
    for key in rules:
        check.one_of("a key of paramwise_cfg", key, ["custom_keys", *MULTIPLIERS])
    custom = rules.get("custom_keys", {})
    longest_first = sorted(sorted(custom), key=len, reverse=True)
    groups = []
    for name, parameter in model.named_parameters():
        owner_name, _, leaf = name.rpartition(".")
        owner, lr, decay = model.get_submodule(owner_name), 1.0, 1.0
        if found := next((key for key in longest_first if key in f"{owner_name}.{leaf}"), None):
            lr, decay = custom[found].get("lr_mult", 1.0), custom[found].get("decay_mult", 1.0)
        elif isinstance(owner, _NormBase | nn.GroupNorm | nn.LayerNorm):
            decay = rules.get("norm_decay_mult", 1.0)
        else:
            if leaf == "bias":
                lr, decay = rules.get("bias_lr_mult", 1.0), rules.get("bias_decay_mult", 1.0)
            if isinstance(owner, nn.Conv2d) and owner.in_channels == owner.groups:
                decay = rules.get("dwconv_decay_mult", 1.0)
        scaled = {"lr": lr, "weight_decay": decay} if parameter.requires_grad else {}
        for setting, multiplier in scaled.items():
            if multiplier != 1 and setting not in settings:
                raise ValueError(f"optimizer must have a {setting} for paramwise_cfg to multiply")
        own = {setting: settings[setting] * scaled[setting] for setting in scaled.keys() & settings}
        groups.append({"params": [parameter]} | own)
    return groups


def scheduler_of(
    config: Mapping[str, Any], lr: float, steps_per_epoch: int, by_epoch: bool, phase: str
) -> Scheduler:
    rest = dict(config)
    by_epoch, warmup = bool(rest.pop("by_epoch", by_epoch)), None
    shape, length = rest.pop("warmup", None), rest.pop("warmup_iters", 0)
    start, unit = (
        rest.pop("warmup_ratio", 0.1),
        steps_per_epoch if rest.pop("warmup_by_epoch", False) else 1,
    )
    if shape is not None:
        shape = WARMUPS[check.one_of("lr_config's warmup", shape, WARMUPS)]
        steps = check.whole("lr_config's warmup_iters", length) * unit
        warmup = {"type": shape, "steps": steps, "start": start}
    try:
        curve, numbers = _curve(rest, lr)
    except KeyError as key:
        raise ValueError(f"lr_config lacks {key}") from None
    if unknown := [key for key, value in rest.items() if value is not None]:
        raise _unsupported(unknown[0])
    return Scheduler(curve, by_epoch=by_epoch, warmup=warmup, phase=phase, **numbers)


def _unsupported(what: str) -> ValueError:
    return ValueError(
        f"lr_config: isotrain has no {what}\n"
        "hint: register mmcv's own LrUpdaterHook, or give the runner a torch scheduler"
    )


def _curve(rest: dict[str, Any], lr: float) -> tuple[str, dict[str, Any]]:
    def end() -> float:
        least, ratio = rest.pop("min_lr", None), rest.pop("min_lr_ratio", None)
        return float(ratio or 0) if least is None else check.number("min_lr", least) / (lr or 1)

    match str(policy := rest.pop("policy")).lower():
        case "fixed":
            return "constant", {}
        case "step":
            step, gamma = rest.pop("step"), rest.pop("gamma", 0.1)
            if isinstance(step, list | tuple):
                return "multi_step", {"milestones": list(step), "gamma": gamma}
            return "step", {"every": step, "gamma": gamma}
        case "exp":
            return "exponential", {"gamma": rest.pop("gamma")}
        case "poly":
            return "polynomial", {"power": rest.pop("power", 1.0), "end": end()}
        case "linearannealing":
            return "polynomial", {"power": 1.0, "end": end()}
        case "cosineannealing":
            return "cosine", {"end": end()}
        case "cosinerestart":
            periods, weights = rest.pop("periods"), rest.pop("restart_weights", [1])
            growth = periods[1] // periods[0] if periods[1:] else 1
            if set(weights) != {1} or any(b != a * growth for a, b in pairwise(periods)):
                raise _unsupported("restarts with weights, or whose periods do not grow evenly")
            return "cosine_restarts", {"period": periods[0], "growth": growth, "end": end()}
    raise _unsupported(f"policy {policy!r}")
