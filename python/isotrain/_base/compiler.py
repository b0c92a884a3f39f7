"""Keeps `torch.compile` away from the engine, without importing it where the script has not."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def never_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """The compiler breaks its graph at the result, and traces nothing that it calls."""
    dynamo = sys.modules.get("torch._dynamo")
    if not dynamo:
        return function
    if "_never_compiled" not in vars(function):
        vars(function)["_never_compiled"] = dynamo.disable(function)
    disabled: Callable[P, R] = vars(function)["_never_compiled"]
    return disabled


def only_inlined(function: Callable[P, R]) -> Callable[P, R]:
    """The compiler may trace it as a part of its caller, but never on its own."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.eval_frame.skip_code(function.__code__)
    return function


def guard_module_attributes() -> None:
    """Early torches take a module's attributes for constants, but each shard has its own."""
    config: Any = sys.modules.get("torch._dynamo.config")
    if config and not getattr(config, "guard_nn_modules", True):
        config.guard_nn_modules = True


def has_compiled() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


is_compiling: Callable[[], bool] = (
    getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
)


@contextmanager
def breaking_graphs_at(functions: Iterable[Callable[..., Any]]) -> Iterator[None]:
    """`torch._dynamo.disallow_in_graph` for a while. There is no public way to undo that."""
    rules = sys.modules.get("torch._dynamo.trace_rules") or sys.modules.get(
        "torch._dynamo.allowed_functions"
    )
    refused: Any = getattr(rules, "_disallowed_callable_ids", None) or getattr(
        rules, "_disallowed_function_ids", None
    )
    added = [id(function) for function in functions if refused and id(function) not in refused]
    for identity in added:
        refused.add(identity)
    try:
        yield
    finally:
        for identity in added:
            refused.remove(identity)
