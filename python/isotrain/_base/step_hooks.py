"""Puts back the optimizers' step hooks, from which the engine learns of updates.

In torch 2.1, a process's first `torch.compile` takes the wrapper that runs them off every class of
`torch.optim`. It marks the classes as `hooked`, so that no later optimizer is wrapped either.
"""

import functools
import gc
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

_HOOK_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


def restore_step_hooks() -> None:
    """Costs one look-up unless the compiler has just removed them."""
    if not _is_falsely_marked(Optimizer.step):
        return
    for kind in vars(torch.optim).values():
        if isinstance(kind, type) and issubclass(kind, Optimizer) and _is_falsely_marked(kind.step):
            del vars(kind.step)["hooked"]
    # Only what torch would have wrapped without the compiler. Otherwise a subclass that calls
    # `super().step()` would run its hooks twice, and one that skips `__init__` has none to run.
    for own in gc.get_objects():
        if issubclass(type(own), Optimizer) and "_zero_grad_profile_name" in vars(own):
            own._patch_step_function()
            _restore_under_scheduler(own)


def _restore_under_scheduler(optimizer: Optimizer) -> None:
    """A scheduler gives its optimizer a `step` of its own, which calls the class's of that time."""
    counting: Any = vars(optimizer).get("step")
    if hasattr(counting, "_with_counter") and not _runs_hooks(counting):
        hooked = Optimizer.profile_hook_step(lambda _, *args, **kwargs: counting(*args, **kwargs))
        step = functools.partial(hooked, optimizer)
        vars(optimizer)["step"] = functools.update_wrapper(step, counting)


def _is_falsely_marked(step: Callable[..., Any]) -> bool:
    return hasattr(step, "hooked") and not _runs_hooks(step)


def _runs_hooks(step: Callable[..., Any]) -> bool:
    def is_wrapper(function: Callable[..., Any]) -> bool:
        return getattr(function, "__code__", None) is _HOOK_WRAPPER

    return is_wrapper(inspect.unwrap(step, stop=is_wrapper))
