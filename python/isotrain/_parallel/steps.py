"""Calls a model's steps, one shard at a time, and checks what they return."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from .._base import checks as check
from .._base.compiler import guard_module_attributes
from .._base.context import Now, StepInfo, follow_torch
from .._base.errors import Error, add_note
from .._base.patching import patched
from .._distributed.job import warn
from .._native import Summary
from .mmengine_steps import MMEngineSteps
from .variables import Variables, uncompiled


@dataclass(frozen=True)
class StepResult:
    """What a step has returned for one shard."""

    loss: Tensor | None
    count: float
    """What the loss and the logged values are means over."""
    logs: list[tuple[str, Tensor | float]]
    outputs: Any
    """`None` if there are none."""


class _Callee:
    """A step, and which of the optional arguments it takes."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name
        parameters = inspect.signature(function).parameters.values()
        kinds = {argument.kind for argument in parameters}
        self.names = {argument.name for argument in parameters}
        self.takes_any_keyword = inspect.Parameter.VAR_KEYWORD in kinds
        positional = [
            argument for argument in parameters if argument.kind <= argument.VAR_POSITIONAL
        ]
        self.takes_optimizer = inspect.Parameter.VAR_POSITIONAL in kinds or (
            len(positional) > 1 and positional[1].name != "phase"
        )


class Steps:
    """A module's `train_step` and `val_step`, or the functions that stand for them."""

    def __init__(
        self,
        module: nn.Module,
        step: Callable[..., Any] | None,
        val_step: Callable[..., Any] | None = None,
    ) -> None:
        self._mmengines = MMEngineSteps.of(uncompiled(module))
        # A model may derive from mmengine's, and have a step in the engine's form all the same.
        if self._mmengines and "optim_wrapper" not in _Callee(module.train_step, "").names:  # type: ignore[arg-type]
            self._mmengines = None
        if check.function("step", step) and hasattr(module, "train_step") and not self._mmengines:
            raise ValueError("the model has a train_step, so it cannot also be given a step")
        self.module, self.variables = module, Variables(module)
        self.function = _Callee(step, "step") if step else None
        self.methods = {
            trains: _Callee(getattr(self._mmengines or module, name), name)
            for trains, name in [(True, "train_step"), (False, "val_step")]
            if hasattr(module, name) and not (self._mmengines and step)
        }
        self._val_function = None
        if val_step is not None:
            self._val_function = _Callee(check.function("val_step", val_step), "val_step")
        self._returns_outputs = False
        self.is_in_backward = False
        self._seen_keys = {"loss", "num_samples", "log_vars", "outputs"}
        self.serve({}, {}, False)

    def serve(
        self, optimizers: Mapping[str, object], keywords: Mapping[str, Any], updates_itself: bool
    ) -> None:
        """Takes what a runner adds: the optimizer that each phase is given, and other keywords."""
        self.optimizers, self.keywords, self.updates_itself = optimizers, keywords, updates_itself
        if self._mmengines:
            self._mmengines.updates_itself = updates_itself

    @property
    def is_mmengines(self) -> bool:
        return self._mmengines is not None

    def replace(self, step: Callable[..., Any], val_step: Callable[..., Any]) -> None:
        """Takes functions of the module and a batch, in place of the module's own methods."""
        self.function, self.methods = _Callee(step, "train_step"), {}
        self._val_function = _Callee(val_step, "val_step")

    def predicting(self, step: Callable[..., Any] | None) -> AbstractContextManager[None]:
        """Within it, all that `step` or the model's `predict_step` returns are outputs."""
        if step is None and hasattr(self.module, "predict_step"):
            step = type(self.variables.module).predict_step  # type: ignore[attr-defined]
        if step is None:
            return nullcontext()
        callee = _Callee(check.function("step", step), "step")
        return patched(self, {"_val_function": callee, "_returns_outputs": True})

    def callee(self, trains: bool) -> _Callee:
        own = None if trains else self._val_function
        if found := own or self.methods.get(trains) or self.function:
            return found
        name = "train_step" if trains else "val_step"
        hint = (
            ""
            if self.methods
            else ": give it one, or pass step=, a function of the model and a batch"
        )
        raise TypeError(f"the model has no {name}{hint}")

    def run(self, batch: Any, trains: bool, info: StepInfo) -> StepResult:
        """Runs the forward pass on a batch that is on the model's device."""
        callee, keywords, phase = self.callee(trains), dict(self.keywords), info.phase
        args = [batch]
        if callee is self.function or callee is self._val_function:
            args.insert(0, self.module)
            if "train_mode" in callee.names or callee.takes_any_keyword:
                keywords["train_mode"] = trains
        elif callee.takes_optimizer:
            args.append(self.optimizers.get(phase))
        if "phase" in callee.names:
            keywords["phase"] = phase
        follow_torch(again=True)
        guard_module_attributes()
        with self._within_step(info):
            returned = callee.function(*args, **keywords)
        if self._returns_outputs:
            returned = {"outputs": returned}
        result = _read(returned, callee.name, info.samples)
        loss, count = result.loss, result.count
        self._mention_unlogged(returned)
        if trains and self.updates_itself:
            is_logged = any(name == "loss" for name, _ in result.logs)
            loss = loss.detach() if loss is not None else None if is_logged else torch.zeros(())
        elif trains and loss is None:
            raise ValueError(f"{callee.name} must return a loss")
        elif trains and count and loss is not None and not loss.requires_grad and loss.item():
            raise ValueError(f"the loss of {callee.name} depends on no parameter that is trained")
        return StepResult(loss, count, result.logs, None if trains else result.outputs)

    def _mention_unlogged(self, returned: object) -> None:
        if not isinstance(returned, Mapping):
            return
        for key in returned.keys() - self._seen_keys:
            self._seen_keys.add(key)
            value = returned[key]
            if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1):
                warn(f"the step's `{key}` is not logged: put it in `log_vars`")

    def backward(self, loss: Tensor, info: StepInfo) -> None:
        self.is_in_backward = True
        try:
            with self._within_step(info):
                loss.backward()
        except RuntimeError as error:
            if "a second time" in str(error):
                add_note(
                    error,
                    "hint: the engine runs the backward pass, so the step must not;"
                    " and a tensor that is kept between steps needs detach()",
                )
            raise
        finally:
            self.is_in_backward = False

    @contextmanager
    def _within_step(self, info: StepInfo) -> Iterator[None]:
        """A backward pass stays on the step's thread, and does not go to the device's one.

        There it would hold up all shards while it waits in a collective. A gradient penalty would
        also add in an order that depends on what that thread has run before.
        """
        is_cpu = self.variables.device.type == "cpu"
        Now.step = info
        try:
            with nullcontext() if is_cpu else torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            Now.step = None


def _read(returned: object, step: str, samples: int) -> StepResult:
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
        if isinstance(value, Tensor) and value.numel() != 1 and (name != "loss" or loss is None):
            raise Error(f"`{name}`: a logged value must be one number, not {list(value.shape)}")
        if name != "loss" or loss is None:
            logs.append((str(name), value.detach() if isinstance(value, Tensor) else float(value)))
    # Without samples, the batch was a placeholder.
    return StepResult(
        loss, count if samples else 0.0, logs, returned.get("outputs") if samples else None
    )


def as_outputs(summary: Summary) -> dict[str, Any]:
    """The values of all shards together, in the form of a step's own."""
    logged, count = dict(summary.values()), summary.count
    return {
        "loss": logged.get("loss"),
        "log_vars": logged,
        "num_samples": int(count) if count.is_integer() else count,
    }
