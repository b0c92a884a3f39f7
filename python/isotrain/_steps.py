"""Calls a model's steps for the engine, one shard at a time."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from . import _checks as check
from ._collate import opened
from ._context import Now, StepInfo, follow_torch
from ._job import warn
from ._variables import Variables

# A mean loss, what it is the mean over, the values to log, and the outputs for metrics.
Returned = tuple[Tensor | None, float, list[tuple[str, Tensor | float]], dict[str, Tensor]]
# The logged values of all shards, and what their loss is the mean over.
Values = tuple[list[tuple[str, float]], float]


class _Callee:
    """A step, and which of the optional arguments it takes."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name
        parameters = inspect.signature(function).parameters.values()
        kinds = {one.kind for one in parameters}
        self.names = {one.name for one in parameters}
        self.takes_any_keyword = inspect.Parameter.VAR_KEYWORD in kinds
        positional = [one for one in parameters if one.kind <= one.VAR_POSITIONAL]
        self.takes_optimizer = inspect.Parameter.VAR_POSITIONAL in kinds or (
            len(positional) > 1 and positional[1].name != "phase"
        )


class Steps:
    def __init__(self, module: nn.Module, step: Callable[..., Any] | None) -> None:
        if check.function("step", step) and hasattr(module, "train_step"):
            raise ValueError("the model has a train_step, so it cannot also be given a step")
        self.module = module
        self.function = _Callee(step, "step") if step else None
        self.methods = {
            trains: _Callee(getattr(module, name), name)
            for trains, name in [(True, "train_step"), (False, "val_step")]
            if hasattr(module, name)
        }
        self.variables = Variables(module)
        self.crosses_shards = self.is_ranks_only_shard = False
        self._calls = 0
        self._seen_keys = {"loss", "num_samples", "log_vars", "outputs"}
        self._info: StepInfo | None = None
        self.serve({}, {}, False)

    def serve(
        self, optimizers: Mapping[str, object], keywords: Mapping[str, Any], updates_itself: bool
    ) -> None:
        """Takes what a runner adds: the optimizer that each phase is given, and other keywords."""
        self.optimizers, self.keywords, self.updates_itself = optimizers, keywords, updates_itself

    def callee(self, trains: bool) -> _Callee:
        if found := self.methods.get(trains) or self.function:
            return found
        name = "train_step" if trains else "val_step"
        hint = (
            ""
            if self.methods
            else ": give it one, or pass step=, a function of the model and a batch"
        )
        raise TypeError(f"the model has no {name}{hint}")

    def run(
        self, batch: Any, trains: bool, phase: str, step: int, shard: int, samples: int
    ) -> Returned:
        callee, keywords = self.callee(trains), dict(self.keywords)
        args = [opened(batch, self.variables.device)]
        if callee is self.function:
            args.insert(0, self.module)
            if "train_mode" in callee.names or callee.takes_any_keyword:
                keywords["train_mode"] = trains
        elif callee.takes_optimizer:
            args.append(self.optimizers.get(phase))
        if "phase" in callee.names:
            keywords["phase"] = phase
        follow_torch(again=True)
        self._info = StepInfo(step=step, phase=phase, shard=shard, samples=samples)
        with self._refusing_changed_parameters(), self._within_step():
            returned = callee.function(*args, **keywords)
        loss, count, logs, outputs = _read(returned, callee.name, samples)
        self._mention_unlogged(returned)
        if trains and self.updates_itself:
            self.module.zero_grad()
            loss = torch.zeros(()) if loss is None else loss.detach()
        elif trains and loss is None:
            raise ValueError(f"{callee.name} must return a loss")
        elif trains and count and loss is not None and not loss.requires_grad and loss.item():
            raise ValueError(f"the loss of {callee.name} depends on no parameter that is trained")
        if loss is None or not (trains and loss.requires_grad and (count or self.crosses_shards)):
            self.variables.take_back_buffers()
        return loss, count, logs, {} if trains else outputs

    def _mention_unlogged(self, returned: object) -> None:
        if not isinstance(returned, Mapping):
            return
        for key in returned.keys() - self._seen_keys:
            self._seen_keys.add(key)
            value = returned[key]
            if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1):
                warn(f"the step's `{key}` is not logged: put it in `log_vars`")

    def backward(self, loss: Tensor) -> None:
        try:
            with self._within_step():
                loss.backward()
        except RuntimeError as error:
            if "a second time" in str(error):
                error.add_note(
                    "hint: the engine runs the backward pass, so the step must not;"
                    " and a tensor that is kept between steps needs detach()"
                )
            raise
        # Only now, since the pass may need a buffer's old values.
        self.variables.take_back_buffers()

    @contextmanager
    def _refusing_changed_parameters(self) -> Iterator[None]:
        """The change would be made once for each of a rank's shards."""
        if self.is_ranks_only_shard:
            yield
            return
        self._calls += 1
        by_value = self._calls.bit_count() == 1
        before = self.variables.marks(by_value)
        yield
        after = self.variables.marks(by_value)
        if before != after:
            name = next(name for name in before if before[name] != after[name])
            raise ValueError(
                f"the step changes the parameter `{name}`, which needs one shard a rank\n"
                "hint: change it in a hook, or make it a buffer"
            )

    @contextmanager
    def _within_step(self) -> Iterator[None]:
        Now.step, Now.crosses_shards = self._info, self.crosses_shards
        try:
            yield
        finally:
            Now.step = None


def _read(returned: object, step: str, samples: int) -> Returned:
    if isinstance(returned, Tensor):
        returned = {"loss": returned}
    if not isinstance(returned, Mapping):
        raise check.wrong_type(f"what {step} returns", "a loss, or a dict with `loss`", returned)
    loss = returned.get("loss")
    if loss is not None:
        loss = check.instance(f"the loss of {step}", loss, Tensor)
        if loss.numel() != 1:
            raise ValueError(
                f"the loss of {step} must be one number, not of shape {list(loss.shape)}"
            )
    count = returned.get("num_samples", samples)
    count = check.number("num_samples", count.item() if isinstance(count, Tensor) else count)
    logs: list[tuple[str, Tensor | float]] = []
    for name, value in check.mapping("log_vars", returned.get("log_vars")).items():
        if not isinstance(value, Tensor | Real):
            raise check.wrong_type(f"log_vars[{name!r}]", "a number or a tensor", value)
        if name != "loss" or loss is None:
            logs.append((str(name), value.detach() if isinstance(value, Tensor) else float(value)))
    outputs = {
        str(name): check.instance(f"outputs[{name!r}]", value, Tensor).detach()
        for name, value in check.mapping("outputs", returned.get("outputs")).items()
    }
    if not samples:
        # The batch was a stand-in.
        return loss, 0, logs, {name: torch.atleast_1d(one)[:0] for name, one in outputs.items()}
    return loss, count, logs, outputs


def as_outputs(values: Values) -> dict[str, Any]:
    """The values of all shards together, in the form of a step's own."""
    logged, count = dict(values[0]), int(values[1]) if values[1].is_integer() else values[1]
    return {"loss": logged.get("loss"), "log_vars": logged, "num_samples": count}
