"""Metrics of a validation's outputs: functions, and torchmetrics' objects."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .._base import checks as check
from .._base.containers import map_leaves
from .._base.patching import patched
from .outputs import Outputs, joined

Metric = Callable[[Any], Any]
MetricsGiven = Iterable[Metric] | Mapping[str, Metric]
Scores = list[tuple[str, float]]


class Metrics:
    def __init__(self, given: MetricsGiven) -> None:
        """In a dict, a metric may give one number, which its key names."""
        if _accumulates(given):
            named: list[tuple[str | None, Any]] = [(None, given)]
        elif isinstance(given, Mapping):
            named = [(str(name), metric) for name, metric in given.items()]
        else:
            named = [(None, metric) for metric in check.items("metrics", given)]
        for _, metric in named:
            if not (_accumulates(metric) or callable(metric)):
                raise check.wrong_type("each of metrics", "callable", metric)
        self._named = named

    def __bool__(self) -> bool:
        return bool(self._named)

    def compute(self, outputs: list[Outputs]) -> Scores:
        batches = [own.value for own in outputs if own.value is not None]
        scores: Scores = []
        for name, metric in self._named:
            if not any(own for own in batches if isinstance(own, Mapping)) and all(
                isinstance(own, Mapping) for own in batches
            ):
                raise ValueError("metrics need val_step to return `outputs`")
            if _accumulates(metric):
                values, kind = _accumulated(metric, batches), type(metric).__name__
                name = name or (None if isinstance(values, Mapping) else _snake_case(kind))
            else:
                values = metric(joined(batches))
            if name is None and not isinstance(values, Mapping):
                raise check.wrong_type("what a metric returns", "a dict of numbers", values)
            scores += _numbers(name, values)
        return scores


def _accumulates(metric: object) -> bool:
    return all(hasattr(metric, name) for name in ["update", "compute", "reset"])


def _snake_case(name: str) -> str:
    return re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def _accumulated(metric: Any, batches: list[Any]) -> Any:
    members: list[Any] = list(metric.modules()) if isinstance(metric, nn.Module) else []
    device = next((own.device for own in members if hasattr(own, "device")), torch.device("cpu"))
    with ExitStack() as stack:
        for member in members:
            # Rank 0 has all the outputs, and the other ranks would never answer.
            if hasattr(member, "distributed_available_fn"):
                stack.enter_context(patched(member, {"distributed_available_fn": lambda: False}))
        metric.reset()
        for batch in batches:
            own = map_leaves(batch, lambda x, _: x.to(device) if isinstance(x, Tensor) else x)
            if isinstance(own, Mapping):
                metric.update(**_arguments(metric, own))
            else:
                metric.update(*(own if isinstance(own, tuple) else [own]))
        return metric.compute()


def _arguments(metric: Any, outputs: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(metric.update).parameters.values()
    if any(own.kind == own.VAR_KEYWORD for own in parameters):
        return dict(outputs)
    needed = [own.name for own in parameters if own.default is own.empty]
    if not set(needed) <= outputs.keys():
        raise ValueError(
            f"{type(metric).__name__} takes {', '.join(needed)}, and the outputs are"
            f" {', '.join(map(str, outputs))}\nhint: name them so, or return them as a tuple"
        )
    return {own.name: outputs[own.name] for own in parameters if own.name in outputs}


def _numbers(name: str | None, values: Any) -> Iterator[tuple[str, float]]:
    """A value for each class is named by its position, as in `accuracy_3`."""
    if isinstance(values, Mapping):
        for key, value in values.items():
            yield from _numbers(str(key) if name is None else f"{name}_{key}", value)
        return
    listed = values.flatten().tolist() if hasattr(values, "flatten") else [values]
    for at, value in enumerate(listed):
        try:
            yield str(name) if len(listed) == 1 else f"{name}_{at}", float(value)
        except (TypeError, ValueError):
            raise check.wrong_type(f"the metric `{name}`", "a number", value) from None
