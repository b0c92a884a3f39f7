"""mmcv's `lr_config` dict."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from .._base import checks as check
from .builtin_hooks import Scheduler

WARMUPS = {"constant": "constant", "linear": "linear", "exp": "exponential"}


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
