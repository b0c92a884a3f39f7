"""Puts functions in the place of torch's builtins, which `torch.nn.functional` calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from .._base.compiler import is_compiling, never_compiled, only_inlined

# It takes the builtin's arguments, and returns None to leave the call to that.
Attempt = Callable[..., Tensor | None]


class _Place(NamedTuple):
    owner: object
    name: str
    usual: Callable[..., Tensor]
    stand_in: Callable[..., Tensor]


_PLACES: list[_Place] = []
_are_set = False


def are_set() -> bool:
    return _are_set


def set_all(stand_ins: bool) -> None:
    """Sets the stand-ins, or torch's own. A function that the script has put there stays."""
    global _are_set
    _are_set = stand_ins
    for owner, name, usual, stand_in in _PLACES:
        old, new = (usual, only_inlined(stand_in)) if stand_ins else (stand_in, usual)
        if getattr(owner, name) is old:
            setattr(owner, name, new)


@contextmanager
def all_set(stand_ins: bool) -> Iterator[None]:
    if (before := _are_set) != stand_ins:
        set_all(stand_ins)
    try:
        yield
    finally:
        if _are_set != before:
            set_all(before)


def stands_in(
    owner: object, name: str, operator: str | None = None
) -> Callable[[Attempt], Attempt]:
    """`operator` is ATen's name for the builtin, if that is another."""
    usual: Callable[..., Tensor] = getattr(owner, name)

    def register(attempt: Attempt) -> Attempt:
        def stand_in(*args: Any, **keywords: Any) -> Tensor:
            if is_compiling() or not _are_set:
                return usual(*args, **keywords)
            if has_torch_function((*args, *keywords.values())):
                # A subclass or a mode may compare the function that it gets with torch's.
                with all_set(False):
                    return usual(*args, **keywords)
            result = never_compiled(attempt)(*args, **keywords)
            return usual(*args, **keywords) if result is None else result

        _PLACES.append(_Place(owner, name, usual, stand_in))
        torch.jit._builtins._register_builtin(stand_in, f"aten::{operator or name}")
        return attempt

    return register
