"""Restores optimizer step hooks after torch 2.1's `torch.compile` has disabled them.

isotrain relies on these hooks to notice `optimizer.step()`. torch runs them from a wrapper around
each class's `step`, which it marks as `hooked`. In torch 2.1, the first call of `torch.compile`
removes that wrapper from every class in `torch.optim`, but sets the mark so that it never returns.
"""

import functools
import gc
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

_HOOK_WRAPPER_CODE = Optimizer.profile_hook_step(lambda: None).__code__


def restore_step_hooks() -> None:
    """Cheap enough to call at every step: the repair itself runs at most once in a process."""
    if not _has_hooks_disabled(Optimizer.step):
        return
    for cls in vars(torch.optim).values():
        if isinstance(cls, type) and issubclass(cls, Optimizer) and _has_hooks_disabled(cls.step):
            del vars(cls.step)["hooked"]
    # Like torch, wrap only the classes that have an instance. If we wrapped them all, a subclass
    # that calls `super().step()` would run its hooks twice. `_zero_grad_profile_name` shows that
    # `Optimizer.__init__` has run: some wrappers skip it, and so have no hooks.
    for candidate in gc.get_objects():
        if issubclass(type(candidate), Optimizer) and "_zero_grad_profile_name" in vars(candidate):
            candidate._patch_step_function()
            _hook_schedulers_wrapper(candidate)


def _hook_schedulers_wrapper(optimizer: Optimizer) -> None:
    """An LR scheduler replaces `optimizer.step` with a wrapper that counts the calls.

    If the scheduler was created after the compile, its wrapper holds the `step` without hooks, and
    repairing the class does not reach it.
    """
    counted_step: Any = vars(optimizer).get("step")
    if hasattr(counted_step, "_with_counter") and not _runs_hooks(counted_step):
        hooked = Optimizer.profile_hook_step(
            lambda _, *args, **kwargs: counted_step(*args, **kwargs)
        )
        step = functools.partial(hooked, optimizer)
        vars(optimizer)["step"] = functools.update_wrapper(step, counted_step)


def _has_hooks_disabled(step: Callable[..., Any]) -> bool:
    return hasattr(step, "hooked") and not _runs_hooks(step)


def _runs_hooks(step: Callable[..., Any]) -> bool:
    def is_wrapper(function: Callable[..., Any]) -> bool:
        return getattr(function, "__code__", None) is _HOOK_WRAPPER_CODE

    return is_wrapper(inspect.unwrap(step, stop=is_wrapper))
