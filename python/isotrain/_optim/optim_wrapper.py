"""mmengine's optimizer wrappers, as what a runner is given in place of an optimizer."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch
from torch import nn

from .._base.upstream import base_named, is_upstreams


def built_wrapper(given: Any, model: nn.Module) -> Any:
    """`None` unless it is a wrapper or the config of one."""
    if isinstance(given, Mapping) and ("optimizer" in given or "constructor" in given):
        kind = str(given.get("type", "OptimWrapper"))
        if "OptimWrapper" in kind and ("type" in given or not hasattr(model, "optimizer")):
            return import_module("mmengine.optim").build_optim_wrapper(model, dict(given))
    return given if base_named(given, "mmengine", "OptimWrapper") else None


def around(optimizer: Any) -> Any:
    """For a step or a hook that expects mmengine's wrapper."""
    optim = import_module("mmengine.optim")
    if isinstance(optimizer, Mapping):
        return optim.OptimWrapperDict(**{name: around(own) for name, own in optimizer.items()})
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError("optimizer must be torch's, for mmengine's OptimWrapper to take it")
    return optim.OptimWrapper(optimizer)


def optimizers_in(wrapper: Any) -> Any:
    if base_named(wrapper, "mmengine", "OptimWrapperDict"):
        return {name: own.optimizer for name, own in wrapper.items()}
    return wrapper.optimizer


def clipping_of(wrapper: Any) -> dict[str, float]:
    """The runner's arguments for what a wrapper does, if the engine is to update the weights."""
    kind = type(wrapper)
    if kind.__name__ != "OptimWrapper" or not is_upstreams(kind):
        raise ValueError(
            f"optimizer cannot be a {kind.__name__}\nhint: pass precision= for mixed precision, or"
            " manual_optimization=True to have the model's step call the wrapper"
        )
    if wrapper._accumulative_counts != 1:
        raise ValueError(
            "the OptimWrapper has accumulative_counts\nhint: multiply shards and the batch size by"
            " that number instead, or pass manual_optimization=True"
        )
    options = dict(wrapper.clip_grad_kwargs or {})
    if options.pop("norm_type", 2) != 2 or options.keys() - {"max_norm", "clip_value"}:
        raise ValueError("the OptimWrapper's clip_grad needs manual_optimization=True")

    def count_step(*_: object) -> None:
        # mmengine's schedulers warn if their wrapper's own `step` was not called first.
        wrapper._global_step = getattr(wrapper, "_global_step", -1) + 1

    wrapper.optimizer.register_step_post_hook(count_step)
    names = {"max_norm": "clip_norm", "clip_value": "clip_value"}
    return {names[key]: value for key, value in options.items()}
